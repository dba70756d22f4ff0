"""Where the values of training rows are: on the device, or in a table that is read in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import setitem
from typing import Any, Self

import numpy as np
from scipy import sparse

from mumi_gpu._data.tables import (
    Encoded,
    dense,
    encode,
    is_on_gpu,
    is_read_only_map,
    refuse_overflow,
)
from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray
from mumi_gpu.kernels.core.keys import decode

_ALWAYS_FITS = 1 << 24
_DENSE_BYTES = 256 << 20

type RowTask = tuple[Array, Callable[[Device, Encoded, Array], Any]]
"""Row numbers, and a function of a device, some rows there, and those numbers within them."""


class RowSource(ABC):
    is_referenced = False  # whether someone else can change the rows
    is_remote = False

    def __init__(self, device: Device, shape: tuple[int, int], double: bool) -> None:
        self.device = device
        self.shape = shape
        self.double = double

    @abstractmethod
    def map_blocks(self, task: Callable[..., Any], *columns: Array) -> list[Any]:
        """Return ``task(device, rows, *parts)`` for each block, with its part of each column."""

    def map_rows(self, tasks: Iterable[RowTask]) -> Iterator[Any]:
        """Run each task where its rows can be had, and yield the results in order."""
        for rows, task in tasks:
            fetched, within = renumber(self.device.to_host(rows))
            yield task(self.device, self.take(fetched), self.device.to_device(within))

    @abstractmethod
    def take(self, rows: Array) -> Encoded:
        """Return some rows, numbered on the host, on this device."""

    def most_fetched(self) -> int:
        """Return how many rows one task should ask for."""
        return max(1, _DENSE_BYTES // (12 * self.shape[1]))

    def export(self, rows: HostArray) -> Any:
        """Return some rows as a table on the host."""
        return decode(self.device.to_host(self.take(rows).compared))

    def resident_keys(self) -> DeviceArray:
        """Return the keys that thresholds are compared with, or none if they are kept elsewhere."""
        return self.device.xp.empty((0, 0), np.uint64 if self.double else np.uint32)

    def row_columns(self) -> dict[str, DeviceArray]:
        """Return the arrays that a kernel can wipe rows in, by their names in `RowColumns`."""
        return {}

    def wipe(self, rows: HostArray, journal: Journal) -> None:  # noqa: B027
        """Overwrite our copy of these rows, if we have one."""

    def extended(self, n_more: int) -> "RowSource":
        """Return these rows, followed by blank ones that `put` can fill."""
        return ExtendedRows(self, DeviceRows(self.device, (n_more, self.shape[1]), self.double))

    def put(self, rows: slice, values: Encoded) -> None:
        raise NotImplementedError


class DeviceRows(RowSource):
    """Our own copy, as keys."""

    def __init__(self, device: Device, shape: tuple[int, int], double: bool) -> None:
        super().__init__(device, shape, double)
        single = device.xp.zeros(shape, np.uint32)
        self.rows = Encoded(device.xp.zeros(shape, np.uint64) if double else single, single)

    @classmethod
    def of_table(cls, device: Device, table: Any, double: bool, name: str) -> Self:
        source = cls(device, table.shape, double)
        overflow = device.xp.zeros(1, np.int32)

        def fill(batch: slice) -> None:
            source.put(batch, encode(device, table, batch, double, overflow))

        batches = device.batches(table.shape[0], 12 * table.shape[1])
        device.run_each(fill, batches, uploads=not is_on_gpu(table))
        if overflow[0]:
            refuse_overflow(device, table, name)
        return source

    @classmethod
    def of_source(cls, source: RowSource, n_more: int) -> Self:
        """Copy rows from wherever they are, and add blank ones."""
        n_rows, n_features = source.shape
        copy = cls(source.device, (n_rows + n_more, n_features), source.double)
        for batch in source.device.batches(n_rows, 12 * n_features):
            copy.put(batch, source.take(np.arange(batch.start, batch.stop)))
        return copy

    def extended(self, n_more: int) -> Self:
        return self.of_source(self, n_more)

    def put(self, rows: slice, values: Encoded) -> None:
        for target, keys in zip(self._arrays(), values, strict=False):
            target[rows] = keys

    def _arrays(self) -> tuple[DeviceArray, ...]:
        return self.rows[: 1 + self.double]

    def map_blocks(self, task: Callable[..., Any], *columns: Array) -> list[Any]:
        return [task(self.device, self.rows, *columns)]

    def map_rows(self, tasks: Iterable[RowTask]) -> Iterator[Any]:
        return (task(self.device, self.rows, rows) for rows, task in tasks)

    def take(self, rows: HostArray) -> Encoded:
        if len(rows) != 1:
            return self.rows.take(self.device.to_device(rows))
        row = int(rows[0])  # a slice needs no upload
        copies = [array[row : row + 1].copy() for array in self._arrays()]
        return Encoded(copies[0], copies[-1])

    def resident_keys(self) -> DeviceArray:
        return self.rows.compared

    def row_columns(self) -> dict[str, DeviceArray]:
        wide = {"wide_values": self.rows.compared} if self.double else {}
        return wide | {"values": self.rows.single}

    def most_fetched(self) -> int:
        return np.iinfo(np.int32).max

    def wipe(self, rows: HostArray, journal: Journal) -> None:
        on_device = self.device.to_device(rows)
        for array in self._arrays():
            journal.keep(array, on_device)
            array[on_device] = 0


class TableRows(RowSource):
    """The caller's table, encoded as it is read."""

    is_referenced = True

    def __init__(self, device: Device, table: Any, double: bool, name: str) -> None:
        super().__init__(device, table.shape, double)
        self.table = table
        overflow = device.xp.zeros(1, np.int32)
        for batch in self._batches():
            encode(device, table, batch, False, overflow)
        if overflow[0]:
            refuse_overflow(device, table, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), table=self.table if self.is_referenced else self.table.copy())
        return copy

    def _batches(self) -> list[slice]:
        return self.device.batches(self.shape[0], 12 * self.shape[1])

    def map_blocks(self, task: Callable[..., Any], *columns: Array) -> list[Any]:
        return [
            task(self.device, self.take(batch), *(column[batch] for column in columns))
            for batch in self._batches()
        ]

    def take(self, rows: Any) -> Encoded:
        return encode(self.device, self.table, rows, self.double)

    def export(self, rows: Array) -> Any:
        return self.table[rows] if sparse.issparse(self.table) else super().export(rows)


class HostRows(TableRows):
    """Our own copy of a table that is too large for the device, or to be dense."""

    is_referenced = False

    def __init__(self, device: Device, table: Any, double: bool, name: str) -> None:
        super().__init__(device, table, double, name)
        real = np.float64 if double else np.float32
        if sparse.issparse(table):
            self.table = sparse.csr_array(table, dtype=real, copy=True)
            return
        self.table = np.empty(table.shape, real)
        for batch in self._batches():
            self.table[batch] = device.to_host(dense(table, batch))

    def wipe(self, rows: HostArray, journal: Journal) -> None:
        if not sparse.issparse(self.table):
            journal.keep(self.table, rows)
            self.table[rows] = 0
            return
        for row in rows:
            cells = slice(*self.table.indptr[row : row + 2])
            for array in (self.table.data, self.table.indices):
                journal.record(partial(setitem, array, cells, array[cells].copy()))
                array[cells] = 0


class ExtendedRows(RowSource):
    """Rows that are kept elsewhere, followed by those that were added, which are on the device."""

    def __init__(self, first: RowSource, added: DeviceRows) -> None:
        self.first = first
        self.added = added
        self.n_first = first.shape[0]
        super().__init__(
            first.device, (self.n_first + added.shape[0], first.shape[1]), first.double
        )
        self.is_referenced = first.is_referenced
        self.is_remote = first.is_remote

    def map_blocks(self, task: Callable[..., Any], *columns: Array) -> list[Any]:
        return [
            *self.first.map_blocks(task, *(column[: self.n_first] for column in columns)),
            *self.added.map_blocks(task, *(column[self.n_first :] for column in columns)),
        ]

    def map_rows(self, tasks: Iterable[RowTask]) -> Iterator[Any]:
        def needs_first_only(task: RowTask) -> bool:
            return self.is_remote and self.device.to_host(task[0]).max(initial=0) < self.n_first

        for is_remote, some in groupby(tasks, needs_first_only):
            run = self.first.map_rows if is_remote else super().map_rows
            yield from run(some)

    def take(self, rows: HostArray) -> Encoded:
        first, added = self._split(rows)
        order = self._order(rows)
        parts = zip(self.first.take(first), self.added.take(added), strict=True)
        both = Encoded(*map(self.device.xp.concatenate, parts))
        return both.take(self.device.to_device(order))

    def most_fetched(self) -> int:
        return self.first.most_fetched()

    def export(self, rows: Array) -> Any:
        first, added = self._split(rows)
        parts = self.first.export(first), self.added.export(added)
        both = (
            sparse.vstack([parts[0], sparse.csr_array(parts[1])], "csr")
            if sparse.issparse(parts[0])
            else np.vstack(parts)
        )
        return both[self._order(rows)]

    def wipe(self, rows: HostArray, journal: Journal) -> None:
        for source, own in zip((self.first, self.added), self._split(rows), strict=True):
            source.wipe(own, journal)

    def extended(self, n_more: int) -> Self:
        return type(self)(self.first, self.added.extended(n_more))

    def put(self, rows: slice, values: Encoded) -> None:
        self.added.put(slice(rows.start - self.n_first, rows.stop - self.n_first), values)

    def _split(self, rows: HostArray) -> tuple[HostArray, HostArray]:
        return rows[rows < self.n_first], rows[rows >= self.n_first] - self.n_first

    def _order(self, rows: HostArray) -> HostArray:
        """Return where each row is once they are split."""
        return (rows >= self.n_first).argsort(kind="stable").argsort()


def open_table(device: Device, table: Any, double: bool, hold: bool, name: str = "X") -> RowSource:
    """Check a table's values. To `hold` it is to keep the caller's later edits from it."""
    n_bytes = table.shape[0] * table.shape[1] * (12 if double else 4)
    fits = n_bytes <= _ALWAYS_FITS or n_bytes <= device.spare_bytes()
    if is_read_only_map(table) and hold:
        return TableRows(device, table, double, name)
    if fits and (n_bytes <= _DENSE_BYTES or not sparse.issparse(table)):
        return DeviceRows.of_table(device, table, double, name)
    return (HostRows if hold else TableRows)(device, table, double, name)


def renumber(rows: HostArray) -> tuple[HostArray, HostArray]:
    """Return the distinct rows in order, and the place of each of `rows` among them."""
    distinct, within = np.unique(rows, return_inverse=True)
    return distinct, within.astype(np.int32)
