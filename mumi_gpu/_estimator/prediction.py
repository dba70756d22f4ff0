"""Run a forest over a table, a batch at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mumi_gpu._data.tables import dense, is_on_gpu, refuse_overflow
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import split_gains
from mumi_gpu._model import Model
from mumi_gpu.kernels import Array, DeviceArray, HostArray, walk
from mumi_gpu.kernels.rows import encode_rows


def predict_labels(table: Any, soft: bool, model: Model) -> Array:
    forest = model.forest
    classes = model.classes
    if few := forest.tally_few(table, soft, True):
        return classes.take(few[1])
    on_device = _stays_on_device(forest, table) and classes.dtype.kind in "fiub"
    labels: Array = forest.device.to_device(classes) if on_device else classes

    def vote(X_encoded: DeviceArray) -> Array:
        winners = forest.tally(X_encoded, soft, early_exit=True)[1]
        return labels.take(winners if on_device else forest.device.to_host(winners))

    return _map_rows(forest, table, vote, (), classes.dtype, on_device)


def predict_shares(table: Any, soft: bool, model: Model) -> Array:
    forest = model.forest
    if few := forest.tally_few(table, soft, False):
        return few[0]

    def vote(X_encoded: DeviceArray) -> DeviceArray:
        return forest.tally(X_encoded, soft)[0]

    return _map_rows(
        forest, table, vote, model.classes.shape, np.float64, _stays_on_device(forest, table)
    )


def predict_means(table: Any, soft: bool, model: Model) -> HostArray:
    return predict_shares(table, soft, model)[:, 0]


def find_leaves(table: Any, soft: bool, model: Model) -> HostArray:
    forest = model.forest
    numbers = forest.level_order_numbers

    def find(X_encoded: DeviceArray) -> DeviceArray:
        return numbers[walk.find_leaves(forest.device, forest.everything, X_encoded).T]

    return _map_rows(
        forest, table, find, forest.weights.shape, np.int32, _stays_on_device(forest, table)
    )


def feature_importances(model: Model) -> HostArray:
    forest = model.forest
    importances = np.zeros(model.forest.n_features)
    for index in range(forest.n_original):
        tree, _ = forest.read(index)
        gains = np.maximum(split_gains(tree, model.tree_params.rule.entropy), 0)
        if gains.any():
            importances += np.bincount(
                tree.feature[tree.left > 0], gains / gains.sum(), len(importances)
            )
    return importances / (importances.sum() or 1)


def _stays_on_device(forest: Forest, table: Any) -> bool:
    return forest.device.name == "gpu" and is_on_gpu(table)


def _map_rows(
    forest: Forest,
    table: Any,
    task: Callable[[Array], Array],
    row_shape: tuple[int, ...],
    dtype: Any,
    on_device: bool,
) -> Array:
    device = forest.device
    n_rows = table.shape[0]
    overflow = device.xp.zeros(1, np.int32)

    def run(batch: slice) -> Array:
        result = task(encode_rows(device, dense(table, batch), forest.double, overflow))
        return result if on_device else device.to_host(result)

    def fill(batch: slice) -> None:
        output[batch] = run(batch)

    if n_rows == 1:
        output = run(slice(0, 1))
    else:
        output = (device.xp if on_device else np).empty((n_rows, *row_shape), dtype)
        row_bytes = 8 * (forest.n_features + max((forest.n_classes, *row_shape)))
        device.run_each(fill, device.batches(n_rows, row_bytes), uploads=not is_on_gpu(table))
    if overflow[0]:  # on a GPU, the one wait
        refuse_overflow(device, table)
    return output
