"""The measures of forgetting, computed apart from the package's own `audit`."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import accuracy_score, average_precision_score, roc_auc_score

Labelled = tuple[NDArray[Any], NDArray[Any]]


def metric_for(y: NDArray[Any]) -> str:
    """Apply the paper's rule: AP below 1% of positives, AUC up to 20%, and otherwise accuracy."""
    sizes = np.unique(y, return_counts=True)[1]
    rare = sizes.min() / len(y) if len(sizes) == 2 else 1
    return "AP" if rare < 0.01 else "AUC" if rare <= 0.2 else "accuracy"


def score(model: Any, rows: Labelled, metric: str) -> float:
    X, y = rows
    if metric == "accuracy":
        return float(accuracy_score(y, model.predict(X)))
    if len(np.unique(y)) < 2:
        return np.nan
    scorer = roc_auc_score if metric == "AUC" else average_precision_score
    return float(scorer(y == model.classes_[1], model.predict_proba(X)[:, 1]))


def recalls(model: Any, rows: Labelled) -> NDArray[np.float64]:
    right = model.predict(rows[0]) == rows[1]
    return np.array([right[rows[1] == label].mean() for label in np.unique(rows[1])])


def confidence(model: Any, rows: Labelled) -> NDArray[np.float64]:
    """Return the probability of each row's class, or for a regressor minus its absolute error."""
    X, y = rows
    if not hasattr(model, "predict_proba"):
        return np.asarray(-np.abs(model.predict(X) - y))
    return np.asarray((model.predict_proba(X) * (y[:, None] == model.classes_)).sum(axis=1))


def regression_distance(model: Any, references: Sequence[Any], X: NDArray[Any]) -> float:
    """Return how far predictions are from retrained forests', where theirs are 1 apart."""
    theirs = [other.predict(X) for other in references]
    floor = np.mean([np.abs(first - second) for first, second in combinations(theirs, 2)])
    return float(np.abs(model.predict(X) - np.array(theirs)).mean() / floor)


def membership_auc(model: Any, forgotten: Labelled, held_out: Labelled) -> float:
    ours = confidence(model, forgotten)
    theirs = confidence(model, held_out)
    return float(roc_auc_score(np.arange(len(ours) + len(theirs)) < len(ours), np.r_[ours, theirs]))


def jitter(
    X: NDArray[Any], like: NDArray[Any], rng: np.random.Generator, size: float = 0.03
) -> NDArray[Any]:
    """Move the rows a little along the features that are not binary."""
    spread = like.std(axis=0) * (like != like.astype(bool)).any(axis=0)
    return (X + size * spread * rng.normal(size=X.shape)).astype(X.dtype)


def near_copies(
    X: NDArray[Any], y: NDArray[Any], rng: np.random.Generator, n_copies: int = 10
) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.intp]]:
    """Replace the last rows with near-copies of 20 of them, and list those."""
    n = 20 * n_copies
    rows = np.arange(len(y) - n, len(y))
    records = np.repeat(np.arange(len(y) - 20, len(y)), n_copies)
    return np.vstack([X[:-n], jitter(X[records], X, rng)]), np.r_[y[:-n], y[records]], rows


def compare(
    model: Any,
    references: Sequence[Any],
    forgotten: Labelled,
    held_out: Labelled,
    metric: str = "accuracy",
) -> dict[str, float]:
    """Measure a model against two or more forests retrained with different seeds."""

    def gap(measure: Any, *args: Any) -> Any:
        return measure(model, *args) - np.mean(
            [measure(other, *args) for other in references], axis=0
        )

    ours = confidence(model, forgotten)
    theirs = [confidence(other, forgotten) for other in references]
    floor = np.mean([np.abs(first - second) for first, second in combinations(theirs, 2)])
    classes, sizes = np.unique(held_out[1], return_counts=True)
    rare = forgotten[1] == classes[sizes.argmin()]
    near = jitter(forgotten[0], held_out[0], np.random.default_rng(0)), forgotten[1]
    their_recalls = np.array([recalls(other, held_out) for other in references])
    return {
        "bias": float(gap(confidence, forgotten).mean()),
        "bias rare": float(gap(confidence, forgotten)[rare].mean()) if rare.any() else np.nan,
        "bias near": float(gap(confidence, near).mean()),
        "distance": float(np.abs(ours - np.array(theirs)).mean() / floor) if floor else np.nan,
        "membership AUC": membership_auc(model, forgotten, held_out),
        "AUC gap": float(gap(membership_auc, forgotten, held_out)),
        "recall gap": float(np.abs(recalls(model, held_out) - their_recalls).mean()),
        "retraining's recall gap": float(np.abs(their_recalls[0] - their_recalls[1]).mean()),
        "score gap": float(gap(score, held_out, metric)),
    }
