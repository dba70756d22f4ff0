"""Replace the subtrees around the rows that leave or arrive with newly grown ones."""

from functools import partial
from typing import Any

import numpy as np

from mumi_gpu._data.leaf_index import ENTRIES_PER_VACANCY, LeafIndex, Subtrees, outermost_places
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods.base import Changes, Edit, RemovingMethod, Request
from mumi_gpu._methods.regrow.grid import Grid
from mumi_gpu._model import Model
from mumi_gpu._training import bags, growth
from mumi_gpu._training.regrowth import Regrowth
from mumi_gpu.kernels import Array
from mumi_gpu.kernels.cpu.common import scramble
from mumi_gpu.kernels.subtrees import Leaving, Reach

# See `Reach`. These and the default `cell_size` were set with the shadow test on Higgs rows.
_CHANCE_PER_GAIN = 2.5
_MOST_LEAVES = 160


class Regrow(RemovingMethod):
    name = "regrow"

    def prepare(self, model: Model, request: Request) -> Model:
        _index(model)
        _find_grid(model, request.rows)
        return model

    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        index = _index(model)
        rates, weights = model.tree_params.sampling.for_rows(request.host_labels, request.weights)
        in_bag = (
            -np.expm1(-np.maximum(rates, 1e-9)) if index.draws_are_known else np.ones(len(rates))
        )
        numbers = request.numbers if index.draws_are_known else request.numbers[:0]
        rows = _leaving(model, request._replace(numbers=numbers), rates * weights / in_bag)
        subtrees = _choose(model, rows, in_bag.sum(), settings.cell_size, model.next_seed)
        return _plan_subtrees(model, subtrees, model.next_seed, settings, journal)

    def plan_learning(
        self, model: Model, request: Request, settings: Any, journal: Journal
    ) -> Edit:
        store, sampling, forest = model.rows, model.tree_params.sampling, model.forest
        rates, weights = bags.rates_and_weights(sampling, request.host_labels, request.weights)
        if "leaf_index" in store.derived and not bags.index_new_rows(
            forest, store, sampling, model.seed, request.rows, request.numbers, rates, weights
        ):
            del store.derived["leaf_index"]
        self.prepare(model, request)
        # No split loses gain by a new row, so subtrees are chosen by their size alone.
        rows, seed = _leaving(model, request, 0 * rates), _seed_for_learning(model)
        subtrees = _choose(model, rows, -np.expm1(-rates).sum(), settings.cell_size, seed)
        return _plan_subtrees(model, subtrees, seed, settings, journal)

    def plan_all(self, model: Model, settings: Any, journal: Journal) -> Edit:
        _find_grid(model, model.rows.source.take(np.zeros(0, np.int32)))
        roots = _index(model).roots(model.forest)
        return _plan_subtrees(model, roots, _seed_for_learning(model), settings, journal)


def _seed_for_learning(model: Model) -> int:
    return int(scramble(model.next_seed, model.rows.index.n_remaining)) >> 1


def _index(model: Model) -> LeafIndex:
    derived, sampling = model.rows.derived, model.tree_params.sampling
    if "leaf_index" not in derived:
        derived["leaf_index"] = bags.index_rows(model.forest, model.rows, sampling, model.seed)
    index: LeafIndex = derived["leaf_index"]
    return index


def _find_grid(model: Model, requested: Encoded) -> None:
    if model.tree_params.binned and "grid" not in model.rows.derived:
        model.rows.derived["grid"] = Grid.of_forest(model.forest, model.rows, requested)


def _plan_subtrees(
    model: Model, subtrees: Subtrees, seed: int, settings: Any, journal: Journal
) -> Edit:
    forest, store, index = model.forest, model.rows, _index(model)
    if _has_an_empty_tree(store, index, subtrees):
        index = _draw_again(model, journal)
        subtrees = index.roots(forest)
    grid: Grid | None = store.derived.get("grid")
    if grid is not None:
        grid.take_new_values(store, journal)
    move_thresholds = None if grid is None else grid.drop_forgotten_values(store, journal)
    n_subtrees, new = len(subtrees.slots), None
    if n_subtrees:
        seeds = growth.tree_seeds(seed, 0, n_subtrees)
        job = Regrowth(forest, store, index, model.tree_params, subtrees, seeds)
        new = job.grow(journal, None if grid is None else grid.device_edges, bool(settings.verbose))

    def apply(journal: Journal) -> tuple[Model, Changes]:
        edited = forest
        if move_thresholds is not None:
            move_thresholds(forest, journal)
        if new is not None:
            edited, _ = editing.replace_subtrees(
                forest, new, journal, merging=not forest.regression
            )
        return model._replace(forest=edited), {"subtrees_regrown": n_subtrees}

    return apply


def _leaving(model: Model, request: Request, weights: Array) -> Leaving:
    device = model.forest.device
    targets = np.empty(0) if request.targets is None else request.targets
    numbers = request.numbers.astype(np.int32)
    rows = Leaving(
        *device.upload(request.rows.compared, request.host_labels, numbers, weights, targets)
    )
    if len(weights) == 1:
        return rows
    # The order of a request must not change its result.
    order = device.to_device(request.digests.argsort(kind="stable"))
    return Leaving(*(part.take(order, axis=0) if len(part) else part for part in rows))


def _choose(model: Model, rows: Leaving, n_drawn: float, cell_size: int, seed: int) -> Subtrees:
    """`n_drawn` is how many of the rows a tree is expected to have."""
    forest, index, n_rows = model.forest, _index(model), len(rows.labels)
    size = cell_size * (1 + model.rows.expects_rows / ENTRIES_PER_VACANCY)
    if n_drawn * size > 2 * index.offsets[-1] / forest.n_original:  # they would cover the trees
        return index.roots(forest)
    rule = Reach(size, _CHANCE_PER_GAIN, _MOST_LEAVES, model.tree_params.rule.min_leaf)
    # Each step has its own seed, so both devices must take the same steps.
    working_bytes = forest.device.host.working_bytes()
    step = max(1, working_bytes // (forest.n_original * (64 + 16 * forest.n_classes)))
    found = [
        index.subtrees_around(
            forest,
            model.rows,
            Leaving(*(part[first : first + step] for part in rows)),
            rule,
            seed ^ first,
        )
        for first in range(0, n_rows, step)
    ]
    if n_rows == 1:
        return found[0]
    subtrees = Subtrees(*map(np.concatenate, zip(*found, strict=True)))
    return subtrees.some(outermost_places(subtrees))


def _has_an_empty_tree(store: RowStore, index: LeafIndex, subtrees: Subtrees) -> bool:
    """Only a tree with no more entries than rows have gone can have lost them all."""
    most = index.most_entries(len(store.labels) - int(store.class_rows.sum()))
    roots = subtrees.some((subtrees.depths == 0) & (subtrees.stops - subtrees.starts <= most))
    return len(roots.slots) > 0 and not index.count_remaining(store, roots).all()


def _draw_again(model: Model, journal: Journal) -> LeafIndex:
    """Give all trees new draws, because one has lost every row that it drew."""
    journal.record(partial(model.rows.derived.pop, "leaf_index", None))
    journal.assign(model.rows, "replay", None)
    del model.rows.derived["leaf_index"]
    return _index(model)
