"""Trees in flat arrays, edited in place and all or nothing."""
