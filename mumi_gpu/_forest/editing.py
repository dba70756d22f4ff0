"""Change a forest in place. Each change is first recorded in a journal that can undo it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import setitem

import numpy as np

from mumi_gpu._forest.forest import Forest, with_slack
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees, offsets_of
from mumi_gpu.kernels import DeviceArray, HostArray, edit
from mumi_gpu.kernels.core import nodes as node_format
from mumi_gpu.kernels.edit import LEFT, PARENT, RIGHT, MergeLog
from mumi_gpu.kernels.replace import NewSubtrees, Replacement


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
    forest: Forest, new: NewSubtrees, journal: Journal, *pending: DeviceArray, merging: bool = False
) -> tuple[Forest, Sequence[HostArray]]:
    """Return the forest with the `new` subtrees in place, and the `pending` arrays on the host.

    The whole edit is launched before the one wait, which shows whether it had room. If not, it is
    undone and tried again. With `merging`, a subtree that is one leaf goes to `merge_siblings`.
    """
    device = forest.device
    if forest.edit_log is not None:
        forest.edit_log.note_subtrees(forest, new.places.tops)
    # The old subtrees are about as large as the new ones.
    capacity = min(2 * len(new.trees.left) + 256, int(forest.offsets[-1]))
    while True:
        attempt = Journal()
        journal.record(attempt.roll_back)
        replacement = Replacement(device, forest.slots, forest.n_original, new, capacity)
        attempt.record(replacement.undo)
        leaves = replacement.run(
            forest.shift, forest.double, forest.device_offsets, forest.most_leaves, forest.cursors
        )
        counters = *replacement.counters, *pending
        n_old, n_wanted, n_found, *fetched = (
            merge_siblings(forest, leaves[None], attempt, *counters)
            if merging
            else device.fetch(*counters)
        )
        if n_old[0] <= capacity and (n_found >= n_wanted).all():
            return forest, fetched
        attempt.roll_back()
        if n_old[0] > capacity:
            capacity = min(4 * capacity, int(forest.offsets[-1]))
        else:
            forest, new = _with_more_room(forest, new, n_wanted - n_found)


def _with_more_room(
    forest: Forest, new: NewSubtrees, n_lacking: HostArray
) -> tuple[Forest, NewSubtrees]:
    """Move the trees apart, so that each has the pairs that it lacks, and move the tops along."""
    room = np.diff(forest.offsets)
    crowded = np.flatnonzero(n_lacking > 0)
    room[crowded] = with_slack(room[crowded] + 2 * n_lacking[crowded].astype(np.int64))
    roomy = forest.relocated(room)
    tops = forest.device.to_host(new.places.tops)
    moves = (roomy.offsets - forest.offsets)[forest.offsets.searchsorted(tops, "right") - 1]
    places = new.places._replace(tops=forest.device.to_device((tops + moves).astype(np.int32)))
    return roomy, new._replace(places=places)


def replace_leaves(
    forest: Forest, slots: DeviceArray, old: DeviceArray, new: DeviceArray, journal: Journal
) -> None:
    """Change the class counts at `slots`, other than -1, from `old` to `new`."""
    store = partial(edit.store_leaves, forest.device, forest.slots, slots)
    journal.record(partial(store, old))
    store(new)


def merge_siblings(
    forest: Forest, leaves: DeviceArray, journal: Journal, *pending: DeviceArray
) -> Sequence[HostArray]:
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
    done = forest.device.xp.flatnonzero(log.slots[: int(log.n_merges[0]), LEFT] >= 0)
    slots = log.slots[done]
    nodes = log.nodes[done]
    counts = log.counts[done]
    # Parents go last, since one may have been a leaf in a later merge.
    for member in (LEFT, RIGHT, PARENT):
        forest.slots.nodes[slots[:, member]] = nodes[:, member]
        forest.counts[slots[:, member]] = counts[:, member]
    pairs = slots[:, LEFT] >> 1
    forest.slots.parents[pairs] = slots[:, PARENT] - slots[:, LEFT]
    forest.slots.left_sizes[pairs] = log.left_sizes[done]


def list_thresholds(forest: Forest) -> tuple[HostArray, HostArray, HostArray]:
    """Return the slot, feature and key of each split of the original trees, on the host."""
    nodes = forest.device.to_host(forest.slots.nodes[: forest.offsets[forest.n_original]])
    to_left, features, _, keys = node_format.unpack(nodes, forest.shift)
    slots = np.flatnonzero(to_left)
    return slots, features[slots], keys[slots].astype(np.uint64 if forest.double else np.uint32)


def distinct_thresholds(forest: Forest) -> tuple[HostArray, HostArray]:
    """Return the features and keys of the original trees' splits, with few repeats, on the host."""
    nodes = forest.device.to_host(forest.slots.nodes[: forest.offsets[forest.n_original]])
    features, keys = node_format.distinct_splits(nodes, forest.shift)
    return features, keys.astype(np.uint64 if forest.double else np.uint32)


def replace_thresholds(
    forest: Forest, slots: DeviceArray, old: DeviceArray, new: DeviceArray, journal: Journal
) -> None:
    """Change the keys of the splits at `slots` from `old` to `new`. All are on the device."""
    if forest.edit_log is not None:
        forest.edit_log.note_thresholds(forest, slots)
    keys = node_format.threshold_keys(forest.slots.nodes)
    journal.record(partial(setitem, keys, slots, old))
    keys[slots] = new
