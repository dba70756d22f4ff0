"""Grow subtrees again on the rows that the leaf index lists for them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from mumi_gpu._data.leaf_index import LeafIndex, Subtrees
from mumi_gpu._data.sources import RowTask
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest import pruning
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees, batches_of, offsets_of
from mumi_gpu._training import growth
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray
from mumi_gpu.kernels.leaf_index import Ranges
from mumi_gpu.kernels.replace import NewSubtrees, Places

_LEAST_PER_BATCH = 4
# Up to this many entries, new nodes stay in the room that the grower had, which saves a wait.
_MOST_UNPACKED = 1 << 20

type Grower = Callable[[growth.TreeBatch, Device, Encoded, Array], growth.Grown]


class Regrowth:
    """Some subtrees of a forest, and all that the device must be told of them, sent in one copy.

    The caller's own host arrays can go along, and are then in `extras`.
    """

    def __init__(
        self,
        forest: Forest,
        store: RowStore,
        index: LeafIndex,
        params: TreeParams,
        subtrees: Subtrees,
        seeds: HostArray,
        extras: Sequence[HostArray] = (),
    ) -> None:
        self._store = store
        self._index = index
        self._task = forest.task
        self._rule = params.rule
        self._n_classes = forest.counts.shape[1]
        self._sizes = subtrees.stops - subtrees.starts
        self._are_whole_trees = not subtrees.depths.any()
        self.largest = int(self._sizes.max(initial=0))
        offsets = offsets_of(self._sizes, np)
        tree_of_top = forest.offsets.searchsorted(subtrees.slots, "right") - 1
        (
            self._tops,
            self._firsts,
            self._starts,
            self._offsets,
            self._node_offsets,
            self._seeds,
            self._max_depths,
            *self.extras,
        ) = store.device.upload(
            subtrees.slots.astype(np.int32),
            tree_of_top.searchsorted(np.arange(forest.n_original + 1)),
            subtrees.starts,
            offsets,
            2 * offsets,
            seeds,
            (params.max_depth - subtrees.depths).astype(np.int32),
            *extras,
        )

    def grow(
        self,
        journal: Journal | None,
        grid: DeviceArray | None = None,
        progress: bool = False,
        grower: Callable[[slice], Grower] = lambda _: growth.grow,
        packed: bool = False,
        limits: pruning.Limits | None = None,
    ) -> NewSubtrees:
        """Grow the subtrees, and put their rows in the new order in the index.

        No prediction reads the index, so it is changed at once. Without a `journal`, a request that
        fails must drop it. `grower` is told which of the subtrees a batch has. If they are to be
        `packed`, the host waits for each batch; it does so anyway unless they are few. With
        `limits`, each subtree is pruned.
        """
        store = self._store
        device = self._store.device
        batches = self._batches(grid)
        is_large = len(batches) > 1 or self._sizes.sum() > _MOST_UNPACKED
        packed = packed or limits is not None or is_large or store.source.is_remote
        waiting = list[Ranges]()

        def tasks() -> Iterator[RowTask]:
            for some in batches:
                offsets = offsets_of(self._sizes[some], np)
                on_device = self._offsets if len(batches) == 1 else device.to_device(offsets)
                ranges = self._index.read(
                    store, self._starts[some], on_device, int(offsets[-1]), journal is not None
                )
                waiting.append(ranges)
                batch = growth.TreeBatch(
                    task=self._task,
                    samples=ranges.samples,
                    offsets=offsets,
                    seeds=self._seeds[some],
                    max_depths=self._max_depths[some],
                    n_classes=self._n_classes,
                    rule=self._rule,
                    grid=grid,
                    targets=ranges.targets if self._task.is_regression else None,
                    node_offsets=None if packed else self._node_offsets,
                )
                yield ranges.samples.rows, partial(grower(some), batch)

        results = store.map_rows(tasks())
        parts = []
        for grown in self._with_progress(results) if progress else results:
            self._index.write(device, waiting.pop(0), device.to_device(grown.order), journal)
            if limits is not None:
                grown = _pruned(grown, limits)
            trees = grown.trees.map_arrays(device.to_device)
            parts.append((trees, *map(device.to_device, (grown.sizes, grown.left_sizes))))
            del grown  # its order is as large as the batch's part of the index
        each_trees, *columns = zip(*parts, strict=True)
        trees = Trees.join(each_trees, device.xp)
        sizes, left_sizes = (_joined(column, device) for column in columns)
        places = Places(self._tops, sizes, self._firsts)
        return NewSubtrees(
            places, trees.without_thresholds(), trees.threshold, left_sizes, grid, self.largest
        )

    def _with_progress(self, results: Iterator[growth.Grown]) -> Iterator[growth.Grown]:
        unit = "trees" if self._are_whole_trees else "subtrees"
        with tqdm(desc=unit, total=len(self._sizes), leave=False) as bar:
            for grown in results:
                bar.update(len(grown.sizes))
                yield grown
                del grown  # so that two batches are never held at once

    def _batches(self, grid: DeviceArray | None) -> list[slice]:
        """Join neighbouring subtrees into batches that fit the device's working memory."""
        n_binned = 0 if grid is None else len(grid)
        sizes = self._sizes
        fitting = growth.samples_per_batch(self._store.device, self._n_classes, n_binned)
        fetched = self._store.source.most_fetched()
        budget = min(fitting, fetched)
        if sizes.sum() <= budget:
            return [slice(None)]
        # Threads share a batch's trees, so it needs several, unless its rows must be fetched.
        if fitting <= fetched:
            budget = max(budget, _LEAST_PER_BATCH * int(np.median(sizes)))
        return batches_of(offsets_of(sizes, np), budget)


def _pruned(grown: growth.Grown, limits: pruning.Limits) -> growth.Grown:
    """A split that becomes a leaf has its leaves' rows in one range already, so the order holds."""
    trees, kept = pruning.pruned(grown.trees.map_arrays(Device.to_host), limits)
    left_sizes = Device.to_host(grown.left_sizes)[kept]
    return growth.Grown(trees, np.diff(trees.offsets).astype(np.int32), left_sizes, grown.order)


def _joined(parts: Sequence[DeviceArray], device: Device) -> DeviceArray:
    return parts[0] if len(parts) == 1 else device.xp.concatenate(parts)
