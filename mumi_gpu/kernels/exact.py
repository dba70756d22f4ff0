"""Adjust the records of large nodes, and find the nodes that a change of rows makes stale."""

import numpy as np

from mumi_gpu.kernels.cpu import exact as cpu
from mumi_gpu.kernels.cpu.binned_split import Pool, Records
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.exact import Change, Rows
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.gpu import GpuCall
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.grow import SplitRule, binned_launch
from mumi_gpu.kernels.leaf_index import Entries
from mumi_gpu.kernels.walk import Walkable

__all__ = ["Change", "Rows", "find_stale_nodes"]


def _launch(call: GpuCall) -> None:
    call.launch(stage="adjust_records", block=32)
    scratch, shape = binned_launch(call, len(call.args.roots))
    call.launch(scratch, **shape)


FIND_STALE_NODES = Kernel(
    cpu.find_stale_nodes,
    lambda args: (*args.change.draws.shape, *args.rows.X_encoded.shape, args.counts.shape[1]),
    {"WORD_BYTES": "nodes", "COUNT_BYTES": "counts"},
    launch=_launch,
)


def find_stale_nodes(
    device: Device,
    forest: Slots,
    trees: Walkable,
    offsets: Array,
    entries: Entries,
    rows: Rows,
    change: Change,
    seeds: Array,
    max_depth: int,
    rule: SplitRule,
    records: Records,
    pool: Pool,
) -> Array:
    """Follow each row down each tree that drew it, as far as a fresh fit would make the same nodes.

    Returns (n_trees, n_rows, 7): the last node's slot or -1, its depth, range of entries, seed and
    link, and its record if it is a leaf that only needs the totals there.
    """
    found = device.xp.empty((*change.draws.shape, 7), np.int64)
    where = forest.nodes, forest.counts, trees.shift, trees.roots, offsets, *entries
    args = rows, change, seeds, max_depth, rule, records, pool, found
    device.run(FIND_STALE_NODES, (*change.draws.shape, 6000), *where, *args)
    return found
