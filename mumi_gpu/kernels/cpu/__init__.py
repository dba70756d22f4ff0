"""The CPU kernels, in Numba. Each takes a range of items, `start, stop`, then its arguments."""
