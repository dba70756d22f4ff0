"""Adjust the records of large nodes, and find the nodes that a change of rows makes stale."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import edit, tiling
from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.task import Task
from mumi_gpu.kernels.cpu import exact as cpu
from mumi_gpu.kernels.cpu.exact import Change, StoredRows
from mumi_gpu.kernels.cpu.records import Pool, Records
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.grow import SplitRule
from mumi_gpu.kernels.leaf_index import Entries, Subtrees
from mumi_gpu.kernels.records import FILLING_FIELDS, POOL, RECORDS, SPLIT_RULE, Filler
from mumi_gpu.kernels.walk import Walkable

__all__ = [
    "Change",
    "Findings",
    "StoredRows",
    "find_stale_nodes",
    "recount_leaves",
    "release_records",
]

_DEFERRED = -2  # in place of a record, as exact.cu says
_COLUMN_THREADS = 8


class Findings(NamedTuple):
    """The nodes at which rows' walks have ended, on the host."""

    slots: HostArray  # -1 where the tree did not draw the row
    depths: HostArray
    starts: HostArray  # the node's range of entries
    stops: HostArray
    seeds: HostArray
    links: HostArray
    records: HostArray  # `NO_RECORD` for a stale node; otherwise it is a leaf that has this record

    @property
    def subtrees(self) -> Subtrees:
        return Subtrees(self.slots, self.depths, self.starts, self.stops)

    def some(self, chosen: HostArray) -> "Findings":
        return Findings(*(field[chosen] for field in self))


class _Deferred(NamedTuple):
    cells: DeviceArray  # of the walks that go on
    owners: DeviceArray  # each one's node, among those that were refilled
    states: DeviceArray  # of those nodes


def _launch_walks(call: GpuCall, filler: Filler, n_walks: int) -> HostArray:
    # Many walks fill the card, and small blocks then waste fewer threads on small nodes.
    is_crowded = n_walks > call.count_blocks(n_walks, tiling.THREADS)
    block = max(tiling.WARP, tiling.THREADS // 4) if is_crowded else tiling.THREADS
    n_blocks = min(call.count_blocks(n_walks, block), filler.most_spares)
    filler.lend_spares(n_blocks)
    tiling.launch_blocks(call, None, n_blocks, block, call.args.counts.shape[1], filler.room)
    return call.gpu.to_host(call.args.found)


def _refill(
    call: GpuCall, filler: Filler, cells: HostArray, sizes: HostArray, states: DeviceArray
) -> None:
    """Fill in the records of the nodes at which these walks have stopped, and get their states."""
    first_tiles = tiling.first_tiles(sizes)
    on_card = call.gpu.upload(cells, first_tiles)
    call.set(refilled=on_card[0], first_tiles=on_card[1], refilled_states=states)
    filler.fill_tiles("refill_tiles", len(cells), first_tiles[-1])
    tiling.launch_blocks(
        call, "check_refilled", len(cells), tiling.THREADS, call.args.counts.shape[1]
    )


def _launch(call: GpuCall) -> list[HostArray]:
    filler = Filler(call)
    call.set(block_limit=tiling.binned_limit())
    call.launch("adjust_records", call.n_threads * _COLUMN_THREADS, block=tiling.WARP)
    n_walks = call.n_threads
    while True:
        found = _launch_walks(call, filler, n_walks)
        findings = _findings(found)
        cells = np.flatnonzero(findings.records == _DEFERRED)
        if not (n_walks := len(cells)):
            return [found]
        _, firsts, owners = np.unique(findings.slots[cells], return_index=True, return_inverse=True)
        sizes = (findings.stops - findings.starts)[cells[firsts]]
        states = call.gpu.xp.empty(len(firsts), np.int32)
        for first in range(0, len(firsts), filler.most_spares):
            some = slice(first, first + filler.most_spares)
            _refill(call, filler, cells[firsts[some]], sizes[some], states[some])
        cells, owners = call.gpu.upload(cells, owners)
        call.set(deferred=_Deferred(cells, owners, states))


FIND_STALE_NODES = Kernel(
    cpu.find_stale_nodes,
    launch=_launch,
    results=("found",),
    nodes="const Node[]",
    counts="const Count[_, n_classes]",
    left_sizes="const int[]",
    regression="bool",
    shift="int",
    roots="const int[]",
    offsets="const i64[]",
    entries="const u32[]",
    row_bits="int",
    rows=Struct(
        "StoredRows",
        X_encoded="const u32[n_rows, n_features]",
        labels="const int[n_rows]",
        draw_weights="const float[n_rows]",
        keys="const u64[n_rows]",
        targets="const double[]",
    ),
    change=Struct(
        "Change",
        X_encoded="const u32[n_rows, _]",
        labels="const int[n_rows]",
        draw_weights="const float[n_rows]",
        keys="const u64[n_rows]",
        targets="const double[]",
        draws="const int[n_trees, n_rows]",
    ),
    seeds="const u64[]",
    max_depth="i64",
    rule=SPLIT_RULE,
    records=RECORDS,
    pool=POOL,
    found="Finding[]",
    block_limit="int",
    deferred=Struct(
        "Deferred", cells="const i64[n_cells]", owners="const i64[n_cells]", states="const int[]"
    ),
    refilled="const i64[n_refilled]",
    first_tiles="const i64[]",
    refilled_states="int[n_refilled]",
    **FILLING_FIELDS,
)
RELEASE_RECORDS = Kernel(
    cpu.release_records,
    launch=lambda call: tiling.sweep(
        call, None, call.n_threads, call.args.largest, len(call.args.pool.free)
    ),
    links="const int[]",
    largest="i64",
    records=RECORDS,
    pool=POOL,
    rounds=tiling.ROUNDS,
)
RECOUNT_LEAVES = Kernel(
    cpu.recount_leaves,
    nodes="Node[]",
    counts="Count[_, n_classes]",
    regression="bool",
    slots="const int[n_leaves]",
    places="const int[n_leaves]",
    records=RECORDS,
    old_counts="Count[n_leaves, n_classes]",
    is_done="int[]",
)


def _findings(found: HostArray) -> Findings:
    return Findings(*found.reshape(-1, len(Findings._fields)).T)


def find_stale_nodes(
    device: Device,
    task: Task,
    forest: Slots,
    trees: Walkable,
    offsets: DeviceArray,
    entries: Entries,
    rows: StoredRows,
    change: Change,
    seeds: DeviceArray,
    max_depth: int,
    rule: SplitRule,
    records: Records,
    pool: Pool,
) -> Findings:
    """Follow each row down each tree that drew it, as far as a fresh fit would make the same nodes.

    Returns a finding for each tree and row.
    """
    (found,) = device.run(
        FIND_STALE_NODES,
        (*change.draws.shape, 6000),
        nodes=forest.nodes,
        counts=forest.counts,
        left_sizes=forest.left_sizes,
        regression=task.is_regression,
        shift=trees.shift,
        roots=trees.roots,
        offsets=offsets,
        **entries._asdict(),
        rows=rows,
        change=change,
        seeds=seeds,
        max_depth=max_depth,
        rule=rule,
        records=records,
        pool=pool,
        found=device.xp.empty((*change.draws.shape, len(Findings._fields)), np.int64),
    )
    return _findings(found)


def release_records(
    device: Device, links: DeviceArray, largest: int, records: Records, pool: Pool
) -> None:
    """Blank and free the records at `links` and all below them, in nodes of at most `largest`."""
    work = len(links), 1, 0  # one thread, so that records are taken again in the same order
    device.run(RELEASE_RECORDS, work, links=links, largest=largest, records=records, pool=pool)


def recount_leaves(
    device: Device,
    task: Task,
    forest: Slots,
    slots: DeviceArray,
    places: DeviceArray,
    records: Records,
    keep_undo: Callable[[Callable[[], None]], None],
) -> None:
    """Give the leaves at `slots` the totals of the records at `places`.

    `keep_undo` is first given a function that undoes this, and does nothing if it never happened.
    """
    old_counts = device.xp.empty((len(slots), forest.counts.shape[1]), forest.counts.dtype)
    is_done = device.counters(1, np.int32)

    def undo() -> None:
        if is_done[0]:
            edit.store_leaves(device, forest, slots, old_counts)

    keep_undo(undo)
    device.run(
        RECOUNT_LEAVES,
        (len(slots), 1, 0),  # one thread, so that it is done whole or not at all
        nodes=forest.nodes,
        counts=forest.counts,
        regression=task.is_regression,
        slots=slots,
        places=places,
        records=records,
        old_counts=old_counts,
        is_done=is_done,
    )
