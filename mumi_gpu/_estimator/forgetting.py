"""Plan a request that forgets rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mumi_gpu import _engines, _masking
from mumi_gpu._data.vectors import narrowed
from mumi_gpu._engines.classes import with_classes
from mumi_gpu._estimator import picking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.picking import Skipped
from mumi_gpu._estimator.plans import Masking, Plan, Removal, for_removal
from mumi_gpu._estimator.retained import Retained
from mumi_gpu._estimator.rounding import Rounding, as_held
from mumi_gpu._estimator.settings import check
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Request, RequestSettings
from mumi_gpu.kernels import HostArray


@dataclass(kw_only=True)
class Forgetting:
    """The arguments of `unlearn`."""

    X: Any = None
    y: Any = None
    ids: Any = None
    retained: Any = None
    sample_weight: Any = None
    errors: str = "raise"
    rounding: Rounding | None = None  # if a step may have rounded the rows differently before

    def __post_init__(self) -> None:
        check("errors", self.errors)
        if (self.X is None) == (self.ids is None) or (self.X is None and self.y is not None):
            raise ValueError("Say what to forget with either X and y, or ids=.")
        if self.sample_weight is not None and self.X is None:
            raise ValueError("sample_weight is that of the rows in X, which is missing.")

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        model = _engines.under_method(model, settings.method, journal)
        if settings.method in _masking.METHODS:
            return self._plan_masking(estimator, model, settings, journal)
        return self._plan_removal(estimator, model, settings, journal)

    def _plan_removal(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        if model.store is None and self.retained is None and self.ids is None:
            raise CannotForgetError(
                "Removing rows needs the other training rows, and this model does not hold them. "
                "Give it them with attach(X, y) or sync(X, y), or pass retained=(X, y). If they "
                "are gone, method='local' can mask the rows, which the trees will still show."
            )
        retained = None if self.retained is None else Retained(estimator, model, self.retained)
        model, request, skipped = self._pick(estimator, model, retained)
        if not len(request.digests):
            return Plan(method=model.engine.name, skipped=skipped)
        if retained is not None:
            model, request = retained.attach(model, request)

        return _plan_removal(model, request, skipped, settings, journal)

    def _plan_masking(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        model, request, skipped = self._pick(estimator, model, retained=None)
        if not len(request.digests):
            return Plan(method=settings.method, skipped=skipped)
        model = _masking.prepared(model, settings)
        if model.store is not None:
            _take_out(model, request, journal)
        return Masking(
            method=settings.method,
            guarantee=_masking.GUARANTEE,
            edit=_masking.plan(model, request, settings),
            n_forgotten=len(request.digests),
            skipped=skipped,
            request=request,
        )

    def _pick(
        self, estimator: FittedForest, model: Model, retained: Retained | None
    ) -> tuple[Model, Request, Skipped]:
        """Return the rows that can be forgotten, and the model with what it has learned of them."""
        if self.ids is not None:
            return model, *picking.by_id(model, self.ids, self.errors)
        table, labels = picking.as_table_and_labels(estimator, self.X, self.y)
        asked = picking.by_value(model, table, labels, self.errors)
        if self.rounding and model.store is not None and (asked.numbers < 0).any():
            table = as_held(model, asked, self.rounding)
            asked = picking.by_value(model, table, labels, self.errors)
        if retained is not None and model.is_unlisted:
            model, asked = retained.list_rows(model, asked)
        request = picking.admit(model, asked, self.errors)
        if self.sample_weight is not None and len(request.digests):
            request = picking.with_weights(model, request, asked, self.sample_weight)
        if n_guessed := picking.count_guessed_weights(model, request):
            model = model._replace(n_guessed_weights=model.n_guessed_weights + n_guessed)
        return model, request, Skipped.rows_of(asked)


@dataclass
class Compacting:
    """The arguments of `compact`."""

    X: Any
    y: Any

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        model = _engines.under_method(model, "global", journal)
        table, labels = picking.as_table_and_labels(estimator, self.X, self.y)
        request = picking.by_value(model, table, labels)
        positions = _masking.rows_new_to_images(model, request)
        new = picking.admit(model, picking.select(model, request, positions), "raise", positions)
        if not len(request.digests):
            return Plan(method="global")
        if model.store is not None:
            _take_out(model, new, journal)
        if request.weights is not None:  # those of rows that were forgotten earlier are gone
            request.weights[request.numbers < 0] = 1
        return Masking(
            method="global",
            guarantee=_masking.GUARANTEE if len(new.digests) else None,
            edit=_masking.plan_compaction(model, request, settings),
            n_forgotten=len(new.digests),
            request=new,
        )


@dataclass
class Removing:
    """Removes rows by their numbers, whatever the ``method``, as a part of a larger request."""

    numbers: HostArray

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        model = for_removal(model, settings, journal)
        if not len(self.numbers):
            return Plan(method=model.engine.name)
        request = picking.by_number(model, self.numbers)
        return _plan_removal(model, request, Skipped(), settings, journal)


@dataclass
class RemovingIds:
    """Likewise removes any rows that have these ids."""

    ids: HostArray

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        numbers, _ = picking.find_ids(model, self.ids)
        return Removing(numbers).plan(estimator, model, settings, journal)


def _plan_removal(
    model: Model, request: Request, skipped: Skipped, settings: RequestSettings, journal: Journal
) -> Plan:
    asked = request.numbers
    request = model.engine.choose_copies(model, request, journal)
    if model.forest.edit_log is not None:
        model.forest.edit_log.note_rows(np.append(asked, request.numbers))
    model.engine.prepare(model, request)
    _take_out(model, request, journal)
    holder = model
    sampling = model.tree_params.sampling
    class_rows = np.maximum(sampling.class_rows - request.class_rows, 0)
    sampling = sampling._replace(class_rows=class_rows)
    model = model.with_sampling(sampling)
    model = model._replace(n_removed=model.n_removed + len(request.digests))
    kept = (model.rows.class_rows > 0) | (request.class_rows + model.masked == 0)
    if kept.all():
        edit = model.engine.plan_removal(model, request, settings, journal)
    else:  # no leaf may keep a count of the class
        model = with_classes(model, narrowed(model.classes[kept]), sampling.with_classes(kept))
        edit = model.engine.plan_all(model, settings, journal)
    return Removal(
        method=model.engine.name,
        guarantee=model.engine.guarantee,
        edit=edit,
        n_forgotten=len(request.digests),
        skipped=skipped,
        request=request,
        holder=holder,
        loses_a_class=not kept.all(),
    )


def _take_out(model: Model, request: Request, journal: Journal) -> None:
    if len(request.digests) >= model.rows.index.n_remaining:
        raise ValueError("These are all the remaining rows; a forest needs at least one.")
    model.rows.take_out(request.numbers, request.class_rows, model.engine.row_columns(), journal)
