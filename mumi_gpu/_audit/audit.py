"""Judge whether a model treats forgotten rows as it treats rows it never saw."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_regressor
from sklearn.utils import check_random_state
from tqdm.auto import tqdm

from mumi_gpu._audit.report import AuditReport
from mumi_gpu._audit.statistics import AUC_TOLERANCE, Measure, bias_and_distance, matched_auc
from mumi_gpu._data.tables import is_dask
from mumi_gpu._data.vectors import as_labels, as_pair, as_targets, could_be_classes, encode_labels
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.picking import as_batch, by_value
from mumi_gpu.kernels import Array, Device


class _Basis(NamedTuple):
    """What a model and its references are all measured against."""

    classes: Array | None
    error_scale: float | None  # for a regressor, its mean absolute error on the held-out rows


def audit(
    model: Any,
    forgotten: tuple[Any, Any],
    held_out: tuple[Any, Any],
    *,
    retained: tuple[Any, Any] | None = None,
    n_references: int = 3,
    random_state: int | None = 0,
    progress: bool = True,
) -> AuditReport:
    """Test whether the forgotten rows can still be told from rows that the model never saw.

    Parameters
    ----------
    model : estimator
        Any fitted regressor or classifier with ``predict_proba``, or a pipeline that ends in one.
    forgotten, held_out : (X, y)
        Without `retained` these must come from one population, though their class mix may differ.
    retained : (X, y), optional
        The remaining training rows. Clones of the model are trained on them as references, which
        adds bias and distance, and sets the ideal membership AUC to theirs instead of 0.5.
    n_references : int, default=3
    random_state : int or None, default=0
        Seeds the references.
    progress : bool, default=True
        Show a progress bar while they train.
    """
    if n_references < 2:
        raise ValueError(f"n_references must be at least 2, got {n_references}.")
    forgotten, held_out = (
        _labelled(model, forgotten, "forgotten"),
        _labelled(model, held_out, "held_out"),
    )
    basis = _basis(model, forgotten, held_out)
    confidence, labels, accuracy = _confidence(model, forgotten, "forgotten", basis)
    unseen, unseen_labels, unseen_accuracy = _confidence(model, held_out, "held_out", basis)
    auc, margin = matched_auc(confidence, labels, unseen, unseen_labels)
    measures = {"membership AUC": Measure(auc, margin, 0.5, AUC_TOLERANCE)}
    report = AuditReport(accuracy, unseen_accuracy, measures, confidence, unseen, *basis)
    if retained is None:
        return report
    seeds = check_random_state(random_state).randint(2**31, size=n_references).tolist()
    bar = tqdm(seeds, "reference forests", disable=not progress, leave=False)
    references = (_retrain(model, retained, seed) for seed in bar)
    return compare_with_references(report, references, forgotten, held_out)


def compare_with_references(
    report: AuditReport,
    references: Iterable[Any],
    forgotten: tuple[Any, Any],
    held_out: tuple[Any, Any],
) -> AuditReport:
    confidences, aucs, basis = [], [], _Basis(report.classes, report.error_scale)
    for reference in references:
        confidence, labels, _ = _confidence(reference, forgotten, "forgotten", basis)
        unseen, unseen_labels, _ = _confidence(reference, held_out, "held_out", basis)
        confidences.append(confidence)
        aucs.append(matched_auc(confidence, labels, unseen, unseen_labels)[0])
    auc = replace(report.measures["membership AUC"], ideal=float(np.mean(aucs)))
    differences = bias_and_distance(report.forgotten_confidence, np.array(confidences))
    return replace(report, measures={"membership AUC": auc} | differences)


def _labelled(model: Any, rows: tuple[Any, Any], name: str) -> tuple[Any, Array]:
    columns, n_features = (
        getattr(model, "feature_names_in_", None),
        getattr(model, "n_features_in_", 1),
    )
    X, y = as_batch(*as_pair(rows, name), columns, n_features)
    if not X.shape[0]:
        raise ValueError(f"{name} has no rows.")
    return X, as_labels(y, X.shape[0], name)


def _basis(model: Any, forgotten: tuple[Any, Array], held_out: tuple[Any, Array]) -> _Basis:
    if is_regressor(model):
        return _Basis(None, float(np.abs(_errors(model, held_out, "held_out")).mean()) or 1.0)
    classes = model.classes_
    for _, y in (forgotten, held_out):  # a class leaves the model with its last row
        classes = np.union1d(classes, y) if could_be_classes(y, classes) else classes
    return _Basis(classes, None)


def _errors(model: Any, rows: tuple[Any, Array], name: str) -> Array:
    return as_labels(model.predict(rows[0]), len(rows[1]), "the prediction") - as_targets(
        rows[1], name
    )


def _confidence(
    model: Any, rows: tuple[Any, Array], name: str, basis: _Basis
) -> tuple[Array, Array, float]:
    """Return the probability of each row's class, the classes' indices, and the accuracy.

    For a regressor, return minus each row's scaled error, one class, and R².
    """
    classes = basis.classes
    if classes is None:
        errors, variance = _errors(model, rows, name), np.var(as_targets(rows[1]))
        r2 = 1 - np.mean(errors**2) / variance if variance else np.nan
        return -np.abs(errors) / basis.error_scale, np.zeros(len(errors)), float(r2)
    labels = encode_labels(rows[1], classes, name)
    shares = np.zeros((len(labels), len(classes)))
    shares[:, np.searchsorted(classes, model.classes_)] = Device.to_host(
        model.predict_proba(rows[0])
    )
    return (
        shares[np.arange(len(labels)), labels],
        labels,
        float(np.mean(shares.argmax(axis=1) == labels)),
    )


def _retrain(model: Any, retained: tuple[Any, Any], seed: int) -> Any:
    reference = clone(model)
    reference.set_params(
        **{name: seed for name in reference.get_params() if name.endswith("random_state")}
    )
    X, y = retained
    if not isinstance(model, MUMIForest) or is_dask(X) or model._model.row_index.weights is None:
        return reference.fit(X, y)
    table, sampling = model._table(X, "retained"), model._model.tree_params.sampling
    rows = model._read(lambda state: by_value(state, table, y, "raise"))
    # The model keeps weights relative to their class, whose level is in its sampling.
    assert rows.weights is not None
    weights = np.where(rows.numbers < 0, 1, rows.weights)
    if model.method == "exact":
        return reference.fit(X, y, sample_weight=weights)
    weights = weights * sampling.levels()[rows.host_labels]
    if model.max_samples is not None:  # as a fraction, some versions take it of the total weight
        reference.set_params(max_samples=max(1, round(sampling.mean_rate() * len(weights))))
    return reference._take_settings({"class_weight": None}).fit(X, y, sample_weight=weights)
