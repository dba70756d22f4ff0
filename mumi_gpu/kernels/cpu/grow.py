"""Grow a batch of trees, each depth first."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.intrinsics import atomic_add, atomic_max, prefetch
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.core.keys import MISSING, single_value
from mumi_gpu.kernels.cpu.binned_split import (
    N_VISITED,
    NO_RECORD,
    RANGE_AT,
    STATE,
    TOTALS,
    UNCHANGED,
    Pool,
    Records,
    Scratch,
    best_binned_split,
    child_link,
    fill_record,
    new_binned_scratch,
    record_at,
)
from mumi_gpu.kernels.cpu.split import (
    Node,
    Samples,
    SplitRule,
    best_split,
    child_seed,
    gains_enough,
    laid_out,
    may_split,
    new_node,
    new_samples,
    open_node,
)
from mumi_gpu.kernels.cpu.tuned.small_nodes import NOT_SMALL, best_small_split, new_scratch

_MOST_TRANSPOSED = 64 << 20  # bytes for each thread, or four times that if rows are wide
_CACHED_CELLS = 1 << 17


class Recording(NamedTuple):
    """What it takes to grow nodes above `most_sorted`, and to keep their records."""

    row_keys: Array
    root_links: Array  # for each tree of the batch
    records: Records
    pool: Pool


class _Tree(NamedTuple):
    """One tree's part of the outputs."""

    order: Array
    left: Array
    feature: Array
    missing_right: Array
    threshold: Array
    counts: Array
    left_sizes: Array


@inlined
def _swap(array: Array, first: Any, second: Any) -> None:
    array[first], array[second] = array[second], array[first]


@inlined
def _partition(
    samples: Samples,
    order: Array,
    lo: int,
    hi: int,
    split: tuple[int, int, bool],
    node: Node,
    with_keys: bool,
) -> int:
    """Move the samples that go left to the front, and return where the others begin."""
    feature, cut, missing_right = split
    cells, lefts, rights = (
        samples.cells[unsigned(feature * samples.stride) :],
        node.column,
        node.labels,
    )
    n_left = n_right = 0
    for sample in range(lo, hi):
        key = cells[unsigned(samples.starts[unsigned(sample)])]
        lefts[unsigned(n_left)] = rights[unsigned(n_right)] = sample
        goes_left = integer((key <= cut) & ((key != MISSING) | (not missing_right)))
        n_left, n_right = n_left + goes_left, n_right + 1 - goes_left
    for pair in range(min(n_left, n_right)):
        here, there = rights[pair], lefts[unsigned(n_left - 1 - pair)]
        if here > there:
            break
        _swap(samples.starts, here, there)
        _swap(samples.weights, here, there)
        _swap(samples.labels, here, there)
        _swap(order, here, there)
        if samples.regression:
            _swap(samples.targets, here, there)
        if with_keys:
            _swap(samples.keys, here, there)
    return lo + n_left


@inlined
def _cache_rows(samples: Samples, lo: int, hi: int, n_features: int, cache: Array) -> None:
    """Copy a node's rows into `cache`, column by column, and point its samples there."""
    stride = (hi - lo) | 1  # a power of two would crowd into a few sets of the processor's cache
    for sample in range(lo, hi):
        ahead = samples.starts[unsigned(min(sample + 12, hi - 1))]
        for feature in range(0, n_features + 15, 16):
            prefetch(samples.cells, ahead + min(feature, n_features - 1))
        row = samples.cells[unsigned(samples.starts[unsigned(sample)]) :]
        for feature in range(n_features):
            cache[unsigned(feature * stride + sample - lo)] = row[feature]
        samples.starts[unsigned(sample)] = sample - lo


@inlined
def _take_record(pool: Pool, link: int, n_rows: int) -> int:
    """A node gets no record if it is too small, or if the pool has run out."""
    if link == NO_RECORD:
        return NO_RECORD
    is_large = n_rows >= pool.least_rows
    top = pool.n_free + atomic_add(pool.balance, 0, np.int32(-1)) if is_large else 0
    place = pool.links[link] = pool.free[top - 1] if top > 0 else NO_RECORD
    for side in range(0 if place == NO_RECORD else 2):
        pool.links[child_link(pool, place, side)] = NO_RECORD
    return integer(place)


@inlined
def _open_record(head: Array, node: Node, n_rows: int) -> None:
    head[N_VISITED], head[STATE], head[-1] = 0, UNCHANGED, n_rows
    for label in range(len(node.left)):
        head[TOTALS + label] = node.left[label]
    for cell in range(len(node.range)):
        head[RANGE_AT + cell] = node.range[cell]


@helper
def _grow_tree(
    own: Samples,
    stride: int,
    offset: int,
    n_samples: int,
    n_entries: int,
    n_features: int,
    root_seed: Any,
    root_link: int,
    max_depth: int,
    rule: SplitRule,
    recording: Recording | None,
    binned: Scratch,
    node: Node,
    small: tuple[Array, Array],
    stack: Array,
    cache: Array,
    tree: _Tree,
) -> int:
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, n_samples, 0
    stack[0, 4], stack[0, 5], n_waiting, n_nodes = root_seed, root_link, 1, 1
    table = laid_out(own, own.cells, stride, offset)
    samples, cached_from = table, n_samples
    while n_waiting:
        n_waiting -= 1
        task = stack[n_waiting]
        index, lo, hi, depth, seed = task[0], task[1], task[2], task[3], np.uint64(task[4])
        tree.left[index] = tree.feature[index] = tree.left_sizes[index] = 0
        tree.missing_right[index], tree.threshold[index] = False, 0
        n_classes = open_node(table, lo, hi, node, tree.counts[index])
        is_large, place, left_link = hi - lo > rule.most_sorted > 0, NO_RECORD, NO_RECORD
        if recording is not None:  # Numba then compiles these parts only for exact forests
            place = _take_record(recording.pool, task[5], hi - lo)
            left_link = child_link(recording.pool, place, 0)
            if is_large:
                _open_record(record_at(recording.records, place, binned).head, node, hi - lo)
        if not may_split(n_classes > 1, hi - lo, max_depth - depth, rule):
            continue
        if lo < cached_from:  # nodes are taken from right to left
            samples = table
            if ((hi - lo) | 1) * n_features <= len(cache):
                _cache_rows(table, lo, hi, n_features, cache)
                samples, cached_from = laid_out(table, cache, (hi - lo) | 1, table.offset), lo
        score, feature, cut, missing_right = 0.0, NOT_SMALL, 0, False
        if recording is not None and is_large:
            record = record_at(recording.records, place, binned)
            fill_record(samples, lo, hi - lo, n_features, seed, record, binned)
            score, feature, cut, missing_right = best_binned_split(record, rule, binned)
        elif n_classes == 2:
            score, feature, cut, missing_right = best_small_split(
                samples, lo, hi - lo, n_features, rule, seed, node.totals, small[0], small[1]
            )
        if feature == NOT_SMALL:
            score, feature, cut, missing_right = best_split(
                samples, lo, hi - lo, node, n_classes, n_features, rule, seed
            )
        if feature < 0 or not gains_enough(score, node, n_classes, rule):
            continue
        middle = _partition(
            samples, tree.order, lo, hi, (feature, cut, missing_right), node, is_large
        )
        tree.left[index], tree.feature[index] = n_nodes, feature
        tree.left_sizes[index] = middle * n_entries // n_samples - lo * n_entries // n_samples
        tree.missing_right[index], tree.threshold[index] = missing_right, single_value(cut)
        for label in range(tree.counts.shape[1]):
            tree.counts[index, label] = 0
        for side in range(2):
            stack[n_waiting, 0], stack[n_waiting, 3] = n_nodes, depth + 1
            stack[n_waiting, 1], stack[n_waiting, 2] = (middle, hi) if side else (lo, middle)
            stack[n_waiting, 4] = child_seed(seed, side)
            stack[n_waiting, 5] = left_link + side * (place != NO_RECORD)
            n_waiting, n_nodes = n_waiting + 1, n_nodes + 1
    return n_nodes


@compiled
def _transposed(X_encoded: Array) -> Array:
    n_rows, cells = len(X_encoded), np.empty(X_encoded.size, X_encoded.dtype)
    for first in range(0, n_rows, 64):
        for feature in range(X_encoded.shape[1]):
            for row in range(first, min(first + 64, n_rows)):
                cells[unsigned(feature * n_rows + row)] = X_encoded[unsigned(row), feature]
    return cells


@compiled
def grow_trees(
    start: int,
    stop: int,
    X_encoded: Array,
    rows: Array,
    labels: Array,
    weights: Array,
    offsets: Array,
    sizes: Array,
    regression: bool,
    targets: Array,
    largest: int,
    seeds: Array,
    max_depths: Array,
    rule: SplitRule,
    recording: Recording | None,
    n_nodes: Array,
    order: Array,
    left: Array,
    feature: Array,
    missing_right: Array,
    threshold: Array,
    counts: Array,
    left_sizes: Array,
) -> None:
    """Trees differ much in size, so a call takes any that no other thread has, large ones first."""
    n_features, room, n_trees = X_encoded.shape[1], largest + 1, len(sizes)
    if n_nodes.all():
        return
    # Trees that take much of the table find its columns in the cache, and others its rows.
    by_column = 4 * len(rows) > len(sizes) * len(X_encoded)
    # A copy of whole rows pays only if a subtree reads much of each.
    is_wide = n_features > 12 * rule.max_features
    by_column &= X_encoded.nbytes < _MOST_TRANSPOSED * (1 + 3 * is_wide)
    cells = _transposed(X_encoded) if by_column else X_encoded.reshape(-1)
    row_stride, stride = (1, len(X_encoded)) if by_column else (n_features, 1)
    caching = not (by_column or is_wide)
    cache = np.empty(min(_CACHED_CELLS, room * n_features) * caching, np.uint32)
    own = new_samples(cells, room, n_features, rule, regression)
    node, stack = new_node(room, counts.shape[1]), np.empty((room, 6), np.int64)
    small = new_scratch()
    binned: Any = None if recording is None else new_binned_scratch(recording.records)
    for step in range(2 * n_trees):
        tree = step % n_trees
        if (step < n_trees and sizes[tree] * n_trees < 1.5 * len(rows)) or atomic_max(
            n_nodes, tree, np.int32(1)
        ):
            continue
        first, n_samples, root = offsets[tree], integer(sizes[tree]), 2 * offsets[tree]
        for sample in range(first, offsets[tree + 1]):
            order[sample] = sample
        for sample in range(n_samples):
            own.starts[sample] = integer(rows[first + sample]) * row_stride
            own.labels[sample], own.weights[sample] = (
                labels[first + sample],
                weights[first + sample],
            )
        if recording is not None:
            for sample in range(n_samples if n_samples > rule.most_sorted else 0):
                own.keys[sample] = recording.row_keys[rows[first + sample]]
        for sample in range(n_samples if regression else 0):
            own.targets[sample] = targets[first + sample]
        n_nodes[tree] = _grow_tree(
            own,
            stride,
            first,
            n_samples,
            offsets[tree + 1] - first,
            n_features,
            seeds[tree],
            NO_RECORD if recording is None else integer(recording.root_links[tree]),
            max_depths[tree],
            rule,
            recording,
            binned,
            node,
            small,
            stack,
            cache,
            _Tree(
                order[first:],
                left[root:],
                feature[root:],
                missing_right[root:],
                threshold[root:],
                counts[root:],
                left_sizes[root:],
            ),
        )
