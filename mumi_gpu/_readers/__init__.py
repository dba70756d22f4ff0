"""Read other libraries' forests, and work out how they were trained."""
