"""Write and merge the nodes of a forest. `core.nodes` describes the arrays."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.cpu import edit as cpu
from mumi_gpu.kernels.cpu.edit import NewTrees, Slots
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.structs import Struct

__all__ = ["MergeLog", "NewTrees", "Slots"]

SLOTS = Struct(
    "Slots",
    nodes="Node[]",
    counts="Count[_, n_classes]",
    parents="int[n_pairs]",
    left_sizes="int[n_pairs]",
)
NEW_TREES = Struct(
    "NewTrees",
    offsets="const i64[]",
    left="const int[n_nodes]",
    feature="const int[n_nodes]",
    missing_right="const bool[n_nodes]",
    counts="const Count[n_nodes, _]",
)

STORE_LEAVES = Kernel(
    cpu.store_leaves,
    nodes="Node[]",
    counts="Count[_, n_classes]",
    slots="const int[n_leaves]",
    new_counts="const Count[n_leaves, n_classes]",
)
WRITE_TREES = Kernel(
    cpu.write_trees,
    launch=lambda call: call.launch(n_threads=len(call.args.keys)),
    forest=SLOTS,
    shift="int",
    tops="const int[n_trees]",
    pairs="const int[]",
    trees=NEW_TREES,
    keys="const Key[]",
)
MERGE_SIBLINGS = Kernel(
    cpu.merge_siblings,
    nodes="Node[]",
    counts="Count[_, n_classes]",
    parents="int[]",
    left_sizes="int[]",
    leaves="int[]",
    old_slots="int[capacity, _]",
    old_nodes="Node[capacity, _, _]",
    old_counts="Count[capacity, _, n_classes]",
    old_left_sizes="int[capacity]",
    n_merges="i64[]",
)


# The columns of a merge in the log.
LEFT, RIGHT, PARENT = range(3)


class MergeLog(NamedTuple):
    """For each merge, the two leaves and their parent as they were. A left slot of -1 is none."""

    slots: DeviceArray
    nodes: DeviceArray
    counts: DeviceArray
    left_sizes: DeviceArray  # (capacity,) of the leaves' pair
    n_merges: DeviceArray  # more than there is room for means that some are left to do


def store_leaves(device: Device, forest: Slots, slots: DeviceArray, counts: DeviceArray) -> None:
    """Make leaves at `slots`, with these class counts and the vote that they imply; skip -1."""
    work = len(slots), 1, 3 * counts.shape[1]
    device.run(
        STORE_LEAVES, work, nodes=forest.nodes, counts=forest.counts, slots=slots, new_counts=counts
    )


def write_trees(
    device: Device,
    forest: Slots,
    shift: int,
    tops: DeviceArray,
    pairs: DeviceArray,
    trees: NewTrees,
    keys: DeviceArray,
) -> None:
    """Write each tree's root to its slot in `tops`, and its other nodes to the next of `pairs`.

    `keys` are those of the thresholds.
    """
    work = len(tops), 1, 10 + 20 * len(pairs) // max(len(tops), 1)
    device.run(
        WRITE_TREES,
        work,
        forest=forest,
        shift=shift,
        tops=tops,
        pairs=pairs,
        trees=trees,
        keys=keys,
    )


def new_merge_log(device: Device, forest: Slots, capacity: int) -> MergeLog:
    xp = device.xp
    integers = xp.empty(4 * capacity, np.int32)  # two arrays share one allocation
    return MergeLog(
        slots=integers[capacity:].reshape(capacity, 3),
        nodes=xp.empty((capacity, 3, 2), forest.nodes.dtype),
        counts=xp.empty((capacity, 3, forest.counts.shape[1]), forest.counts.dtype),
        left_sizes=integers[:capacity],
        n_merges=device.counters(1, np.int64),
    )


def merge_siblings(device: Device, forest: Slots, leaves: DeviceArray, log: MergeLog) -> None:
    """Fold each leaf into its parent while it and its sibling hold the same one class.

    `leaves` has a row for each tree. Those that are done become -1, and those for which the log
    had no room are left where they got to.
    """
    device.run(
        MERGE_SIBLINGS,
        (*leaves.shape, 3),
        **forest._asdict(),
        leaves=leaves,
        old_slots=log.slots,
        old_nodes=log.nodes,
        old_counts=log.counts,
        old_left_sizes=log.left_sizes,
        n_merges=log.n_merges,
    )
