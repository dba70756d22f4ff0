"""Place rows on a grid of thresholds."""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.intrinsics import atomic_max
from mumi_gpu.kernels.core.jit import compiled, inlined, unsigned
from mumi_gpu.kernels.core.keys import MISSING, single_key


@inlined
def _bin_of(edges: HostArray, key: int) -> int:
    """Return how many of the sorted edges are below `key`. The last is above every key."""
    low = 0
    n = len(edges)
    while n > 1:  # without a branch on the key, which could not be predicted
        low += (n // 2) * (edges[unsigned(low + n // 2 - 1)] < key)
        n -= n // 2
    return low


@compiled
def bin_rows(
    start: int,
    stop: int,
    grid: HostArray,
    X_encoded: HostArray,
    rows: HostArray,
    binned: HostArray,
    numbers: HostArray,
) -> None:
    for place in range(start, stop):
        numbers[place] = place
        for feature in range(len(grid)):
            key = X_encoded[unsigned(rows[place]), feature]
            binned[place, feature] = single_key(_bin_of(grid[feature], key)) * (key != MISSING)


@compiled
def survey_bins(
    start: int,
    stop: int,
    grid: HostArray,
    X_encoded: HostArray,
    labels: HostArray,
    greatest: HostArray,
    on_edge: HostArray,
) -> None:
    for row in range(stop - 1, start - 1, -1):  # backwards, so that few rows need an atomic
        for feature in range(len(grid) if labels[row] >= 0 else 0):
            key = X_encoded[row, feature]
            place = np.intp(_bin_of(grid[feature], key))
            if key > greatest[feature, place]:
                atomic_max(greatest[feature], place, key)
            if key == grid[feature, place] and row > on_edge[feature, place]:
                atomic_max(on_edge[feature], place, np.int32(row))
