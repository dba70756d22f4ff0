"""Benchmarks. Run each module from a checkout with ``python -m bench.NAME``."""
