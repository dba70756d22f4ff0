"""A forest from any trainer, whose subtrees are regrown around the rows that leave or arrive."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex, Subtrees
from mumi_gpu._data.row_set import RowSet
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._data.vectors import relative_weights
from mumi_gpu._data.weight_check import WeightCheck
from mumi_gpu._engines.regrow import balance, weights
from mumi_gpu._engines.regrow.choice import Choice, Chooser
from mumi_gpu._engines.regrow.grid import Grid
from mumi_gpu._engines.regrow.replacement import plan_replacement
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.engine import Engine
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._model.request import Edit, Request, RequestSettings
from mumi_gpu._model.saved import Arrays, Header, require
from mumi_gpu._training import bags
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import DeviceArray, HostArray
from mumi_gpu.kernels.core.hashing import scramble


class RegrowEngine(Engine):
    name = "regrow"
    guarantee = "removed"
    telling_columns = ("ids",)
    weight_tolerance = 1e-3
    allows_rounding = True

    def __init__(self) -> None:
        self.index: LeafIndex | None = None
        self.grid: Grid | None = None
        self._has_sought_grid = False

    @classmethod
    def take_over(cls, model: Model) -> Model:
        """Return another engine's model as one of ours, whose new splits try every threshold."""
        params = model.tree_params
        params = params._replace(rule=params.rule._replace(most_sorted=0))
        return model._replace(engine=cls(), tree_params=params)

    def emptied(self) -> Self:
        return type(self)()

    def carried_over(self) -> Self:
        """The grid depends on neither the labels nor the number of rows."""
        engine = self.emptied()
        engine.grid = self.grid
        engine._has_sought_grid = self._has_sought_grid
        return engine

    def drop_caches(self) -> None:
        self.index = None
        self._has_sought_grid = False
        self.grid = None

    def row_columns(self) -> dict[str, DeviceArray]:
        """The grid's edges are in the trees anyway, until the next removal."""
        return {} if self.index is None else self.index.row_columns()

    def own_weights(self, sample_weight: HostArray | None, labels: HostArray) -> HostArray | None:
        return relative_weights(sample_weight, labels)

    def checked_weights(
        self, model: Model, store: RowStore, given: HostArray | None, known: HostArray | None
    ) -> HostArray | None:
        return known if given is None else weights.checked(model, store, given, known)

    def attached(self, model: Model, sample_weight: HostArray | None) -> Model:
        return model if sample_weight is None else weights.with_scales(model, sample_weight)

    def prepare(self, model: Model, request: Request) -> None:
        self._index_of(model)
        self._seek_grid(model, request.rows)

    def plan_removal(
        self, model: Model, request: Request, settings: RequestSettings, journal: Journal
    ) -> Edit:
        if balance.has_drifted(model):
            return self.plan_all(model, settings, journal)
        seed = model.next_seed
        choice = self._chooser(model, settings, seed).for_removal(request)
        return self._plan(model, choice, seed, settings, journal)

    def plan_learning(
        self, model: Model, request: Request, settings: RequestSettings, journal: Journal
    ) -> Edit:
        if balance.has_drifted(model):
            return self.plan_all(model, settings, journal)
        self.index_new_rows(model, request)
        self.prepare(model, request)
        sampling = model.tree_params.sampling
        rates, _ = bags.rates_and_weights(sampling, request.host_labels, request.weights)
        seed = _seed_for_learning(model)
        choice = self._chooser(model, settings, seed).for_learning(request, rates)
        return self._plan(model, choice, seed, settings, journal)

    def index_new_rows(self, model: Model, request: Request) -> None:
        sampling = model.tree_params.sampling
        rates, draw_weights = bags.rates_and_weights(sampling, request.host_labels, request.weights)
        if self.index is not None and not bags.index_new_rows(
            self.index,
            model.forest,
            model.rows,
            sampling,
            model.seed,
            request.rows,
            request.numbers,
            rates,
            draw_weights,
        ):
            self.index = None

    def index_for_grafts(self) -> LeafIndex | None:
        self._has_sought_grid = False
        self.grid = None
        return self.index

    def plan_all(self, model: Model, settings: RequestSettings, journal: Journal) -> Edit:
        if model.tree_params.sampling.balanced_for is not None:
            model = balance.rebalanced(model)
            self._draw_again(model, journal)
        self._seek_grid(model, model.rows.source.take(np.zeros(0, np.int32)))
        roots = Choice.whole_trees(model, self._index_of(model))
        return self._plan(model, roots, _seed_for_learning(model), settings, journal)

    def widened(
        self,
        model: Model,
        classes: HostArray,
        labels: HostArray,
        sample_weight: HostArray | None,
        settings: RequestSettings,
    ) -> Model:
        return weights.widened(model, classes, labels, sample_weight, settings.class_weight)

    def may_have_lost_classes(self, model: Model) -> bool:
        return model.n_removed > 0

    def fingerprint(self, model: Model, request: object) -> str:
        """It starts as a hash of the trees, and each request hashes it with what it did."""
        is_replayed = model.store is not None and model.store.replay is not None
        return hashed(model.fingerprint, model.seed, model.row_index.total, is_replayed, request)

    def index_of_draws(self, model: Model) -> LeafIndex | None:
        if self.index is None and model.rows.replay is None:
            return None
        index = self._index_of(model)
        return index if index.draws_are_known else None

    @classmethod
    def restore(cls, header: Header, arrays: Arrays, params: TreeParams) -> Self:
        require(not params.rule.most_sorted, "its rule for splits is not its engine's")
        require(params.sampling.draw_weights.min() >= 1e-30, "a class's draws have no weight")
        return cls()

    def saved_fields(self, model: Model) -> Header:
        return {"n_removed": model.n_removed}

    def with_weight_check(self, row_set: RowSet, model: Model, rows: HostArray) -> RowSet:
        index = model.row_index
        assert index.weights is not None
        labels = None if model.store is None else model.store.host_labels()[rows]
        scales = model.tree_params.sampling.weight_scales
        check = WeightCheck.of(index.digests[rows], index.weights[rows], labels, scales)
        return row_set._replace(weight_check=check)

    def saved_class_weight(
        self, class_weight: dict[Any, float], gone_labels: Collection[Any]
    ) -> dict[Any, float]:
        return {label: weight for label, weight in class_weight.items() if label not in gone_labels}

    def _index_of(self, model: Model) -> LeafIndex:
        if self.index is None:
            sampling = model.tree_params.sampling
            self.index = bags.index_rows(model.forest, model.rows, sampling, model.seed)
        return self.index

    def _seek_grid(self, model: Model, requested: Encoded) -> None:
        if model.tree_params.binned and not self._has_sought_grid:
            self.grid = Grid.of_forest(model.forest, model.rows, requested)
            self._has_sought_grid = True

    def _chooser(self, model: Model, settings: RequestSettings, seed: int) -> Chooser:
        has_midpoints = self.grid is None and not model.tree_params.rule.random_splits
        return Chooser(model, self._index_of(model), settings.cell_size, seed, has_midpoints)

    def _plan(
        self, model: Model, choice: Choice, seed: int, settings: RequestSettings, journal: Journal
    ) -> Edit:
        if _has_an_empty_tree(model.rows, self._index_of(model), choice.subtrees):
            self._draw_again(model, journal)
            choice = Choice.whole_trees(model, self._index_of(model))
        index = self._index_of(model)
        progress = bool(settings.verbose)
        return plan_replacement(model, index, self.grid, choice, seed, progress, journal)

    def _draw_again(self, model: Model, journal: Journal) -> None:
        """Give all trees new draws, because the rates have changed or one has lost all its rows."""
        journal.record(self.drop_caches)
        journal.assign(model.rows, "replay", None)
        self.index = None


def _seed_for_learning(model: Model) -> int:
    return int(scramble(model.next_seed, model.rows.index.n_remaining)) >> 1


def _has_an_empty_tree(store: RowStore, index: LeafIndex, subtrees: Subtrees) -> bool:
    """Only a tree with no more entries than rows have gone can have lost them all."""
    most = index.most_entries(len(store.labels) - int(store.class_rows.sum()))
    roots = subtrees.some((subtrees.depths == 0) & (subtrees.stops - subtrees.starts <= most))
    return len(roots.slots) > 0 and not index.count_remaining(store, roots).all()
