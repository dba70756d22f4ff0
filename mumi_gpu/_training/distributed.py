"""Train cuML's multi-GPU forest on a Dask collection."""

from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np

from mumi_gpu._data.dask_rows import DaskRows, example
from mumi_gpu._data.sources import RowSource
from mumi_gpu._data.tables import as_table, dense
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._training import trainers
from mumi_gpu.kernels import Device, Gpu, HostArray


def require_cuml(device: Device) -> Gpu:
    if not isinstance(device, Gpu) or not trainers.has_cuml():
        raise RuntimeError(
            "Fitting on a Dask collection needs GPUs and cuML. Without them, fit on X.compute(), "
            "or train a forest some other way and adopt it with from_forest."
        )
    return device


def train(
    settings: dict[str, Any],
    rows: RowSource,
    outcomes: Outcomes,
    classes: HostArray,
    random_state: Any,
) -> Any:
    """cuML pairs the blocks of X and y one to one, and takes only whole rows of numbers."""
    assert isinstance(rows, DaskRows)
    settings = trainers.by_class_index(settings, classes)
    labels, targets = outcomes
    y = labels if targets is None else targets
    rate = trainers.draw_rate(settings, labels, None)
    obstacle = trainers.cuml_obstacle(settings, rate, has_weights=False)
    obstacle = obstacle if trainers.fits_cuml(y) else "targets beyond float32"
    if obstacle or settings["class_weight"] is not None:
        raise ValueError(f"cuML's multi-GPU forest cannot train with {obstacle or 'class_weight'}.")
    sizes = [stop - start for start, stop in pairwise(rows.starts)]
    n_features = rows.shape[1]
    with require_cuml(rows.device).lent_to_cuml():
        meta = _as_floats(example(rows.collection))
        blocks = [
            da.from_delayed(dask.delayed(_as_floats)(part), (size, n_features), meta=meta)
            for part, size in zip(rows.parts, sizes, strict=True)
        ]
        from cuml.dask import ensemble

        translated = trainers.cuml_settings(settings, rows.shape, rate, random_state)
        forest, y = trainers.for_cuml(ensemble, y, translated)
        return forest.fit(da.concatenate(blocks), da.from_array(y, (tuple(sizes),)))


def _as_floats(part: Any) -> HostArray:
    return dense(as_table(part), slice(0, part.shape[0])).astype(np.float32, copy=False)
