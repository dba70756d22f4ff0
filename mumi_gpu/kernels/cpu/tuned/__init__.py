"""Quicker ways to do what the plain kernels beside this package do. `paths` lists them."""
