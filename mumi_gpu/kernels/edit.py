"""Write, list, blank and merge the nodes of a forest. `cpu.nodes` describes the arrays."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.cpu import edit as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel

_WORD = {"WORD_BYTES": "nodes"}
_SLOTS = _WORD | {"COUNT_BYTES": "counts"}
_BLOCK = 64

STORE_LEAVES = Kernel(cpu.store_leaves, lambda args: args.counts.shape[1:], _SLOTS)
WRITE_TREES = Kernel(
    cpu.write_trees,
    lambda args: (len(args.tops), args.counts.shape[1]),
    _SLOTS | {"KEY_BYTES": "thresholds"},
    launch=lambda call: call.launch(n_threads=len(call.args.left)),
)
LIST_PAIRS = Kernel(
    cpu.list_pairs,
    lambda args: (len(args.pairs),),
    _WORD,
    launch=lambda call: call.launch(block=_BLOCK, shared_bytes=16),
)
BLANK_PAIRS = Kernel(cpu.blank_pairs, lambda args: args.counts.shape[1:], _SLOTS)
FIND_FREE_PAIRS = Kernel(
    cpu.find_free_pairs, launch=lambda call: call.launch(block=4 * _BLOCK, shared_bytes=8)
)
MERGE_SIBLINGS = Kernel(
    cpu.merge_siblings, lambda args: (len(args.old_slots), args.counts.shape[1]), _WORD
)


class Slots(NamedTuple):
    """The arrays of a forest."""

    nodes: Array  # (n_slots, 2)
    counts: Array  # (n_slots, n_classes) float32, or for regression (n_slots, 2) float64
    parents: Array  # (n_slots / 2,)


class MergeLog(NamedTuple):
    """For each merge, the two leaves and their parent as they were. A first slot of -1 is none."""

    slots: Array
    nodes: Array
    counts: Array
    n_merges: Array  # more than there is room for means that some are left to do


def store_leaves(device: Device, forest: Slots, slots: Array, counts: Array) -> None:
    """Make leaves at `slots`, with these class counts and the vote that they imply; skip -1."""
    work = len(slots), 1, 3 * counts.shape[1]
    device.run(STORE_LEAVES, work, forest.nodes, forest.counts, slots, counts)


def write_trees(
    device: Device, forest: Slots, shift: int, tops: Array, pairs: Array, *trees: Array
) -> None:
    """Write each tree's root to its slot in `tops`, and its other nodes to the next of `pairs`.

    `trees` are the fields of `Trees`, with thresholds as keys, and then the splits' left sizes or
    an empty array.
    """
    work = len(tops), 1, 10 + 20 * len(pairs) // max(len(tops), 1)
    device.run(WRITE_TREES, work, *forest, shift, tops, pairs, *trees)


def list_pairs(device: Device, forest: Slots, shift: int, tops: Array, guess: int) -> Array:
    """Return the pairs under these nodes, in any order. `guess` is about how many there are."""
    xp, capacity = device.xp, 2 * guess + 256
    while True:
        pairs, n_listed = xp.empty(capacity, np.int32), xp.zeros(1, np.int64)
        work = len(tops), _BLOCK, 10 * guess // (_BLOCK * len(tops))
        device.run(LIST_PAIRS, work, forest.nodes, shift, tops, pairs, n_listed)
        if (n_pairs := int(n_listed[0])) <= capacity:
            return pairs[:n_pairs]
        capacity *= 4


def blank_pairs(device: Device, forest: Slots, pairs: Array) -> None:
    device.run(BLANK_PAIRS, (len(pairs), 1, 4 * forest.counts.shape[1]), *forest, pairs)


def find_free_pairs(
    device: Device, forest: Slots, tree_offsets: Array, cursors: Array, offsets: Array
) -> tuple[Array, Array]:
    """Find free pairs of tree t for ``pairs[offsets[t]:offsets[t + 1]]``, and say how many lack.

    `offsets` and the shortfall are on the host. Each search goes on from where the last one ended,
    at its cursor, so that it does not pass over the whole tree.
    """
    pairs, n_lacking = device.xp.empty(offsets[-1], np.int32), device.xp.empty_like(cursors)
    args = forest.parents, tree_offsets, cursors, device.to_device(offsets), pairs, n_lacking
    device.run(FIND_FREE_PAIRS, (len(cursors), 4 * _BLOCK, 0), *args)
    return pairs, device.to_host(n_lacking)


def new_merge_log(device: Device, forest: Slots, capacity: int) -> MergeLog:
    xp = device.xp
    return MergeLog(
        xp.empty((capacity, 3), np.int32),
        xp.empty((capacity, 3, 2), forest.nodes.dtype),
        xp.empty((capacity, 3, forest.counts.shape[1]), np.float32),
        xp.zeros(1, np.int64),
    )


def merge_siblings(device: Device, forest: Slots, leaves: Array, log: MergeLog) -> None:
    """Fold each leaf into its parent while it and its sibling hold the same one class.

    `leaves` has a row for each tree. Those that are done become -1, and those for which the log
    had no room are left where they got to.
    """
    device.run(MERGE_SIBLINGS, (*leaves.shape, 3), *forest, leaves, *log)
