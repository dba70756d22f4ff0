"""What `fit` gives an engine, and what it gets back."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from mumi_gpu._data.tables import feature_names_of, is_dask
from mumi_gpu._data.vectors import ONE_CLASS, Outcomes, encode_outcomes
from mumi_gpu._engines.supplied import Supplied, UserRows, example_of, read_supplied
from mumi_gpu._forest.forest import check_limits
from mumi_gpu._model import Model
from mumi_gpu.kernels import Device, HostArray


class FitJob(NamedTuple):
    rows: UserRows
    settings: dict[str, Any]  # of the trees, with the names in `trainers.FOREST_SETTINGS`
    regression: bool
    device: Device
    random_state: int | np.random.RandomState | None
    verbose: int


class Fitted(NamedTuple):
    model: Model
    trainer: str  # the library that grew the trees
    feature_names: HostArray | None


class Training(NamedTuple):
    """Checked training rows."""

    table: Any
    feature_names: HostArray | None
    supplied: Supplied
    classes: HostArray
    outcomes: Outcomes


def read_training(job: FitJob) -> Training:
    table = example_of(job.rows.X)
    if not is_dask(job.rows.X) and 0 in table.shape:
        raise ValueError(
            f"Found {table.shape[0]} sample(s) and {table.shape[1]} feature(s) "
            f"(shape={table.shape}) while a minimum of 1 is required."
        )
    names = feature_names_of(table)
    check_limits(table.shape[1], 1)
    with job.device.active():
        supplied = read_supplied(job.device, job.rows, table, double=False)
    if not job.regression:
        check_classification_targets(supplied.y)
    classes = ONE_CLASS if job.regression else np.unique(supplied.y)
    check_limits(table.shape[1], len(classes))
    outcomes = encode_outcomes(supplied.y, classes, job.regression)
    return Training(table, names, supplied, classes, outcomes)
