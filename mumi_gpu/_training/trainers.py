"""Train a forest with cuML where it can follow the settings, and with scikit-learn otherwise."""

import importlib.util
from typing import Any

import numpy as np
from scipy import sparse

from mumi_gpu._data.tables import dense
from mumi_gpu._io.readers import rows_for_draws
from mumi_gpu._training.params import count_features, count_rows
from mumi_gpu.kernels import Device, is_cupy
from mumi_gpu.kernels.cpu.common import Array

FOREST_SETTINGS = (
    "n_estimators",
    "criterion",
    "splitter",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "max_features",
    "max_leaf_nodes",
    "min_impurity_decrease",
    "bootstrap",
    "max_samples",
    "class_weight",
)


def train(
    settings: dict[str, Any],
    table: Any,
    labels: Array,
    classes: Array,
    weights: Array | None,
    device: Device,
    run: dict[str, Any],
) -> Any:
    """Return the trainer's forest. `run` has ``n_jobs``, ``random_state``, ``verbose``."""
    if isinstance(settings["class_weight"], dict):
        settings = settings | {"class_weight": _by_index(settings["class_weight"], classes)}
    X = table if sparse.issparse(table) else dense(table, slice(0, table.shape[0]))
    if (
        device.name == "gpu"
        and has_cuml()
        and cuml_obstacle(settings, X.shape[0], weights is not None) is None
    ):
        # cuML would keep float64, and so compare rows differently from scikit-learn.
        X = X if sparse.issparse(X) else X.astype(np.float32, copy=False)
        if not sparse.issparse(X) and not np.isnan(float(X.min())):
            from cuml.ensemble import RandomForestClassifier

            forest = RandomForestClassifier(**cuml_settings(settings, X.shape, run["random_state"]))
            return forest.fit(X, labels, **({} if weights is None else {"sample_weight": weights}))
    return _train_sklearn(settings, X.get() if is_cupy(X) else X, labels, weights, **run)


def has_cuml() -> bool:
    return importlib.util.find_spec("cuml") is not None


def cuml_obstacle(settings: dict[str, Any], n_rows: int, has_weights: bool) -> str | None:
    """Name a setting that cuML lacks or reads differently, if there is one."""
    weighted = has_weights or settings["class_weight"] is not None
    obstacles = {
        "splitter='random'": settings["splitter"] == "random",
        "max_leaf_nodes": settings["max_leaf_nodes"] is not None,
        "min_impurity_decrease": settings["min_impurity_decrease"] > 0,
        "class_weight='balanced_subsample'": settings["class_weight"] == "balanced_subsample",
        "weights without bootstrap": weighted and not settings["bootstrap"],
        "max_samples above the number of rows": _draw_rate(settings, n_rows) > 1,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def cuml_settings(
    settings: dict[str, Any], shape: tuple[int, int], random_state: Any
) -> dict[str, Any]:
    """Translate settings. Every number is a Python one, since cuML misreads NumPy's."""
    from sklearn.utils import check_random_state

    (n_rows, n_features), rate = shape, _draw_rate(settings, shape[0])
    n_tried = count_features(settings["max_features"], n_features)
    translated = {
        "n_estimators": int(settings["n_estimators"]),
        "split_criterion": "gini" if settings["criterion"] == "gini" else "entropy",
        "max_depth": settings["max_depth"] and int(settings["max_depth"]),
        # cuML truncates ratio * n_features in float32, which could lose a feature.
        "max_features": min(1.0, (n_tried + 0.5) / n_features),
        "bootstrap": bool(settings["bootstrap"]),
        "max_samples": rate,
        "class_weight": settings["class_weight"],
        "n_bins": min(128, n_rows),
        # cuML reads None as seed 0.
        "random_state": int(check_random_state(random_state).randint(2**31)),
    }
    # cuML sizes nodes in draws, and scikit-learn in distinct rows.
    for name, least in (("min_samples_leaf", 1), ("min_samples_split", 2)):
        size = max(least, count_rows(settings[name], n_rows))
        translated[name] = (
            round(size / rows_for_draws(1, rate))
            if size > least and settings["bootstrap"]
            else size
        )
    return translated


def _draw_rate(settings: dict[str, Any], n_rows: int) -> float:
    size = settings["max_samples"]
    return int(size) / n_rows if isinstance(size, int | np.integer) else float(size or 1)


def _by_index(class_weight: dict[Any, float], classes: Array) -> dict[int, float]:
    names = classes.tolist()
    unknown = [label for label in class_weight if label not in names]
    if unknown and len(class_weight) - len(unknown) < len(names):
        raise ValueError(f"class_weight has labels that are not in y: {unknown}.")
    return {index: class_weight.get(label, 1.0) for index, label in enumerate(names)}


def _train_sklearn(
    settings: dict[str, Any],
    X: Any,
    labels: Array,
    weights: Array | None,
    verbose: bool,
    **run: Any,
) -> Any:
    from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

    kind = ExtraTreesClassifier if settings["splitter"] == "random" else RandomForestClassifier
    forest = kind(**{name: value for name, value in settings.items() if name != "splitter"}, **run)
    return forest.set_params(verbose=int(verbose)).fit(X, labels, sample_weight=weights)
