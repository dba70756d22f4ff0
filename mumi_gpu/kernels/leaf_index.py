"""Build, read and update the leaf index, which `_data.leaf_index` describes."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.cpu import leaf_index as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.gpu import GpuCall
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.grow import Samples
from mumi_gpu.kernels.walk import Walkable


class Entries(NamedTuple):
    """An entry is a row's number in its low `row_bits`, and its draws less one above them."""

    entries: Array
    row_bits: int


def _launch_sort(call: GpuCall) -> None:
    call.launch(stage="count_entries")
    for stage in ("clear_left_sizes", "add_left_sizes", "place_leaves"):
        call.launch(stage=stage, n_threads=len(call.args.cursors))
    call.launch()


SORT_BY_LEAF = Kernel(
    cpu.sort_by_leaf,
    lambda args: (*args.draws.shape, args.counts.shape[1]),
    {"WORD_BYTES": "nodes", "COUNT_BYTES": "counts"},
    launch=_launch_sort,
)
READ_RANGES = Kernel(
    cpu.read_ranges,
    lambda args: (len(args.starts), len(args.labels)),
    launch=lambda call: call.launch(n_threads=len(call.args.old_entries)),
)
WRITE_RANGES = Kernel(
    cpu.write_ranges,
    lambda args: (len(args.starts),),
    launch=lambda call: call.launch(n_threads=len(call.args.new_entries)),
)
_BLOCK = 64
INSERT_ENTRIES = Kernel(
    cpu.insert_entries,
    lambda args: (*args.X_encoded.shape, args.counts.shape[1]),
    {"WORD_BYTES": "nodes", "COUNT_BYTES": "counts", "KEY_BYTES": "X_encoded"},
    launch=lambda call: call.launch(
        n_threads=_BLOCK * len(call.args.roots), block=_BLOCK, shared_bytes=8
    ),
)


def sort_by_leaf(
    device: Device,
    forest: Slots,
    trees: Walkable,
    leaves: Array,
    draws: Array,
    rows: Array,
    offsets: Array,
    entries: Entries,
) -> None:
    """Fill in some trees' entries, from their `offsets`, and their splits' left sizes.

    `leaves` and `draws` are (n_trees, len(rows)), and `forest` has these trees alone.
    """
    cursors = device.xp.zeros(len(forest.nodes), np.int32)
    args = trees.shift, trees.roots, leaves, draws, rows, offsets, *entries, cursors
    device.run(SORT_BY_LEAF, (*draws.shape, 10), *forest, *args)


def read_ranges(
    device: Device,
    entries: Entries,
    labels: Array,
    draw_weights: Array,
    starts: Array,
    offsets: Array,
    n_entries: int,
) -> tuple[Samples, Array, Array]:
    """Take ranges of entries, from `starts`, and lay them end to end at `offsets`.

    Returns the samples of the remaining rows, their entries, and all entries as they were. The rest
    of a range is padded with row 0 and label -1.
    """
    xp = device.xp
    samples = Samples(
        xp.zeros(n_entries, np.int32),
        xp.full(n_entries, -1, np.int32),
        xp.empty(n_entries, np.float32),
        offsets,
        xp.zeros(len(starts), np.int32),
    )
    kept, old = (xp.empty(n_entries, np.uint32) for _ in range(2))
    work = len(starts), 1, 4 * n_entries // len(starts)
    device.run(READ_RANGES, work, *entries, labels, draw_weights, starts, *samples, kept, old)
    return samples, kept, old


def write_ranges(
    device: Device,
    entries: Array,
    starts: Array,
    offsets: Array,
    sizes: Array,
    new_entries: Array,
) -> None:
    """Spread the first `sizes` of each range's `new_entries` evenly over it, among vacant ones."""
    work = len(starts), 1, 2 * len(new_entries) // len(starts)
    device.run(WRITE_RANGES, work, entries, starts, offsets, sizes, new_entries)


def insert_entries(
    device: Device,
    forest: Slots,
    trees: Walkable,
    offsets: Array,
    entries: Entries,
    X_encoded: Array,
    numbers: Array,
    draws: Array,
) -> bool:
    """Put rows into their leaves' ranges, by moving the entries up to the nearest vacant one.

    `draws` is (n_trees, n_rows). Returns whether every tree had room.
    """
    is_full = device.xp.zeros(1, np.int32)
    args = trees.shift, trees.roots, offsets, *entries, X_encoded, numbers, draws, is_full
    device.run(INSERT_ENTRIES, (*draws.shape, 1000), forest.nodes, forest.counts, *args)
    return not is_full[0]
