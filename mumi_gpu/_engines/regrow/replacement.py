"""Grow the subtrees that a request has chosen, and put them in the place of the old ones."""

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex
from mumi_gpu._engines.regrow import leaf_limit
from mumi_gpu._engines.regrow.choice import Choice
from mumi_gpu._engines.regrow.grid import Grid
from mumi_gpu._engines.regrow.rules import Rules
from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import Changes, Edit
from mumi_gpu._training import growth
from mumi_gpu._training.regrowth import Regrowth


def plan_replacement(
    model: Model,
    index: LeafIndex,
    grid: Grid | None,
    choice: Choice,
    seed: int,
    progress: bool,
    journal: Journal,
) -> Edit:
    forest = model.forest
    move_edges = None
    if grid is not None:
        grid.take_new_values(model.rows, journal)
        move_edges = grid.drop_forgotten_values(model.rows, journal)
    rules = Rules.of(model)
    n_subtrees = len(choice.subtrees.slots)
    regrowth = _regrowth(model, index, choice, rules, seed)
    new = None
    if n_subtrees:
        new = regrowth.grow(
            journal,
            grid=None if grid is None else grid.device_edges,
            progress=progress,
            limits=rules.limits if rules.prune else None,
        )

    def apply(journal: Journal) -> tuple[Model, Changes]:
        edited = forest
        if move_edges is not None:
            move_edges(forest, journal)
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


def _regrowth(model: Model, index: LeafIndex, choice: Choice, rules: Rules, seed: int) -> Regrowth:
    """Any moves of thresholds go to the device in the same copy, as its `extras`."""
    rule = rules.split
    if rules.limits.most_leaves:
        least_gain = leaf_limit.least_useful_gain(model.forest, rules.limits)
        rule = rule._replace(min_gain=max(rule.min_gain, least_gain))
    params = model.tree_params._replace(rule=rule)
    # A node at the greatest depth is not split.
    depths = np.where(choice.stay_leaves, params.max_depth, choice.subtrees.depths)
    subtrees = choice.subtrees._replace(depths=depths)
    seeds = growth.tree_seeds(seed, 0, len(depths))
    return Regrowth(model.forest, model.rows, index, params, subtrees, seeds, choice.moves or ())
