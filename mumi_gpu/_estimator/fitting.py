"""Assemble a model from a trained forest and, if they are at hand, its training rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.tables import (
    as_labels,
    as_table,
    as_weights,
    digest_table,
    encode_labels,
    encode_rows,
    feature_names_of,
    is_dask,
)
from mumi_gpu._forest.forest import Forest, check_limits
from mumi_gpu._io.readers import Source, keep_classes, read_forest
from mumi_gpu._methods.guards import forest_obstacle
from mumi_gpu._methods.local.out_of_bag import (
    RECENT_ROWS,
    blank_class_means,
    shipped_network,
    with_sample,
)
from mumi_gpu._model import Model
from mumi_gpu._training.params import infer_params, relative_weights
from mumi_gpu._training.trainers import train
from mumi_gpu.kernels import Cpu, Device
from mumi_gpu.kernels.cpu.common import Array

_SAMPLE_ROWS = 8192


class TrainingRows(NamedTuple):
    """What a model takes from its training rows. The table, None for Dask, is only sampled."""

    table: Any
    labels: Array  # on the host, as are the others
    digests: Array
    weights: Array | None


def train_source(
    settings: dict[str, Any],
    run: dict[str, Any],
    device: Device,
    X: Any,
    y: Any,
    sample_weight: Any,
) -> tuple[Source, TrainingRows]:
    """Check the rows, then train on them. `run` is passed on to `train`."""
    if is_dask(X):
        from mumi_gpu._data import dask as _dask

        if sample_weight is not None:
            raise ValueError("cuML's multi-GPU forest does not take sample_weight.")
        source = read_forest(_dask.train(settings, X, y, device, run["random_state"]), Cpu(1))
        return source, match_training(source, device, X, y, None)
    table = as_table(X)
    if 0 in table.shape:
        raise ValueError(
            f"Found {table.shape[0]} sample(s) and {table.shape[1]} feature(s) "
            f"(shape={table.shape}) while a minimum of 1 is required."
        )
    names, y = feature_names_of(table), device.to_host(as_labels(y, table.shape[0]))
    check_classification_targets(y)
    classes = np.unique(y)
    check_limits(table.shape[1], len(classes))
    labels, weights = encode_labels(y, classes, device), as_weights(sample_weight, len(y))
    training = TrainingRows(table, labels, digest_table(device, table, labels), weights)
    source = read_forest(
        train(settings, table, labels, classes, weights, device, run), Cpu(run["n_jobs"])
    )
    return replace(source, classes=classes, feature_names=names), training


def match_training(
    source: Source, device: Device, X: Any, y: Any, sample_weight: Any
) -> TrainingRows:
    """Check rows against the forest that they trained, and give it the names that it lacks."""
    table, y = None, y.compute() if is_dask(y) else y
    if is_dask(X):
        from mumi_gpu._data import dask as _dask

        header, n_rows = _dask.example(X), len(y)
    else:
        header = table = as_table(X)
        n_rows = table.shape[0]
    if source.n_rows not in (None, n_rows):
        raise ValueError(f"X has {n_rows:,} rows, but the forest was trained on {source.n_rows:,}.")
    if header.shape[1] != source.n_features:
        raise ValueError(
            f"X has {header.shape[1]} features, but the forest has {source.n_features}."
        )
    names, y = feature_names_of(header), device.to_host(as_labels(y, n_rows))
    if source.feature_names is None:
        source.feature_names = names
    elif names is not None and not np.array_equal(names, source.feature_names):
        raise ValueError("The feature names of X, or their order, differ from the forest's.")
    if source.classes is None:  # Treelite keeps no labels
        found, n_classes = np.unique(y), source.trees[0].counts.shape[1]
        padded = len(found) == 1 and not any(tree.counts[:, 1:].any() for tree in source.trees)
        source.classes = found if len(found) == n_classes or padded else np.arange(n_classes)
        source.trees = keep_classes(source.trees, len(source.classes))
    labels, weights = encode_labels(y, source.classes, device), as_weights(sample_weight, n_rows)
    if table is None:
        digests = _dask.DaskRows(device, X, y, source.classes, double=False).digests()
        return TrainingRows(None, labels, digests, weights)
    return TrainingRows(table, labels, digest_table(device, table, labels), weights)


def build_model(
    source: Source,
    settings: dict[str, Any],
    training: TrainingRows | None,
    seed: int,
    device: Device,
    host: Cpu,
) -> Model:
    n_trees, n_classes = len(source.trees), source.trees[0].counts.shape[1]
    forest = Forest.build(source.trees, np.ones(n_trees), n_trees, source.n_features, host).on(
        device
    )
    blank = np.zeros(n_classes, np.int64), blank_class_means(n_classes)
    if training is None:
        row_index = RowIndex(False, np.zeros(0, np.uint64))
        return Model(forest, infer_params(source, settings, None), row_index, seed, *blank)

    labels, weights = training.labels, training.weights
    weights = source.row_weights if weights is None else weights
    if weights is not None:
        source, weights = replace(source, weighted=True), relative_weights(weights, labels)
    tree_params = infer_params(
        source, settings, np.bincount(labels, minlength=n_classes).astype(np.float64)
    )
    model = Model(forest, tree_params, RowIndex(True, training.digests, weights), seed, *blank)
    if training.table is None or forest_obstacle(tree_params.sampling):
        return model
    chosen = _sample(labels, n_classes, min(_SAMPLE_ROWS, (32 << 20) // source.n_features), seed)
    rows = encode_rows(device, training.table, labels, chosen, forest.double)
    return with_sample(model, rows, None if weights is None else weights[chosen], shipped_network())


def _sample(labels: Array, n_classes: int, most: int, seed: int) -> Array:
    """Pick about as many random rows of each class as a context holds."""
    chances = min(RECENT_ROWS, max(1, most // n_classes)) / np.maximum(np.bincount(labels), 1)
    return np.flatnonzero(np.random.default_rng(seed).random(len(labels)) < chances[labels])
