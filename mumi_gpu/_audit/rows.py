"""The sets of rows that an audit compares, and how they may overlap."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._data.vectors import as_labels, as_pair, on_host
from mumi_gpu._estimator.picking import as_batch
from mumi_gpu.kernels import HostArray


class Rows(NamedTuple):
    """On the host."""

    X: Any
    y: HostArray
    ids: HostArray | None = None

    @property
    def groups(self) -> HostArray:
        """Number the rows so that those of one id, which are not independent, share a number."""
        if self.ids is None:
            return np.arange(len(self.y))
        return np.unique(digest_ids(self.ids), return_inverse=True)[1]


def read_rows(model: Any, pair: Any, name: str, ids: Any = None) -> Rows:
    columns = getattr(model, "feature_names_in_", None)
    n_features = getattr(model, "n_features_in_", 1)
    X, y = as_batch(*as_pair(pair, name), columns, n_features)
    if not (n_rows := X.shape[0]):
        raise ValueError(f"{name} has no rows.")
    return Rows(
        on_host(X),
        as_labels(y, n_rows, name),
        None if ids is None else as_ids(ids, n_rows),
    )


def stacked(first: Rows, second: Rows) -> Rows:
    tables = first.X, second.X
    if any(map(sparse.issparse, tables)):
        X = sparse.vstack([sparse.csr_matrix(table) for table in tables], "csr")
    elif not hasattr(first.X, "columns"):
        X = np.concatenate(tables)
    elif isinstance(first.X, pd.DataFrame):
        X = pd.concat(
            [first.X, as_pandas(second.X).set_axis(first.X.columns, axis=1)], ignore_index=True
        )
    else:
        X = nw.concat([nw.from_native(table, eager_only=True) for table in tables]).to_native()
    return Rows(X, np.concatenate([first.y, second.y]))


def as_pandas(table: Any) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame | np.ndarray):
        return pd.DataFrame(table)
    return pd.DataFrame(
        {
            column.name: column.to_numpy()
            for column in nw.from_native(table, eager_only=True).iter_columns()
        }
    )


def hashes_of(rows: Rows) -> HostArray:
    """Hash each row and its label, with numbers in float32 as a forest reads them."""
    X = rows.X
    if sparse.issparse(X):
        X = X.astype(np.float32) @ np.random.default_rng(0).normal(size=(X.shape[1], 4))
    table = as_pandas(X)
    table = table.set_axis(range(table.shape[1]), axis=1).assign(y=rows.y).infer_objects()
    numbers = table.select_dtypes(["number", "bool"]).columns
    return pd.util.hash_pandas_object(
        table.astype(dict.fromkeys(numbers, np.float32)), index=False
    ).to_numpy()
