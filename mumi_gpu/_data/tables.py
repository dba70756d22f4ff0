"""Turn users' tables and labels into what the kernels read, a batch at a time."""

import sys
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data

from mumi_gpu.kernels import Device, is_cupy
from mumi_gpu.kernels.cpu.common import Array

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class Rows(NamedTuple):
    """Labelled rows on the device."""

    keys: Array  # as the forest compares them
    single_keys: Array  # in float32, for digests and for growing; usually the same array
    labels: Array  # indices of classes

    def take(self, index: Array) -> "Rows":
        keys = self.keys[index]
        single = keys if self.single_keys is self.keys else self.single_keys[index]
        return Rows(keys, single, self.labels[index])


def library_of(data: Any) -> str:
    return type(data).__module__.partition(".")[0]


def is_on_gpu(data: Any) -> bool:
    return is_cupy(data) or library_of(data) == "cudf"


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def as_table(X: Any, name: str = "X") -> Any:
    """Check that `X` is a table of numbers, without converting its values."""
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "fiub":
        return X
    if is_cupy(X):
        if X.ndim != 2 or X.dtype.kind not in "fiub":
            raise ValueError(
                f"{name} must be a 2D array of real numbers, got {X.ndim}D of {X.dtype}."
            )
        return X
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    if not hasattr(X, "columns"):
        return check_array(
            X if sparse.issparse(X) or hasattr(X, "dtype") else _as_array(X),
            accept_sparse="csr",
            ensure_all_finite=False,
            ensure_min_samples=0,
            input_name=name,
        )
    if isinstance(X, pd.DataFrame) and (X.dtypes == np.dtype(object)).any():
        X = X.infer_objects()
    dtypes = list(X.dtypes)
    if refused := {dtype for dtype in set(dtypes) if not _is_number(dtype)}:
        columns = [
            column for column, dtype in zip(X.columns, dtypes, strict=True) if dtype in refused
        ]
        raise ValueError(
            f"{name} has columns that do not hold numbers: {columns[:10]}. "
            "Encode them first, for example with OneHotEncoder in a Pipeline."
        )
    return X


def header_of(table: Any) -> Any:
    """Return a host table with the same columns, for scikit-learn's checks of them."""
    if not hasattr(table, "columns"):
        return np.zeros((0, table.shape[1]))
    return table.head(0).to_pandas() if is_on_gpu(table) else table


def feature_names_of(table: Any) -> Array | None:
    probe = BaseEstimator()
    validate_data(probe, header_of(table), skip_check_array=True)
    return getattr(probe, "feature_names_in_", None)


def _as_array(rows: Any) -> Array:
    array = np.asarray(rows)
    return array.astype(np.float64) if array.dtype == object else array


def _is_number(dtype: Any) -> bool:
    if library_of(dtype) == "polars":
        return bool(dtype.is_numeric() or dtype.to_python() in (bool, type(None)))
    dtype = dtype.categories.dtype if hasattr(dtype, "categories") else dtype
    return dtype.kind in "fiub"


def _pick(array: Array, index: Any) -> Array:
    if isinstance(index, np.ndarray) and is_cupy(array):
        index = sys.modules["cupy"].asarray(index)
    return array[index]


def dense(table: Any, index: Any) -> Array:
    """Return some rows of a table as a float array, on the table's own device."""
    if isinstance(table, np.ndarray) or is_cupy(table):
        values = _pick(table, index)
    elif sparse.issparse(table):
        values = table[index].toarray()
    elif library_of(table) == "polars":
        part = table[index]
        values = (part if all(t.is_float() for t in part.dtypes) else part.cast(float)).to_numpy()
    else:
        part = (
            table
            if isinstance(index, slice) and index == slice(0, len(table))
            else table.iloc[index]
        )
        dtype = np.float32 if set(table.dtypes) == {_FLOATS[0]} else np.float64
        convert = part.to_cupy if library_of(table) == "cudf" else part.to_numpy
        plain = all(isinstance(dtype, np.dtype) for dtype in set(table.dtypes)) and not is_on_gpu(
            table
        )
        values = convert(dtype=dtype) if plain else convert(dtype=dtype, na_value=np.nan)
    if values.dtype in _FLOATS:
        return values
    return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def encode(device: Device, table: Any, index: Any, double: bool, name: str = "X") -> Array:
    """Return the keys of some rows. NaN is a missing value; what float32 cannot hold is refused."""
    values = dense(table, index)
    keys, overflow = device.encode_rows(values, double)
    if overflow[0]:
        values = device.to_host(values)
        with np.errstate(over="ignore"):
            row, column = np.argwhere(np.isinf(values.astype(np.float32)))[0]
        position = index.start + row if isinstance(index, slice) else index[row]
        raise ValueError(
            f"{name} contains infinity or a value too large for float32: "
            f"{values[row, column]} in row {position}, column {column}."
        )
    return keys


def encode_rows(
    device: Device, table: Any, labels: Array, index: Any, double: bool, name: str = "X"
) -> Rows:
    keys = encode(device, table, index, double, name)
    single_keys = encode(device, table, index, False, name) if double else keys
    return Rows(keys, single_keys, device.to_device(_pick(labels, index)))


def digest_table(device: Device, table: Any, labels: Array) -> Array:
    """Return the digest of every row, on the host."""
    digests = np.empty(table.shape[0], np.uint64)

    def digest(batch: slice) -> None:
        rows = encode_rows(device, table, labels, batch, double=False)
        digests[batch] = device.to_host(device.digest_rows(rows.keys, rows.labels))

    device.run_each(digest, device.batches(len(digests), 12 * table.shape[1]))
    return digests


def as_labels(y: Any, n_rows: int, name: str = "y") -> Array:
    """Return one label a row, as a vector that stays on the GPU if it is numbers there."""
    if y is None:
        raise ValueError(f"This call requires {name} to be passed, but the target {name} is None.")
    if library_of(y) == "cudf":
        y = y.to_pandas()
    if is_cupy(y):
        y = y.ravel() if y.shape[1:] == (1,) else y
    elif not (type(y) is np.ndarray and y.ndim == 1):
        y = np.asarray(y)
        y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    if y.shape != (n_rows,):
        raise ValueError(
            f"Found inconsistent numbers of samples: {n_rows} rows, but {name} has shape {y.shape}."
        )
    return y


def encode_labels(labels: Array, classes: Array, device: Device, name: str = "y") -> Array:
    """Return the index of each label among the sorted `classes`."""
    numbers = labels.dtype.kind in "fiub" and classes.dtype.kind in "fiub"
    if numbers and is_cupy(labels) and device.name == "gpu":
        known = device.to_device(classes)
    else:
        labels, known = device.to_host(labels), classes
    if numbers:
        indices = known[:-1].searchsorted(labels)
        unknown = known[indices] != labels
    else:
        indices = pd.Index(classes).get_indexer(labels)
        unknown = indices < 0
    if unknown.any():
        position = int(unknown.argmax())
        label = labels[position : position + 1].tolist()[0]
        raise ValueError(
            f"{name} has an unknown label, {label!r} at position {position}; "
            f"the model's classes are {np.array2string(classes, separator=', ', threshold=20)}."
        )
    return indices.astype(np.int32)


def as_weights(sample_weight: Any, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.asarray(
        sample_weight.get() if is_cupy(sample_weight) else sample_weight, np.float64
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), got {weights.shape}.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(
            "sample_weight must be finite and non-negative, and not all weights can be zero."
        )
    return weights
