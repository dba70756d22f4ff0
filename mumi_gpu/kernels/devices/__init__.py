"""Where arrays live, and how a kernel is run there."""
