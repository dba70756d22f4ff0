"""What a model shows of rows: in its predictions, and in its trees."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_regressor

from mumi_gpu._audit.rows import Rows
from mumi_gpu._data.vectors import as_targets, could_be_classes, encode_labels, on_host
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.whole.adoption import estimator_for
from mumi_gpu._estimator.whole.wrappers import arrivals, has_wrapper
from mumi_gpu._forest.trees import Trees
from mumi_gpu._readers.read_sklearn import is_converted, is_sklearn_forest
from mumi_gpu.kernels import HostArray


class Basis(NamedTuple):
    """What a model and its references are all measured against."""

    classes: HostArray | None
    error_scale: float | None  # for a regressor, its mean absolute error on the held-out rows
    n_rows: int  # in training; 0 if there can be no references, without which trees tell nothing

    @classmethod
    def of(cls, model: Any, forgotten: Rows, held_out: Rows, n_rows: int) -> "Basis":
        if is_regressor(model):
            return cls(None, float(np.abs(_errors(model, held_out)).mean()) or 1.0, n_rows)
        classes = model.classes_
        for rows in (forgotten, held_out):  # a class leaves the model with its last row
            classes = np.union1d(classes, rows.y) if could_be_classes(rows.y, classes) else classes
        return cls(classes, None, n_rows)


class View(NamedTuple):
    """For a regressor, the confidence is minus the scaled error, and the score R²."""

    labels: HostArray
    confidence: HostArray
    score: float
    small_leaves: HostArray | None  # if the model has trees


def view_of(model: Any, rows: Rows, name: str, basis: Basis) -> View:
    # The leaves' means are not in the units of the errors if the targets are transformed.
    has_leaves = basis.n_rows and not has_wrapper(model, "target")
    forests = arrivals(model, rows.X, y=None) if has_leaves else []
    found = [_small_leaves(forest, rows._replace(X=X), basis) for forest, X, _ in forests]
    small_leaves = np.mean(np.array(found), axis=0) if found and found[0] is not None else None
    if basis.classes is None:
        errors = _errors(model, rows)
        variance = np.var(as_targets(rows.y, name))
        r2 = 1 - np.mean(errors**2) / variance if variance else np.nan
        return View(
            np.zeros(len(errors), int), -np.abs(errors) / basis.error_scale, float(r2), small_leaves
        )
    labels = encode_labels(rows.y, basis.classes, name)
    shares = np.zeros((len(labels), len(basis.classes)))
    shares[:, np.searchsorted(basis.classes, model.classes_)] = on_host(model.predict_proba(rows.X))
    accuracy = float(np.mean(shares.argmax(axis=1) == labels))
    return View(labels, shares[np.arange(len(labels)), labels], accuracy, small_leaves)


def _errors(model: Any, rows: Rows) -> HostArray:
    return np.ravel(on_host(model.predict(rows.X))) - as_targets(rows.y)


def _small_leaves(forest: Any, rows: Rows, basis: Basis) -> HostArray | None:
    """Add up each row's leaves, as 1 / size if the leaf is right about it and minus that if not.

    A tree grows small leaves that are right around its own rows. Masking leaves them in place, and
    makes them wrong.
    """
    if hasattr(forest, "as_treelite") and not is_sklearn_forest(forest):
        forest = estimator_for(forest).from_forest(forest)
    if isinstance(forest, MUMIForest):
        trees = forest._read(
            lambda model: model.forest.first_trees(model.forest.n_original).read_all()
        )
        nodes = (_our_nodes(tree) for tree in trees)
    elif is_sklearn_forest(forest) or hasattr(forest, "tree_"):
        nodes = (
            _sklearns_nodes(member.tree_) for member in getattr(forest, "estimators_", [forest])
        )
    else:
        return None
    votes = []
    for (shares, values), leaves in zip(
        nodes, on_host(forest.apply(rows.X)).reshape(len(rows.y), -1).T, strict=False
    ):
        if basis.error_scale is None:
            is_right = forest.classes_[values[leaves].argmax(axis=1)] == rows.y
        else:
            is_right = np.abs(values[leaves, -1] - as_targets(rows.y)) < basis.error_scale / 2
        votes.append(np.where(is_right, 1, -1) / np.maximum(shares[leaves] * basis.n_rows, 1))
    return np.mean(votes, axis=0)


def _our_nodes(tree: Trees) -> tuple[HostArray, HostArray]:
    """Return each leaf's share of the tree's weight, and its class counts or last its mean."""
    weights = tree.as_classes().counts.sum(axis=1, dtype=np.float64)
    return weights / weights.sum(), tree.counts


def _sklearns_nodes(tree: Any) -> tuple[HostArray, HostArray]:
    weights = (
        np.maximum(tree.n_node_samples, 1) if is_converted(tree) else tree.weighted_n_node_samples
    )
    return weights / weights[0], tree.value[:, 0]
