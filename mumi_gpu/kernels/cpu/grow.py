"""Grow a batch of trees, each depth first."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.intrinsics import atomic_add, atomic_max
from mumi_gpu.kernels.core.jit import (
    compiled,
    helper,
    inlined,
    integer,
    unsigned,
)
from mumi_gpu.kernels.core.keys import MISSING, single_value
from mumi_gpu.kernels.cpu.binned_split import (
    BinnedScratch,
    best_binned_split,
    fill_record,
    new_binned_scratch,
    record_at,
)
from mumi_gpu.kernels.cpu.leaf_index import write_fields
from mumi_gpu.kernels.cpu.records import (
    N_ROWS,
    N_VISITED,
    NO_RECORD,
    RANGE_AT,
    STATE,
    TOTALS,
    UNCHANGED,
    Pool,
    Records,
    child_link,
)
from mumi_gpu.kernels.cpu.samples import (
    NodeScratch,
    TreeSamples,
    laid_out,
    new_node_scratch,
    new_samples,
)
from mumi_gpu.kernels.cpu.scoring import (
    NO_FEATURE,
    Split,
    SplitRule,
    child_seed,
    may_split,
)
from mumi_gpu.kernels.cpu.split import Tuning, best_split, gains_enough, new_tuning, open_node
from mumi_gpu.kernels.cpu.tuned import column_copy
from mumi_gpu.kernels.cpu.tuned.paths import COLUMN_COPY, SMALL_NODES
from mumi_gpu.kernels.cpu.tuned.small_nodes import (
    NOT_SMALL,
    SmallScratch,
    best_small_split,
    new_small_scratch,
    not_small,
)

# With this many features for each that a node tries, a subtree reads little of each row.
_WIDE_RATIO = 12
# A tree is large if it has this many times the mean number of samples.
_LARGE_RATIO = 1.5


class Recording(NamedTuple):
    """What it takes to grow nodes above `most_sorted`, and to keep their records."""

    row_keys: DeviceArray
    root_links: DeviceArray  # for each tree of the batch
    records: Records
    pool: Pool


class _Tree(NamedTuple):
    """One tree's part of the outputs."""

    order: HostArray
    left: HostArray
    feature: HostArray
    missing_right: HostArray
    threshold: HostArray
    counts: HostArray
    left_sizes: HostArray


class _PendingNode(NamedTuple):
    """A node that waits to be grown, from the samples `lo` to `hi`."""

    number: int  # within its tree
    lo: int
    hi: int
    depth: int
    seed: int  # the bits of an unsigned one
    link: int  # where its record would hang, or `NO_RECORD`


_N_FIELDS = len(_PendingNode._fields)


class _Scratch(NamedTuple):
    stack: HostArray  # a row for each `_PendingNode`
    node: NodeScratch
    tuning: Tuning
    small: SmallScratch


@inlined
def _read_pending_node(cells: HostArray) -> _PendingNode:
    return _PendingNode(cells[0], cells[1], cells[2], cells[3], cells[4], cells[5])


@inlined
def _swap(array: HostArray, first: int, second: int) -> None:
    array[first], array[second] = array[second], array[first]


@inlined
def _partition(
    samples: TreeSamples,
    order: HostArray,
    lo: int,
    hi: int,
    split: Split,
    node: NodeScratch,
    with_row_keys: bool,
) -> int:
    """Move the samples that go left to the front, and return where the others begin."""
    cells = samples.cells[unsigned(split.feature * samples.stride) :]
    # The search is over, so two of its arrays can list the samples of each side.
    lefts = node.column
    rights = node.labels
    n_left = n_right = 0
    for sample in range(lo, hi):
        key = cells[unsigned(samples.starts[unsigned(sample)])]
        lefts[unsigned(n_left)] = rights[unsigned(n_right)] = sample
        goes_left = integer((key <= split.key) & ((key != MISSING) | (not split.missing_right)))
        n_left += goes_left
        n_right += 1 - goes_left
    for pair in range(min(n_left, n_right)):
        here = rights[pair]
        there = lefts[unsigned(n_left - 1 - pair)]
        if here > there:
            break
        _swap(samples.starts, here, there)
        _swap(samples.weights, here, there)
        _swap(samples.labels, here, there)
        _swap(order, here, there)
        if samples.regression:
            _swap(samples.targets, here, there)
        if with_row_keys:
            _swap(samples.row_keys, here, there)
    return lo + n_left


@inlined
def _take_record(pool: Pool, link: int, n_rows: int) -> int:
    """Return the number of a node's record. It gets none if it is small, or the pool is empty."""
    if link == NO_RECORD:
        return NO_RECORD
    is_large = n_rows >= pool.least_rows
    n_free = pool.n_free + atomic_add(pool.balance, 0, np.int32(-1)) if is_large else 0
    number = pool.links[link] = pool.free[n_free - 1] if n_free > 0 else NO_RECORD
    if number != NO_RECORD:
        for side in range(2):
            pool.links[child_link(pool, number, side)] = NO_RECORD
    return integer(number)


@inlined
def _open_record(head: HostArray, node: NodeScratch, n_rows: int) -> None:
    head[N_VISITED] = 0
    head[STATE] = UNCHANGED
    head[N_ROWS] = n_rows
    for label in range(len(node.left)):
        head[TOTALS + label] = node.left[label]
    for cell in range(len(node.range)):
        head[RANGE_AT + cell] = node.range[cell]


@inlined
def _write_split(tree: _Tree, number: int, split: Split, left: int, left_size: int) -> None:
    tree.left[number] = left
    tree.feature[number] = split.feature
    tree.missing_right[number] = split.missing_right
    tree.threshold[number] = single_value(split.key)
    tree.left_sizes[number] = left_size
    for label in range(tree.counts.shape[1]):
        tree.counts[number, label] = 0


@helper
def _grow_tree(
    own: TreeSamples,
    stride: int,
    offset: int,
    root: _PendingNode,
    n_entries: int,
    n_features: int,
    max_depth: int,
    rule: SplitRule,
    recording: Recording | None,
    binned: BinnedScratch,
    scratch: _Scratch,
    tree: _Tree,
) -> int:
    """Fill in `tree`, and return its number of nodes.

    Its samples will be spread evenly over `n_entries` of the leaf index. Numba compiles the parts
    under ``recording is not None`` only for exact forests.
    """
    node = scratch.node
    paths = scratch.tuning.paths
    samples = laid_out(own, own.cells, stride, offset)
    n_samples = root.hi
    write_fields(scratch.stack[0], root)
    n_waiting = n_nodes = 1
    while n_waiting:
        n_waiting -= 1
        number, lo, hi, depth, seed_bits, link = _read_pending_node(scratch.stack[n_waiting])
        seed = unsigned(seed_bits)
        n = hi - lo

        # The node is a leaf unless it finds a split.
        tree.left[number] = tree.feature[number] = tree.left_sizes[number] = 0
        tree.missing_right[number] = False
        tree.threshold[number] = 0
        n_classes = open_node(samples, lo, hi, node, tree.counts[number], paths)
        is_binned = n > rule.most_sorted > 0
        record_number = left_link = NO_RECORD
        if recording is not None:
            record_number = _take_record(recording.pool, link, n)
            left_link = child_link(recording.pool, record_number, 0)
            if is_binned:
                _open_record(record_at(recording.records, record_number, binned).head, node, n)
        if not may_split(n_classes > 1, n, max_depth - depth, rule):
            continue

        split = not_small()  # which leaves the node to the plain search
        if recording is not None and is_binned:
            record = record_at(recording.records, record_number, binned)
            fill_record(samples, lo, n, n_features, seed, record, binned)
            split = best_binned_split(record, rule, binned)
        elif paths & SMALL_NODES and n_classes == 2:
            split = best_small_split(
                samples, lo, n, node.totals, scratch.small, n_features, rule, seed
            )
        if split.feature == NOT_SMALL:
            split = best_split(
                samples, lo, n, node, scratch.tuning, n_classes, n_features, rule, seed
            )
        if split.feature == NO_FEATURE or not gains_enough(split.score, node, n_classes, rule):
            continue

        middle = _partition(samples, tree.order, lo, hi, split, node, is_binned)
        left_size = middle * n_entries // n_samples - lo * n_entries // n_samples
        _write_split(tree, number, split, n_nodes, left_size)
        for side in range(2):
            child = _PendingNode(
                number=n_nodes,
                lo=middle if side else lo,
                hi=hi if side else middle,
                depth=depth + 1,
                seed=integer(child_seed(seed, side)),
                link=left_link if record_number == NO_RECORD else left_link + side,
            )
            write_fields(scratch.stack[n_waiting], child)
            n_waiting += 1
            n_nodes += 1
    return n_nodes


@compiled
def grow_trees(
    start: int,
    stop: int,
    X_encoded: HostArray,
    rows: HostArray,
    labels: HostArray,
    weights: HostArray,
    offsets: HostArray,
    sizes: HostArray,
    regression: bool,
    targets: HostArray,
    largest: int,
    seeds: HostArray,
    max_depths: HostArray,
    rule: SplitRule,
    recording: Recording | None,
    n_nodes: HostArray,
    order: HostArray,
    left: HostArray,
    feature: HostArray,
    missing_right: HostArray,
    threshold: HostArray,
    counts: HostArray,
    left_sizes: HostArray,
    paths: int,
) -> None:
    """Trees differ much in size, so a call takes any that no other thread has, large ones first."""
    if n_nodes.all():
        return
    n_trees = len(sizes)
    n_features = X_encoded.shape[1]
    room = largest + 1
    is_wide = n_features > _WIDE_RATIO * rule.max_features
    by_column = paths & COLUMN_COPY != 0 and column_copy.is_worthwhile(
        X_encoded, len(rows), n_trees, is_wide
    )
    cells = column_copy.transposed(X_encoded) if by_column else X_encoded.reshape(-1)
    row_stride = 1 if by_column else n_features
    feature_stride = len(X_encoded) if by_column else 1
    scratch = _Scratch(
        stack=np.empty((room, _N_FIELDS), np.int64),
        node=new_node_scratch(room, counts.shape[1]),
        tuning=new_tuning(paths, room, counts.shape[1]),
        small=new_small_scratch(),
    )
    binned: Any = None if recording is None else new_binned_scratch(recording.records, paths)
    own = new_samples(cells, room, n_features, rule, regression)

    for step in range(2 * n_trees):
        tree = step % n_trees
        is_first_pass = step < n_trees  # of two over the trees, which takes only the large ones
        is_left_for_later = is_first_pass and sizes[tree] * n_trees < _LARGE_RATIO * len(rows)
        # A thread claims a tree by giving it its first node.
        if is_left_for_later or atomic_max(n_nodes, tree, np.int32(1)):
            continue
        first = offsets[tree]
        n_samples = integer(sizes[tree])
        for sample in range(first, offsets[tree + 1]):
            order[sample] = sample
        for sample in range(n_samples):
            own.starts[sample] = integer(rows[first + sample]) * row_stride
            own.labels[sample] = labels[first + sample]
            own.weights[sample] = weights[first + sample]
        if regression:
            for sample in range(n_samples):
                own.targets[sample] = targets[first + sample]
        root_link = NO_RECORD
        if recording is not None:
            root_link = integer(recording.root_links[tree])
            if n_samples > rule.most_sorted:
                for sample in range(n_samples):
                    own.row_keys[sample] = recording.row_keys[rows[first + sample]]
        first_node = 2 * first
        outputs = _Tree(
            order[first:],
            left[first_node:],
            feature[first_node:],
            missing_right[first_node:],
            threshold[first_node:],
            counts[first_node:],
            left_sizes[first_node:],
        )
        n_nodes[tree] = _grow_tree(
            own,
            feature_stride,
            first,
            _PendingNode(
                number=0, lo=0, hi=n_samples, depth=0, seed=integer(seeds[tree]), link=root_link
            ),
            offsets[tree + 1] - first,
            n_features,
            max_depths[tree],
            rule,
            recording,
            binned,
            scratch,
            outputs,
        )
