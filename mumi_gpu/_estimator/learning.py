"""Plan a request that adds rows."""

from functools import partial
from typing import Any

import numpy as np

from mumi_gpu._data.ids import as_ids, digests_as_held
from mumi_gpu._data.vectors import as_labels, as_weights, on_host
from mumi_gpu._estimator import classes, commit, picking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.requests import Plan, Planner, method_for
from mumi_gpu._forest.forest import check_limits
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods import REMOVING_METHODS
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Request
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import Array


def learning(estimator: FittedForest, X: Any, y: Any, ids: Any, sample_weight: Any) -> Planner:
    def plan(model: Model, journal: Journal) -> Plan:
        if model.store is None:
            raise CannotForgetError(
                "Adding rows needs the other training rows, and this model does not hold them. "
                "Give it them with attach(X, y)."
            )
        name = estimator.method if estimator.method in REMOVING_METHODS else "auto"
        name, model = method_for(model, name, journal)
        method = REMOVING_METHODS[name]
        table, labels = picking.as_table_and_labels(estimator, X, y)
        labels = as_labels(labels, n_rows := table.shape[0])
        if not len(labels):
            return Plan(method.name, None, {})
        given = None if sample_weight is None else np.atleast_1d(on_host(sample_weight))
        weights, id_digests = (
            as_weights(given, n_rows, all_zero=True),
            _id_digests(model, ids, n_rows),
        )
        old = model
        class_weight = getattr(estimator, "class_weight", None)  # a regressor has none
        known = old.classes if old.forest.regression else classes.joined(old.classes, labels)
        request = picking.by_value(old._replace(classes=known), table, labels, "raise")
        if known is old.classes and _revives_a_class(old, request, class_weight):
            known = known.copy()  # so that it is dealt with as a new one
        if known is not old.classes:
            check_limits(old.forest.n_features, len(known))
            model = classes.widened(old, known, request.host_labels, weights, class_weight)
        scales = model.tree_params.sampling.weight_scales[request.host_labels]
        weights = _own_weights(model.tree_params.sampling, request.host_labels, weights)
        model, request = _add(model, request._replace(weights=weights), id_digests, journal)
        if n_guessed := np.count_nonzero(scales == 0):
            old = old._replace(n_guessed_weights=old.n_guessed_weights + int(n_guessed))
            model = model._replace(n_guessed_weights=old.n_guessed_weights)
        # The trees share their splits' sizes with the index, which is about to change.
        journal.record(old.rows.derived.clear)
        if known is old.classes:
            edit = method.plan_learning(model, request, estimator, journal)
        else:
            edit = method.plan_all(model, estimator, journal)
        return Plan(method.name, partial(commit.edited, old, edit), {"n_learned": n_rows})

    return plan


def _revives_a_class(model: Model, request: Request, class_weight: Any) -> bool:
    return bool(classes.weightless(model, class_weight) @ request.class_rows)


def _add(
    model: Model, request: Request, ids: Array | None, journal: Journal
) -> tuple[Model, Request]:
    store, params = model.rows.with_room_for(len(request.digests)), model.tree_params
    rows, _ = request.on_device(store.device)
    numbers = store.add(rows, request.outcomes, request.digests, request.weights, ids, journal)
    sampling = params.sampling._replace(class_rows=params.sampling.class_rows + request.class_rows)
    model = model._replace(
        store=store, row_index=store.index, tree_params=params._replace(sampling=sampling)
    )
    return model, request._replace(numbers=numbers)


def _id_digests(model: Model, ids: Any, n_rows: int) -> Array | None:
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


def _own_weights(sampling: Sampling, labels: Array, weights: Array | None) -> Array | None:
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
