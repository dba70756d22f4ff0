"""Choose a large node's split from histograms that can be kept and adjusted; see `records`.

The thresholds tried are the values of `STRATA` of the node's rows. A hash of the node's seed and a
row's key puts the row in a stratum and gives it a priority, and each stratum's highest is taken. So
the choice does not depend on the order of rows, and a given row has a small chance to affect it.
"""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.cpu.records import (
    EDGES,
    N_ROWS,
    N_VISITED,
    NO_RECORD,
    STRATA,
    TOTALS,
    Records,
    count_classes,
)
from mumi_gpu.kernels.cpu.samples import TreeSamples, is_known_constant, note_constant
from mumi_gpu.kernels.cpu.scoring import HIGHEST, Split, SplitRule, no_split, purity, shuffled, term
from mumi_gpu.kernels.cpu.tuned import edge_vectors, packed_bins
from mumi_gpu.kernels.cpu.tuned.paths import EDGE_VECTORS, PACKED_BINS

_ZERO = 1 << 31  # the key of zero
_SUBNORMALS = 1 << 23  # the keys between that and the nearest normal float
_ROWS_AHEAD = 12


class BinnedScratch(NamedTuple):
    record: Records  # for a node that keeps none
    starts: HostArray  # of each stratum's row
    keys: HostArray  # of those rows, for one feature
    ranked: HostArray  # those keys, each at the number of keys below it
    copies: HostArray  # how many keys have each of those ranks
    left: HostArray  # each class's weight on the left of a cut
    paths: int
    packed: packed_bins.PackedScratch


@compiled
def new_binned_scratch(records: Records, paths: int) -> BinnedScratch:
    record = Records(
        head=np.empty(records.head.shape[1]),
        features=np.empty(records.features.shape[1], np.int32),
        edges=np.empty(records.edges.shape[1], np.uint32),
        bins=np.empty(records.bins.shape[1]),
    )
    return BinnedScratch(
        record=record,
        starts=np.empty(STRATA, np.int64),
        keys=np.empty(EDGES, np.uint32),
        ranked=np.empty(EDGES, np.uint32),
        copies=np.empty(EDGES, np.uint32),
        left=np.empty(len(record.head) - TOTALS),
        paths=paths,
        packed=packed_bins.new_packed_scratch(),
    )


@inlined
def record_at(records: Records, number: int, scratch: BinnedScratch) -> Records:
    """Return the record with this number, or the scratch's own for `NO_RECORD`."""
    if number == NO_RECORD:
        return scratch.record
    head, features, edges, bins = records
    return Records(head[number], features[number], edges[number], bins[number])


@inlined
def rank_row(seed: int, row_key: int) -> tuple[int, float]:
    """Return a row's stratum, and its priority, which is positive."""
    bits = row_key * (seed | unsigned(1))  # both are already well mixed
    stratum = integer(bits & unsigned(0x7FF)) * STRATA >> 11
    return stratum, float(integer(bits >> unsigned(11)) + 1)


@inlined
def _count_below(edges: HostArray, first: int, key: int, paths: int) -> int:
    """Count those below `key` among the `EDGES` from `first`."""
    if paths & EDGE_VECTORS:
        return edge_vectors.count_below(edges, first, key)
    n_below = 0
    for edge in range(EDGES):
        n_below += edges[unsigned(first + edge)] < key
    return n_below


@inlined
def bin_of(record: Records, column: int, key: int, paths: int) -> int:
    """Return where the bin of a key begins."""
    n_below = _count_below(record.edges, column * EDGES, key, paths)
    return unsigned((column * EDGES + n_below) * (count_classes(record) + 1))


@inlined
def _open_column(
    samples: TreeSamples, record: Records, column: int, feature: int, scratch: BinnedScratch
) -> None:
    """Give a column to a feature: take its edges from the strata's rows, and empty its bins."""
    keys = scratch.keys
    copies = scratch.copies
    cells = samples.cells[unsigned(feature * samples.stride) :]
    edges = record.edges[column * EDGES :]
    for lane in range(EDGES):
        is_taken = lane < STRATA and record.head[lane] > 0
        keys[lane] = cells[unsigned(scratch.starts[lane])] if is_taken else MISSING
        copies[lane] = 0
        edges[lane] = HIGHEST - 1
    for lane in range(EDGES):
        rank = unsigned(_count_below(keys, 0, keys[lane], scratch.paths))
        scratch.ranked[rank] = keys[lane]
        copies[rank] += 1

    edges[0] = MISSING
    n_edges = 1
    rank = integer(copies[0])
    while rank < EDGES:
        key = scratch.ranked[rank]
        # A common value is also parted from those below it, which no stratum's row may have.
        # Other libraries may read a subnormal threshold as zero.
        below = key - (_SUBNORMALS if key == _ZERO else 1)
        if copies[rank] > 1 and below > edges[n_edges - 1]:
            edges[n_edges] = below
            n_edges += 1
        edges[n_edges] = key
        n_edges += 1
        rank += copies[rank]

    record.features[column] = feature
    n_cells = len(record.bins) // len(record.features)
    bins = record.bins[column * n_cells :]
    for cell in range(n_cells):
        bins[cell] = 0


@helper
def _fill_columns(
    samples: TreeSamples, lo: int, n: int, record: Records, n_columns: int, scratch: BinnedScratch
) -> None:
    """Count the `n` samples from `lo` into the bins of the first columns."""
    bins = record.bins
    n_classes = unsigned(count_classes(record))
    for first in range(lo, lo + n, packed_bins.CHUNK):
        size = min(packed_bins.CHUNK, lo + n - first)
        if scratch.paths & PACKED_BINS and packed_bins.count_samples(
            samples, first, size, record, n_columns, scratch.packed
        ):
            continue
        for sample in range(first, first + size):
            start = samples.starts[unsigned(sample)]
            ahead = samples.starts[unsigned(min(sample + _ROWS_AHEAD, lo + n - 1))]
            label = unsigned(samples.labels[unsigned(sample)])
            weight = np.float64(samples.weights[unsigned(sample)])
            for column in range(n_columns):
                offset = record.features[column] * samples.stride
                prefetch(samples.cells, ahead + offset)
                cell = bin_of(
                    record, column, samples.cells[unsigned(start + offset)], scratch.paths
                )
                if samples.regression:
                    bins[cell] += samples.firsts[unsigned(sample)]
                    bins[cell + unsigned(1)] += weight - samples.firsts[unsigned(sample)]
                else:
                    bins[cell + label] += weight
                bins[cell + n_classes] += 1


@inlined
def any_varies(record: Records, n_columns: int) -> bool:
    """Say whether any of the first columns has its rows in more than one bin."""
    width = count_classes(record) + 1
    n_rows = record.head[N_ROWS]
    for cell in range(width - 1, n_columns * EDGES * width, width):
        if 0 < record.bins[unsigned(cell)] < n_rows:
            return True
    return False


@helper
def fill_record(
    samples: TreeSamples,
    lo: int,
    n: int,
    n_features: int,
    seed: int,
    record: Records,
    scratch: BinnedScratch,
) -> None:
    """Fill in the columns of a record that has its totals."""
    head = record.head
    n_visited = len(record.features)
    for stratum in range(STRATA):
        head[stratum] = 0
    for sample in range(lo, lo + n):
        stratum, priority = rank_row(seed, samples.row_keys[unsigned(sample)])
        if priority > head[unsigned(stratum)]:
            head[unsigned(stratum)] = priority
            scratch.starts[unsigned(stratum)] = samples.starts[unsigned(sample)]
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
    record: Records, n_classes: int, min_leaf: int, entropy: bool, left: HostArray
) -> Split:
    totals = record.head[TOTALS:]
    n_rows = record.head[N_ROWS]
    width = n_classes + 1
    best = no_split()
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
                if size > n_rows - min_leaf:
                    break
                if not own[n_classes]:
                    continue
                lefts = rights = n_left = total = 0.0
                for label in range(n_classes):
                    weight = left[label] = left[label] + own[label]
                    lefts += term(weight, entropy)
                    rights += term(totals[label] - weight, entropy)
                    n_left += weight
                    total += totals[label]
                score = purity(lefts, rights, n_left, total - n_left, entropy)
                if (score > best.score) & (size >= min_leaf):
                    key = integer(record.edges[column * EDGES + edge])
                    missing_right = side == 0 if n_missing else 2 * size <= n_rows
                    best = Split(score, integer(record.features[column]), key, missing_right)
    return best


@helper
def best_binned_split(record: Records, rule: SplitRule, scratch: BinnedScratch) -> Split:
    """Return the best split at any edge of a record whose columns are filled in."""
    n_classes = count_classes(record)
    if n_classes == 2 and not rule.entropy:  # constants let the compiler unroll the loops
        return _scan_bins(record, 2, rule.min_leaf, False, scratch.left)
    return _scan_bins(record, n_classes, rule.min_leaf, rule.entropy, scratch.left)
