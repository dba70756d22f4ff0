"""Numba twin of `grow.cu`: grow a batch of trees by scikit-learn's splitting rules.

Weights are float32 and their sums float64, so the sums are exact in any order and both devices
choose the same splits.
"""

import math
from typing import Any

import numpy as np

from .common import (
    MISSING,
    Array,
    at,
    compiled,
    inlined,
    scramble,
    single_key,
    single_value,
    uniform,
)
from .sort import HISTOGRAMS, LANES, sort_keys

_LOWEST = 0x00800000  # the keys of minus and plus infinity
_HIGHEST = 0xFF800000


@inlined
def _shuffled(seed: Any, place: int, n_features: int) -> int:
    """Return entry `place` of a random permutation of the features, without storing it."""
    bits = 1
    while 1 << bits < n_features:
        bits += 1
    mask, value = (1 << bits) - 1, place
    while True:
        for turn in range(3):
            noise = np.int64(scramble(seed, turn) >> np.uint64(1))
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask
            value ^= value >> ((bits + 1) // 2)
        if value < n_features:
            return (value + np.int64(uniform(seed, 3) * n_features)) % n_features


@inlined
def _term(weight: float, entropy: bool) -> float:
    if entropy:
        return weight * math.log2(weight) if weight > 0 else 0.0
    return weight * weight


@inlined
def _purity(left: float, right: float, n_left: float, n_right: float, entropy: bool) -> float:
    """Score a split from each side's sum of terms: minus its weighted impurity, plus a constant."""
    if entropy:
        return (left - _term(n_left, True)) + (right - _term(n_right, True))
    return (left * n_right + right * n_left) / (n_left * n_right)


@inlined
def _score(left: Array, totals: Array, n_left: float, total: float, entropy: bool) -> float:
    left_terms = right_terms = 0.0
    for label in range(len(totals)):
        left_terms += _term(left[label], entropy)
        right_terms += _term(totals[label] - left[label], entropy)
    return _purity(left_terms, right_terms, n_left, total - n_left, entropy)


@inlined
def _scan_two(
    ranked: Array,
    n: int,
    weights: Array,
    firsts: Array,
    totals: Array,
    low: int,
    high: int,
    entropy: bool,
) -> tuple[float, int]:
    best, best_size, n_left, first = -np.inf, 0, 0.0, 0.0
    all_first, all_second = totals[0], totals[1]
    for size in range(1, high + 1):
        entry = ranked[at(size - 1)]
        n_left += weights[np.uint32(entry)]
        first += firsts[np.uint32(entry)]
        second = n_left - first
        score = _purity(
            _term(first, entropy) + _term(second, entropy),
            _term(all_first - first, entropy) + _term(all_second - second, entropy),
            n_left,
            all_first + all_second - n_left,
            entropy,
        )
        better = (score > best) & (size >= low) & ((entry ^ ranked[at(size)]) >> at(32) != 0)
        best, best_size = (score, size) if better else (best, best_size)
    return best, best_size


@inlined
def _scan(
    ranked: Array,
    n: int,
    weights: Array,
    labels: Array,
    totals: Array,
    left: Array,
    low: int,
    high: int,
    entropy: bool,
) -> tuple[float, int]:
    best, best_size, n_left, total = -np.inf, 0, 0.0, totals.sum()
    left[:] = 0
    for size in range(1, high + 1):
        entry = ranked[at(size - 1)]
        n_left += weights[np.uint32(entry)]
        left[labels[np.uint32(entry)]] += weights[np.uint32(entry)]
        if size >= low and (entry ^ ranked[at(size)]) >> at(32):
            score = _score(left, totals, n_left, total, entropy)
            if score > best:
                best, best_size = score, size
    return best, best_size


@inlined
def _between(lower: int, upper: int, share: float) -> int:
    """Return the key of a threshold that sends `lower` left and `upper` right."""
    if upper == _HIGHEST:
        return _HIGHEST - 1
    value = single_value(lower) * (1 - share) + single_value(upper) * share
    key = np.int64(single_key(value))
    return max(lower, min(key - (single_value(key) > value), upper - 1))


@compiled
def grow_trees(
    start: int,
    stop: int,
    keys: Array,
    all_labels: Array,
    all_rows: Array,
    all_weights: Array,
    bounds: Array,
    seeds: Array,
    max_depths: Array,
    max_features: int,
    min_split: int,
    min_leaf: int,
    min_gain: float,
    entropy: bool,
    random_splits: bool,
    n_nodes: Array,
    splits: Array,
    counts: Array,
) -> None:
    n_features, n_classes, cells = keys.shape[1], counts.shape[1], keys.reshape(-1)
    room = LANES
    for tree in range(start, stop):
        room = max(room, bounds[tree + 1] - bounds[tree] + LANES)
    rows, weights = np.empty(room, np.int64), np.empty(room, np.float64)
    labels, dense_labels = np.empty(room, np.uint32), np.empty(room, np.uint32)
    firsts, column = np.empty(room, np.float64), np.empty(room, np.uint32)
    ranked, spare = np.empty(room, np.uint64), np.empty(room, np.uint64)
    histograms, stack = np.empty(HISTOGRAMS, np.uint32), np.empty((room, 4), np.int64)
    sums, dense_label = np.empty((3, n_classes)), np.empty(n_classes, np.uint32)

    for tree in range(start, stop):
        base, n_samples = 2 * bounds[tree], bounds[tree + 1] - bounds[tree]
        for sample in range(n_samples):
            row = all_rows[bounds[tree] + sample]
            rows[sample], labels[sample] = np.int64(row) * n_features, all_labels[row]
            weights[sample] = all_weights[bounds[tree] + sample]
        stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, n_samples, 0
        n_waiting, n_nodes[tree] = 1, 1
        while n_waiting:
            n_waiting -= 1
            node, lo = base + stack[n_waiting, 0], stack[n_waiting, 1]
            hi, depth = stack[n_waiting, 2], stack[n_waiting, 3]
            n = hi - lo
            for label in range(n_classes):
                sums[0, label] = 0
            for sample in range(lo, hi):
                sums[0, labels[at(sample)]] += weights[at(sample)]
            n_present, total, terms = 0, 0.0, 0.0
            for label in range(n_classes):
                counts[node, label] = sums[0, label]
                if sums[0, label] > 0:
                    dense_label[label], sums[1, n_present] = n_present, sums[0, label]
                    total += sums[0, label]
                    terms += _term(sums[0, label], entropy)
                    n_present += 1
            if n_present < 2 or n < max(min_split, 2 * min_leaf) or depth >= max_depths[tree]:
                continue
            totals, left, node_weights = sums[1, :n_present], sums[2, :n_present], weights[lo:hi]
            for sample in range(n):
                dense_labels[sample] = dense_label[labels[at(lo + sample)]]
                firsts[sample] = node_weights[sample] * (dense_labels[sample] == 0)

            seed = scramble(scramble(seeds[tree], lo), hi)
            best, best_feature, best_key, best_right = -np.inf, -1, 0, False
            n_visited, any_varied = 0, False
            while n_visited < n_features and (n_visited < max_features or not any_varied):
                feature = _shuffled(seed, n_visited, n_features)
                n_visited += 1
                for sample in range(n):
                    column[sample] = cells[at(rows[at(lo + sample)] + feature)]
                least, most, n_missing = np.uint32(_HIGHEST), np.uint32(0), 0
                for sample in range(n):
                    key = column[sample]
                    least = min(least, np.uint32(_HIGHEST) if key == MISSING else key)
                    most = max(most, key)
                    n_missing += key == MISSING
                if n_missing == n or (least == most and n_missing == 0):
                    continue
                any_varied = True
                cut, sides = 0, range(2 if n_missing else 1)
                if random_splits:
                    cut = _between(least, most, uniform(seed, 2 * feature + 4))
                    side = int(
                        n_missing > 0 and least < most and uniform(seed, 2 * feature + 5) < 0.5
                    )
                    sides = range(side, side + 1)
                # Missing values sort last, to go right, and then first, to go left.
                for side in sides:
                    for sample in range(n if n_missing else 0):
                        if column[sample] == MISSING or column[sample] == _HIGHEST:
                            column[sample] = _LOWEST if side else _HIGHEST
                    lowest = _LOWEST if n_missing and side else least
                    highest = _HIGHEST if n_missing and not side else most
                    sort_keys(column, n, lowest, highest, ranked, spare, histograms)
                    low, high = max(min_leaf, side * (n_missing + 1)), n - min_leaf
                    if random_splits:
                        size = 0
                        for sample in range(n):
                            size += column[sample] <= cut
                        low, high = max(low, size), min(high, size)
                    if n_present > 2 or entropy:
                        score, size = _scan(
                            ranked, n, node_weights, dense_labels, totals, left, low, high, entropy
                        )
                    else:
                        score, size = _scan_two(
                            ranked, n, node_weights, firsts, totals, low, high, False
                        )
                    if score > best:
                        lower, upper = (
                            np.int64(ranked[size - 1] >> at(32)),
                            np.int64(ranked[size] >> at(32)),
                        )
                        best, best_feature = score, feature
                        best_key = cut if random_splits else _between(lower, upper, 0.5)
                        best_right = side == 0 if n_missing else 2 * size <= n
            unsplit = terms - _term(total, True) if entropy else terms / total
            if best_feature < 0 or best - unsplit + 1e-9 * total < min_gain:
                continue

            middle = lo
            for sample in range(lo, hi):
                here, there = at(sample), at(middle)
                key = cells[at(rows[here] + best_feature)]
                rows[here], rows[there] = rows[there], rows[here]
                weights[here], weights[there] = weights[there], weights[here]
                labels[here], labels[there] = labels[there], labels[here]
                middle += (key <= best_key) & ((key != MISSING) | (not best_right))
            child = n_nodes[tree]
            n_nodes[tree] += 2
            splits[node, 0], splits[node, 1], splits[node, 2] = child, best_feature, best_right
            splits[node, 3] = np.float32(single_value(best_key)).view(np.int32)
            for side in range(2):
                stack[n_waiting, 0], stack[n_waiting, 3] = child + side, depth + 1
                stack[n_waiting, 1], stack[n_waiting, 2] = (middle, hi) if side else (lo, middle)
                n_waiting += 1
