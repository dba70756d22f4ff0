"""Predict on a Dask collection, lazily."""

import functools
import pickle
import uuid
from typing import Any

import dask
import dask.array as da
import numpy as np

from mumi_gpu._data.dask_rows import example, partitions_of
from mumi_gpu._data.row_index import MaskedRows
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._forest.lock import ReadWriteLock
from mumi_gpu._model import Model


class _Parcel:
    """A pickled estimator, which each process unpacks once, however many partitions it has."""

    def __init__(self, estimator: Any) -> None:
        self.name, self.content = uuid.uuid4().hex, pickle.dumps(estimator)

    def __sizeof__(self) -> int:
        return len(self.content)

    def __dask_tokenize__(self) -> str:
        return self.name

    @functools.cached_property
    def estimator(self) -> Any:
        return pickle.loads(self.content)


def map_partitions(estimator: FittedForest, method: str, X: Any) -> Any:
    """Return a lazy array of the method's results, from the model as it is now."""
    meta = getattr(estimator, method)(example(X))

    def pack(model: Model) -> _Parcel:
        # Workers only predict, so no digest leaves this process.
        bare, model = (
            object.__new__(type(estimator)),
            model._replace(row_index=MaskedRows(), store=None),
        )
        bare.__dict__.update(vars(estimator), _model=model, _lock=ReadWriteLock())
        return _Parcel(bare)

    # As one node of the graph, the model reaches each worker once and survives the loss of any.
    parcel = dask.delayed(estimator._read(pack), pure=True, traverse=False)
    parts = partitions_of(X)
    sizes = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(parts)
    calls = (dask.delayed(_call)(parcel, method, part) for part in parts)
    blocks = [
        da.from_delayed(call, (size, *meta.shape[1:]), meta=meta)
        for call, size in zip(calls, sizes, strict=True)
    ]
    return da.concatenate(blocks, allow_unknown_chunksizes=True)


def _call(parcel: _Parcel, method: str, part: Any) -> Any:
    return getattr(parcel.estimator, method)(part)
