"""Replace the subtrees around the rows that leave or arrive with newly grown ones."""

from functools import partial
from typing import Any

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex, Subtrees
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._engines.regrow import balance, leaf_limit
from mumi_gpu._engines.regrow.choice import Choice, Chooser
from mumi_gpu._engines.regrow.grid import Grid
from mumi_gpu._engines.regrow.rules import Rules
from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import Changes, Edit, RemovingMethod, Request
from mumi_gpu._training import bags, growth
from mumi_gpu._training.regrowth import Regrowth
from mumi_gpu.kernels.cpu.common import scramble


class Regrow(RemovingMethod):
    name = "regrow"

    def prepare(self, model: Model, request: Request) -> Model:
        _index(model)
        _find_grid(model, request.rows)
        return model

    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        if balance.has_drifted(model):
            return self.plan_all(model, settings, journal)
        seed = model.next_seed
        choice = Chooser(model, _index(model), settings.cell_size, seed).for_removal(request)
        return _plan_subtrees(model, choice, seed, settings, journal)

    def plan_learning(
        self, model: Model, request: Request, settings: Any, journal: Journal
    ) -> Edit:
        if balance.has_drifted(model):
            return self.plan_all(model, settings, journal)
        store, sampling, forest = model.rows, model.tree_params.sampling, model.forest
        rates, weights = bags.rates_and_weights(sampling, request.host_labels, request.weights)
        if "leaf_index" in store.derived and not bags.index_new_rows(
            forest, store, sampling, model.seed, request.rows, request.numbers, rates, weights
        ):
            del store.derived["leaf_index"]
        self.prepare(model, request)
        seed = _seed_for_learning(model)
        chooser = Chooser(model, _index(model), settings.cell_size, seed)
        choice = chooser.for_learning(request, rates)
        return _plan_subtrees(model, choice, seed, settings, journal)

    def plan_all(self, model: Model, settings: Any, journal: Journal) -> Edit:
        if model.tree_params.sampling.balanced_for is not None:
            model = balance.rebalanced(model)
            _draw_again(model, journal)
        _find_grid(model, model.rows.source.take(np.zeros(0, np.int32)))
        roots = Choice.whole_trees(model, _index(model))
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
    model: Model, choice: Choice, seed: int, settings: Any, journal: Journal
) -> Edit:
    forest, store, index = model.forest, model.rows, _index(model)
    if _has_an_empty_tree(store, index, choice.subtrees):
        choice = Choice.whole_trees(model, _draw_again(model, journal))
    grid: Grid | None = store.derived.get("grid")
    if grid is not None:
        grid.take_new_values(store, journal)
    move_thresholds = None if grid is None else grid.drop_forgotten_values(store, journal)
    rules = Rules.of(model)
    n_subtrees = len(choice.subtrees.slots)
    regrowth = _regrowth(model, choice, rules, seed)
    new = None
    if n_subtrees:
        new = regrowth.grow(
            journal,
            grid=None if grid is None else grid.device_edges,
            progress=bool(settings.verbose),
            limits=rules.limits if rules.prune else None,
        )

    def apply(journal: Journal) -> tuple[Model, Changes]:
        edited = forest
        if move_thresholds is not None:
            move_thresholds(forest, journal)
        if choice.moves is not None:
            slots, old_keys, new_keys = regrowth.extras
            editing.replace_thresholds(forest, slots, old_keys, new_keys, journal)
        if new is not None:
            edited, _ = editing.replace_subtrees(
                forest, new, journal, merging=not forest.regression
            )
        if rules.limits.most_leaves:
            edited = leaf_limit.within_limit(edited, rules.limits, journal)
        return model._replace(forest=edited), {"subtrees_regrown": n_subtrees}

    return apply


def _regrowth(model: Model, choice: Choice, rules: Rules, seed: int) -> Regrowth:
    """Any moves of thresholds go to the device in the same copy, as its `extras`."""
    params = model.tree_params._replace(rule=rules.split)
    if rules.limits.most_leaves:
        least_gain = max(
            rules.split.min_gain, leaf_limit.least_useful_gain(model.forest, rules.limits)
        )
        params = params._replace(rule=rules.split._replace(min_gain=least_gain))
    # A node at the greatest depth is not split.
    depths = np.where(choice.stay_leaves, params.max_depth, choice.subtrees.depths)
    subtrees = choice.subtrees._replace(depths=depths)
    seeds = growth.tree_seeds(seed, 0, len(depths))
    return Regrowth(
        model.forest, model.rows, _index(model), params, subtrees, seeds, choice.moves or ()
    )


def _has_an_empty_tree(store: RowStore, index: LeafIndex, subtrees: Subtrees) -> bool:
    """Only a tree with no more entries than rows have gone can have lost them all."""
    most = index.most_entries(len(store.labels) - int(store.class_rows.sum()))
    roots = subtrees.some((subtrees.depths == 0) & (subtrees.stops - subtrees.starts <= most))
    return len(roots.slots) > 0 and not index.count_remaining(store, roots).all()


def _draw_again(model: Model, journal: Journal) -> LeafIndex:
    """Give all trees new draws, because the rates have changed or one has lost all its rows."""
    journal.record(partial(model.rows.derived.pop, "leaf_index", None))
    journal.assign(model.rows, "replay", None)
    model.rows.derived.pop("leaf_index", None)
    return _index(model)
