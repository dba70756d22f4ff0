"""Tell a repeated request from another one with the same ``request_id``."""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._data.vectors import on_host
from mumi_gpu._model.fingerprint import hashed


def hash_request(call: str, request_id: str | int, arguments: dict[str, Any]) -> str:
    """The same values hash alike in a list, an array or a frame without column names."""
    parts: list[object] = [call, request_id]
    for name, value in sorted(arguments.items()):
        parts.append(name)
        if value is None or name in ("errors", "replace", "refit"):
            parts.append(value)
        elif name == "ids":
            digests = digest_ids(as_ids(value))
            # The order counts, since the first receipt names skipped ids by their positions.
            parts.append(np.sort(digests) if isinstance(value, Set) else digests)
        else:
            parts += [hashed(len(column), _hash_values(column)) for column in _columns_of(value)]
    return hashed(*parts)


def _columns_of(table: Any) -> Iterator[Any]:
    table = on_host(table)
    if sparse.issparse(table):
        entries = sparse.coo_array(table, copy=True)
        entries.sum_duplicates()
        yield from (*entries.coords, entries.data)
    elif hasattr(table, "columns"):
        names = list(table.columns)
        if all(isinstance(name, str) for name in names):  # a pipeline takes them in any order
            names.sort()
            yield np.array(names, object)
        yield from (np.asarray(table[name]).ravel() for name in names)
    else:
        array = np.atleast_1d(np.asarray(table, None if hasattr(table, "dtype") else object))
        yield from array.T if array.ndim == 2 else [array.ravel()]


def _hash_values(column: Any) -> Any:
    if column.dtype == object:
        column = pd.Series(column).infer_objects().to_numpy()
    if column.dtype.kind in "fiub":
        return column.astype(np.float64) + 0.0
    return pd.util.hash_array(column.astype(str).astype(object))
