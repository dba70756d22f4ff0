"""Find the only cut in a column that has two values, such as a one-hot one, without sorting."""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined, summing, unsigned
from mumi_gpu.kernels.cpu.samples import (
    NodeScratch,
    first_at,
    pack_ranked,
    weight_at,
)
from mumi_gpu.kernels.cpu.scoring import Cut, SplitRule, is_heavy_enough, two_class_score


@inlined
def count_least(keys: HostArray, n: int, least: int, most: int) -> int:
    """Return how many keys are `least` if all the others are `most`, and otherwise 0."""
    if (keys[0] != least) & (keys[0] != most):
        return 0
    low = np.uint32(least)
    high = np.uint32(most)
    n_least = n_most = 0
    for sample in range(n):
        n_least += keys[sample] == low
        n_most += keys[sample] == high
    return n_least if n_least + n_most == n else 0


@summing
def _weigh(column: HostArray, weights: HostArray, n: int, key: int) -> tuple[float, float]:
    """Return the weight of the samples with this key, and the first class's part of it."""
    total = first = 0.0
    for sample in range(n):
        total += weight_at(weights, sample) * (column[sample] == key)
        first += first_at(weights, sample) * (column[sample] == key)
    return total, first


@inlined
def only_cut(
    node: NodeScratch,
    n: int,
    n_least: int,
    least: int,
    most: int,
    least_size: int,
    most_size: int,
    rule: SplitRule,
) -> Cut:
    """Score the cut between the two values, for Gini and two classes."""
    n_left, first = _weigh(node.column, node.weights, n, np.uint32(least))
    score = two_class_score(node.totals[0], node.totals[1], n_left, first)
    is_heavy = is_heavy_enough(n_left, node.totals[0] + node.totals[1], rule.min_weight)
    is_allowed = is_heavy and least_size <= n_least <= most_size
    return Cut(score if is_allowed else -np.inf, n_least, least, most)


@inlined
def sort_column(column: HostArray, n: int, least: int, most: int, ranked: HostArray) -> None:
    """Deal the keys out to both ends of `ranked`, without a branch."""
    front = 0
    back = n - 1
    for sample in range(n):
        ranked[unsigned(front)] = ranked[unsigned(back)] = pack_ranked(column[sample], sample)
        front += column[sample] == least
        back -= column[sample] == most
