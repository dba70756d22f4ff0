"""What every search for a split shares: the rule, the order of features, and the score.

Sums of weights are exact in any order (see `leaf_index.Samples`). Searches that score those sums
with the functions here therefore choose the same splits. `split.cuh` mirrors this file.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.hashing import scramble, uniform
from mumi_gpu.kernels.core.jit import (
    inlined,
    integer,
)
from mumi_gpu.kernels.core.keys import single_key, single_value

LOWEST = 0x00800000  # the key of minus infinity
HIGHEST = 0xFF800000  # the key of plus infinity
NO_FEATURE = -1


class SplitRule(NamedTuple):
    """How a node is split. Sizes count distinct rows; `min_gain` is weight times impurity."""

    max_features: int
    min_split: int
    min_leaf: int
    min_gain: float
    entropy: bool
    random_splits: bool
    most_sorted: int = 0  # if not 0, a node with more rows takes a split from `binned_split`
    min_weight: float = 0.0  # of a leaf; a rule with `most_sorted` has none


class Split(NamedTuple):
    """The best split of a node."""

    score: float
    feature: int  # `NO_FEATURE` if the rule allows no split
    key: int  # of the threshold; a row with this very key goes left
    missing_right: bool


class Cut(NamedTuple):
    """The best place to cut one feature's sorted keys."""

    score: float  # minus infinity if the rule allows none, and the other fields then mean nothing
    size: int  # the samples that go left
    lower: int  # the greatest key that goes left
    upper: int  # the least key that goes right


@inlined
def no_split() -> Split:
    return Split(-np.inf, integer(NO_FEATURE), integer(0), False)


@inlined
def shuffled(seed: int, place: int, n_features: int) -> int:
    """Return entry `place` of a random permutation of the features, without storing it."""
    bits = 1
    while 1 << bits < n_features:
        bits += 1
    mask = (1 << bits) - 1
    value = place
    while True:
        for step in range(3):
            noise = integer(scramble(seed, step) >> np.uint64(1))
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask
            value ^= value >> ((bits + 1) // 2)
        if value < n_features:
            value += integer(uniform(seed, 3) * n_features)
            return value if value < n_features else value - n_features


@inlined
def child_seed(seed: int, side: int) -> int:
    """A node's seed follows from its path alone, so it outlasts changes elsewhere in the tree."""
    return scramble(~np.uint64(seed), side)


@inlined
def portable_log2(value: float) -> float:
    """Use only operations that every device rounds alike, which a library's ``log2`` is not."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa within a root of 2 of 1
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for power in range(19, 0, -2):
        series = series * (ratio * ratio) + 1 / power
    return exponent + ratio * series * 2.8853900817779268


@inlined
def term(weight: float, entropy: bool) -> float:
    """Return what one class's weight on one side of a split adds to that side's sum of terms."""
    if entropy:
        return weight * portable_log2(weight) if weight > 0 else 0.0
    return weight * weight


@inlined
def purity(left: float, right: float, n_left: float, n_right: float, entropy: bool) -> float:
    """Score a split from each side's sum of terms: minus its weighted impurity, plus a constant."""
    if entropy:
        return (left - term(n_left, True)) + (right - term(n_right, True))
    return (left * n_right + right * n_left) / (n_left * n_right)


@inlined
def two_class_score(all_first: Any, all_second: Any, n_left: Any, first: Any) -> Any:
    """Return what `purity` does for Gini and two classes, with the same roundings.

    Of the weight `n_left` that goes left, `first` is of the first class. The arguments are floats,
    or vectors of them in `tuned.small_nodes`.
    """
    second = n_left - first
    n_right = all_first + all_second - n_left
    right_first = all_first - first
    right_second = all_second - second
    left = first * first + second * second
    right = right_first * right_first + right_second * right_second
    return (left * n_right + right * n_left) / (n_left * n_right)


@inlined
def is_heavy_enough(n_left: float, total: float, min_weight: float) -> bool:
    return (n_left >= min_weight) & (total - n_left >= min_weight)


@inlined
def between(lower: int, upper: int, share: float) -> int:
    """Return the key of a threshold that sends `lower` left and `upper` right."""
    if upper == HIGHEST:
        return HIGHEST - 1
    value = single_value(lower) * (1 - share) + single_value(upper) * share
    key = integer(single_key(value))
    return max(lower, min(key - (single_value(key) > value), upper - 1))


@inlined
def may_split(is_mixed: bool, n_rows: int, depth_left: int, rule: SplitRule) -> bool:
    return is_mixed and n_rows >= max(rule.min_split, 2 * rule.min_leaf) and depth_left > 0
