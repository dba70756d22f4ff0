"""Read a forest that another library trained."""

from typing import Any

import numpy as np

from mumi_gpu._data.tables import library_of
from mumi_gpu._data.vectors import as_targets
from mumi_gpu._readers.read_cuml import read_cuml
from mumi_gpu._readers.read_sklearn import is_sklearn_forest, read_sklearn
from mumi_gpu._readers.read_treelite import is_treelite_regressor, read_treelite
from mumi_gpu._readers.source import Source
from mumi_gpu.kernels import Device
from mumi_gpu.kernels.core.task import MEAN


def is_regression_forest(trained: Any) -> bool:
    if library_of(trained) == "treelite":
        return is_treelite_regressor(trained)
    return "Regressor" in type(trained).__name__


def read_forest(trained: Any, device: Device, regression: bool) -> Source:
    source = _read(trained, device)
    if source.regression != regression:
        kind = "Regressor" if source.regression else "Classifier"
        raise TypeError(
            f"This forest is a {kind.lower()}; adopt it with MUMIForest{kind}.from_forest."
        )
    for index, tree in enumerate(source.trees):
        with np.errstate(over="ignore"):
            counts = tree.as_classes().counts
        totals = counts @ np.ones(counts.shape[1], np.float32)
        if not (np.isfinite(totals).all() and counts.min() >= 0 and totals[tree.left == 0].all()):
            raise ValueError(
                f"Tree {index} has a leaf whose counts are negative, all zero, NaN or beyond "
                "float32. Extreme sample weights can cause that; scale them."
            )
        if regression:
            as_targets(tree.counts[:, MEAN], f"Tree {index}")
    return source


def _read(trained: Any, device: Device) -> Source:
    if hasattr(trained, "get_combined_model"):
        trained = trained.get_combined_model()
        if trained is None:
            raise ValueError("This multi-GPU cuML forest is not fitted yet.")
    if is_sklearn_forest(trained):
        return read_sklearn(trained, device)
    if hasattr(trained, "as_treelite"):
        return read_cuml(trained)
    if library_of(trained) == "treelite":
        return read_treelite(trained)
    raise TypeError(f"Cannot adopt a {type(trained).__name__}: {_why_not(trained)}")


def _why_not(trained: Any) -> str:
    from sklearn import ensemble

    if isinstance(
        trained,
        ensemble.RandomForestClassifier
        | ensemble.ExtraTreesClassifier
        | ensemble.RandomForestRegressor
        | ensemble.ExtraTreesRegressor,
    ):
        return (
            "it is a subclass of a scikit-learn forest that may draw rows or grow trees in its own "
            "way, so we could not regrow them as it would."
        )
    if isinstance(trained, ensemble.BaggingClassifier | ensemble.BaggingRegressor):
        return (
            "bagging gives each member its own features and settings, which we cannot regrow. "
            "Train a random forest instead; max_features=None makes it bagged trees."
        )
    if any(hasattr(trained, name) for name in ("steps", "best_params_", "calibrated_classifiers_")):
        return "pass it to mumi_gpu.adopt, with the raw training table."
    expected = "expected a random forest or extra trees from scikit-learn, cuML or Treelite."
    if hasattr(trained, "learning_rate"):
        return f"{expected} Boosted trees each depend on all those before them."
    return expected
