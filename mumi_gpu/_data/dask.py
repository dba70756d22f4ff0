"""Dask collections: cuML training, lazy prediction, and retained rows that stay on workers."""

import functools
import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.sources import MemberTask, Retained, renumber
from mumi_gpu._data.tables import Rows, as_labels, as_table, encode_labels, encode_rows, is_dask
from mumi_gpu._training import trainers as _train
from mumi_gpu.kernels import Device, select_device
from mumi_gpu.kernels.cpu.common import Array


def example(X: Any) -> Any:
    """Return a table with no rows, and the type and columns of the collection's partitions."""
    if X.ndim != 2:
        raise ValueError(f"X must be a 2D collection, got {X.ndim}D.")
    return np.zeros_like(X._meta, shape=(0, X.shape[1])) if isinstance(X, da.Array) else X._meta


def _partitions(collection: Any) -> list[Any]:
    if isinstance(collection, da.Array):
        return list(_whole_rows(collection).to_delayed().ravel())
    return list(collection.to_delayed())


def _whole_rows(array: Any) -> Any:
    return array.rechunk({1: -1}) if array.ndim == 2 and array.numblocks[1] > 1 else array


def train(settings: dict[str, Any], X: Any, y: Any, device: Device, random_state: Any) -> Any:
    if device.name != "gpu" or not _train.has_cuml():
        raise RuntimeError(
            "Fitting on a Dask collection needs GPUs and cuML. Without them, fit on X.compute(), "
            "or train a forest some other way and adopt it with from_forest."
        )
    shape = (int(dask.compute(X.shape[0])[0]), X.shape[1])
    if obstacle := _train.cuml_obstacle(settings, shape[0], has_weights=False):
        raise ValueError(f"cuML's multi-GPU forest cannot train with {obstacle}.")
    from cuml.dask.ensemble import RandomForestClassifier

    return RandomForestClassifier(**_train.cuml_settings(settings, shape, random_state)).fit(
        X.astype(np.float32), y
    )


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


def map_partitions(estimator: Any, method: str, X: Any) -> Any:
    """Return a lazy array of the method's results, from the model as it is now."""
    meta = getattr(estimator, method)(example(X))

    def pack(model: Any) -> _Parcel:
        # Workers only predict, so no digest leaves this process.
        bare = object.__new__(type(estimator))
        vars(bare).update(
            vars(estimator),
            _model=model._replace(row_index=RowIndex(False, np.zeros(0, np.uint64))),
        )
        bare._lock = type(estimator._lock)()
        return _Parcel(bare)

    # As one node of the graph, the model reaches each worker once and survives the loss of any.
    parcel = dask.delayed(estimator._read(pack), pure=True, traverse=False)
    parts = _partitions(X)
    sizes = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(parts)
    calls = (dask.delayed(_call)(parcel, method, part) for part in parts)
    blocks = [
        da.from_delayed(call, (size, *meta.shape[1:]), meta=meta)
        for call, size in zip(calls, sizes, strict=True)
    ]
    return da.concatenate(blocks, allow_unknown_chunksizes=True)


def _call(parcel: _Parcel, method: str, part: Any) -> Any:
    return getattr(parcel.estimator, method)(part)


class DaskRows(Retained):
    """Rows that only workers ever hold. This process sees their labels, digests and positions."""

    def __init__(self, device: Device, X: Any, y: Any, classes: Array, double: bool) -> None:
        self.n_features, self.device_name = X.shape[1], device.name
        parts = _partitions(X)
        sizes, y = dask.compute(
            [dask.delayed(_count)(part) for part in parts],
            y if is_dask(y) else dask.delayed(y, traverse=False),
        )
        self.block_starts = np.cumsum([0, *sizes])
        labels = encode_labels(device.to_host(as_labels(y, self.block_starts[-1])), classes, device)
        self.blocks = [
            dask.delayed(_Block)(part, labels[start:stop], double)
            for part, start, stop in zip(
                parts, self.block_starts, self.block_starts[1:], strict=False
            )
        ]

    def digests(self) -> Array:
        return np.concatenate(self.map_blocks(_digest))

    def map_blocks(self, task: Callable[..., Any], *extras: Sequence[Any]) -> list[Any]:
        shared = dask.delayed(_Task(task, self.device_name), traverse=False)
        calls = [
            dask.delayed(_on_block)(shared, *args)
            for args in zip(self.blocks, *extras, strict=True)
        ]
        return list(dask.compute(*calls))

    def map_members(self, tasks: list[MemberTask], weights: Array | None) -> list[Any]:
        calls = []
        for members, task in tasks:
            ids, members, some_weights = renumber(Device.to_host(members), weights)
            by_block = np.split(ids, np.searchsorted(ids, self.block_starts[1:-1]))
            pieces = [
                dask.delayed(_fetch)(self.device_name, block, chosen - start)
                for block, chosen, start in zip(
                    self.blocks, by_block, self.block_starts, strict=False
                )
                if len(chosen)
            ]
            calls.append(
                dask.delayed(_on_members)(
                    _Task(task, self.device_name), members, pieces, ids, some_weights
                )
            )
        return list(dask.compute(*calls))

    def most_fetched(self) -> int:
        return min(super().most_fetched(), max(1024, int(self.block_starts[-1]) // 2))


class _Task:
    """A function and its device. Dask would pick a bare partial or named tuple apart."""

    def __init__(self, function: Callable[..., Any], device_name: str) -> None:
        self.function, self.device_name = function, device_name

    def start(self) -> Device:
        return select_device(self.device_name, n_jobs=1)


class _Block:
    def __init__(self, part: Any, labels: Array, double: bool) -> None:
        self.table, self.labels, self.double = as_table(part), labels, double

    def rows(self, device: Device, index: Any) -> Rows:
        return encode_rows(device, self.table, self.labels, index, self.double, "A partition")


def _count(part: Any) -> int:
    return int(part.shape[0])


def _digest(device: Device, rows: Rows) -> Array:
    return device.to_host(device.digest_rows(rows.single_keys, rows.labels))


def _on_block(task: _Task, block: _Block, *extra: Any) -> Any:
    device = task.start()
    with device.active():
        return task.function(device, block.rows(device, slice(0, len(block.labels))), *extra)


def _fetch(device_name: str, block: _Block, chosen: Array) -> list[Array]:
    device = select_device(device_name, n_jobs=1)
    with device.active():
        rows = block.rows(device, chosen)
        return [rows.single_keys, rows.labels]


def _on_members(
    task: _Task, members: Array, pieces: list[list[Array]], ids: Array, weights: Array | None
) -> Any:
    device = task.start()
    with device.active():
        keys, labels = (device.xp.concatenate(field) for field in zip(*pieces, strict=True))
        return task.function(
            device, members, Rows(keys, keys, labels), device.to_device(ids), weights
        )
