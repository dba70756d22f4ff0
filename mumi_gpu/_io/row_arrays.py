"""Some of a model's rows as named arrays, for any file that holds rows."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mumi_gpu._data.store import RowStore
from mumi_gpu._data.vectors import Outcomes, as_targets
from mumi_gpu._forest.forest import Forest
from mumi_gpu._model.saved import Arrays, check_array, require
from mumi_gpu.kernels import HostArray

_SPARSE_PARTS = ("data", "indices", "indptr")


class SavedRows(NamedTuple):
    table: Any
    outcomes: Outcomes
    ids: HostArray | None
    weights: HostArray | None  # None if all are 1

    def weights_or_ones(self) -> HostArray:
        return np.ones(self.table.shape[0], np.float32) if self.weights is None else self.weights


def arrays_of(store: RowStore, numbers: HostArray, table: Any) -> Arrays:
    """`table` has the values of these rows."""
    outcomes = store.host_outcomes(numbers)
    arrays = {name: part for name, part in outcomes._asdict().items() if part is not None}
    index = store.index
    if index.ids is not None:
        arrays["ids"] = index.ids[numbers]
    if index.weights is not None and (index.weights[numbers] != 1).any():
        arrays["weights"] = index.weights[numbers]
    if sparse.issparse(table):
        arrays |= {part: getattr(table, part) for part in _SPARSE_PARTS}
    else:
        arrays["X"] = table
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def checked_rows(arrays: Arrays, n_rows: int, forest: Forest) -> SavedRows:
    shape = (n_rows, forest.n_features)
    check_array(arrays, "labels", np.int32, (n_rows,), least=0)
    if "ids" in arrays:
        check_array(arrays, "ids", np.uint64, (n_rows,), least=1)
    if "weights" in arrays:
        check_array(arrays, "weights", np.float32, (n_rows,), least=0)
    if "X" in arrays:
        table = arrays["X"]
    else:
        table = sparse.csr_array(tuple(arrays[part] for part in _SPARSE_PARTS), shape)
        table.check_format()
    labels = arrays["labels"]
    require(
        table.shape == shape and labels.max(initial=0) < forest.n_classes,
        "its rows do not fit its trees",
    )
    outcomes = Outcomes(labels)
    if forest.regression:
        check_array(arrays, "targets", np.float64, (n_rows,))
        outcomes = Outcomes(labels, as_targets(arrays["targets"]))
    return SavedRows(table, outcomes, arrays.get("ids"), arrays.get("weights"))
