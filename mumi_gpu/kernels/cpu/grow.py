"""Numba twin of `grow.cu`: grow a batch of trees, each depth first."""

from typing import Any

import numpy as np

from mumi_gpu.kernels.cpu.common import (
    MISSING,
    Array,
    at,
    compiled,
    helper,
    inlined,
    integer,
    scramble,
    single_value,
)
from mumi_gpu.kernels.cpu.split import (
    Node,
    Samples,
    SplitRule,
    best_split,
    gains_enough,
    new_node,
    open_node,
)

_MOST_TRANSPOSED = 64 << 20  # bytes for each thread


@inlined
def _partition(
    samples: Samples, lo: int, hi: int, feature: int, cut: int, missing_right: bool
) -> int:
    """Move the samples that go left to the front, and return where the others begin."""
    cells, starts = samples.cells[at(feature * samples.stride) :], samples.starts
    weights, labels, middle = samples.weights, samples.labels, lo
    for sample in range(lo, hi):
        here, there = at(sample), at(middle)
        key = cells[at(starts[here])]
        starts[here], starts[there] = starts[there], starts[here]
        weights[here], weights[there] = weights[there], weights[here]
        labels[here], labels[there] = labels[there], labels[here]
        middle += (key <= cut) & ((key != MISSING) | (not missing_right))
    return middle


@helper
def _grow_tree(
    samples: Samples,
    n_samples: int,
    n_features: int,
    seed: Any,
    max_depth: int,
    rule: SplitRule,
    node: Node,
    stack: Array,
    splits: Array,
    counts: Array,
) -> int:
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, n_samples, 0
    n_waiting = n_nodes = 1
    while n_waiting:
        n_waiting -= 1
        index, lo, hi, depth = (
            stack[n_waiting, 0],
            stack[n_waiting, 1],
            stack[n_waiting, 2],
            stack[n_waiting, 3],
        )
        n_classes = open_node(samples, lo, hi, node, counts[index])
        if n_classes < 2 or hi - lo < max(rule.min_split, 2 * rule.min_leaf) or depth >= max_depth:
            continue
        node_seed = scramble(scramble(seed, lo), hi)
        score, feature, cut, missing_right = best_split(
            samples, lo, hi - lo, node, n_classes, n_features, rule, node_seed
        )
        if feature < 0 or not gains_enough(score, node, n_classes, rule):
            continue
        middle = _partition(samples, lo, hi, feature, cut, missing_right)
        splits[index, 0], splits[index, 1], splits[index, 2] = n_nodes, feature, missing_right
        splits[index, 3] = np.float32(single_value(cut)).view(np.int32)
        for side in range(2):
            stack[n_waiting, 0], stack[n_waiting, 3] = n_nodes, depth + 1
            stack[n_waiting, 1], stack[n_waiting, 2] = (middle, hi) if side else (lo, middle)
            n_waiting, n_nodes = n_waiting + 1, n_nodes + 1
    return n_nodes


@compiled
def _transposed(keys: Array) -> Array:
    cells = np.empty(keys.size, keys.dtype)
    for first in range(0, len(keys), 64):
        for feature in range(keys.shape[1]):
            for row in range(first, min(first + 64, len(keys))):
                cells[at(feature * len(keys) + row)] = keys[at(row), feature]
    return cells


@compiled
def grow_trees(
    start: int,
    stop: int,
    keys: Array,
    labels: Array,
    rows: Array,
    weights: Array,
    bounds: Array,
    seeds: Array,
    max_depths: Array,
    rule: SplitRule,
    n_nodes: Array,
    splits: Array,
    counts: Array,
) -> None:
    n_features, n_classes, room = keys.shape[1], counts.shape[1], 1
    for tree in range(start, stop):
        room = max(room, bounds[tree + 1] - bounds[tree] + 1)
    # Trees that take much of the table find its columns in the cache, and others its rows.
    by_column = 4 * (bounds[stop] - bounds[start]) > (stop - start) * len(keys)
    by_column &= keys.nbytes < _MOST_TRANSPOSED
    cells = _transposed(keys) if by_column else keys.reshape(-1)
    row_stride, stride = (1, len(keys)) if by_column else (n_features, 1)
    starts, labels_drawn = np.empty(room, np.int64), np.empty(room, np.uint32)
    weights_drawn, constant = np.empty(room, np.float32), np.zeros((n_features, 2), np.int64)
    node = new_node(room, n_classes)
    stack = np.empty((room, 4), np.int64)
    for tree in range(start, stop):
        first, n_samples = bounds[tree], bounds[tree + 1] - bounds[tree]
        samples = Samples(cells, stride, starts, weights_drawn, labels_drawn, first, constant)
        for sample in range(n_samples):
            row = integer(rows[first + sample])
            samples.starts[sample], samples.labels[sample] = row * row_stride, labels[row]
            samples.weights[sample] = weights[first + sample]
        outputs = splits[2 * first :], counts[2 * first :]
        n_nodes[tree] = _grow_tree(
            samples,
            n_samples,
            n_features,
            seeds[tree],
            max_depths[tree],
            rule,
            node,
            stack,
            *outputs,
        )
