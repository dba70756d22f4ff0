"""Random classification problems and forest settings, for the defaults of ``"local"``."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import make_classification

LIMITS: list[dict[str, Any]] = [
    {},
    {},
    {"max_depth": 20},
    {"max_depth": 14},
    {"max_depth": 10},
    {"max_depth": 6},
    {"min_samples_leaf": 5},
    {"min_samples_split": 40},
    {"max_leaf_nodes": 100},
    {"max_samples": 0.5},
    {"class_weight": "balanced"},
    {"class_weight": "balanced_subsample"},
]


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _pick(rng: np.random.Generator, *options: Any) -> Any:
    return options[rng.integers(len(options))]


def _clusters(rng: np.random.Generator, n_rows: int, prior: NDArray[Any]) -> tuple[Any, Any]:
    n_informative = int(rng.integers(np.log2(len(prior)) + 3, 14))
    X, y = make_classification(
        n_rows,
        n_informative + 2 + int(rng.integers(25)),
        n_informative=n_informative,
        n_classes=len(prior),
        n_clusters_per_class=int(rng.integers(1, 4)),
        weights=prior[:-1].tolist(),
        flip_y=_pick(rng, 0, 0, 0.1, 0.3, 1) * min(0.2, prior.min()),
        class_sep=_log_uniform(rng, 0.4, 2.5),
        random_state=int(rng.integers(2**31)),
    )
    return _pick(rng, X, X, X.round()), y


def _table(rng: np.random.Generator, n_rows: int, prior: NDArray[Any]) -> tuple[Any, Any]:
    """Numbers and skewed one-hot categories, labelled by a noisy random network."""
    n_categorical = _pick(rng, 0, 0, 3, 6, 10, 25)
    n_numeric = int(rng.integers(0, 8) if n_categorical else rng.integers(2, 30))
    numeric = rng.normal(size=(n_rows, n_numeric))
    columns = [np.where(rng.random(n_numeric) < 0.4, numeric.round(), numeric)]
    for _ in range(n_categorical):
        n_levels = int(_log_uniform(rng, 2, 500 / n_categorical))
        frequency = np.arange(1, n_levels + 1) ** -rng.uniform(0.5, 2.5)
        columns.append(
            np.eye(n_levels)[rng.choice(n_levels, n_rows, p=frequency / frequency.sum())]
        )
    X = np.hstack(columns)
    relevance = rng.exponential(size=(X.shape[1], 1)) ** 1.5
    hidden = X @ (relevance * rng.normal(size=(X.shape[1], 8)))
    scores = np.tanh(hidden / hidden.std() + rng.normal(size=8)) @ rng.normal(size=(8, len(prior)))
    scores *= _log_uniform(rng, 0.4, 8) / scores.std(axis=0).mean()
    scores += rng.gumbel(size=scores.shape)
    for _ in range(40):
        scores += np.log(
            n_rows * prior / (np.bincount(scores.argmax(axis=1), minlength=len(prior)) + 1)
        )
    return X, scores.argmax(axis=1)


def _shapes(rng: np.random.Generator, n_rows: int, prior: NDArray[Any]) -> tuple[Any, Any]:
    """Classes that are thin curved sheets with clean labels, as in pattern recognition."""
    y = rng.choice(len(prior), n_rows, p=prior)
    n_styles = int(rng.integers(1, 12))
    n_features = int(_log_uniform(rng, 4, 64))
    n_latent = int(rng.integers(2, 7))
    centres = rng.normal(size=(len(prior), 1, 16)) * (rng.random((len(prior), 1, 16)) < 0.5)
    centres = centres + rng.uniform(0.2, 0.8) * rng.normal(size=(len(prior), n_styles, 16))
    hidden = _log_uniform(rng, 0.7, 3) * centres[y, rng.integers(n_styles, size=n_rows)]
    hidden += rng.normal(size=(n_rows, n_latent)) @ rng.normal(size=(n_latent, 16)) / n_latent
    mixing = rng.normal(size=(16, n_features)) * (
        rng.random((16, n_features)) < rng.uniform(0.1, 0.5)
    )
    X = 3 * np.maximum(hidden, 0) @ mixing + _log_uniform(rng, 0.2, 2) * rng.normal(
        size=(n_rows, n_features)
    )
    return _pick(rng, X, X.round()), y


def make_problem(seed: int) -> tuple[NDArray[np.float32], NDArray[np.intp], dict[str, Any]]:
    """Return rows, labels from 0 and settings for a scikit-learn forest."""
    rng = np.random.default_rng(seed)
    n_rows = int(_log_uniform(rng, 1000, 6000))
    n_classes = min(_pick(rng, 2, 2, 2, 2, 2, 3, 5, 10, 26), n_rows // 100)
    prior = rng.dirichlet(np.full(n_classes, 6.0))
    if n_classes == 2 and rng.random() < 0.6:
        rare = (
            _log_uniform(rng, 30 / n_rows, 0.35) if rng.random() < 0.4 else rng.uniform(0.05, 0.3)
        )
        prior = np.array([1 - rare, rare])
    family = _pick(rng, _clusters, _table, _table)
    if seed % 4 == 0:
        family = _shapes
        n_classes = min(_pick(rng, 2, 3, 6, 10, 20, 30), n_rows // 50)
        prior = rng.dirichlet(np.full(n_classes, _pick(rng, 4.0, 100.0)))
    X, y = family(rng, n_rows, prior)
    settings = {
        "n_estimators": _pick(rng, 50, 100, 100),
        "criterion": _pick(rng, "gini", "gini", "entropy"),
        "max_features": _pick(rng, "sqrt", "sqrt", "sqrt", "sqrt", "log2", 0.3),
        **LIMITS[seed // 4 % len(LIMITS)],
    }
    return X.astype(np.float32), np.unique(y, return_inverse=True)[1], settings
