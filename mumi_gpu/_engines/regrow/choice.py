"""Choose the subtrees to regrow for a request, and the thresholds above them that must move."""

import math
from typing import NamedTuple

import numpy as np

from mumi_gpu._data.leaf_index import ENTRIES_PER_VACANCY, LeafIndex, Subtrees, outermost_places
from mumi_gpu._engines.regrow import midpoints
from mumi_gpu._engines.regrow.rules import Rules
from mumi_gpu._model import Model
from mumi_gpu._model.request import Request
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.subtrees import Closeness, CloseSplits, Leaving, Reach

# See `Reach`. The first two, and the default `cell_size`, were set with the shadow test on Higgs.
_CHANCE_PER_GAIN = 2.5
_MOST_LEAVES = 160
_LEAF_RETRIES = 16.0
_CELL_BYTES = 2048  # for a row in a tree, if every split on its path is listed as close


class Choice(NamedTuple):
    subtrees: Subtrees
    stay_leaves: HostArray  # for each subtree, whether it is a leaf that is only counted again
    moves: midpoints.Moves | None = None

    @classmethod
    def whole_trees(cls, model: Model, index: LeafIndex) -> "Choice":
        return cls(index.roots(model.forest), np.zeros(model.forest.n_original, bool))


class Chooser:
    def __init__(
        self, model: Model, index: LeafIndex, cell_size: int, seed: int, has_midpoints: bool
    ) -> None:
        self._has_midpoints = has_midpoints
        self._model = model
        self._index = index
        self._size = cell_size * (1 + model.rows.expects_rows / ENTRIES_PER_VACANCY)
        self._seed = seed
        self._sampling = model.tree_params.sampling
        self._has_trainers_draws = index.draws_are_known or not self._sampling.bootstrap

    def for_removal(self, request: Request) -> Choice:
        rates, weights = self._sampling.for_rows(request.host_labels, request.weights)
        if self._index.draws_are_known:
            in_bag = -np.expm1(-np.maximum(rates, 1e-9))
        else:  # every tree may have drawn each row
            in_bag = np.ones(len(rates))
            request = request._replace(numbers=request.numbers[:0])
        n_between = 1
        if not self._has_trainers_draws:
            n_between = midpoints.rows_between_for(self._sampling.rates.min())
        closeness = Closeness(n_between, n_older=self._model.rows.n_used)
        rows = self._on_device(request, rates * weights / in_bag)
        return self._choose(rows, in_bag.sum(), closeness)

    def for_learning(self, request: Request, rates: HostArray) -> Choice:
        # No split loses gain by a new row, so subtrees are chosen by their size alone.
        rows = self._on_device(request, np.zeros(len(rates)))
        closeness = Closeness(n_between=1, n_older=int(request.numbers[0]))
        return self._choose(rows, -np.expm1(-rates).sum(), closeness)

    def _on_device(self, request: Request, weights: HostArray) -> Leaving:
        device = self._model.forest.device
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

    def _choose(self, rows: Leaving, n_drawn: float, closeness: Closeness) -> Choice:
        """`n_drawn` is how many of the rows a tree is expected to have."""
        model = self._model
        index = self._index
        if n_drawn * self._size > 2 * index.offsets[-1] / model.forest.n_original:
            return Choice.whole_trees(model, index)  # the subtrees would cover them
        rules = Rules.of(model)
        if not self._has_midpoints:
            closeness = closeness._replace(n_between=0)
        found, close = self._find(rows, rules, closeness)
        moves = None
        if len(close.slots):
            moves, regrown = midpoints.mend(
                model.forest, model.rows, index, close, closeness, self._has_trainers_draws
            )
            if len(regrown.slots):
                found.append(Choice(regrown, np.zeros(len(regrown.slots), bool)))
        if len(rows.labels) == len(found) == 1:
            return found[0]._replace(moves=moves)
        return _outermost(found)._replace(moves=moves)

    def _find(
        self, rows: Leaving, rules: Rules, closeness: Closeness
    ) -> tuple[list[Choice], CloseSplits]:
        forest = self._model.forest
        reach = Reach(
            size=self._size,
            chance_per_gain=_CHANCE_PER_GAIN,
            most_leaves=_MOST_LEAVES,
            min_leaf=rules.split.min_leaf,
            min_weight=rules.split.min_weight,
            leaf_retries=_LEAF_RETRIES if rules.stop_by_gain else math.inf,
        )
        # Each step has its own seed, so both devices must take the same steps.
        working_bytes = forest.device.host.working_bytes()
        step = max(1, working_bytes // (forest.n_original * (_CELL_BYTES + 16 * forest.n_classes)))
        found = []
        close = []
        for first in range(0, len(rows.labels), step):
            some = Leaving(*(part[first : first + step] for part in rows))
            subtrees, stay_leaves, splits = self._index.subtrees_around(
                forest, self._model.rows, some, reach, closeness, self._seed ^ first
            )
            found.append(Choice(subtrees, stay_leaves))
            close.append(splits)
        if len(close) == 1:
            return found, close[0]
        return found, CloseSplits(*map(np.concatenate, zip(*close, strict=True)))


def _outermost(found: list[Choice]) -> Choice:
    """Join choices that may overlap. A leaf is regrown if any of them regrows it."""
    subtrees = Subtrees(*map(np.concatenate, zip(*(each.subtrees for each in found), strict=True)))
    stay_leaves = np.concatenate([each.stay_leaves for each in found])
    regrown_first = stay_leaves.argsort(kind="stable")
    places = regrown_first[outermost_places(subtrees.some(regrown_first))]
    return Choice(subtrees.some(places), stay_leaves[places])
