"""Find the rows that lie nearest to a split's threshold, among all the rows of a table."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, integer, unsigned
from mumi_gpu.kernels.core.nodes import is_split, next_slot


class Gap(NamedTuple):
    """A split in one tree, and keys on both sides of its threshold beyond which no row matters."""

    slot: int  # counted from the tree's root
    depth: int
    feature: int
    threshold: int  # these three are the bits of unsigned keys
    below: int
    above: int


@compiled
def narrow_gap(
    start: int,
    stop: int,
    nodes: HostArray,
    shift: int,
    X_encoded: HostArray,
    labels: HostArray,
    gap: Gap,
    tile_size: int,
    reaches: HostArray,
) -> None:
    words = nodes.reshape(-1)
    threshold = np.uint64(gap.threshold)
    below = np.uint64(gap.below)
    above = np.uint64(gap.above)
    for tile in range(start, stop):
        for row in range(tile * tile_size, min((tile + 1) * tile_size, len(labels))):
            key = np.uint64(X_encoded[unsigned(row), unsigned(gap.feature)])
            # One comparison tests both ends, so that the branch is nearly always foreseen.
            if key - below >= above - below or labels[unsigned(row)] < 0:
                continue
            slot = integer(0)
            for _ in range(gap.depth):
                if is_split(words, slot):
                    slot = next_slot(words, shift, slot, X_encoded[unsigned(row)])
            if slot != gap.slot:
                continue
            if key <= threshold:
                reaches[tile, 0] = max(reaches[tile, 0], key - below)
            else:
                reaches[tile, 1] = max(reaches[tile, 1], above - key)
