"""Plan a request that adds rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mumi_gpu._data.ids import as_ids, digests_as_held, rereadable
from mumi_gpu._data.vectors import as_labels, as_weights, on_host
from mumi_gpu._engines import classes
from mumi_gpu._estimator import picking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.forgetting import RemovingIds
from mumi_gpu._estimator.plans import Call, Plan, for_removal
from mumi_gpu._estimator.settings import check
from mumi_gpu._forest.forest import check_limits
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Request, RequestSettings
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import HostArray


@dataclass(kw_only=True)
class Learning:
    """The arguments of `learn`."""

    X: Any
    y: Any
    ids: Any = None
    sample_weight: Any = None

    def __post_init__(self) -> None:
        self.ids = rereadable(self.ids)

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        if model.store is None:
            raise CannotForgetError(
                "Adding rows needs the other training rows, and this model does not hold them. "
                "Give it them with attach(X, y) or sync(X, y)."
            )
        table, y = picking.as_table_and_labels(estimator, self.X, self.y)
        n_rows = table.shape[0]
        y = as_labels(y, n_rows)
        if not n_rows:
            return Plan(method=for_removal(model, settings, journal).engine.name)
        given = None if self.sample_weight is None else np.atleast_1d(on_host(self.sample_weight))
        sample_weight = as_weights(given, n_rows, all_zero=True)
        return Adding(table, y, self.ids, sample_weight).plan(estimator, model, settings, journal)

    def as_calls(self, replace: bool) -> list[Call]:
        """With `replace`, the rows that have these ids go first."""
        check("replace", replace)
        if not replace:
            return [self]
        if self.ids is None:
            raise ValueError("replace=True needs ids=, to say whose rows are replaced.")
        return [RemovingIds(as_ids(self.ids)), self]


@dataclass
class Adding:
    """Adds some rows, whose table, labels and weights have been checked."""

    table: Any
    y: HostArray
    ids: Any
    sample_weight: HostArray | None

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        model = for_removal(model, settings, journal)
        n_rows = len(self.y)
        ids = _id_digests(model, self.ids, n_rows)
        old = model
        known = old.classes if old.forest.regression else classes.joined(old.classes, self.y)
        check_limits(old.forest.n_features, len(known))
        request = picking.by_value(old._replace(classes=known), self.table, self.y)
        model = old.engine.widened(old, known, request.host_labels, self.sample_weight, settings)
        # The engine's index is about to change, and is not journalled.
        journal.record(old.engine.drop_caches)
        model, request = _add(model, request, self.sample_weight, ids, journal)
        if model.classes is old.classes:
            edit = model.engine.plan_learning(model, request, settings, journal)
        else:
            edit = model.engine.plan_all(model, settings, journal)
        return Plan(
            method=model.engine.name, guarantee=model.engine.guarantee, edit=edit, n_learned=n_rows
        )


def _add(
    model: Model,
    request: Request,
    sample_weight: HostArray | None,
    ids: HostArray | None,
    journal: Journal,
) -> tuple[Model, Request]:
    """Put the rows into the store, and give the request their numbers and own weights."""
    sampling = model.tree_params.sampling
    weights = _own_weights(sampling, request.host_labels, sample_weight)
    store = model.rows.with_room_for(len(request.digests))
    rows, _ = request.on_device(store.device)
    numbers = store.add(rows, request.outcomes, request.digests, weights, ids, journal)
    n_guessed = int(np.count_nonzero(sampling.weight_scales[request.host_labels] == 0))
    sampling = sampling._replace(class_rows=sampling.class_rows + request.class_rows)
    model = model.with_store(store).with_sampling(sampling)
    model = model._replace(n_guessed_weights=model.n_guessed_weights + n_guessed)
    return model, request._replace(numbers=numbers, weights=weights)


def _id_digests(model: Model, ids: Any, n_rows: int) -> HostArray | None:
    if (ids is None) != (model.rows.index.ids is None):
        raise ValueError(
            "The model's rows have ids, so the new ones need them too: pass ids=."
            if ids is None
            else "The model's rows have no ids. Give it them first, with attach(X, y, ids=...)."
        )
    if ids is None:
        return None
    # A person whom the model already has must not get a second digest.
    return digests_as_held(as_ids(ids, n_rows), model.rows.index.holds_ids)


def _own_weights(
    sampling: Sampling, labels: HostArray, weights: HostArray | None
) -> HostArray | None:
    """Put sample weights on the scale of those that the model keeps."""
    scales = sampling.weight_scales[labels]
    if weights is not None and not scales.all():
        raise ValueError(
            "The model knows how its rows' weights compare, but not their scale. Give it them "
            "first, with attach(X, y, sample_weight=...)."
        )
    own = np.divide(
        1.0 if weights is None else weights, scales, np.ones(len(labels)), where=scales > 0
    )
    with np.errstate(over="ignore"):
        own = own.astype(np.float32)
    if not np.isfinite(own).all():
        raise ValueError("sample_weight has a value too large for float32.")
    return None if (own == 1).all() else own
