"""Choose the subtree that must be regrown for a row to leave a tree."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.cpu import subtrees as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.subtrees import DRAWN, IS_DRAWN, NOT_DRAWN, Reach
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.leaf_index import Entries
from mumi_gpu.kernels.walk import Walkable

__all__ = ["Leaving", "Reach", "choose_subtrees"]

_UNSURE = 2  # whether the tree drew the row, because its leaf is too large for one block to search


class Leaving(NamedTuple):
    X_encoded: Array
    labels: Array
    numbers: Array  # if not empty, a tree without an entry for the row is passed over
    weights: Array  # what each row is expected to have added to its leaf
    targets: Array  # empty unless for regression


def _launch(call: GpuCall) -> Array:
    gpu, n_classes = call.gpu, call.args.counts.shape[1]
    call.set(tile_size=tiling.tile_size(), block_limit=tiling.SORTED_TILES * tiling.tile_size())
    # Its room has two lists of `most_leaves` slots, of half a word each.
    room = call.args.reach.most_leaves
    tiling.launch_blocks(call, None, call.n_threads, tiling.WARP, n_classes, room)
    chosen = gpu.to_host(call.args.chosen)
    _, _, starts, stops, drawn = chosen.reshape(call.n_threads, -1).T
    if len(unsure := np.flatnonzero(drawn == _UNSURE)):
        first_tiles = tiling.first_tiles(stops[unsure] - starts[unsure])
        on_card = gpu.upload(unsure, first_tiles)
        is_found = gpu.counters(len(unsure), np.int32)
        call.set(unsure=on_card[0], first_tiles=on_card[1], is_found=is_found)
        tiling.launch_blocks(call, "find_entries", first_tiles[-1], tiling.THREADS, n_classes)
        drawn[unsure] = np.where(gpu.to_host(is_found), DRAWN, NOT_DRAWN)
    return chosen


CHOOSE_SUBTREES = Kernel(
    cpu.choose_subtrees,
    launch=_launch,
    result="chosen",
    nodes="const Node[]",
    counts="const Count[_, n_classes]",
    parents="const int[]",
    shift="int",
    roots="const int[n_trees]",
    offsets="const i64[]",
    entries="const u32[]",
    row_bits="int",
    stored_labels="const int[n_stored]",
    X_encoded="const Key[n_rows, n_features]",
    labels="const int[n_rows]",
    numbers="const int[]",
    weights="const double[n_rows]",
    targets="const double[]",
    reach=Struct(
        "Reach", size="double", chance_per_gain="double", most_leaves="int", min_leaf="i64"
    ),
    seed="i64",
    chosen="Choice[n_trees, n_rows, _]",
    tile_size="i64",
    block_limit="i64",
    unsure="const i64[n_unsure]",
    first_tiles="const i64[]",
    is_found="int[n_unsure]",
)


def choose_subtrees(
    device: Device,
    forest: Slots,
    trees: Walkable,
    offsets: Array,
    entries: Entries,
    stored_labels: Array,
    rows: Leaving,
    reach: Reach,
    seed: int,
) -> Array:
    """Return a subtree for each row in each tree that drew it, on the host.

    The four columns are its slot, its depth, and its range of entries.
    """
    shape = len(trees.roots), len(rows.labels)
    chosen = device.run(
        CHOOSE_SUBTREES,
        (*shape, 6000),
        **forest._asdict(),
        shift=trees.shift,
        roots=trees.roots,
        offsets=offsets,
        **entries._asdict(),
        stored_labels=stored_labels,
        **rows._asdict(),
        reach=reach,
        seed=seed,
        chosen=device.xp.empty((*shape, IS_DRAWN + 1), np.int64),
    )
    return chosen[chosen[..., IS_DRAWN] == DRAWN, :IS_DRAWN]
