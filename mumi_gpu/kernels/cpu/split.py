"""Choose one node's split by scikit-learn's rules, trying every threshold of some features.

With no tuned path, each feature goes through `sorted_scan`. `_best_cut` chooses the shortcuts.
"""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.hashing import uniform
from mumi_gpu.kernels.core.jit import (
    compiled,
    helper,
    inlined,
    integer,
    unsigned,
)
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.cpu.samples import (
    NodeScratch,
    TreeSamples,
    is_known_constant,
    note_constant,
)
from mumi_gpu.kernels.cpu.scoring import (
    HIGHEST,
    LOWEST,
    Cut,
    Split,
    SplitRule,
    between,
    no_split,
    shuffled,
    term,
)
from mumi_gpu.kernels.cpu.sorted_scan import scan_sorted, sort_column
from mumi_gpu.kernels.cpu.targets import HIGH, LOW, mean_of, measure_targets
from mumi_gpu.kernels.cpu.tuned import few_values, radix_sort, rank_sort, two_classes, two_values
from mumi_gpu.kernels.cpu.tuned.paths import (
    FEW_VALUES,
    RADIX_SORT,
    RANK_SORT,
    TWO_CLASSES,
    TWO_VALUES,
)


class Tuning(NamedTuple):
    """The tuned paths that may be taken, and their own working arrays."""

    paths: int
    histogram: few_values.Histogram
    ranks: HostArray
    digit_counts: HostArray
    running_sums: HostArray


class _Column(NamedTuple):
    """What was seen in reading one feature's keys."""

    least: int  # of the keys that are not missing
    most: int
    n_missing: int


@compiled
def new_tuning(paths: int, n_samples: int, n_classes: int) -> Tuning:
    return Tuning(
        paths=paths,
        histogram=few_values.new_histogram(n_classes),
        ranks=np.empty(rank_sort.SCRATCH_SHAPE, np.uint32),
        digit_counts=np.empty(radix_sort.SCRATCH_SHAPE, np.uint32),
        running_sums=np.empty((2, n_samples)),
    )


@inlined
def open_node(
    samples: TreeSamples, lo: int, hi: int, node: NodeScratch, counts: HostArray, paths: int
) -> int:
    """Fill in the `counts` that the node would hold as a leaf, and return its number of classes."""
    for label in range(len(counts)):
        node.left[label] = 0
    if samples.regression:
        own = slice(lo, hi)
        measure_targets(
            samples.targets[own], samples.weights[own], samples.firsts[own], node.range, node.left
        )
    elif paths & TWO_CLASSES and len(counts) == 2 and hi - lo > two_classes.FEW_SAMPLES:
        two_classes.weigh_classes(samples.weights[lo:hi], samples.labels[lo:hi], node.left)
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
def _read_weights(samples: TreeSamples, lo: int, n: int, node: NodeScratch) -> None:
    for sample in range(n):
        label = node.labels[sample] = node.renumbered[samples.labels[unsigned(lo + sample)]]
        weight = samples.weights[unsigned(lo + sample)]
        node.weights[unsigned(2 * sample)] = weight
        node.weights[unsigned(2 * sample + 1)] = weight * (label == 0)
    if samples.regression:
        for sample in range(n):
            node.weights[unsigned(2 * sample + 1)] = samples.firsts[unsigned(lo + sample)]


@inlined
def _read_column(samples: TreeSamples, lo: int, n: int, feature: int, column: HostArray) -> _Column:
    cells = samples.cells[unsigned(feature * samples.stride) :]
    starts = samples.starts[unsigned(lo) :]
    for sample in range(n):
        column[sample] = cells[unsigned(starts[sample])]
    before_least = np.uint32(HIGHEST - 1)
    most = np.uint32(0)
    n_missing = np.uint32(0)
    for sample in range(n):
        key = column[sample]
        before_least = min(before_least, np.uint32(key - 1))  # MISSING wraps around
        most = max(most, key)
        n_missing = np.uint32(n_missing + (key == MISSING))
    return _Column(integer(before_least) + 1, integer(most), integer(n_missing))


@inlined
def _best_cut(
    node: NodeScratch,
    tuning: Tuning,
    n: int,
    n_classes: int,
    regression: bool,
    least: int,
    most: int,
    least_size: int,
    most_size: int,
    rule: SplitRule,
) -> Cut:
    """Return the best cut of `node.column`, whose `n` keys run from `least` to `most`."""
    paths = tuning.paths
    is_two_class_gini = n_classes == 2 and not rule.entropy
    n_least = two_values.count_least(node.column, n, least, most) if paths & TWO_VALUES else 0
    if n_least and is_two_class_gini:
        return two_values.only_cut(node, n, n_least, least, most, least_size, most_size, rule)
    if paths & FEW_VALUES:
        n_values = few_values.fill_histogram(tuning.histogram, node, n, n_classes)
        if n_values:
            return few_values.scan_histogram(
                tuning.histogram, node, n_values, n_classes, least_size, most_size, rule
            )

    if n_least:
        two_values.sort_column(node.column, n, least, most, node.ranked)
    elif paths & RANK_SORT and n <= rank_sort.MOST_KEYS:
        rank_sort.sort_column(node.column, n, node.ranked, tuning.ranks)
    elif paths & RADIX_SORT and n >= radix_sort.LEAST_KEYS:
        radix_sort.sort_column(
            node.column, n, least, most, node.ranked, node.spare, tuning.digit_counts
        )
    else:
        sort_column(node.column, n, node.ranked, node.spare)

    if paths & TWO_CLASSES and is_two_class_gini:
        return two_classes.scan_sorted(node, tuning.running_sums, least_size, most_size, rule)
    return scan_sorted(node, n_classes, regression, least_size, most_size, rule)


@helper
def best_split(
    samples: TreeSamples,
    lo: int,
    n: int,
    node: NodeScratch,
    tuning: Tuning,
    n_classes: int,
    n_features: int,
    rule: SplitRule,
    seed: int,
) -> Split:
    """Return the best split of the `n` samples from `lo`, for which `open_node` has been called.

    As in scikit-learn, the search goes on beyond `max_features` until some feature varies.
    """
    _read_weights(samples, lo, n, node)
    column = node.column
    best = no_split()
    n_visited = 0
    any_varied = False
    while n_visited < n_features and (n_visited < rule.max_features or not any_varied):
        feature = shuffled(seed, n_visited, n_features)
        n_visited += 1
        if is_known_constant(samples, feature, lo, n):
            continue
        least, most, n_missing = _read_column(samples, lo, n, feature, column)
        if n_missing == n or (least == most and n_missing == 0):
            note_constant(samples, feature, lo, n)
            continue
        any_varied = True

        # On side 0 the missing values sort last, to go right. On side 1 they sort first.
        first_side = 0
        n_sides = 2 if n_missing else 1
        random_key = 0
        if rule.random_splits:
            random_key = between(least, most, uniform(seed, 2 * feature + 4))
            first_side = int(
                n_missing > 0 and least < most and uniform(seed, 2 * feature + 5) < 0.5
            )
            n_sides = 1
        for side in range(first_side, first_side + n_sides):
            if n_missing:
                for sample in range(n):
                    if column[sample] == MISSING or column[sample] == HIGHEST:
                        column[sample] = LOWEST if side else HIGHEST
            lowest = LOWEST if side else least
            highest = HIGHEST if n_missing and not side else most
            least_size = max(rule.min_leaf, side * (n_missing + 1))
            most_size = n - rule.min_leaf
            if rule.random_splits:  # only the cut at the random threshold is allowed
                size = 0
                for sample in range(n):
                    size += column[sample] <= random_key
                least_size = max(least_size, size)
                most_size = min(most_size, size)
            cut = _best_cut(
                node,
                tuning,
                n,
                n_classes,
                samples.regression,
                lowest,
                highest,
                least_size,
                most_size,
                rule,
            )
            if cut.score > best.score:
                key = random_key if rule.random_splits else between(cut.lower, cut.upper, 0.5)
                # If no value is missing here, later ones follow the larger side.
                missing_right = side == 0 if n_missing else 2 * cut.size <= n
                best = Split(cut.score, feature, key, missing_right)
    return best


@inlined
def gains_enough(score: float, node: NodeScratch, n_classes: int, rule: SplitRule) -> bool:
    """Say whether a split with this score lowers the weighted impurity by `min_gain` or more."""
    total = terms = 0.0
    for label in range(n_classes):
        total += node.totals[label]
        terms += term(node.totals[label], rule.entropy)
    unsplit = terms - term(total, True) if rule.entropy else terms / total
    span = node.range[HIGH] - node.range[LOW]  # 0 unless for regression
    return (score - unsplit + 1e-9 * total) * (span * span / 2 if span else 1) >= rule.min_gain
