"""Pack what a sample adds to three sums into one 32-bit word, so that one addition serves all.

This works for two classes whose weights are whole numbers with a small total::

    [ number of samples, 10 bits | weight of the first class, 11 bits | whole weight, 11 bits ]

`small_nodes` and `packed_bins` both add such words.
"""

from typing import Any

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined, integer, unsigned
from mumi_gpu.kernels.cpu.samples import (
    TreeSamples,
)

MOST_WEIGHT = (1 << 11) - 1
WEIGHT_SHIFT = 0
FIRST_SHIFT = 11
SIZE_SHIFT = 22
PADDING = 4  # words of zeros after the last, so that a loop may take this many at a time


@inlined
def pack_weights(
    samples: TreeSamples, lo: int, n: int, first_label: int, words: HostArray
) -> tuple[bool, int, int]:
    """Fill in a word for each sample. Return whether they fit, and the two classes' weights."""
    weights = samples.weights[unsigned(lo) :]
    labels = samples.labels[unsigned(lo) :]
    are_whole = True
    first = total = 0
    for sample in range(n):
        weight: Any = np.int32(min(weights[sample], np.float32(MOST_WEIGHT + 1)))
        own_first = weight * (labels[sample] == first_label)
        words[sample] = 1 << SIZE_SHIFT | own_first << FIRST_SHIFT | weight
        are_whole &= np.float32(weight) == weights[sample]
        first += own_first
        total += weight
    for spare in range(PADDING):
        words[unsigned(n + spare)] = 0
    return are_whole and total <= MOST_WEIGHT, first, total - first


@inlined
def weight_in(word: int) -> int:
    return integer(word) & MOST_WEIGHT


@inlined
def first_in(word: int) -> int:
    return integer(word) >> FIRST_SHIFT & MOST_WEIGHT


@inlined
def size_in(word: int) -> int:
    return integer(word) >> SIZE_SHIFT
