"""Predict on a Dask collection, lazily."""

import copy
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
    """An estimator that is pickled only to leave this process, and unpacked once in any other."""

    def __init__(self, estimator: Any) -> None:
        self.name = uuid.uuid4().hex
        self.estimator = estimator
        self.n_bytes = sum(array.nbytes for array in estimator._model.forest.slots)

    def __sizeof__(self) -> int:
        return int(self.n_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "n_bytes": self.n_bytes, "content": self.content}

    @functools.cached_property
    def content(self) -> bytes:
        return pickle.dumps(self.estimator)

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
        bare = object.__new__(type(estimator))
        forest = copy.deepcopy(model.forest)
        model = model.without_rows()._replace(forest=forest, row_index=MaskedRows(), row_set=None)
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
