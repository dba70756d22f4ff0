"""Grow subtrees again on the rows that the leaf index lists for them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from tqdm.auto import tqdm

from mumi_gpu._data.leaf_index import LeafIndex, Ranges, Subtrees
from mumi_gpu._data.sources import RowTask
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest import editing
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees, offsets_of
from mumi_gpu._training import growth
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import Array, Device

_LEAST_PER_BATCH = 4

Grower: TypeAlias = Callable[[growth.TreeBatch, Device, Encoded, Array], growth.Grown]
ForestEdit: TypeAlias = Callable[[Journal], Forest]


def regrow(
    forest: Forest,
    store: RowStore,
    index: LeafIndex,
    params: TreeParams,
    subtrees: Subtrees,
    seeds: Array,
    grid: Array | None = None,
    progress: bool = False,
    grower: Callable[[slice], Grower] = lambda _: growth.grow,
) -> ForestEdit:
    """Grow the subtrees now, and return the edit that puts them into the forest and the index.

    `grower` is told which of the subtrees a batch has.
    """
    if not len(subtrees.slots):
        return lambda journal: forest
    device, n_classes, sizes = (
        forest.device,
        forest.counts.shape[1],
        subtrees.stops - subtrees.starts,
    )
    budget = growth.samples_per_batch(device, n_classes, 0 if grid is None else len(grid))
    fetched = store.source.most_fetched()
    # Threads share a batch's trees, so it needs several, unless its rows must be fetched.
    batches = _batches(sizes, min(budget, fetched), _LEAST_PER_BATCH * (budget <= fetched))
    waiting = list[Ranges]()

    def tasks() -> Iterator[RowTask]:
        for some in batches:
            waiting.append(ranges := index.read(store, subtrees.some(some)))
            max_depths = params.max_depth - subtrees.depths[some]
            offsets = offsets_of(sizes[some], np)
            targets = None if store.targets is None else store.targets.take(ranges.samples.rows)
            batch = growth.TreeBatch(
                ranges.samples,
                offsets,
                seeds[some],
                max_depths,
                n_classes,
                params.rule,
                grid,
                targets,
            )
            yield ranges.samples.rows, partial(grower(some), batch)

    results, parts = store.map_rows(tasks()), []
    for grown in tqdm(results, "subtrees", len(batches), leave=False) if progress else results:
        write = index.writer(device, waiting.pop(0), device.to_device(grown.order))
        new = Trees(*map(device.to_device, grown.trees))
        parts.append((new, grown.sizes, device.to_device(grown.left_sizes), write))
    trees, n_nodes, left_sizes, writers = zip(*parts, strict=True)

    def apply(journal: Journal) -> Forest:
        xp = device.xp
        joined = Trees.join(trees, xp), np.concatenate(n_nodes), xp.concatenate(left_sizes)
        edited = editing.replace_subtrees(forest, subtrees.slots, *joined, journal)
        for write in writers:
            write(journal)
        return edited

    return apply


def _batches(sizes: Array, budget: int, least: int) -> list[slice]:
    """Join neighbouring subtrees into batches of about `budget` entries, or at `least` so many."""
    if sizes.sum() <= budget:
        return [slice(None)]
    budget = max(budget, least * int(np.median(sizes)))
    firsts = np.flatnonzero(np.diff(offsets_of(sizes, np)[:-1] // budget, prepend=-1))
    return [slice(*ends) for ends in pairwise([*firsts.tolist(), len(sizes)])]
