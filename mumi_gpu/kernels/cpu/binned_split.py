"""Choose a large node's split from histograms that can be kept and adjusted.

The thresholds tried are the values of `STRATA` of the node's rows. A hash of the node's seed and a
row's key puts the row in a stratum and gives it a priority, and each stratum's highest is taken. So
the choice does not depend on the order of rows, and a given row has a small chance to affect it.

A *record* has what the choice was made from. Its *columns* are the features tried. Each has `EDGES`
sorted edges, from `MISSING` to the highest key, and a row falls in the bin numbered by the edges
below its key. A bin has each class's weight and then the number of rows, as do the node's totals.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.cpu.split import (
    HIGHEST,
    Samples,
    SplitRule,
    is_known_constant,
    note_constant,
    purity,
    shuffled,
    term,
)
from mumi_gpu.kernels.cpu.targets import RANGE
from mumi_gpu.kernels.cpu.tuned.edge_vectors import EDGES, add_up_to_edges, edges_below
from mumi_gpu.kernels.cpu.tuned.small_nodes import pack, unpack

STRATA = EDGES - 2
# A record's head has each stratum's priority, and then these. No feature is visited in a record
# whose columns are not filled in.
N_VISITED, STATE, RANGE_AT, TOTALS = STRATA, STRATA + 1, STRATA + 2, STRATA + 2 + RANGE
UNCHANGED, ADJUSTED, STALE = 0, 1, 2
NO_RECORD = -1
_CHUNK = 1000  # rows whose sums usually fit in a word
_ZERO = 1 << 31
_SUBNORMALS = 1 << 23


class Records(NamedTuple):
    """One record, or an array of them."""

    head: Array
    features: Array
    edges: Array
    bins: Array


class Pool(NamedTuple):
    """Which node has which record. A link leads to the record of a root, or of a record's child."""

    links: Array  # the trees' roots, and then two for each record
    n_trees: int
    free: Array  # a stack of unused records
    n_free: int  # on that stack, when the host last looked
    balance: Array  # (1,) those released since, less those asked for, even if none was left
    least_rows: int  # a smaller node gets no record


class Scratch(NamedTuple):
    record: Records  # for a node that has none
    starts: Array  # of each stratum's row
    keys: Array  # (3, EDGES)
    packed: Array
    left: Array


@compiled
def new_binned_scratch(records: Records) -> Scratch:
    record = Records(
        np.empty(records.head.shape[1]),
        np.empty(records.features.shape[1], np.int32),
        np.empty(records.edges.shape[1], np.uint32),
        np.empty(records.bins.shape[1]),
    )
    keys = np.empty((3, EDGES), np.uint32)
    return Scratch(
        record,
        np.empty(STRATA, np.int64),
        keys,
        np.empty(_CHUNK + EDGES, np.uint32),
        np.empty(len(record.head)),
    )


@inlined
def record_at(records: Records, number: int, scratch: Scratch) -> Records:
    if number == NO_RECORD:
        return scratch.record
    head, features, edges, bins = records
    return Records(head[number], features[number], edges[number], bins[number])


@inlined
def child_link(pool: Pool, record: int, side: int) -> int:
    return NO_RECORD if record == NO_RECORD else pool.n_trees + 2 * record + side


@inlined
def rank_row(seed: Any, row_key: Any) -> tuple[int, float]:
    """Return a row's stratum, and its priority, which is positive."""
    bits = row_key * (seed | unsigned(1))  # both are already well mixed
    return integer(bits & unsigned(0x7FF)) * STRATA >> 11, float(integer(bits >> unsigned(11)) + 1)


@inlined
def bin_of(record: Records, column: int, key: Any) -> Any:
    """Return where the bin of a key begins."""
    width = len(record.head) - TOTALS
    return unsigned((column * EDGES + edges_below(record.edges, column * EDGES, key)) * width)


@inlined
def _open_column(
    samples: Samples, record: Records, column: int, feature: int, scratch: Scratch
) -> None:
    keys, ranked, copies = scratch.keys[0], scratch.keys[1], scratch.keys[2]
    cells, edges = (
        samples.cells[unsigned(feature * samples.stride) :],
        record.edges[column * EDGES :],
    )
    for lane in range(EDGES):
        is_taken = lane < STRATA and record.head[lane] > 0
        keys[lane] = cells[unsigned(scratch.starts[lane])] if is_taken else MISSING
        copies[lane], edges[lane] = 0, HIGHEST - 1
    for lane in range(EDGES):
        rank = unsigned(edges_below(keys, 0, keys[lane]))
        ranked[rank] = keys[lane]
        copies[rank] += 1
    edges[0], n_edges, rank = MISSING, 1, integer(copies[0])
    while rank < EDGES:
        key = ranked[rank]
        # A common value is also parted from those below it, which no stratum's row may have.
        # Other libraries may read a subnormal threshold as zero.
        below = key - (_SUBNORMALS if key == _ZERO else 1)
        if copies[rank] > 1 and below > edges[n_edges - 1]:
            edges[n_edges], n_edges = below, n_edges + 1
        edges[n_edges], n_edges, rank = key, n_edges + 1, rank + copies[rank]
    record.features[column], size = feature, len(record.bins) // len(record.features)
    bins = record.bins[column * size :]
    for cell in range(size):
        bins[cell] = 0


@inlined
def _add_packed(
    samples: Samples, lo: int, n: int, record: Records, column: int, scratch: Scratch
) -> None:
    cells, sums = (
        samples.cells[unsigned(record.features[column] * samples.stride) :],
        scratch.keys[0],
    )
    edges, bins = (
        record.edges[unsigned(column * EDGES) :],
        record.bins[unsigned(column * EDGES * 3) :],
    )
    starts, firsts, regression = (
        samples.starts[unsigned(lo) :],
        scratch.left,
        samples.regression,
    )
    following = record.features[min(column + 1, len(record.features) - 1)]
    ahead = (following - record.features[column]) * samples.stride
    if regression:
        add_up_to_edges(
            edges,
            cells,
            starts,
            n,
            ahead,
            scratch.packed,
            sums,
            samples.firsts[unsigned(lo) :],
            firsts,
        )
    else:
        add_up_to_edges(edges, cells, starts, n, ahead, scratch.packed, sums, None, None)
    before, first_before = 0, 0.0
    for edge in range(EDGES):
        first, second, size = unpack(integer(sums[edge]) - before)
        if regression:  # every label is 0
            part, first_before = firsts[edge] - first_before, firsts[edge]
            first, second = part, first - part
        bins[unsigned(3 * edge)] += first
        bins[unsigned(3 * edge + 1)] += second
        bins[unsigned(3 * edge + 2)] += size
        before = integer(sums[edge])
        if before == sums[EDGES - 1]:
            break


@helper
def _fill_columns(
    samples: Samples, lo: int, n: int, record: Records, n_columns: int, scratch: Scratch
) -> None:
    bins, n_classes = record.bins, unsigned(len(record.head) - TOTALS - 1)
    for first in range(lo, lo + n, _CHUNK):
        size = min(_CHUNK, lo + n - first)
        if n_classes == 2 and pack(samples, first, size, 0, scratch.packed)[0] >= 0:
            for column in range(n_columns):
                _add_packed(samples, first, size, record, column, scratch)
            continue
        for sample in range(first, first + size):
            start, ahead = (
                samples.starts[unsigned(sample)],
                samples.starts[unsigned(min(sample + 12, lo + n - 1))],
            )
            label, weight = (
                unsigned(samples.labels[unsigned(sample)]),
                np.float64(samples.weights[unsigned(sample)]),
            )
            for column in range(n_columns):
                offset = record.features[column] * samples.stride
                prefetch(samples.cells, ahead + offset)
                cell = bin_of(record, column, samples.cells[unsigned(start + offset)])
                if samples.regression:
                    bins[cell] += samples.firsts[unsigned(sample)]
                    bins[cell + unsigned(1)] += weight - samples.firsts[unsigned(sample)]
                else:
                    bins[cell + label] += weight
                bins[cell + n_classes] += 1


@inlined
def any_varies(record: Records, n_columns: int) -> bool:
    width, n = len(record.head) - TOTALS, record.head[-1]
    for cell in range(width - 1, n_columns * EDGES * width, width):
        if 0 < record.bins[unsigned(cell)] < n:
            return True
    return False


@helper
def fill_record(
    samples: Samples, lo: int, n: int, n_features: int, seed: Any, record: Records, scratch: Scratch
) -> None:
    """Fill in the columns of a record that has its totals."""
    head, n_visited = record.head, len(record.features)
    for stratum in range(STRATA):
        head[stratum] = 0
    for sample in range(lo, lo + n):
        stratum, priority = rank_row(seed, samples.keys[unsigned(sample)])
        if priority > head[unsigned(stratum)]:
            head[unsigned(stratum)], scratch.starts[unsigned(stratum)] = (
                priority,
                samples.starts[unsigned(sample)],
            )
    for column in range(n_visited):
        _open_column(samples, record, column, shuffled(seed, column, n_features), scratch)
    _fill_columns(samples, lo, n, record, n_visited, scratch)
    # As in scikit-learn, the search goes on until some feature varies. It takes the first column.
    varies = any_varies(record, n_visited)
    while not varies and n_visited < n_features:
        feature = shuffled(seed, n_visited, n_features)
        n_visited += 1
        if not is_known_constant(samples, feature, lo, n):
            _open_column(samples, record, 0, feature, scratch)
            _fill_columns(samples, lo, n, record, 1, scratch)
            varies = any_varies(record, 1)
            if not varies:
                note_constant(samples, feature, lo, n)
    head[N_VISITED] = n_visited


@inlined
def _scan_bins(
    record: Records, n_classes: int, min_leaf: int, entropy: bool, left: Array
) -> tuple[float, int, int, bool]:
    best, best_feature, best_key, best_right = -np.inf, -1, 0, False
    totals, width, n = record.head[TOTALS:], n_classes + 1, record.head[-1]
    for column in range(len(record.features)):
        bins = record.bins[unsigned(column * EDGES * width) :]
        n_missing = bins[n_classes]
        for side in range(2 if n_missing else 1):  # missing values go right, and then left
            size = n_missing * side
            for label in range(n_classes):
                left[label] = bins[label] * side
            for edge in range(1, EDGES):
                own = bins[unsigned(edge * width) :]
                size += own[n_classes]
                if size > n - min_leaf:
                    break
                if not own[n_classes]:
                    continue
                lefts = rights = n_left = total = 0.0
                for label in range(n_classes):
                    weight = left[label] = left[label] + own[label]
                    lefts += term(weight, entropy)
                    rights += term(totals[label] - weight, entropy)
                    n_left, total = n_left + weight, total + totals[label]
                score = purity(lefts, rights, n_left, total - n_left, entropy)
                if (score > best) & (size >= min_leaf):
                    best, best_feature = score, integer(record.features[column])
                    best_key = integer(record.edges[column * EDGES + edge])
                    best_right = side == 0 if n_missing else 2 * size <= n
    return best, best_feature, best_key, best_right


@helper
def best_binned_split(
    record: Records, rule: SplitRule, scratch: Scratch
) -> tuple[float, int, int, bool]:
    """Return what `best_split` does."""
    n_classes = len(record.head) - TOTALS - 1
    if n_classes == 2 and not rule.entropy:  # so that its loops are unrolled
        return _scan_bins(record, 2, rule.min_leaf, False, scratch.left)
    return _scan_bins(record, n_classes, rule.min_leaf, rule.entropy, scratch.left)
