"""The forest of a fresh fit, after any request."""
