"""Put subtrees that another process has grown into a forest, and sort its leaf index to match."""

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex
from mumi_gpu._data.store import RowStore
from mumi_gpu._durable import listing
from mumi_gpu._durable.forest_file import NewNodes
from mumi_gpu._forest import editing, paths
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import batches_of, offsets_of
from mumi_gpu._model.saved import require
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.jit import compiled
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.leaf_index import Subtrees
from mumi_gpu.kernels.replace import NewSubtrees, Places

_VALUES_PER_BATCH = 1 << 24


def grafted(
    forest: Forest, new: NewNodes, index: LeafIndex | None, store: RowStore | None
) -> Forest:
    """Edit the forest in place. Nothing is journalled, so after a failure it must be read again."""
    changed = new.subtrees + new.splits
    found = paths.follow(forest, changed, None if index is None else index.offsets)
    tops = found.some(slice(len(new.subtrees)))
    splits = found.slots[len(new.subtrees) :]
    require(
        found.depths.tolist() == [len(path.turns) for path in changed]
        and paths.offsets_to_left(forest, splits).all(),
        "it is damaged: a change does not fit its trees",
    )
    _set_thresholds(forest, splits, new.split_keys)
    if not new.subtrees:
        return forest

    left_sizes = np.zeros(len(new.keys), np.int32)
    if index is not None and store is not None:
        _sort_index(index, store, tops, new, left_sizes)
    forest = _with_subtrees(forest, tops.slots, new, left_sizes)
    if forest.double:  # the grower's thresholds, for which that edit is made, are only float32
        _, slots = listing.list_subtrees(forest, paths.follow(forest, new.subtrees).slots)
        # Both have the splits in pre-order, since each split's children are placed in that order.
        is_split = new.trees.left > 0
        firsts = new.trees.offsets[:-1].repeat(np.diff(new.trees.offsets))
        order = (firsts + new.trees.left)[is_split].argsort()
        in_forest = slots[paths.offsets_to_left(forest, slots) != 0]
        _set_thresholds(forest, in_forest, new.keys[is_split][order])
    return forest


def _set_thresholds(forest: Forest, slots: HostArray, keys: HostArray) -> None:
    if len(slots):
        on_device = forest.device.upload(slots, keys)
        editing.replace_thresholds(forest, on_device[0], on_device[1], on_device[1], Journal())


def _with_subtrees(forest: Forest, tops: HostArray, new: NewNodes, left_sizes: HostArray) -> Forest:
    device = forest.device
    tree_of_top = np.array([path.tree for path in new.subtrees])
    places = device.upload(
        tops.astype(np.int32),
        np.diff(new.trees.offsets).astype(np.int32),
        tree_of_top.searchsorted(np.arange(forest.n_original + 1)),
    )
    with np.errstate(over="ignore"):
        trees = new.trees._replace(threshold=new.trees.threshold.astype(np.float32, copy=False))
    trees = trees.with_arrays(device.upload(*trees.arrays().values()))
    subtrees = NewSubtrees(
        Places(*places),
        trees.without_thresholds(),
        trees.threshold,
        device.to_device(left_sizes),
        grid=None,
        largest=forest.most_leaves,
    )
    return editing.replace_subtrees(forest, subtrees, Journal())[0]


def _sort_index(
    index: LeafIndex, store: RowStore, tops: Subtrees, new: NewNodes, left_sizes: HostArray
) -> None:
    """Order each subtree's entries by its new leaves, and fill in `left_sizes`."""
    device = store.device
    offsets = offsets_of(tops.stops - tops.starts, np)
    on_device = device.upload(tops.starts, offsets)
    ranges = index.read(store, on_device[0], on_device[1], int(offsets[-1]), keeps_old=False)
    rows, sizes = device.fetch(ranges.samples.rows, ranges.samples.sizes)
    order = np.arange(len(rows), dtype=np.int32)
    trees = new.trees
    for some in batches_of(offsets * store.source.shape[1], _VALUES_PER_BATCH):
        first = offsets[some.start]
        X_encoded = device.to_host(store.source.take(rows[first : offsets[some.stop]]).compared)
        _sort_by_leaf(
            some.start,
            some.stop,
            X_encoded,
            offsets,
            sizes,
            trees.offsets,
            trees.left,
            trees.feature,
            trees.missing_right,
            new.keys,
            order,
            left_sizes,
        )
    index.write(device, ranges, device.to_device(order), journal=None)


@compiled
def _sort_by_leaf(
    start: int,
    stop: int,
    X_encoded: HostArray,
    offsets: HostArray,
    sizes: HostArray,
    node_offsets: HostArray,
    left: HostArray,
    feature: HostArray,
    missing_right: HostArray,
    keys: HostArray,
    order: HostArray,
    left_sizes: HostArray,
) -> None:
    """Partition samples down each subtree, and spread them over its entries as the grower does."""
    for subtree in range(start, stop):
        root = node_offsets[subtree]
        samples = order[offsets[subtree] :]
        n_samples = max(sizes[subtree], 1)
        n_entries = offsets[subtree + 1] - offsets[subtree]
        waiting = [(root, np.int64(0), np.int64(sizes[subtree]))]
        while waiting:
            node, lo, hi = waiting.pop()
            if not left[node]:
                continue
            middle = lo
            for place in range(lo, hi):
                sample = samples[place]
                key = X_encoded[sample - offsets[start], feature[node]]
                goes_right = key > keys[node] or (key == MISSING and missing_right[node])
                if not goes_right:
                    samples[place] = samples[middle]
                    samples[middle] = sample
                    middle += 1
            left_sizes[node] = middle * n_entries // n_samples - lo * n_entries // n_samples
            waiting.append((root + left[node], lo, middle))
            waiting.append((root + left[node] + 1, middle, hi))
