"""Choose the subtree that must be regrown for a row to leave a tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.task import Task
from mumi_gpu.kernels.cpu import subtrees as cpu
from mumi_gpu.kernels.cpu.subtrees import (
    DRAWN,
    NOT_DRAWN,
    Closeness,
    Reach,
    Stored,
)
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.leaf_index import Entries, Subtrees
from mumi_gpu.kernels.walk import Walkable

__all__ = ["CloseSplits", "Closeness", "Leaving", "Reach", "Stored", "choose_subtrees"]

_UNSURE = 2  # whether the tree drew the row, because its leaf is too large for one block to search
_USUAL_CLOSE = 4  # splits on one row's path in one tree


class Leaving(NamedTuple):
    X_encoded: DeviceArray
    labels: DeviceArray
    numbers: DeviceArray  # if not empty, a tree without an entry for the row is passed over
    weights: DeviceArray  # what each row is expected to have added to its leaf
    targets: DeviceArray  # empty unless for regression


class CloseSplits(NamedTuple):
    """Splits whose thresholds a row may have defined, on the host. See `Closeness`."""

    slots: HostArray
    depths: HostArray
    starts: HostArray  # the split's range of entries
    stops: HostArray
    leaf_starts: HostArray  # where the range of the row's leaf starts
    features: HostArray
    keys: HostArray  # the row's; this and the next three are the bits of unsigned keys
    thresholds: HostArray
    below: HostArray  # the nearest keys of the split's remaining entries, or `MISSING`
    above: HostArray
    # If not, the device has not looked at all entries. It then found no nearest keys, and the split
    # may not be close at all.
    is_settled: HostArray

    def some(self, chosen: HostArray | slice | int) -> "CloseSplits":
        return CloseSplits(*(field[chosen] for field in self))


class _Choices(NamedTuple):
    """The kernel's choice for each tree and row, on the host."""

    slots: HostArray
    depths: HostArray
    starts: HostArray  # the subtree's range of entries
    stops: HostArray
    drawn: HostArray  # `DRAWN`, `NOT_DRAWN` or `_UNSURE`
    n_close: HostArray  # the close splits above it, whether or not they all had room in its list
    stay_leaves: HostArray

    @classmethod
    def columns_of(cls, chosen: HostArray) -> "_Choices":
        return cls(*chosen.reshape(-1, len(cls._fields)).T)


def _listed(n_close: HostArray, most_close: int) -> HostArray:
    """Say which places in the lists of close splits are in use."""
    return np.arange(most_close) < n_close[..., None]


def _blank_results(
    device: Device, shape: tuple[int, int], most_close: int
) -> dict[str, DeviceArray]:
    """The two lie side by side, so that one copy fetches both."""
    n_cells = shape[0] * shape[1]
    n_chosen = n_cells * len(_Choices._fields)
    both = device.xp.empty(n_chosen + n_cells * most_close * len(CloseSplits._fields), np.int64)
    return {
        "chosen": both[:n_chosen].reshape(*shape, -1),
        "close": both[n_chosen:].reshape(*shape, most_close, -1),
    }


def _fetch(gpu: Device, chosen: DeviceArray, close: DeviceArray) -> Sequence[HostArray]:
    """Most lists of close splits are empty. Leaving them out takes a wait, which one row saves."""
    _, n_rows, most_close, n_fields = close.shape
    if n_rows == 1:
        return gpu.fetch(chosen, close)
    choices = gpu.to_host(chosen)
    on_host = np.empty(close.shape, np.int64)
    if len(places := np.flatnonzero(_listed(_Choices.columns_of(choices).n_close, most_close))):
        listed = close.reshape(-1, n_fields).take(gpu.to_device(places), axis=0)
        on_host.reshape(-1, n_fields)[places] = gpu.to_host(listed)
    return choices, on_host


def _launch(call: GpuCall) -> tuple[HostArray, HostArray]:
    gpu = call.gpu
    n_classes = call.args.counts.shape[1]
    call.set(tile_size=tiling.tile_size(), block_limit=tiling.SORTED_TILES * tiling.tile_size())
    # Its room has two lists of `most_leaves` slots, of half a word each.
    room = call.args.reach.most_leaves
    tiling.launch_blocks(call, None, call.n_threads, tiling.WARP, n_classes, room)
    chosen, close = _fetch(gpu, call.args.chosen, call.args.close)
    choices = _Choices.columns_of(chosen)
    if len(unsure := np.flatnonzero(choices.drawn == _UNSURE)):
        first_tiles = tiling.first_tiles(choices.stops[unsure] - choices.starts[unsure])
        on_card = gpu.upload(unsure, first_tiles)
        is_found = gpu.counters(len(unsure), np.int32)
        call.set(unsure=on_card[0], first_tiles=on_card[1], is_found=is_found)
        tiling.launch_blocks(call, "find_entries", first_tiles[-1], tiling.THREADS, n_classes)
        choices.drawn[unsure] = np.where(gpu.to_host(is_found), DRAWN, NOT_DRAWN)
    return chosen, close


CHOOSE_SUBTREES = Kernel(
    cpu.choose_subtrees,
    launch=_launch,
    results=("chosen", "close"),
    nodes="const Node[]",
    counts="const Count[_, n_classes]",
    parents="const int[]",
    left_sizes="const int[]",
    regression="bool",
    shift="int",
    roots="const int[n_trees]",
    offsets="const i64[]",
    entries="const u32[]",
    row_bits="int",
    stored=Struct(
        "Stored",
        labels="const int[n_rows]",
        draw_weights="const float[n_rows]",
        X_encoded="const Key[]",
    ),
    X_encoded="const Key[n_rows, n_features]",
    labels="const int[n_rows]",
    numbers="const int[]",
    weights="const double[n_rows]",
    targets="const double[]",
    reach=Struct(
        "Reach",
        size="double",
        chance_per_gain="double",
        most_leaves="int",
        min_leaf="i64",
        min_weight="double",
        leaf_retries="double",
    ),
    closeness=Struct("Closeness", n_between="int", n_older="i64"),
    seed="i64",
    chosen="Choice[n_trees, n_rows, _]",
    close="CloseSplit[n_trees, n_rows, most_close, _]",
    tile_size="i64",
    block_limit="i64",
    unsure="const i64[n_unsure]",
    first_tiles="const i64[]",
    is_found="int[n_unsure]",
)


def choose_subtrees(
    device: Device,
    task: Task,
    forest: Slots,
    trees: Walkable,
    offsets: DeviceArray,
    entries: Entries,
    stored: Stored,
    rows: Leaving,
    reach: Reach,
    closeness: Closeness,
    seed: int,
) -> tuple[Subtrees, HostArray, CloseSplits]:
    """Return each row's subtree in each tree that drew it, which stay leaves, and the close splits.

    All is on the host.
    """
    shape = len(trees.roots), len(rows.labels)
    most_close = _USUAL_CLOSE
    while True:
        chosen, close = device.run(
            CHOOSE_SUBTREES,
            (*shape, 6000),
            **forest._asdict(),
            regression=task.is_regression,
            shift=trees.shift,
            roots=trees.roots,
            offsets=offsets,
            **entries._asdict(),
            stored=stored,
            **rows._asdict(),
            reach=reach,
            closeness=closeness,
            seed=seed,
            **_blank_results(device, shape, most_close),
        )
        choices = _Choices.columns_of(chosen)
        is_drawn = choices.drawn == DRAWN
        n_close = choices.n_close * is_drawn
        if n_close.max() <= most_close:
            drawn = _Choices.columns_of(chosen[is_drawn.reshape(shape)])
            subtrees = Subtrees(drawn.slots, drawn.depths, drawn.starts, drawn.stops)
            listed = close[_listed(n_close.reshape(shape), most_close)]
            return subtrees, drawn.stay_leaves > 0, CloseSplits(*listed.T)
        most_close = int(n_close.max())
