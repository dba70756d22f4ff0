"""Change a forest in place. Each change is first recorded in a journal that can undo it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import setitem

import numpy as np

from mumi_gpu._forest.forest import Forest, with_slack
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees, offsets_of
from mumi_gpu.kernels import Array, edit
from mumi_gpu.kernels.cpu import nodes as node_format
from mumi_gpu.kernels.edit import MergeLog


def add_trees(forest: Forest, trees: Trees, weight: float, journal: Journal) -> Forest:
    """Return the forest with more image trees, written into the room at its end."""
    sizes = np.diff(forest.device.to_host(trees.offsets))
    if not forest.has_room_for(sizes + 1):
        forest = forest.relocated(np.diff(forest.offsets), sizes + 1)
    offsets = forest.offsets[-1] + offsets_of(sizes + 1, np)
    for array, span in forest.spans(offsets[0], offsets[-1]):
        journal.record(partial(setitem, array, span, 0))
    longer = replace(
        forest,
        offsets=np.append(forest.offsets, offsets[1:]),
        weights=np.append(forest.weights, np.full(len(sizes), weight)),
    )
    longer.write_whole(trees, sizes, len(forest.weights))
    return longer


def drop_image_trees(forest: Forest, journal: Journal) -> Forest:
    for array, span in forest.spans(forest.offsets[forest.n_original], forest.offsets[-1]):
        journal.record(partial(setitem, array, span, array[span].copy()))
        array[span] = 0
    return forest.first_trees(forest.n_original)


def replace_subtrees(
    forest: Forest, tops: Array, subtrees: Trees, sizes: Array, left_sizes: Array, journal: Journal
) -> Forest:
    """Return the forest with `subtrees` in place of those at the slots `tops`.

    `tops`, in the order of their trees, and the subtrees' `sizes` are on the host.
    """
    device, first_pairs = forest.device, offsets_of(sizes // 2, np)
    tree_of_top = forest.offsets.searchsorted(tops, "right") - 1
    wanted = first_pairs[tree_of_top.searchsorted(np.arange(forest.n_original + 1))]
    slots = device.to_device(tops.astype(np.int32))
    old_pairs = edit.list_pairs(device, forest.slots, forest.shift, slots, int(first_pairs[-1]))
    for array in forest.slots:
        journal.keep(array.reshape(len(forest.slots.parents), -1), old_pairs)
    journal.keep(forest.slots.nodes, slots)
    journal.keep(forest.counts, slots)
    edit.blank_pairs(device, forest.slots, old_pairs)
    while True:
        pairs, n_lacking = edit.find_free_pairs(
            device, forest.slots, device.to_device(forest.offsets), forest.cursors, wanted
        )
        if not n_lacking.any():
            break
        room, crowded = np.diff(forest.offsets), np.flatnonzero(n_lacking)
        room[crowded] = with_slack(room[crowded] + 2 * n_lacking[crowded])
        roomy = forest.relocated(room)
        tops, forest = tops + (roomy.offsets - forest.offsets)[tree_of_top], roomy
        slots = device.to_device(tops.astype(np.int32))
    journal.record(partial(edit.blank_pairs, device, forest.slots, pairs))
    forest.write(subtrees, slots, pairs, left_sizes)
    if not forest.regression and (sizes == 1).any():
        merge_siblings(forest, slots.copy()[None], journal)
    return forest


def replace_leaves(forest: Forest, slots: Array, old: Array, new: Array, journal: Journal) -> None:
    """Change the class counts at `slots`, other than -1, from `old` to `new`."""
    store = partial(edit.store_leaves, forest.device, forest.slots, slots)
    journal.record(partial(store, old))
    store(new)


def merge_siblings(
    forest: Forest, leaves: Array, journal: Journal, *pending: Array
) -> Sequence[Array]:
    """Fold each of `leaves` into its parent while it and its sibling hold the same one class.

    No trainer makes such a split, so it would point at an edit. No vote changes. `leaves` has a row
    for each tree, and -1 for none. The `pending` arrays are returned on the host, in the same wait.
    """
    while True:
        log = edit.new_merge_log(forest.device, forest.slots, leaves.size // 2 + 256)
        journal.record(partial(_undo_merges, forest, log))
        edit.merge_siblings(forest.device, forest.slots, leaves, log)
        n_merges, *fetched = forest.device.fetch(log.n_merges, *pending)
        if n_merges[0] <= len(log.slots):
            return fetched


def _undo_merges(forest: Forest, log: MergeLog) -> None:
    done = forest.device.xp.flatnonzero(log.slots[: int(log.n_merges[0]), 0] >= 0)
    slots, nodes, counts = log.slots[done], log.nodes[done], log.counts[done]
    for side in range(3):  # parents last, since one may have been a leaf in a later merge
        forest.slots.nodes[slots[:, side]] = nodes[:, side]
        forest.counts[slots[:, side]] = counts[:, side]
    forest.slots.parents[slots[:, 0] >> 1] = slots[:, 2] - slots[:, 0]


def list_thresholds(forest: Forest) -> tuple[Array, Array, Array]:
    """Return the slot, feature and key of each split of the original trees, on the host."""
    nodes = forest.device.to_host(forest.slots.nodes[: forest.offsets[forest.n_original]])
    to_left, features, _, keys = node_format.unpack(nodes, forest.shift)
    slots = np.flatnonzero(to_left)
    return slots, features[slots], keys[slots].astype(np.uint64 if forest.double else np.uint32)


def set_thresholds(forest: Forest, slots: Array, keys: Array, journal: Journal) -> None:
    slots = forest.device.to_device(slots)
    journal.keep(forest.slots.nodes, slots)
    node_format.threshold_keys(forest.slots.nodes)[slots] = forest.device.to_device(keys)
