"""Training rows in a Dask collection, which stay on its workers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, Self

import dask
import dask.array as da
import numpy as np

from mumi_gpu._data.sources import RowSource, RowTask, renumber
from mumi_gpu._data.tables import Encoded, as_table, encode, refuse_overflow
from mumi_gpu.kernels import Array, Device, select_device

_TASKS_AT_ONCE = 32


def example(X: Any) -> Any:
    """Return a table with no rows, and the type and columns of the collection's partitions."""
    if X.ndim != 2:
        raise ValueError(f"X must be a 2D collection, got {X.ndim}D.")
    return np.zeros_like(X._meta, shape=(0, X.shape[1])) if isinstance(X, da.Array) else X._meta


def partitions_of(X: Any) -> list[Any]:
    """Return the collection as delayed blocks of whole rows."""
    if not isinstance(X, da.Array):
        return list(X.to_delayed())
    return list((X.rechunk({1: -1}) if X.numblocks[1] > 1 else X).to_delayed().ravel())


class DaskRows(RowSource):
    """This process sees the rows' labels, digests and leaves, and the rows of a request by id."""

    is_referenced = is_remote = True

    def __init__(self, device: Device, X: Any, double: bool, name: str = "X") -> None:
        self.collection = X
        self._worker = _Worker(device.name, double)
        parts = partitions_of(X)
        sizes = dask.compute(*(dask.delayed(_check)(self._worker, part, name) for part in parts))
        self.parts = [part for part, size in zip(parts, sizes, strict=True) if size]
        self.starts = np.cumsum([0, *filter(None, sizes)]).tolist()
        super().__init__(device, (self.starts[-1], X.shape[1]), double)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing here ever changes

    def map_blocks(self, task: Callable[..., Any], *columns: Array) -> list[Any]:
        shared = dask.delayed(_Opaque(task), traverse=False)
        columns = tuple(map(Device.to_host, columns))
        calls = [
            dask.delayed(_on_block)(self._worker, shared, part, *(c[start:stop] for c in columns))
            for part, (start, stop) in zip(self.parts, pairwise(self.starts), strict=True)
        ]
        return list(dask.compute(*calls))

    def map_rows(self, tasks: Iterable[RowTask]) -> Iterator[Any]:
        tasks = iter(tasks)
        while calls := [self._delay(*task) for task in islice(tasks, _TASKS_AT_ONCE)]:
            yield from dask.compute(*calls)

    def _delay(self, rows: Array, task: Callable[..., Any]) -> Any:
        fetched, within = renumber(Device.to_host(rows))
        by_block = np.split(fetched, fetched.searchsorted(self.starts[1:-1]))
        pieces = [
            dask.delayed(_fetch)(self._worker, part, chosen - start)
            for part, chosen, start in zip(self.parts, by_block, self.starts, strict=False)
            if len(chosen)
        ]
        return dask.delayed(_on_rows)(self._worker, _Opaque(task), pieces, within)

    def take(self, rows: Array) -> Encoded:
        if not len(rows):
            return encode(self.device, example(self.collection), slice(0, 0), self.double)
        (taken,) = self.map_rows([(rows, _take)])
        return Encoded(*map(self.device.to_device, taken))

    def most_fetched(self) -> int:
        return min(super().most_fetched(), max(1024, self.shape[0] // 2))


class _Opaque:
    """A function that Dask will not pick apart, as it would a partial."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class _Worker:
    def __init__(self, device_name: str, double: bool) -> None:
        self.device_name = device_name
        self.double = double

    def device(self) -> Device:
        return select_device(self.device_name, n_jobs=1)


def _check(worker: _Worker, part: Any, name: str) -> int:
    device = worker.device()
    table = as_table(part, name)
    with device.active():
        overflow = device.xp.zeros(1, np.int32)
        encode(device, table, slice(0, table.shape[0]), False, overflow)
        if overflow[0]:
            refuse_overflow(device, table, f"A partition of {name}")
    return int(table.shape[0])


def _on_block(worker: _Worker, task: _Opaque, part: Any, *columns: Array) -> Any:
    device = worker.device()
    table = as_table(part)
    with device.active():
        rows = encode(device, table, slice(0, table.shape[0]), worker.double)
        return task.function(device, rows, *columns)


def _fetch(worker: _Worker, part: Any, chosen: Array) -> list[Array]:
    device = worker.device()
    with device.active():
        return list(encode(device, as_table(part), chosen, worker.double))[: 1 + worker.double]


def _on_rows(worker: _Worker, task: _Opaque, pieces: list[list[Array]], within: Array) -> Any:
    device = worker.device()
    with device.active():
        joined = [device.xp.concatenate(field) for field in zip(*pieces, strict=True)]
        return task.function(device, Encoded(joined[0], joined[-1]), device.to_device(within))


def _take(device: Device, rows: Encoded, within: Array) -> Encoded:
    return rows.take(within)
