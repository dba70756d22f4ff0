"""Check what users give for each row: its label and its weight."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from mumi_gpu._data.tables import is_dask, library_of
from mumi_gpu.kernels import Array, HostArray, is_cupy

_NUMBERS = "fiub"
ONE_CLASS = np.zeros(1, np.int64)  # the classes of a regression model
_LARGEST_TARGET = 1e140  # so that sums of squares stay finite


def on_host(vector: Any) -> Any:
    vector = vector.compute() if is_dask(vector) else vector
    if library_of(vector) == "cudf":
        return vector.to_pandas()
    return vector.get() if is_cupy(vector) else vector


def as_array(vector: Any, name: str, dtype: Any = None) -> HostArray:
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


def as_labels(y: Any, n_rows: int, name: str = "y") -> HostArray:
    """Return one label a row, on the host."""
    if y is None:
        raise ValueError(f"This call requires {name} to be passed, but the target {name} is None.")
    if not (type(y) is np.ndarray and y.ndim == 1):
        y = as_array(y, name)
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


def could_be_classes(labels: HostArray, classes: HostArray) -> bool:
    """Say whether labels are of the classes' kind, so that they may name one that has gone."""
    kinds = [pd.api.types.infer_dtype(part, skipna=False) for part in (labels, classes)]
    if set(kinds) <= {"integer", "floating", "mixed-integer-float", "boolean"}:
        return bool((labels.astype(np.float64) % 1 == 0).all())
    return kinds[0] == kinds[1]


def encode_labels(
    labels: HostArray, classes: HostArray, name: str = "y", lenient: bool = False
) -> HostArray:
    """Return the index of each label among the sorted `classes`.

    If `lenient`, another label of their kind gets -1.
    """
    kinds = {labels.dtype.kind, classes.dtype.kind}
    if kinds <= set(_NUMBERS) or kinds == {"U"}:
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


def as_targets(y: HostArray, name: str = "y") -> HostArray:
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

    def joined(self, other: "Outcomes") -> "Outcomes":
        labels = np.append(self.labels, other.labels)
        if self.targets is None or other.targets is None:
            return Outcomes(labels)
        return Outcomes(labels, np.append(self.targets, other.targets))


def encode_outcomes(
    y: HostArray, classes: HostArray, regression: bool, name: str = "y", lenient: bool = False
) -> Outcomes:
    if regression:
        return Outcomes(np.zeros(len(y), np.int32), as_targets(y, name))
    return Outcomes(encode_labels(y, classes, name, lenient))


def narrowed(classes: HostArray) -> HostArray:
    """Return the classes in a form that tells nothing of the rows that they came from.

    The width of a text array would tell the length of a label that has gone, and the sign of a zero
    which row came first.
    """
    if classes.dtype.kind == "f":
        return classes + classes.dtype.type(0)
    return np.array(classes.tolist()) if classes.dtype.kind in "US" else classes


def as_weights(sample_weight: Any, n_rows: int, all_zero: bool = False) -> HostArray | None:
    if sample_weight is None:
        return None
    weights = as_array(sample_weight, "sample_weight", np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), got {weights.shape}.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and (all_zero or weights.any())):
        raise ValueError(
            "sample_weight must be finite and non-negative, and not all weights can be zero."
        )
    return weights + 0.0  # one zero, not two


def class_means(values: HostArray, labels: HostArray, n_classes: int = 0) -> HostArray:
    sums = np.bincount(labels, values, n_classes)
    sizes = np.bincount(labels, minlength=n_classes)
    return sums / np.maximum(sizes, 1)


def relative_weights(weights: HostArray | None, labels: HostArray) -> HostArray | None:
    """Scale weights to a mean of 1 in each class, whose level the trees tell; None if all are 1."""
    if weights is None:
        return None
    means = class_means(weights, labels)[labels]
    relative = np.divide(weights, means, out=np.ones(len(weights)), where=means > 0)
    return None if np.allclose(relative, 1, rtol=1e-6, atol=0) else relative.astype(np.float32)
