"""Check what users give for each row: its label, its weight and its id."""

import decimal
import numbers
import re
import uuid
from collections.abc import KeysView, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from mumi_gpu._data.tables import is_dask, library_of
from mumi_gpu.kernels import Array, is_cupy

_NUMBERS = "fiub"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
ONE_CLASS = np.zeros(1, np.int64)  # the classes of a regression model
_LARGEST_TARGET = 1e140  # so that sums of squares stay finite


def on_host(vector: Any) -> Any:
    vector = vector.compute() if is_dask(vector) else vector
    if library_of(vector) == "cudf":
        return vector.to_pandas()
    return vector.get() if is_cupy(vector) else vector


def _as_array(vector: Any, name: str, dtype: Any = None) -> Array:
    """NumPy would drop a mask, and use the values that lie under it."""
    vector = on_host(vector)
    if isinstance(vector, np.ma.MaskedArray) and np.ma.is_masked(vector):
        position = np.ma.getmaskarray(vector).argmax()
        raise ValueError(f"{name} has a masked entry at position {position}.")
    return np.asarray(vector, dtype)


def as_pair(rows: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise ValueError(f"{name} must be a pair (X, y), got a {type(rows).__name__}.")
    return rows[0], rows[1]


def as_labels(y: Any, n_rows: int, name: str = "y") -> Array:
    """Return one label a row, on the host."""
    if y is None:
        raise ValueError(f"This call requires {name} to be passed, but the target {name} is None.")
    if not (type(y) is np.ndarray and y.ndim == 1):
        y = _as_array(y, name)
        if y.ndim == 2 and y.shape[1] > 1:
            raise ValueError(
                f"{name} should be a 1d array, got shape {y.shape}: several outputs are not "
                "supported."
            )
        y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    if y.shape != (n_rows,):
        raise ValueError(
            f"Found inconsistent numbers of samples: {n_rows} rows, but {name} has shape {y.shape}."
        )
    return y


def could_be_classes(labels: Array, classes: Array) -> bool:
    """Say whether labels are of the classes' kind, so that they may name one that has gone."""
    kinds = [pd.api.types.infer_dtype(part, skipna=False) for part in (labels, classes)]
    if set(kinds) <= {"integer", "floating", "boolean"}:
        return bool((labels.astype(np.float64) % 1 == 0).all())
    return kinds[0] == kinds[1]


def encode_labels(labels: Array, classes: Array, name: str = "y", lenient: bool = False) -> Array:
    """Return the index of each label among the sorted `classes`.

    If `lenient`, another label of their kind gets -1.
    """
    if labels.dtype.kind in _NUMBERS and classes.dtype.kind in _NUMBERS:
        indices = classes[:-1].searchsorted(labels)
        unknown = classes[indices] != labels
    else:
        indices = pd.Index(classes).get_indexer(labels)
        unknown = indices < 0
    if unknown.any():
        if not (lenient and could_be_classes(labels[unknown], classes)):
            position = int(unknown.argmax())
            label = labels[position : position + 1].tolist()[0]
            raise ValueError(
                f"{name} has an unknown label, {label!r} at position {position}; the model's "
                f"classes are {np.array2string(classes, separator=', ', threshold=20)}."
            )
        indices[unknown] = -1
    return indices.astype(np.int32)


def as_targets(y: Array, name: str = "y") -> Array:
    """Return a vector of regression targets as float64."""
    if y.dtype.kind not in _NUMBERS:
        kind = pd.api.types.infer_dtype(y)
        if kind not in (
            "integer",
            "floating",
            "mixed-integer-float",
            "decimal",
            "boolean",
            "empty",
        ):
            raise ValueError(f"{name} must hold numbers, got values of the kind {kind!r}.")
        y = np.where(pd.isna(y), np.nan, y)
    targets = y.astype(np.float64) + 0.0  # one zero, not two
    if not (fine := np.abs(targets) <= _LARGEST_TARGET).all():
        raise ValueError(
            f"{name} contains NaN, infinity or a value beyond {_LARGEST_TARGET:g}: "
            f"{targets[fine.argmin()]} at position {fine.argmin()}."
        )
    return targets


class Outcomes(NamedTuple):
    """What rows are to predict. With `targets`, for regression, every label is 0."""

    labels: Array
    targets: Array | None = None

    @property
    def codes(self) -> Array:
        """Integers that, with its values, tell a row from others."""
        return self.labels if self.targets is None else self.targets.view(np.int64)

    def take(self, rows: Any) -> "Outcomes":
        return Outcomes(self.labels[rows], None if self.targets is None else self.targets[rows])


def encode_outcomes(
    y: Array, classes: Array, regression: bool, name: str = "y", lenient: bool = False
) -> Outcomes:
    if regression:
        return Outcomes(np.zeros(len(y), np.int32), as_targets(y, name))
    return Outcomes(encode_labels(y, classes, name, lenient))


def narrowed(classes: Array) -> Array:
    """The width of a text array would tell the length of a label that has gone."""
    return np.array(classes.tolist()) if classes.dtype.kind in "US" else classes


def as_weights(sample_weight: Any, n_rows: int, all_zero: bool = False) -> Array | None:
    if sample_weight is None:
        return None
    weights = _as_array(sample_weight, "sample_weight", np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), got {weights.shape}.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and (all_zero or weights.any())):
        raise ValueError(
            "sample_weight must be finite and non-negative, and not all weights can be zero."
        )
    return weights


def class_means(values: Array, labels: Array, n_classes: int = 0) -> Array:
    sums, sizes = np.bincount(labels, values, n_classes), np.bincount(labels, minlength=n_classes)
    return sums / np.maximum(sizes, 1)


def relative_weights(weights: Array | None, labels: Array) -> Array | None:
    """Scale weights to a mean of 1 in each class, whose level the trees tell; None if all are 1."""
    if weights is None:
        return None
    means = class_means(weights, labels)[labels]
    relative = np.divide(weights, means, out=np.ones(len(weights)), where=means > 0)
    return None if np.allclose(relative, 1, rtol=1e-6, atol=0) else relative.astype(np.float32)


def as_ids(ids: Any, n_rows: int | None = None) -> Array:
    """Return ids as a vector on the host. With `n_rows`, there must be one for each row."""
    _check_container(ids, are_paired=n_rows is not None)
    ids = on_host(ids)
    if _is_buffer(ids):  # it is one id, and not a list of small numbers
        ids = [ids]
    if pd.api.types.is_list_like(ids) and not hasattr(ids, "__array__"):
        values = [bytes(value) if _is_buffer(value) else value for value in ids]
        ids = np.array(values, object)  # NumPy would round large integers among floats
    ids = np.atleast_1d(_as_array(ids, "ids"))
    ids = ids[:, 0] if ids.shape[1:] == (1,) else ids
    if ids.ndim != 1 or n_rows not in (None, len(ids)):
        wanted = (
            "be a list of ids" if n_rows is None else f"have one id for each of {n_rows:,} rows"
        )
        raise ValueError(f"ids must {wanted}, got shape {ids.shape}.")
    return ids


def _check_container(ids: Any, are_paired: bool) -> None:
    if isinstance(ids, Mapping):
        raise ValueError(
            f"ids is a {type(ids).__name__}, whose keys or values could be the ids. Pass a list."
        )
    has_no_order = isinstance(ids, Set) and not isinstance(ids, KeysView) and len(ids) > 1
    if are_paired and has_no_order:
        raise ValueError(
            f"ids is a {type(ids).__name__}, which has no order to pair it with the rows by. Pass "
            "a list, with the id of each row in turn."
        )


def _is_buffer(value: Any) -> bool:
    return isinstance(value, bytearray) or (isinstance(value, memoryview) and value.itemsize == 1)


def digest_ids(ids: Array) -> Array:
    """Return a 64-bit digest of each id, never 0. 7, 7.0 and "7" are one id, as in a CSV file."""
    if ids.dtype.kind == "f" and ((ids % 1 == 0) & (np.abs(ids) < _exact_below(ids.dtype))).all():
        ids = ids.astype(np.int64)
    if ids.dtype.kind in "iu":
        digests = pd.util.hash_array(ids.astype(np.uint64))
    else:
        plain = [_plain_id(value, position) for position, value in enumerate(ids)]
        is_text = np.array([isinstance(value, str) for value in plain], bool)
        values, digests = np.array(plain, object), np.empty(len(ids), np.uint64)
        digests[is_text] = pd.util.hash_array(values[is_text], categorize=False)
        digests[~is_text] = pd.util.hash_array(values[~is_text].astype(np.uint64))
    return np.maximum(digests, 1)


def _exact_below(real: Any) -> float:
    return 2.0 ** (np.finfo(real).nmant + 1)


def _plain_id(value: Any, position: int) -> int | str:
    if isinstance(value, bytes) or _is_buffer(value):
        value = bytes(value).decode(errors="backslashreplace")
    if isinstance(value, str):
        if not _INTEGER.fullmatch(value):
            return str(value)
    elif isinstance(value, uuid.UUID | decimal.Decimal):
        return _plain_id(str(value), position)
    elif (
        isinstance(value, bool | np.timedelta64)
        or not isinstance(value, numbers.Real)
        or pd.isna(value)
    ):
        raise ValueError(f"ids must be numbers or text, got {value!r} at position {position}.")
    elif not isinstance(value, numbers.Integral):
        if abs(float(value)) >= _exact_below(type(value)):
            raise ValueError(
                f"ids has {value!r} at position {position}, a float too large to tell neighbouring "
                "ids apart. Read the ids as integers or text."
            )
        if value % 1:
            return str(float(value))
    return int(value) % 2**64 if -(2**63) <= int(value) < 2**64 else str(value)
