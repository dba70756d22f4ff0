"""A request that has been worked out for one forest, and is yet to be applied."""

from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from mumi_gpu import _engines, _masking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.picking import Skipped
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import Changes, Edit, Request, RequestSettings


@dataclass(kw_only=True)
class Plan:
    """Without an `edit`, the request changes nothing."""

    method: str
    edit: Edit | None = None
    guarantee: str | None = None
    n_forgotten: int = 0
    n_learned: int = 0
    skipped: Skipped = field(default_factory=Skipped)
    rebuilt: bool = False
    is_request: bool = True  # or else it changes no tree, and so keeps the fingerprint

    def apply(self, old: Model, journal: Journal) -> tuple[Model, Changes]:
        """Edit the trees, while no prediction runs."""
        assert self.edit is not None
        journal.record(old.forest.drop_numbers)
        model, changes = self.edit(journal)
        model.forest.drop_numbers()
        if model.classes is not old.classes:
            changes["image_trees_removed"] = len(old.forest.weights) - old.forest.n_original
        return model, changes


@dataclass(kw_only=True)
class Removal(Plan):
    request: Request
    holder: Model  # whose index lists the request's rows, also if they are only lent to it
    loses_a_class: bool

    def apply(self, old: Model, journal: Journal) -> tuple[Model, Changes]:
        self.holder.row_index.forget(self.request.numbers, self.request.digests, journal)
        model, changes = super().apply(old, journal)
        if old.store is None:
            model = model.without_rows()
        return _masking.after_removal(model), changes


@dataclass(kw_only=True)
class Masking(Plan):
    request: Request

    def apply(self, old: Model, journal: Journal) -> tuple[Model, Changes]:
        old.row_index.forget(self.request.numbers, self.request.digests, journal)
        model, changes = super().apply(old, journal)  # last, since it may end in a wait
        return model._replace(masked=model.masked + self.request.class_rows), changes


@dataclass(kw_only=True)
class Replacing(Plan):
    """Puts a model that was grown on a whole table in the place of the old one."""

    @classmethod
    def of(cls, old: Model, new: Model, n_forgotten: int | None) -> Self:
        """Without the count, only the change in the number of rows is known."""
        knows_removals = old.knows_earlier_removals and n_forgotten is not None
        if n_forgotten is None:
            n_forgotten = max(old.n_rows - new.n_rows, 0)
        n_learned = max(new.n_rows - old.n_rows + n_forgotten, 0)
        new = new._replace(
            n_removed=old.n_forgotten + n_forgotten,
            knows_earlier_removals=knows_removals,
            has_unsure_rows=False,
        )
        if np.array_equal(new.classes, old.classes):
            new = new._replace(classes=old.classes)
        changes = {
            "subtrees_regrown": new.forest.n_original,
            "image_trees_removed": len(old.forest.weights) - old.forest.n_original,
        }
        return cls(
            method=new.engine.name,
            guarantee=new.engine.guarantee,
            edit=lambda _: (new, changes),
            n_forgotten=n_forgotten,
            n_learned=n_learned,
            rebuilt=True,
        )


def for_removal(model: Model, settings: RequestSettings, journal: Journal) -> Model:
    """Return the model under its ``method``. One that only masks leaves the choice to the model."""
    if settings.method in _engines.KINDS:
        return _engines.under_method(model, settings.method, journal)
    return model


class Call(Protocol):
    """The arguments of a public call that changes a forest."""

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        """Work out the request while predictions go on, so without changing what they read."""
