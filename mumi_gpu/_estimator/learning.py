"""Plan a request that adds rows."""

from functools import partial
from typing import Any

import numpy as np

from mumi_gpu._data.vectors import as_ids, as_labels, as_weights, class_means, digest_ids, on_host
from mumi_gpu._estimator import classes, commit, picking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.requests import Plan, Planner, method_for
from mumi_gpu._forest.forest import check_limits
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods import REMOVING_METHODS
from mumi_gpu._methods.base import CannotForgetError
from mumi_gpu._model import Model
from mumi_gpu._training.params import Sampling, class_weights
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
        weights = as_weights(
            None if sample_weight is None else np.atleast_1d(on_host(sample_weight)),
            n_rows,
            all_zero=True,
        )
        digests = _id_digests(model, ids, n_rows)
        old, known = (
            model,
            model.classes if model.forest.regression else classes.joined(model.classes, labels),
        )
        request = picking.by_value(model._replace(classes=known), table, labels, "raise")
        if known is not model.classes:
            check_limits(model.forest.n_features, len(known))
            sampling = _widened(model, known, request.host_labels, weights, estimator.class_weight)
            model = classes.with_classes(model, known, sampling)
        store, sampling = model.rows.with_room_for(n_rows), model.tree_params.sampling
        weights = _own_weights(sampling, request.host_labels, weights)
        numbers = store.add(
            request.rows, request.outcomes, request.digests, weights, digests, journal
        )
        sampling = sampling._replace(class_rows=sampling.class_rows + request.class_rows)
        model = model._replace(
            store=store,
            row_index=store.index,
            tree_params=model.tree_params._replace(sampling=sampling),
        )
        if known is old.classes:
            request = request._replace(numbers=numbers, weights=weights)
            edit = method.plan_learning(model, request, estimator, journal)
        else:
            edit = method.plan_all(model, estimator, journal)
        return Plan(method.name, partial(commit.edited, old, edit), {"n_learned": n_rows})

    return plan


def _id_digests(model: Model, ids: Any, n_rows: int) -> Array | None:
    if (ids is None) != (model.rows.index.ids is None):
        raise ValueError(
            "The model's rows have ids, so the new ones need them too: pass ids=."
            if ids is None
            else "The model's rows have no ids. Give it them first, with attach(X, y, ids=...)."
        )
    return None if ids is None else digest_ids(as_ids(ids, n_rows))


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


def _widened(
    model: Model, known: Array, labels: Array, weights: Array | None, class_weight: Any
) -> Sampling:
    """Return the sampling with the new classes, weighted as training would have weighted them."""
    old, places = model.tree_params.sampling, classes.places_of(model.classes, known)
    sizes = np.bincount(labels, minlength=len(known))
    named = class_weights(class_weight, known)
    if model.tree_params.is_exact:
        rates, draw_weights, scales = np.full(len(known), old.rates[0]), named, np.ones(len(known))
    else:
        scales = (
            np.ones(len(known)) if weights is None else class_means(weights, labels, len(known))
        )
        masses = old.rates * old.draw_weights * old.class_rows
        if isinstance(class_weight, str):  # each class weighs the same in all
            levels = masses.mean() / np.maximum(sizes, 1)
        else:
            old_scales = np.where(old.weight_scales > 0, old.weight_scales, 1)
            levels = named * scales * masses.sum() / ((named[places] * old_scales) @ old.class_rows)
        if old.weights_draw and class_weight != "balanced_subsample":
            rates, draw_weights = levels, np.ones(len(known))
        else:
            rates = np.full(len(known), old.mean_rate())
            rates, draw_weights = rates * (levels > 0), np.where(levels > 0, levels / rates, 1)
    for new, kept in (
        (rates, old.rates),
        (draw_weights, old.draw_weights),
        (scales, old.weight_scales),
    ):
        new[places] = kept
    return old._replace(rates=rates, draw_weights=draw_weights, weight_scales=scales)
