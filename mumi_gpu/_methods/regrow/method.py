"""Replace the subtrees around the forgotten rows with ones grown on the remaining rows."""

from functools import partial
from typing import Any

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex, Subtrees, outermost
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods.base import Changes, Edit, Method, Request, emptied_classes
from mumi_gpu._methods.regrow.grid import Grid
from mumi_gpu._model import Model
from mumi_gpu._training import growth
from mumi_gpu._training.bags import index_rows
from mumi_gpu._training.regrowth import regrow
from mumi_gpu.kernels.subtrees import Leaving, Reach

# See `Reach`. These and the default `cell_size` were set with the shadow test on Higgs rows.
_CHANCE_PER_GAIN = 2.5
_MOST_LEAVES = 160


class Regrow(Method):
    name = "regrow"
    removes = True

    def prepare(self, model: Model, request: Request) -> Model:
        store = _store(model)
        if "leaf_index" not in store.derived:
            sampling = model.tree_params.sampling
            store.derived["leaf_index"] = index_rows(model.forest, store, sampling, model.seed)
        if model.tree_params.binned and "grid" not in store.derived:
            store.derived["grid"] = Grid.of_forest(model.forest, store, request.rows)
        return model

    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        forest, store = model.forest, _store(model)
        index: LeafIndex = store.derived["leaf_index"]
        if emptied_classes(model, request).any():
            subtrees = index.roots(forest)  # no leaf may keep a count of the class
        else:
            subtrees = _choose(model, request, index, settings.cell_size)
        if _has_an_empty_tree(store, index, subtrees):
            index = _draw_again(model, journal)
            subtrees = index.roots(forest)
        grid: Grid | None = store.derived.get("grid")
        move_thresholds = None if grid is None else grid.drop_forgotten_values(store, journal)
        edges = None if grid is None else grid.edges
        seeds = growth.tree_seeds(model.next_seed, 0, len(subtrees.slots))
        replace = regrow(
            forest, store, index, model.tree_params, subtrees, seeds, edges, bool(settings.verbose)
        )

        def apply(journal: Journal) -> tuple[Model, Changes]:
            if move_thresholds is not None:
                move_thresholds(forest, journal)
            changes = {"subtrees_regrown": len(subtrees.slots)}
            return model._replace(forest=replace(journal)), changes

        return apply


def _store(model: Model) -> RowStore:
    assert model.store is not None
    return model.store


def _choose(model: Model, request: Request, index: LeafIndex, cell_size: int) -> Subtrees:
    forest, sampling, n_rows = model.forest, model.tree_params.sampling, len(request.digests)
    rates, weights = sampling.for_rows(request.host_labels, request.weights)
    in_bag = -np.expm1(-np.maximum(rates, 1e-9)) if index.draws_are_known else np.ones(n_rows)
    if (
        in_bag.sum() * cell_size > 2 * index.offsets[-1] / forest.n_original
    ):  # they would cover the trees
        return index.roots(forest)
    rule = Reach(float(cell_size), _CHANCE_PER_GAIN, _MOST_LEAVES, model.tree_params.rule.min_leaf)
    to_device = forest.device.to_device
    numbers, weights = (
        to_device(request.numbers.astype(np.int32)),
        to_device(rates * weights / in_bag),
    )
    rows = Leaving(request.rows.compared, request.labels, numbers, weights)
    if n_rows > 1:  # so that the order of a request does not change its result
        order = to_device(request.digests.argsort(kind="stable"))
        rows = Leaving(*(part.take(order, axis=0) for part in rows))
    step = max(
        1, forest.device.working_bytes() // (forest.n_original * (64 + 16 * forest.n_classes))
    )
    found = [
        index.subtrees_around(
            forest,
            _store(model),
            Leaving(*(part[first : first + step] for part in rows)),
            rule,
            model.next_seed ^ first,
        )
        for first in range(0, n_rows, step)
    ]
    return (
        found[0]
        if n_rows == 1
        else outermost(Subtrees(*map(np.concatenate, zip(*found, strict=True))))
    )


def _has_an_empty_tree(store: RowStore, index: LeafIndex, subtrees: Subtrees) -> bool:
    """Only a tree with no more entries than rows have gone can have lost them all."""
    most = index.most_entries(len(store.labels) - int(store.class_rows.sum()))
    roots = subtrees.some((subtrees.depths == 0) & (subtrees.stops - subtrees.starts <= most))
    return len(roots.slots) > 0 and not index.read(store, roots).samples.sizes.all()


def _draw_again(model: Model, journal: Journal) -> LeafIndex:
    """Give all trees new draws, because one has lost every row that it drew."""
    store = _store(model)
    journal.record(partial(store.derived.pop, "leaf_index", None))
    journal.assign(store, "replay", None)
    index = index_rows(model.forest, store, model.tree_params.sampling, model.seed)
    store.derived["leaf_index"] = index
    return index
