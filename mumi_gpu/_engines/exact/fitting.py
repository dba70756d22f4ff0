"""Turn settings and rows into a model from our own trainer."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from mumi_gpu._data.store import RowStore
from mumi_gpu._data.vectors import could_be_classes, narrowed
from mumi_gpu._engines.exact.engine import ExactEngine
from mumi_gpu._engines.exact.trainer import train
from mumi_gpu._engines.training import FitJob, Fitted, read_training
from mumi_gpu._model import Model
from mumi_gpu._model.request import RequestSettings
from mumi_gpu._training.params import (
    NO_DEPTH_LIMIT,
    Sampling,
    TreeParams,
    class_weights,
    count_features,
    count_rows,
    uses_entropy,
)
from mumi_gpu.kernels import HostArray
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


def _class_weights(
    settings: dict[str, Any], classes: HostArray, class_rows: HostArray
) -> HostArray:
    class_weight = settings["class_weight"]
    if isinstance(class_weight, str):
        balanced = (class_rows.mean() / class_rows).tolist()
        named = {c: float(f"{w:.4}") for c, w in zip(classes.tolist(), balanced, strict=True)}
        _refuse("class_weight", settings, f"class_weight={named}")
    # It may name a class that has gone, or that is yet to come.
    if class_weight and not could_be_classes(np.array(list(class_weight), object), classes):
        raise ValueError(f"class_weight has labels of another kind than y's: {list(class_weight)}.")
    return class_weights(class_weight, classes)


def fit(job: FitJob) -> Fitted:
    training = read_training(job)
    _check_settings(job.settings, len(training.supplied.y))
    classes = training.classes
    seed = _seed_of(job.random_state)
    with job.device.active():
        store = training.supplied.stored(training.outcomes, len(classes), ExactEngine())
        params = _tree_params(job.settings, classes, store)
        store = store.on_device()
        n_trees = int(job.settings["n_estimators"])
        forest, trainer = train(store, params, n_trees, seed, bool(job.verbose))
    model = Model(
        engine=ExactEngine(trainer),
        forest=forest,
        tree_params=params,
        classes=narrowed(classes),
        row_index=store.index,
        store=store,
        seed=seed,
        masked=np.zeros(len(classes), np.int64),
    )
    fingerprint = model.engine.fingerprint(model, request=None)
    return Fitted(model._replace(fingerprint=fingerprint), "mumi", training.feature_names)


def fit_again(model: Model, job: FitJob, settings: RequestSettings) -> Model:
    return fit(job._replace(random_state=model.seed)).model


def _seed_of(random_state: int | np.random.RandomState | None) -> int:
    """Return a seed that is itself a ``random_state``, so that an auditor can fit again."""
    generator = check_random_state(random_state)
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(generator.randint(2**32, dtype=np.int64))


def _tree_params(settings: dict[str, Any], classes: HostArray, store: RowStore) -> TreeParams:
    n_classes = len(classes)
    max_leaves = int(settings["max_leaf_nodes"] or 0)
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
    return TreeParams(rule, int(max_depth), sampling, binned=False, n_rows=0, max_leaves=max_leaves)
