"""The kinds of forest."""
