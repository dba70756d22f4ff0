"""Choose one node's split on the CPU, by scikit-learn's rules.

Sums of weights are exact in any order (see `leaf_index.Samples`), so both devices choose the same
splits.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.hashing import scramble, uniform
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, summing, unsigned
from mumi_gpu.kernels.core.keys import MISSING, single_key, single_value
from mumi_gpu.kernels.cpu.targets import HIGH, LOW, RANGE, mean_of, measure_targets
from mumi_gpu.kernels.cpu.tuned.few_values import Histogram, fill_histogram, new_histogram
from mumi_gpu.kernels.cpu.tuned.sorts import HISTOGRAMS, LANES, count_least, sort_keys

_LOWEST = 0x00800000  # the keys of minus and plus infinity
HIGHEST = 0xFF800000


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


class Samples(NamedTuple):
    """One tree's rows, ordered so that each node has a range of them."""

    cells: Array  # the keys of all rows, flat
    stride: int  # between a row's features in `cells`
    starts: Array  # where each sample's row begins there
    weights: Array
    labels: Array
    keys: Array  # the rows' hashes, if the rule has `most_sorted`
    regression: bool
    targets: Array  # empty unless for regression, as is the next
    firsts: Array  # in the node in hand, each sample's weight in the first class; see `targets`
    offset: int  # the samples of earlier trees
    constant: Array  # (n_features, 2): the last range, after `offset`, in which each did not vary


class Node(NamedTuple):
    """Scratch for the node in hand. Classes are renumbered to skip those that it lacks."""

    renumbered: Array
    totals: Array
    left: Array
    labels: Array
    weights: Array  # in pairs: each sample's weight, and again if it is of the first class
    sums: Array  # (2, n): those two, added up in sorted order
    column: Array
    entries: Array
    spare: Array
    histograms: Array  # the sort's
    by_value: Histogram
    range: Array  # of its targets


@compiled
def new_samples(
    cells: Array, room: int, n_features: int, rule: SplitRule, regression: bool
) -> Samples:
    return Samples(
        cells,
        1,
        np.empty(room, np.int64),
        np.empty(room, np.float32),
        np.empty(room, np.uint32),
        np.empty(room if rule.most_sorted else 0, np.uint64),
        regression,
        np.empty(room * regression),
        np.empty(room * regression),
        0,
        np.zeros((n_features, 2), np.int64),
    )


@inlined
def laid_out(samples: Samples, cells: Array, stride: int, offset: int) -> Samples:
    return Samples(
        cells,
        stride,
        samples.starts,
        samples.weights,
        samples.labels,
        samples.keys,
        samples.regression,
        samples.targets,
        samples.firsts,
        offset,
        samples.constant,
    )


@compiled
def new_node(n_samples: int, n_classes: int) -> Node:
    room = n_samples + LANES
    return Node(
        np.empty(n_classes, np.uint32),
        np.empty(n_classes),
        np.empty(n_classes),
        np.empty(room, np.uint32),
        np.empty(2 * room),
        np.empty((2, room)),
        np.empty(room, np.uint32),
        np.empty(room, np.uint64),
        np.empty(room, np.uint64),
        np.empty(HISTOGRAMS, np.uint32),
        new_histogram(n_classes),
        np.zeros(RANGE),
    )


@inlined
def shuffled(seed: Any, place: int, n_features: int) -> int:
    """Return entry `place` of a random permutation of the features, without storing it."""
    bits = 1
    while 1 << bits < n_features:
        bits += 1
    mask, value = (1 << bits) - 1, place
    while True:
        for step in range(3):
            noise = integer(scramble(seed, step) >> np.uint64(1))
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask
            value ^= value >> ((bits + 1) // 2)
        if value < n_features:
            value += integer(uniform(seed, 3) * n_features)
            return value if value < n_features else value - n_features


@inlined
def child_seed(seed: Any, side: int) -> Any:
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
def score_two(all_first: float, all_second: float, n_left: float, first: float) -> float:
    """Return the Gini score of two classes, when `first` of the weight on the left is the first."""
    second = n_left - first
    left, right = first**2 + second**2, (all_first - first) ** 2 + (all_second - second) ** 2
    return purity(left, right, n_left, all_first + all_second - n_left, False)


@inlined
def _is_heavy_enough(n_left: float, total: float, min_weight: float) -> bool:
    return (n_left >= min_weight) & (total - n_left >= min_weight)


@inlined
def _scan_two(node: Node, low: int, high: int, min_weight: float) -> tuple[float, int]:
    """Scan in separate passes, so that the costly one is vectorised and none has a branch."""
    entries, weights, n_lefts, firsts = node.entries, node.weights, node.sums[0], node.sums[1]
    all_first, all_second, n_left, first = node.totals[0], node.totals[1], 0.0, 0.0
    for index in range(high):
        sample = unsigned(2) * np.uint32(entries[index])
        n_lefts[index] = n_left = n_left + weights[sample]
        firsts[index] = first = first + weights[sample + unsigned(1)]
    scores, best = node.spare, 0  # as bits, which have the order of positive floats
    for index in range(high):
        score = score_two(all_first, all_second, n_lefts[index], firsts[index])
        allowed = ((entries[index] ^ entries[index + 1]) >> unsigned(32) != 0) & (index >= low - 1)
        allowed &= _is_heavy_enough(n_lefts[index], all_first + all_second, min_weight)
        scores[index] = bits = np.float64(score).view(np.int64) * allowed
        best = max(best, bits)
    size = 1
    while best and integer(scores[unsigned(size - 1)]) != best:
        size += 1
    return np.int64(best).view(np.float64) if best else -np.inf, size


@inlined
def _scan(node: Node, n_classes: int, low: int, high: int, rule: SplitRule) -> tuple[float, int]:
    entropy = rule.entropy
    best, best_size, n_left, total = -np.inf, 0, 0.0, 0.0
    for label in range(n_classes):
        node.left[label] = 0
        total += node.totals[label]
    for size in range(1, high + 1):
        entry = node.entries[unsigned(size - 1)]
        n_left += node.weights[unsigned(2) * np.uint32(entry)]
        node.left[node.labels[np.uint32(entry)]] += node.weights[unsigned(2) * np.uint32(entry)]
        if size >= low and (entry ^ node.entries[unsigned(size)]) >> unsigned(32):
            left = right = 0.0
            for label in range(n_classes):
                left += term(node.left[label], entropy)
                right += term(node.totals[label] - node.left[label], entropy)
            score = purity(left, right, n_left, total - n_left, entropy)
            if score > best and _is_heavy_enough(n_left, total, rule.min_weight):
                best, best_size = score, size
    return best, best_size


@inlined
def _scan_values(
    node: Node, n_values: int, n_classes: int, low: int, high: int, rule: SplitRule
) -> tuple[float, int, int, int]:
    entropy = rule.entropy
    best, best_size, best_place, size, used = -np.inf, 0, 0, 0, node.by_value.used
    for label in range(n_classes):
        node.left[label] = 0
    for place in range(n_values - 1):
        slot, left, right, n_left, total = np.uint32(used[place]), 0.0, 0.0, 0.0, 0.0
        size += node.by_value.sizes[slot]
        for label in range(n_classes):
            weight = node.left[label] = node.left[label] + node.by_value.weights[slot, label]
            left, right = (
                left + term(weight, entropy),
                right + term(node.totals[label] - weight, entropy),
            )
            n_left, total = n_left + weight, total + node.totals[label]
        score = purity(left, right, n_left, total - n_left, entropy)
        allowed = (low <= size) & (size <= high) & _is_heavy_enough(n_left, total, rule.min_weight)
        if (score > best) & allowed:
            best, best_size, best_place = score, size, place
    return (
        best,
        best_size,
        integer(used[best_place] >> unsigned(32)),
        integer(used[best_place + 1] >> unsigned(32)),
    )


@summing
def _weigh(column: Array, weights: Array, n: int, key: Any) -> tuple[float, float]:
    """Return the weight of the samples with this key, and the first class's part of it."""
    total = first = 0.0
    for sample in range(n):
        total += weights[unsigned(2 * sample)] * (column[sample] == key)
        first += weights[unsigned(2 * sample + 1)] * (column[sample] == key)
    return total, first


@inlined
def _best_cut(
    node: Node, n: int, n_classes: int, least: int, most: int, low: int, high: int, rule: SplitRule
) -> tuple[float, int, int, int]:
    """Send `low` to `high` samples left. Return the best score, size, and keys on either side."""
    plain, n_least = n_classes == 2 and not rule.entropy, count_least(node.column, n, least, most)
    if n_least and plain:  # as in a one-hot column, which needs no sorting
        n_left, first = _weigh(node.column, node.weights, n, np.uint32(least))
        score = score_two(node.totals[0], node.totals[1], n_left, first)
        is_heavy = _is_heavy_enough(n_left, node.totals[0] + node.totals[1], rule.min_weight)
        return score if is_heavy and low <= n_least <= high else -np.inf, n_least, least, most
    n_values = fill_histogram(node.by_value, node.column, node.labels, node.weights, n, n_classes)
    if n_values:
        return _scan_values(node, n_values, n_classes, low, high, rule)
    sort_keys(node.column, n, least, most, n_least > 0, node.entries, node.spare, node.histograms)
    score, size = (
        _scan_two(node, low, high, rule.min_weight)
        if plain
        else _scan(node, n_classes, low, high, rule)
    )
    lower, upper = node.entries[unsigned(max(size, 1) - 1)], node.entries[unsigned(size)]
    return score, size, integer(lower >> unsigned(32)), integer(upper >> unsigned(32))


@inlined
def between(lower: int, upper: int, share: float) -> int:
    """Return the key of a threshold that sends `lower` left and `upper` right."""
    if upper == HIGHEST:
        return HIGHEST - 1
    value = single_value(lower) * (1 - share) + single_value(upper) * share
    key = integer(single_key(value))
    return max(lower, min(key - (single_value(key) > value), upper - 1))


@summing
def _weigh_two(weights: Array, labels: Array) -> tuple[float, float]:
    """Return the whole weight, and the second class's."""
    total = second = 0.0
    for sample in range(len(weights)):
        total += np.float64(weights[sample])
        second += np.float64(weights[sample]) * np.int32(labels[sample])
    return total, second


@inlined
def open_node(samples: Samples, lo: int, hi: int, node: Node, counts: Array) -> int:
    """Fill in what the node would hold as a leaf, and return how many classes it has."""
    for label in range(len(counts)):
        node.left[label] = 0
    if samples.regression:
        own = slice(lo, hi)
        measure_targets(
            samples.targets[own], samples.weights[own], samples.firsts[own], node.range, node.left
        )
    elif len(counts) == 2 and hi - lo > 2 * LANES:
        total, second = _weigh_two(samples.weights[lo:hi], samples.labels[lo:hi])
        node.left[0], node.left[1] = total - second, second
    else:
        for sample in range(lo, hi):
            node.left[samples.labels[unsigned(sample)]] += samples.weights[unsigned(sample)]
    n_classes = 0
    for label in range(len(counts)):
        counts[label] = node.totals[unsigned(n_classes)] = node.left[label]
        node.renumbered[label] = n_classes
        n_classes += node.left[label] > 0
    if samples.regression:
        counts[0] = node.left[0] + node.left[1]
        counts[1] = mean_of(node.range[LOW], node.range[HIGH], node.left[0], node.left[1])
    return n_classes


@inlined
def _read_column(
    samples: Samples, lo: int, n: int, feature: int, column: Array
) -> tuple[int, int, int]:
    """Return the least and the greatest key of a feature, and how many are missing."""
    cells, starts = (
        samples.cells[unsigned(feature * samples.stride) :],
        samples.starts[unsigned(lo) :],
    )
    for sample in range(n):
        column[sample] = cells[unsigned(starts[sample])]
    least, most, n_missing = np.uint32(HIGHEST - 1), np.uint32(0), np.uint32(0)
    for sample in range(n):
        key = column[sample]
        least, most = min(least, np.uint32(key - 1)), max(most, key)  # MISSING wraps around
        n_missing = np.uint32(n_missing + (key == MISSING))
    return integer(least) + 1, integer(most), integer(n_missing)


@inlined
def is_known_constant(samples: Samples, feature: int, lo: int, n: int) -> bool:
    first = samples.offset + lo
    return (samples.constant[unsigned(feature), 0] <= first) & (
        first + n <= samples.constant[unsigned(feature), 1]
    )


@inlined
def note_constant(samples: Samples, feature: int, lo: int, n: int) -> None:
    samples.constant[unsigned(feature), 0] = samples.offset + lo
    samples.constant[unsigned(feature), 1] = samples.offset + lo + n


@inlined
def may_split(is_mixed: bool, n_rows: int, depth_left: int, rule: SplitRule) -> bool:
    return is_mixed and n_rows >= max(rule.min_split, 2 * rule.min_leaf) and depth_left > 0


@helper
def best_split(
    samples: Samples,
    lo: int,
    n: int,
    node: Node,
    n_classes: int,
    n_features: int,
    rule: SplitRule,
    seed: Any,
) -> tuple[float, int, int, bool]:
    """Return the score, the feature or -1, the threshold's key, and whether missing goes right."""
    best, best_feature, best_key, best_right = -np.inf, -1, 0, False
    column, n_visited, any_varied = node.column, 0, False
    for sample in range(n):
        label = node.labels[sample] = node.renumbered[samples.labels[unsigned(lo + sample)]]
        node.weights[unsigned(2 * sample)] = samples.weights[unsigned(lo + sample)]
        node.weights[unsigned(2 * sample + 1)] = samples.weights[unsigned(lo + sample)] * (
            label == 0
        )
    for sample in range(n if samples.regression else 0):
        node.weights[unsigned(2 * sample + 1)] = samples.firsts[unsigned(lo + sample)]
    while n_visited < n_features and (n_visited < rule.max_features or not any_varied):
        feature = shuffled(seed, n_visited, n_features)
        n_visited += 1
        if is_known_constant(samples, feature, lo, n):
            continue
        least, most, n_missing = _read_column(samples, lo, n, feature, column)
        if n_missing == n or (least == most and n_missing == 0):
            note_constant(samples, feature, lo, n)
            continue
        # Missing values sort last, to go right, and then first, to go left.
        any_varied, cut, first_side, n_sides = True, 0, 0, 2 if n_missing else 1
        if rule.random_splits:
            cut, n_sides = between(least, most, uniform(seed, 2 * feature + 4)), 1
            first_side = int(
                n_missing > 0 and least < most and uniform(seed, 2 * feature + 5) < 0.5
            )
        for side in range(first_side, first_side + n_sides):
            for sample in range(n if n_missing else 0):
                if column[sample] == MISSING or column[sample] == HIGHEST:
                    column[sample] = _LOWEST if side else HIGHEST
            lowest, highest = (
                _LOWEST if side else least,
                HIGHEST if n_missing and not side else most,
            )
            low, high = max(rule.min_leaf, side * (n_missing + 1)), n - rule.min_leaf
            if rule.random_splits:
                size = 0
                for sample in range(n):
                    size += column[sample] <= cut
                low, high = max(low, size), min(high, size)
            score, size, lower, upper = _best_cut(
                node, n, n_classes, lowest, highest, low, high, rule
            )
            if score > best:
                best, best_feature = score, feature
                best_key = cut if rule.random_splits else between(lower, upper, 0.5)
                best_right = side == 0 if n_missing else 2 * size <= n
    return best, best_feature, best_key, best_right


@inlined
def gains_enough(score: float, node: Node, n_classes: int, rule: SplitRule) -> bool:
    total = terms = 0.0
    for label in range(n_classes):
        total += node.totals[label]
        terms += term(node.totals[label], rule.entropy)
    unsplit = terms - term(total, True) if rule.entropy else terms / total
    span = node.range[HIGH] - node.range[LOW]  # 0 unless for regression
    return (score - unsplit + 1e-9 * total) * (span * span / 2 if span else 1) >= rule.min_gain
