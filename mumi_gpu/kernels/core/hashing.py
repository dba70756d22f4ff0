"""Random numbers that depend only on a seed and a counter. `common.cuh` mirrors this file."""

from typing import Any

import numpy as np

from mumi_gpu.kernels.core.jit import inlined

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def scramble(seed: int, counter: int) -> Any:
    """Return 64 random bits that depend only on the arguments (the SplitMix64 finaliser)."""
    bits = np.uint64(seed) + (np.uint64(counter) + np.uint64(1)) * GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def uniform(seed: int, counter: int) -> float:
    """Return a number from 0 up to but not including 1."""
    return float(scramble(seed, counter) >> np.uint64(11)) * 2.0**-53
