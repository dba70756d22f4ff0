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
from mumi_gpu._forest.trees import offsets_of
from mumi_gpu.kernels import Array, Cpu, Device
from mumi_gpu.kernels.cpu.common import MISSING, decode
from mumi_gpu.kernels.rows import encode_rows
from mumi_gpu.kernels.subtrees import Closeness, CloseSplits

_CHANCE_OF_A_MISS = 1e-4
# Rows that are not on the device are fetched in growing samples, since a few settle most splits.
_FIRST_SAMPLE = 32
_SAMPLE_GROWTH = 16
_MOST_ENTRIES = 1 << 22  # that are read at once, unless one split has more


class Moves(NamedTuple):
    slots: Array  # of splits
    thresholds: Array  # their new keys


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
    store: RowStore, index: LeafIndex, close: CloseSplits, closeness: Closeness, may_move: bool
) -> tuple[Moves | None, Subtrees]:
    """Return how close splits get thresholds that the remaining rows explain: moved or regrown.

    Unless the index has the trainer's draws, a threshold may not move: a row that the index lacks
    could change sides, and leave its count behind. The split is then regrown.
    """
    moved: dict[int, Array] = {}
    regrown = []
    for split, keys in _truly_close(store, index, close, closeness):
        threshold = np.array(split.thresholds).astype(keys.dtype)
        midpoints = _midpoints_around(keys, threshold, closeness.n_between)
        if threshold in midpoints or np.isinf(decode(threshold[None])[0]):
            continue
        if may_move and len(midpoints):
            moved[int(split.slots)] = midpoints[0]
        else:
            regrown.append(split[:4])
    moves = Moves(np.array(list(moved)), np.array(list(moved.values()))) if moved else None
    return moves, Subtrees(*np.array(regrown, np.int64).reshape(-1, 4).T)


def _midpoints_around(keys: Array, threshold: Array, n_nearest: int) -> Array:
    """Return the thresholds between the nearest keys on either side, the very nearest first."""
    below = ~_smallest(~keys[(keys <= threshold) & (keys != MISSING)], n_nearest)
    above = _smallest(keys[keys > threshold], n_nearest)
    lower, upper = decode(below)[:, None], decode(above)
    exact = lower.astype(np.float64) / 2 + upper.astype(np.float64) / 2
    # They are rounded down, as a reader of scikit-learn's trees rounds them.
    rounded = exact.astype(lower.dtype)
    rounded = np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded)
    rounded = np.where(rounded < upper, rounded, lower)
    return encode_rows(Cpu(1), rounded.reshape(1, -1), keys.itemsize == 8)[0]


def _smallest(keys: Array, n_keys: int) -> Array:
    return np.sort(np.partition(keys, n_keys)[:n_keys] if len(keys) > n_keys else keys)


def _truly_close(
    store: RowStore, index: LeafIndex, close: CloseSplits, closeness: Closeness
) -> Iterator[tuple[CloseSplits, Array]]:
    """Yield each split that all of its rows leave close, with their keys in its feature."""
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
            offsets = owners.searchsorted(np.arange(len(batch.slots) + 1))
            for place in np.flatnonzero(is_close[some] & is_whole[some]):
                yield batch.some(place), keys[offsets[place] : offsets[place + 1]]
        close = close.some(is_close & ~is_whole)
        n_sampled *= _SAMPLE_GROWTH


def _have_few_between(
    close: CloseSplits, keys: Array, owners: Array, closeness: Closeness
) -> Array:
    own = close.keys.astype(keys.dtype)[owners]
    thresholds = close.thresholds.astype(keys.dtype)[owners]
    is_between = np.where(
        own <= thresholds, (own <= keys) & (keys <= thresholds), (thresholds < keys) & (keys <= own)
    )
    n_between = np.bincount(owners[is_between], minlength=len(close.slots))
    n_equal = np.bincount(owners[keys == own], minlength=len(close.slots))
    return (n_between < closeness.n_between) & (n_equal == 0)


def _batches(sizes: Array) -> Iterator[slice]:
    groups = offsets_of(sizes, np)[:-1] // _MOST_ENTRIES
    ends = [*np.flatnonzero(np.diff(groups, prepend=-1)).tolist(), len(sizes)]
    return map(slice, ends[:-1], ends[1:])


def _keys_of(store: RowStore, rows: Array, features: Array) -> Array:
    """Return one key of each row, on the host."""
    step = store.source.most_fetched()
    parts = [slice(first, first + step) for first in range(0, max(len(rows), 1), step)]
    tasks = (
        (store.device.to_device(rows[part]), partial(_pick_keys, features[part])) for part in parts
    )
    return np.concatenate(list(store.map_rows(tasks)))


def _pick_keys(features: Array, device: Device, table: Encoded, rows: Array) -> Array:
    cells = rows.astype(np.int64) * table.compared.shape[1] + device.to_device(features)
    return device.to_host(table.compared.take(cells))
