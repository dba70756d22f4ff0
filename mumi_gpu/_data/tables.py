"""Check users' tables, and read them a batch at a time."""

import mmap
import numbers
import sys
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray, is_cupy
from mumi_gpu.kernels.core.keys import FLOATS
from mumi_gpu.kernels.rows import encode_rows

_NUMBER_TYPES = (numbers.Real, Decimal, np.bool_)


class Encoded(NamedTuple):
    """Rows as keys, on a device."""

    compared: Array  # as the forest compares them
    single: Array  # in float32, for digests and for growing; usually the same array

    def take(self, rows: DeviceArray) -> Self:
        compared = self.compared.take(rows, axis=0)
        same = self.single is self.compared
        return type(self)(compared, compared if same else self.single.take(rows, axis=0))


def library_of(data: Any) -> str:
    return type(data).__module__.partition(".")[0]


def is_on_gpu(data: Any) -> bool:
    return is_cupy(data) or library_of(data) == "cudf"


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def is_read_only_map(table: Any) -> bool:
    while isinstance(table, np.ndarray):
        table = table.base
    return isinstance(table, mmap.mmap) and memoryview(table).readonly


def refuse_lazy(X: Any, name: str = "X") -> None:
    if hasattr(type(X), "collect"):
        raise TypeError(f"{name} is a lazy frame. Call its collect() method, and pass the result.")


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
    refuse_lazy(X, name)
    if not hasattr(X, "columns"):
        return check_array(
            X if sparse.issparse(X) or hasattr(X, "dtype") else _as_array(X),
            accept_sparse="csr",
            ensure_all_finite=False,
            ensure_min_samples=0,
            input_name=name,
        )
    if isinstance(X, pd.DataFrame) and any(dtype.kind == "O" for dtype in set(X.dtypes)):
        X = _with_objects_as_numbers(X)
    if columns := _other_than_numbers(X):
        raise ValueError(
            f"{name} has columns that do not hold numbers: {columns[:10]}. "
            "Encode them first, for example with OneHotEncoder in a Pipeline."
        )
    return X


def _as_array(rows: Any) -> HostArray:
    array = np.asarray(rows)
    return array.astype(np.float64) if array.dtype == object else array


def _with_objects_as_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """A database driver gives decimals as objects, and a row from JSON has None for a gap."""
    converted = frame.copy(deep=False)
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind != "O" or isinstance(dtype, pd.CategoricalDtype | pd.StringDtype):
            continue
        values = frame.iloc[:, place].to_numpy(object, na_value=np.nan)
        if all(issubclass(kind, _NUMBER_TYPES) for kind in set(map(type, values))):
            converted.isetitem(place, values.astype(np.float64))
    return converted


def _is_pandas_like(frame: Any) -> bool:
    """Narwhals would take 20 times as long on 100 rows of 1,000 columns, and leave the GPU."""
    return hasattr(frame, "iloc")


def _other_than_numbers(frame: Any) -> list[Any]:
    if not _is_pandas_like(frame):
        # A column of nothing but nulls has no type.
        schema = nw.from_native(frame, eager_only=True).schema
        return [
            column
            for column, dtype in schema.items()
            if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Unknown))
        ]
    dtypes = list(frame.dtypes)
    refused = {d for d in set(dtypes) if _kind(d) not in "fiub"}
    return (
        [column for column, d in zip(frame.columns, dtypes, strict=True) if d in refused]
        if refused
        else []
    )


def _kind(dtype: Any) -> str:
    return str((dtype.categories.dtype if hasattr(dtype, "categories") else dtype).kind)


def header_of(table: Any) -> Any:
    """Return a host table with the same columns, for scikit-learn's checks of them."""
    if not hasattr(table, "columns"):
        return np.zeros((0, table.shape[1]))
    return table.head(0).to_pandas() if is_on_gpu(table) else table


def feature_names_of(table: Any) -> HostArray | None:
    probe = BaseEstimator()
    validate_data(probe, header_of(table), skip_check_array=True)
    return getattr(probe, "feature_names_in_", None)


def dense(table: Any, rows: Any) -> Array:
    """Return a slice or list of a table's rows as a float array, on the table's own device."""
    if isinstance(table, np.ndarray):
        values = table[rows]
    elif is_cupy(table):
        values = table[rows if isinstance(rows, slice) else sys.modules["cupy"].asarray(rows)]
    elif sparse.issparse(table):
        values = table[rows].toarray()
    elif _is_pandas_like(table):
        whole = isinstance(rows, slice) and rows == slice(0, len(table))
        values = _frame_values(table if whole else table.iloc[rows])
    else:
        part = nw.from_native(table, eager_only=True)[rows]
        plain = all(dtype.is_float() for dtype in part.schema.values())
        values = (part if plain else part.select(nw.all().cast(nw.Float64))).to_numpy()
    if values.dtype in FLOATS:
        return values
    return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def _frame_values(frame: Any) -> HostArray:
    dtypes = set(frame.dtypes)
    real = np.float32 if dtypes == {FLOATS[0]} else np.float64
    if is_on_gpu(frame):  # cuDF fills nulls before it casts, and an integer cannot hold NaN
        return frame.astype(real).to_cupy(na_value=np.nan)
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return frame.to_numpy(real)
    return frame.to_numpy(real, na_value=np.nan)


def encode(
    device: Device, table: Any, rows: Any, double: bool, overflow: DeviceArray | None = None
) -> Encoded:
    """Encode some rows. If ``overflow[0]`` is then set, call `refuse_overflow`."""
    values = dense(table, rows)
    compared = encode_rows(device, values, double, overflow)
    return Encoded(compared, encode_rows(device, values, False) if double else compared)


def refuse_overflow(device: Device, table: Any, name: str = "X") -> NoReturn:
    """Name the first value that float32 cannot hold."""
    where = ""
    for batch in device.batches(table.shape[0], 16 * table.shape[1]):
        values = device.to_host(dense(table, batch))
        with np.errstate(over="ignore"):
            found = np.argwhere(np.isinf(values.astype(np.float32)))
        if len(found):
            row, column = found[0]
            where = f": {values[row, column]} in row {batch.start + row}, column {column}"
            break
    raise ValueError(f"{name} contains infinity or a value too large for float32{where}.")
