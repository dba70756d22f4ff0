"""scikit-learn puts a threshold halfway between the nearest training values on either side.

Whoever knows one of the two can work out the other. So a split that stays must not keep a
threshold that a removed row defined. A learned row that lands nearer than those two is dealt with
in the same way, since it would hide from a later request which rows define the threshold.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex, Subtrees
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import offsets_of
from mumi_gpu.kernels import Cpu, Device, DeviceArray, HostArray
from mumi_gpu.kernels.core.keys import MISSING, decode
from mumi_gpu.kernels.gaps import Gap, narrow_gap
from mumi_gpu.kernels.rows import encode_rows
from mumi_gpu.kernels.subtrees import Closeness, CloseSplits

_CHANCE_OF_A_MISS = 1e-4
# Rows that are not on the device are fetched in growing samples, since a few settle most splits.
_FIRST_SAMPLE = 32
_SAMPLE_GROWTH = 16
_MOST_ENTRIES = 1 << 22  # that are read at once, unless one split has more
# Regrowing one entry takes about as long as a pass over this many values of the table.
_CELLS_PER_ENTRY = 8192
_LEAST_SEARCHED = 1024


class Moves(NamedTuple):
    """Splits, with the keys of their thresholds before and after."""

    slots: HostArray
    old: HostArray
    new: HostArray


def rows_between_for(rate: float) -> int:
    """Return how many indexed rows must lie between a row and a threshold that it did not define.

    This is for an index whose draws are not the trainer's. It then has out-of-bag rows, which may
    lie anywhere. `rate` is a tree's draws for each row.
    """
    out_of_bag = math.exp(-rate)
    # The chance that the next row towards the threshold is an indexed one that was out-of-bag.
    chance = max(out_of_bag / (2 + out_of_bag), _CHANCE_OF_A_MISS)
    return math.ceil(math.log(_CHANCE_OF_A_MISS) / math.log(chance))


def mend(
    forest: Forest,
    store: RowStore,
    index: LeafIndex,
    close: CloseSplits,
    closeness: Closeness,
    has_trainers_draws: bool,
) -> tuple[Moves | None, Subtrees]:
    """Return how close splits get thresholds that the remaining rows explain: moved or regrown."""
    if not close.is_settled.all():
        close = _settled(store, index, close, closeness)
    key_type = np.uint64 if forest.double else np.uint32
    close = close.some(np.unique(close.slots, return_index=True)[1])
    old = close.thresholds.astype(key_type)
    new = _midpoints(close, key_type)
    # An infinite threshold parts missing values from the others, and no value defines it.
    is_unexplained = (new != old) & np.isfinite(decode(old))
    may_move = is_unexplained & (new != MISSING)
    if not has_trainers_draws:
        # A row that the index lacks could change sides, and leave its count behind. Only a pass
        # over the table finds such rows, and for a small split it is quicker to regrow.
        n_cells = math.prod(store.source.shape)
        may_move &= close.stops - close.starts > max(_LEAST_SEARCHED, n_cells / _CELLS_PER_ENTRY)
        if may_move.any():
            searched = _among_all_rows(forest, store, close.some(may_move))
            new[may_move] = _midpoints(searched, key_type)
    moves = Moves(close.slots[may_move], old[may_move], new[may_move]) if may_move.any() else None
    return moves, Subtrees(*close[:4]).some(is_unexplained & ~may_move)


def _midpoints(close: CloseSplits, key_type: type) -> HostArray:
    """Return the keys halfway between the nearest keys, or `MISSING` where one side has none."""
    lower = decode(close.below.astype(key_type))
    upper = decode(close.above.astype(key_type))
    exact = lower.astype(np.float64) / 2 + upper.astype(np.float64) / 2
    # They are rounded down, as a reader of scikit-learn's trees rounds them.
    rounded = exact.astype(lower.dtype)
    rounded = np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded)
    rounded = np.where(rounded == upper, lower, rounded)
    return encode_rows(Cpu(1), rounded[None], key_type is np.uint64)[0]


def _among_all_rows(forest: Forest, store: RowStore, close: CloseSplits) -> CloseSplits:
    """Replace the nearest keys in the index with the nearest of all remaining rows."""
    trees = forest.offsets.searchsorted(close.slots, "right") - 1
    reaches = np.empty((len(trees), 2), np.uint64)
    for place, tree in enumerate(trees):
        split = close.some(place)
        root, end = forest.offsets[tree : tree + 2]
        fields = split.depths, split.features, split.thresholds, split.below, split.above
        gap = Gap(int(split.slots - root), *map(int, fields))
        task = partial(_narrow_gap, forest.slots.nodes[root:end], forest.shift, gap)
        reaches[place] = np.max(store.source.map_blocks(task, store.labels), axis=0)
    from_below, from_above = reaches.view(np.int64).T
    return close._replace(below=close.below + from_below, above=close.above - from_above)


def _narrow_gap(
    nodes: DeviceArray, shift: int, gap: Gap, device: Device, rows: Encoded, labels: DeviceArray
) -> HostArray:
    nodes, labels = map(device.to_device, (nodes, labels))
    return narrow_gap(device, nodes, shift, rows.compared, labels, gap)


def _settled(
    store: RowStore, index: LeafIndex, close: CloseSplits, closeness: Closeness
) -> CloseSplits:
    """Finish on the host what the device left undone, and drop the splits that are not close."""
    settled = [close.some(close.is_settled > 0)]
    close = close.some(close.is_settled == 0)
    is_resident = len(store.source.resident_keys()) > 0
    n_sampled = int(index.offsets[-1]) if is_resident else _FIRST_SAMPLE
    while len(close.slots):
        sizes = np.minimum(close.stops - close.starts, n_sampled)
        starts = np.clip(close.leaf_starts - sizes // 2, close.starts, close.stops - sizes)
        is_whole = sizes == close.stops - close.starts
        is_close = np.empty(len(sizes), bool)
        for some in _batches(sizes):
            batch = close.some(some)
            rows, owners = index.remaining_rows(store, starts[some], sizes[some])
            keys = _keys_of(store, rows, batch.features[owners])
            is_older = rows < closeness.n_older
            is_close[some] = _have_few_between(batch, keys[is_older], owners[is_older], closeness)
            settled.append(_with_nearest(batch, keys, owners).some(is_close[some] & is_whole[some]))
        close = close.some(is_close & ~is_whole)
        n_sampled *= _SAMPLE_GROWTH
    return CloseSplits(*map(np.concatenate, zip(*settled, strict=True)))


def _with_nearest(close: CloseSplits, keys: HostArray, owners: HostArray) -> CloseSplits:
    goes_left = keys <= close.thresholds.astype(keys.dtype)[owners]
    # Negation reverses the order of keys, and keeps MISSING.
    below, negated_above = np.full((2, len(close.slots)), MISSING, keys.dtype)
    np.maximum.at(below, owners[goes_left], keys[goes_left])
    np.maximum.at(negated_above, owners[~goes_left], -keys[~goes_left])
    return close._replace(below=below.astype(np.int64), above=(-negated_above).astype(np.int64))


def _have_few_between(
    close: CloseSplits, keys: HostArray, owners: HostArray, closeness: Closeness
) -> HostArray:
    own = close.keys.astype(keys.dtype)[owners]
    thresholds = close.thresholds.astype(keys.dtype)[owners]
    is_between = np.where(
        own <= thresholds, (own <= keys) & (keys <= thresholds), (thresholds < keys) & (keys <= own)
    )
    n_between = np.bincount(owners[is_between], minlength=len(close.slots))
    n_equal = np.bincount(owners[keys == own], minlength=len(close.slots))
    return (n_between < closeness.n_between) & (n_equal == 0)


def _batches(sizes: HostArray) -> Iterator[slice]:
    groups = offsets_of(sizes, np)[:-1] // _MOST_ENTRIES
    ends = [*np.flatnonzero(np.diff(groups, prepend=-1)).tolist(), len(sizes)]
    return map(slice, ends[:-1], ends[1:])


def _keys_of(store: RowStore, rows: HostArray, features: HostArray) -> HostArray:
    """Return one key of each row, on the host."""
    step = store.source.most_fetched()
    parts = [slice(first, first + step) for first in range(0, max(len(rows), 1), step)]
    tasks = (
        (store.device.to_device(rows[part]), partial(_pick_keys, features[part])) for part in parts
    )
    return np.concatenate(list(store.map_rows(tasks)))


def _pick_keys(features: HostArray, device: Device, table: Encoded, rows: DeviceArray) -> HostArray:
    cells = rows.astype(np.int64) * table.compared.shape[1] + device.to_device(features)
    return device.to_host(table.compared.take(cells))
