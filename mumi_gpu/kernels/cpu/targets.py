"""Turn a node's targets into two classes, so that one split search serves regression too.

A row whose target lies a share u of the way from the node's lowest to its highest gives u of its
weight to the first class, and the rest to the second. The Gini gain is then the fall in squared
error, times 2 over the squared range. That part is rounded to a step at which every sum of the node
is exact. Range and step come from the node's own rows, so an outlier coarsens only the nodes that
it is in, and leaves nothing behind. `split.cuh` mirrors this file.
"""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import helper, inlined, summing

# A node's *range* has these. The last two count the rows at either end.
LOW, HIGH, STEP, N_LOW, N_HIGH = range(RANGE := 5)


@inlined
def step_of(total: float) -> float:
    """Return a power of two whose multiples add up exactly, as far as twice this total weight."""
    return np.int64(np.float64(total).view(np.int64) & (0x7FF << 52)).view(np.float64) * 2.0**-51


@inlined
def first_part(target: float, weight: float, low: float, high: float, step: float) -> float:
    """Return how much of a row's weight goes to the first class, as a multiple of `step`."""
    return np.rint(weight * ((target - low) / (high - low)) / step) * step if high > low else 0.0


@summing
def _total(values: HostArray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@helper
def measure_targets(
    targets: HostArray, weights: HostArray, firsts: HostArray, range_: HostArray, totals: HostArray
) -> None:
    """Fill in each row's part in the first class, the range, and the two classes' totals."""
    low = high = targets[0]
    for row in range(len(targets)):
        low = min(low, targets[row])
        high = max(high, targets[row])
    total = _total(weights)
    step = step_of(total)
    n_low = 0
    n_high = 0
    for row in range(len(targets)):
        firsts[row] = first_part(targets[row], np.float64(weights[row]), low, high, step)
        n_low += targets[row] == low
        n_high += targets[row] == high
    range_[LOW] = low
    range_[HIGH] = high
    range_[STEP] = step
    range_[N_LOW] = n_low
    range_[N_HIGH] = n_high
    totals[0] = _total(firsts)
    totals[1] = total - totals[0]


@inlined
def mean_of(low: float, high: float, first: float, second: float) -> float:
    """Return the mean target of a node."""
    return low + (high - low) * (first / (first + second))
