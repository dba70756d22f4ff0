"""Grow every tree again, by the forest's own rules, on a table that takes the place of its rows."""

from typing import Any

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._data.vectors import class_means, narrowed
from mumi_gpu._engines.regrow.engine import RegrowEngine
from mumi_gpu._engines.training import FitJob, read_training
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu._model import Model
from mumi_gpu._model.request import RequestSettings
from mumi_gpu._training.params import Sampling, class_weights
from mumi_gpu._training.trainers import draw_rate
from mumi_gpu.kernels import HostArray


def rebuilt(old: Model, job: FitJob, settings: RequestSettings) -> Model:
    """No split of the old trees is kept, nor cuML's thresholds, which are values of old rows."""
    training = read_training(job)
    classes = narrowed(training.classes)
    engine = RegrowEngine()
    store = training.supplied.stored(training.outcomes, len(classes), engine)
    params = old.tree_params
    sampling = _sampling(job.settings, params.sampling, classes, store, training.supplied.weights)
    n_trees = old.forest.n_original
    stumps = Trees.stumps(n_trees, len(classes), old.forest.task)
    blank = Model(
        engine=engine,
        forest=Forest.build(stumps, np.ones(n_trees), n_trees, old.forest.n_features, job.device),
        tree_params=params._replace(sampling=sampling, binned=False, n_rows=0),
        classes=classes,
        row_index=store.index,
        store=store,
        seed=old.seed,
        masked=np.zeros(len(classes), np.int64),
        n_removed=old.n_forgotten,
        fingerprint=old.fingerprint,
    )
    # Nobody else has this model yet, so a failure needs nothing undone.
    edit = engine.plan_all(blank, settings, Journal())
    return edit(Journal())[0]


def _sampling(
    settings: dict[str, Any],
    old: Sampling,
    classes: HostArray,
    store: RowStore,
    sample_weight: HostArray | None,
) -> Sampling:
    """Return how the forest's trainer would draw and weigh these rows."""
    labels = store.host_labels()
    class_rows = store.class_rows * 1.0
    class_weight = settings["class_weight"]
    named = class_weights(class_weight, classes)
    scales = np.ones(len(classes)) if sample_weight is None else class_means(sample_weight, labels)
    levels = (scales > 0) / class_rows if isinstance(class_weight, str) else named * scales
    if not levels.any():
        raise ValueError("No row has a positive weight; a forest needs at least one.")
    levels /= np.average(levels, weights=class_rows)

    by_index = settings | {"class_weight": dict(enumerate(named))}
    rate = draw_rate(by_index, labels, sample_weight) if old.bootstrap else 1.0
    weights_draw = old.weights_draw and old.bootstrap
    if not weights_draw:
        chances = 1.0 * (levels > 0)
    elif class_weight == "balanced_subsample":
        chances = scales / np.average(scales, weights=class_rows)
    else:
        chances = levels
    sampling = Sampling(
        bootstrap=old.bootstrap,
        has_counts=True,
        basis="known",
        weights_draw=weights_draw,
        lacks_weights=False,
        rates=rate * chances,
        draw_weights=np.divide(levels, chances, np.ones(len(classes)), where=chances > 0),
        weight_scales=np.where(scales > 0, scales, 1),
        class_rows=class_rows,
    )
    return sampling.as_balanced() if isinstance(class_weight, str) else sampling
