"""Train a forest with cuML where it can follow the settings, and with scikit-learn otherwise."""

import importlib.util
from typing import Any

import numpy as np
import sklearn
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.fixes import parse_version

from mumi_gpu._data.tables import dense
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._training.params import class_weights, count_features, count_rows, rows_for_draws
from mumi_gpu.kernels import Device, Gpu, HostArray, is_cupy

SKLEARN_VERSION = parse_version(sklearn.__version__).release[:2]
_CUML_CRITERIA = {"gini": "gini", "squared_error": "mse"}
FOREST_SETTINGS = (
    "n_estimators",
    "criterion",
    "splitter",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "min_weight_fraction_leaf",
    "max_features",
    "max_leaf_nodes",
    "min_impurity_decrease",
    "bootstrap",
    "max_samples",
    "class_weight",
    "ccp_alpha",
)


def train(
    settings: dict[str, Any],
    table: Any,
    outcomes: Outcomes,
    classes: HostArray,
    weights: HostArray | None,
    device: Device,
    run: dict[str, Any],
) -> Any:
    """Return the trainer's forest. `run` has ``n_jobs``, ``random_state``, ``verbose``."""
    settings = by_class_index(settings, classes)
    labels, targets = outcomes
    y = labels if targets is None else targets
    if isinstance(device, Gpu) and has_cuml() and not sparse.issparse(table) and fits_cuml(y):
        rate = draw_rate(settings, labels, weights)
        if cuml_obstacle(settings, rate, weights is not None) is None:
            with device.lent_to_cuml():
                # cuML would keep float64, and so compare rows differently from scikit-learn.
                X = dense(table, slice(0, len(labels))).astype(np.float32, copy=False)
                if not np.isnan(float(X.min())):
                    from cuml import ensemble

                    translated = cuml_settings(settings, X.shape, rate, run["random_state"])
                    forest, y = for_cuml(ensemble, y, translated)
                    return forest.fit(X, y, sample_weight=weights)
    X = table if sparse.issparse(table) else dense(table, slice(0, len(labels)))
    return _train_sklearn(settings, X.get() if is_cupy(X) else X, y, weights, **run)


def fits_cuml(y: HostArray) -> bool:
    return bool(np.abs(y).max() <= np.finfo(np.float32).max)


def for_cuml(library: Any, y: HostArray, translated: dict[str, Any]) -> tuple[Any, HostArray]:
    """Return an unfitted forest from one of cuML's ``ensemble`` modules, and `y` as it takes it."""
    if translated["split_criterion"] != "mse":
        return library.RandomForestClassifier(**translated), y
    shared = {name: value for name, value in translated.items() if name != "class_weight"}
    return library.RandomForestRegressor(**shared), y.astype(np.float32)


def has_cuml() -> bool:
    return importlib.util.find_spec("cuml") is not None


def cuml_obstacle(settings: dict[str, Any], rate: float, has_weights: bool) -> str | None:
    """Name a setting that cuML lacks or reads differently, if there is one."""
    weighted = has_weights or settings["class_weight"] is not None
    obstacles = {
        "splitter='random'": settings["splitter"] == "random",
        "max_leaf_nodes": settings["max_leaf_nodes"] is not None,
        "min_impurity_decrease": settings["min_impurity_decrease"] > 0,
        "min_weight_fraction_leaf": settings["min_weight_fraction_leaf"] > 0,
        "ccp_alpha": settings["ccp_alpha"] > 0,
        "class_weight='balanced_subsample'": settings["class_weight"] == "balanced_subsample",
        "weights without bootstrap": weighted and not settings["bootstrap"],
        "max_samples above the number of rows": rate > 1,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def cuml_settings(
    settings: dict[str, Any], shape: tuple[int, int], rate: float, random_state: Any
) -> dict[str, Any]:
    """Translate settings. Every number is a Python one, since cuML misreads NumPy's."""
    n_rows, n_features = shape
    n_tried = count_features(settings["max_features"], n_features)
    translated = {
        "n_estimators": int(settings["n_estimators"]),
        "split_criterion": _CUML_CRITERIA.get(settings["criterion"], "entropy"),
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


def draw_rate(settings: dict[str, Any], labels: HostArray, weights: HostArray | None) -> float:
    """Return a tree's draws for each row, as the installed scikit-learn reads ``max_samples``."""
    size = settings["max_samples"]
    class_weight = settings["class_weight"]
    n_rows = len(labels)
    if size is None or isinstance(size, int | np.integer):
        return int(size or n_rows) / n_rows
    if SKLEARN_VERSION < (1, 9):
        return max(round(size * n_rows), 1) / n_rows
    # From 1.9 it is a fraction of the total weight, which "balanced" leaves as it is.
    weights = np.ones(n_rows) if weights is None else weights
    if isinstance(class_weight, dict):
        weights = weights * np.array(list(class_weight.values()))[labels]
    return max(int(size * weights.sum()), 1) / n_rows


def by_class_index(settings: dict[str, Any], classes: HostArray) -> dict[str, Any]:
    """Return the settings for a trainer that gets the classes' indices as labels."""
    class_weight = settings["class_weight"]
    names = classes.tolist()
    if not isinstance(class_weight, dict):
        return settings
    unknown = [label for label in class_weight if label not in names]
    if unknown and len(class_weight) - len(unknown) < len(names):
        raise ValueError(f"class_weight has labels that are not in y: {unknown}.")
    by_index = dict(enumerate(class_weights(class_weight, classes).tolist()))
    return settings | {"class_weight": by_index}


def _train_sklearn(
    settings: dict[str, Any],
    X: Any,
    y: HostArray,
    weights: HostArray | None,
    verbose: bool,
    **run: Any,
) -> Any:
    from sklearn import ensemble

    own = {name: value for name, value in settings.items() if name != "splitter"}
    is_extra = settings["splitter"] == "random"
    if settings["criterion"] == "squared_error":
        kind = ensemble.ExtraTreesRegressor if is_extra else ensemble.RandomForestRegressor
        del own["class_weight"]
    else:
        kind = ensemble.ExtraTreesClassifier if is_extra else ensemble.RandomForestClassifier
    forest = kind(**own, **run)
    return forest.set_params(verbose=int(verbose)).fit(X, y, sample_weight=weights)
