"""Add up a column that has few different values, such as small integers, instead of sorting it."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned

_MOST_VALUES = 32
_SLOT_BITS = 7
_SLOTS = 1 << _SLOT_BITS


class Histogram(NamedTuple):
    """A hash table by key, with linear probing."""

    keys: Array  # 0 in a free slot
    sizes: Array
    weights: Array  # (n_slots, n_classes)
    used: Array  # key << 32 | slot, in order


@compiled
def new_histogram(n_classes: int) -> Histogram:
    keys, sizes = np.zeros(_SLOTS, np.uint32), np.empty(_SLOTS, np.int64)
    return Histogram(keys, sizes, np.empty((_SLOTS, n_classes)), np.empty(_MOST_VALUES, np.uint64))


@inlined
def fill_histogram(
    histogram: Histogram, column: Array, labels: Array, weights: Array, n: int, n_classes: int
) -> int:
    """Return how many values the column has, or 0 if too many. `weights` are a node's pairs."""
    if n < 12 or (column[0] | column[unsigned(n // 2)] | column[unsigned(n - 1)]) & 0xFFF:
        return 0  # these are not round numbers
    keys, used, n_values, fits = histogram.keys, histogram.used, 0, True
    for sample in range(n):
        key = column[sample]
        slot = unsigned(np.uint32((key >> 12) * 0x9E3779B1) >> (32 - _SLOT_BITS))
        while keys[slot] != key and keys[slot]:
            slot = (slot + unsigned(1)) & unsigned(_SLOTS - 1)
        if keys[slot] != key:
            if n_values == _MOST_VALUES:
                fits = False
                break
            keys[slot], histogram.sizes[slot] = key, 0
            for label in range(n_classes):
                histogram.weights[slot, label] = 0
            place, entry, n_values = n_values, unsigned(key) << unsigned(32) | slot, n_values + 1
            while place and used[unsigned(place - 1)] > entry:
                used[unsigned(place)], place = used[unsigned(place - 1)], place - 1
            used[unsigned(place)] = entry
        histogram.sizes[slot] += 1
        if n_classes == 2:  # a sample may then be partly in each
            histogram.weights[slot, 0] += weights[unsigned(2 * sample + 1)]
            histogram.weights[slot, 1] += (
                weights[unsigned(2 * sample)] - weights[unsigned(2 * sample + 1)]
            )
        else:
            histogram.weights[slot, labels[sample]] += weights[unsigned(2 * sample)]
    for place in range(n_values):
        keys[np.uint32(used[place])] = 0
    return integer(n_values * fits)
