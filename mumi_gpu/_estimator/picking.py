"""Turn what a caller asks to forget into a request, with the rows that the model can forget."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from mumi_gpu._data.ids import as_ids, digest_ids, digests_as_held, likely_mistake
from mumi_gpu._data.row_index import RowIndex, digests_of
from mumi_gpu._data.tables import (
    Encoded,
    dense,
    encode,
    is_dask,
    is_on_gpu,
    library_of,
    refuse_overflow,
)
from mumi_gpu._data.vectors import Outcomes, as_labels, as_weights, encode_outcomes, on_host
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Request
from mumi_gpu.kernels import Device, DeviceArray, HostArray, is_cupy
from mumi_gpu.kernels.rows import hash_rows

# The host encodes so many values in less time than a launch and a wait would take.
_MOST_HOST_VALUES = 1 << 14
_MOST_EXPLAINED = 5


class Skipped(NamedTuple):
    """What ``errors="ignore"`` left out of a request."""

    positions: tuple[int, ...] = ()
    n_skipped: int = 0  # an id that is repeated counts once

    @classmethod
    def rows_of(cls, request: Request) -> "Skipped":
        positions = np.flatnonzero(request.numbers < 0).tolist()
        return cls(tuple(positions), len(positions))


def as_batch(X: Any, y: Any, columns: HostArray | None, n_features: int) -> tuple[Any, Any]:
    """Turn one row with its label, an empty list, or a Dask collection into a table in memory."""
    if type(X) is np.ndarray and X.ndim == 2 and type(y) is np.ndarray and y.ndim:
        return X, y
    X, y = (part.compute() if is_dask(part) else part for part in (X, y))
    if library_of(X) == "cudf" and X.ndim == 1:
        X = X.to_pandas()
    if isinstance(X, pd.Series):
        X = pd.DataFrame([X.tolist()], columns=X.index)
    elif isinstance(X, list | tuple):
        X = np.array(X)
    if getattr(X, "shape", None) == (0,):
        X = pd.DataFrame(np.zeros((0, n_features)), columns=columns)
    elif getattr(X, "ndim", 2) == 1:
        X = X.reshape(1, -1)
    if np.isscalar(y) or getattr(y, "ndim", 1) == 0:
        y = y.reshape(1) if is_on_gpu(y) else np.reshape(y, 1)
    return X, y


def as_table_and_labels(estimator: FittedForest, X: Any, y: Any) -> tuple[Any, Any]:
    X, y = as_batch(X, y, vars(estimator).get("feature_names_in_"), estimator.n_features_in_)
    return estimator._table(X), y


def by_value(
    model: Model, table: Any, y: Any, errors: str = "raise", lenient: bool = False
) -> Request:
    """Return a request for all these rows, those that cannot be forgotten included.

    If `lenient`, a label of the classes' kind need not be one of them.
    """
    device = model.forest.device
    n_rows = table.shape[0]
    if n_rows == 1 and is_on_gpu(table) and device.name == "gpu":
        table, y = _fetch_with_labels(device, y, dense(table, slice(0, 1)))
    if not is_on_gpu(table) and n_rows * table.shape[1] <= _MOST_HOST_VALUES:
        device = device.host
    overflow = device.xp.zeros(1, np.int32)
    rows = encode(device, table, slice(0, n_rows), model.forest.double, overflow)
    hashes, overflow, y = _fetch_with_labels(device, y, hash_rows(device, rows.single), overflow)
    if overflow[0]:
        refuse_overflow(device, table)
    # A request that is sent again may name a class that went with its rows.
    lenient |= errors == "ignore" and model.engine.may_have_lost_classes(model)
    outcomes = encode_outcomes(
        as_labels(y, n_rows), model.classes, model.forest.regression, lenient=lenient
    )
    digests = digests_of(hashes, outcomes.codes)
    numbers = model.row_index.find(digests)
    numbers[outcomes.labels < 0] = -1  # a model with no list of its rows would take them
    return _request(model, rows, outcomes, digests, numbers)


def _fetch_with_labels(device: Device, y: Any, *arrays: DeviceArray) -> Sequence[Any]:
    """Return the arrays on the host, and then `y`. If it is on the device, it shares their wait."""
    if is_cupy(y) and device.name == "gpu":
        return device.fetch(*arrays, y)
    return *device.fetch(*arrays), y


def by_id(model: Model, ids: Any, errors: str) -> tuple[Request, Skipped]:
    """Return a request for every row with these ids, and the ids that have none."""
    ids = as_ids(ids)
    numbers, unknown = find_ids(model, ids)
    skipped = skip_unknown_ids([model], ids, unknown, errors)
    return by_number(model, numbers), skipped


def by_number(model: Model, numbers: HostArray) -> Request:
    store = model.rows
    return _request(model, *store.take(numbers), store.index.digests[numbers], numbers)


def find_ids(model: Model, ids: HostArray) -> tuple[HostArray, HostArray]:
    """Return the remaining rows with these ids, and which of the ids have none."""
    if model.store is None:
        raise CannotForgetError(
            "The model does not hold its rows, so it has no ids. Give it the remaining rows with "
            "attach or sync, or for a whole pipeline with mumi_gpu.adopt or mumi_gpu.sync."
        )
    index = model.store.index
    if index.ids is None:
        raise CannotForgetError(
            "The model has no ids. Pass ids= to fit, from_forest, adopt, attach or sync."
        )
    return index.find_ids(digests_as_held(ids, index.holds_ids))


def skip_unknown_ids(
    models: list[Model], ids: HostArray, unknown: HostArray, errors: str
) -> Skipped:
    if not unknown.any():
        return Skipped()
    positions = np.flatnonzero(unknown)
    if errors == "raise":
        raise ValueError(
            f"The id at {describe(positions)} is unknown: {_why_unknown(models, ids, positions)}. "
            "Nothing was changed; errors='ignore' skips such ids."
        )
    return Skipped(tuple(positions.tolist()), len(np.unique(digest_ids(ids[positions]))))


def _why_unknown(models: list[Model], ids: HostArray, positions: HostArray) -> str:
    for position, model in product(positions[:_MOST_EXPLAINED], models):
        if difference := likely_mistake(ids[position], model.rows.index.holds_ids):
            return (
                f"the model has an id that differs from the one at position {position} only in "
                f"{difference}. If that is the same person, write the id as it was in training"
            )
    return (
        "it was already forgotten or never trained on, or it is written in another way than in "
        "training"
    )


def _request(
    model: Model, rows: Encoded, outcomes: Outcomes, digests: HostArray, numbers: HostArray
) -> Request:
    weights = model.row_index.weights
    labels, targets = outcomes
    return Request(
        rows,
        labels,
        digests,
        numbers,
        None if weights is None else weights[numbers],
        np.bincount(labels + 1, minlength=len(model.classes) + 1)[1:],
        targets,
    )


def select(model: Model, request: Request, positions: HostArray) -> Request:
    device = model.forest.device
    rows = request.on_device(device)[0].take(device.to_device(positions))
    digests = request.digests[positions]
    return _request(
        model, rows, request.outcomes.take(positions), digests, model.row_index.find(digests)
    )


def admit(
    model: Model, request: Request, errors: str, positions: HostArray | None = None
) -> Request:
    """Keep the rows that the model can forget. `positions` are theirs in the caller's table."""
    allowed = request.numbers >= 0
    index = model.row_index
    if not allowed.all():
        if errors == "raise":
            refused = np.flatnonzero(~allowed) if positions is None else positions[~allowed]
            refuse_rows(model, refused)
        request = select(model, request, np.flatnonzero(allowed))
    if not isinstance(index, RowIndex):
        return request
    for name in model.engine.telling_columns:
        if (shared := index.differ_from_copies(request.numbers, getattr(index, name))).any():
            raise ValueError(
                f"The row at {describe(np.flatnonzero(allowed)[shared])} is the same for several "
                f"{name}. Say whose it is with unlearn(ids=[...])."
            )
    return request


def refuse_rows(model: Model, positions: HostArray) -> NoReturn:
    raise ValueError(
        f"The row at {describe(positions)} {_why_not(model)}. Nothing was changed; "
        "errors='ignore' skips such rows."
    )


def with_weights(model: Model, request: Request, asked: Request, sample_weight: Any) -> Request:
    """Give a request the weights of the rows that were `asked` for, unless the model knows them."""
    given = np.atleast_1d(on_host(sample_weight))
    weights = as_weights(given, len(asked.digests), all_zero=True)
    if isinstance(model.row_index, RowIndex) or weights is None:
        return request
    scales = model.tree_params.sampling.weight_scales[request.host_labels]
    if not scales.all():
        raise ValueError(
            "The model does not know the scale of its rows' weights, so it cannot use "
            "sample_weight. Leave it out, or first call attach(X, y, sample_weight=...)."
        )
    own = np.minimum(weights[asked.numbers >= 0] / scales, np.finfo(np.float32).max)
    return request._replace(weights=own.astype(np.float32))


def count_guessed_weights(model: Model, request: Request) -> int:
    """Count the rows for which the caller may have meant a copy with another weight."""
    index = model.row_index
    if not isinstance(index, RowIndex):
        return 0
    return int(index.differ_from_copies(request.numbers, index.weights).sum())


def _why_not(model: Model) -> str:
    if not isinstance(model.row_index, RowIndex):
        return (
            "was already forgotten or is requested twice (only a model that has its training rows "
            "can tell true duplicates apart)"
        )
    return (
        "was already forgotten, is requested twice, or was never trained on with these values and "
        "this label. A step such as PCA can round a row differently than at training; "
        "unlearn(ids=[...]) does not depend on that"
    )


def describe(positions: HostArray) -> str:
    if len(positions) == 1:
        return f"position {positions[0]}"
    more = f" and {len(positions) - 5:,} more" if len(positions) > 5 else ""
    return f"positions {positions[:5].tolist()}{more}"
