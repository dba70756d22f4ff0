"""Turn settings and rows into a model from our own trainer."""

from typing import Any

import numpy as np

from mumi_gpu._data.vectors import could_be_classes, narrowed
from mumi_gpu._engines.exact import trainer as exact
from mumi_gpu._engines.exact.engine import Exact
from mumi_gpu._engines.regrow.fitting import Training
from mumi_gpu._methods import new_states
from mumi_gpu._model import Model
from mumi_gpu._model import fingerprint as _fingerprint
from mumi_gpu._training.params import (
    NO_DEPTH_LIMIT,
    Sampling,
    TreeParams,
    class_weights,
    count_features,
    count_rows,
    uses_entropy,
)
from mumi_gpu.kernels import Array
from mumi_gpu.kernels.grow import SplitRule

# Each request regrows about this many rows in a tree. Up to it, every threshold is tried.
MOST_SORTED = 128


def _check_settings(settings: dict[str, Any], n_rows: int) -> None:
    """Refuse settings through which one row would change every node."""
    for name in ("min_samples_split", "min_samples_leaf"):
        if not isinstance(settings[name], int | np.integer):
            least = 2 if name == "min_samples_split" else 1
            _refuse(name, settings, f"{name}={max(least, count_rows(settings[name], n_rows))}")
    if isinstance(size := settings["max_samples"], int | np.integer):
        _refuse("max_samples", settings, f"max_samples={min(size / n_rows, 1.0):.3}")
    if (size or 1) > 1:
        raise ValueError(f"With method='exact', max_samples must be at most 1.0, got {size!r}.")
    for name in ("min_weight_fraction_leaf", "min_impurity_decrease", "ccp_alpha"):
        if settings[name]:
            _refuse(name, settings, "min_samples_leaf or max_depth")
    if settings["splitter"] != "best":
        raise ValueError("With method='exact', splitter must be 'best'.")


def _refuse(name: str, settings: dict[str, Any], instead: str) -> None:
    raise ValueError(
        f"With method='exact', {name}={settings[name]!r} would make every tree depend on the "
        f"number of rows. Use {instead} instead."
    )


def _class_weights(settings: dict[str, Any], classes: Array, class_rows: Array) -> Array:
    class_weight = settings["class_weight"]
    if isinstance(class_weight, str):
        balanced = (class_rows.mean() / class_rows).tolist()
        named = {c: float(f"{w:.4}") for c, w in zip(classes.tolist(), balanced, strict=True)}
        _refuse("class_weight", settings, f"class_weight={named}")
    # It may name a class that has gone, or that is yet to come.
    if class_weight and not could_be_classes(np.array(list(class_weight), object), classes):
        raise ValueError(f"class_weight has labels of another kind than y's: {list(class_weight)}.")
    return class_weights(class_weight, classes)


def train_exact_model(
    settings: dict[str, Any], training: Training, seed: int, progress: bool
) -> Model:
    _check_settings(settings, len(training.supplied.y))
    classes = training.classes
    store = training.supplied.stored(training.outcomes, len(classes), exact=True)
    n_classes, max_leaves = len(classes), int(settings["max_leaf_nodes"] or 0)
    sampling = Sampling(
        bootstrap=bool(settings["bootstrap"]),
        has_counts=True,
        basis="known",
        weights_draw=False,
        lacks_weights=False,
        rates=np.full(n_classes, float(settings["max_samples"] or 1)),
        draw_weights=_class_weights(settings, classes, store.class_rows),
        weight_scales=np.ones(n_classes),
        class_rows=store.class_rows * 1.0,
    )
    rule = SplitRule(
        max_features=count_features(settings["max_features"], store.source.shape[1]),
        min_split=int(min(settings["min_samples_split"], NO_DEPTH_LIMIT)),
        min_leaf=int(min(settings["min_samples_leaf"], NO_DEPTH_LIMIT)),
        min_gain=0.0,
        entropy=uses_entropy(settings),
        random_splits=False,
        most_sorted=MOST_SORTED,
    )
    max_depth = min(
        settings["max_depth"] or NO_DEPTH_LIMIT, max_leaves or NO_DEPTH_LIMIT, NO_DEPTH_LIMIT
    )
    params, store = (
        TreeParams(rule, int(max_depth), sampling, False, 0, max_leaves),
        store.on_device(),
    )
    forest, store.derived[Exact.name] = exact.train(
        store, params, int(settings["n_estimators"]), seed, progress
    )
    masked = np.zeros(n_classes, np.int64)
    model = Model(
        forest,
        params,
        narrowed(classes),
        store.index,
        store,
        seed,
        0,
        masked,
        new_states(n_classes),
    )
    return model._replace(fingerprint=_fingerprint.of_exact(model))
