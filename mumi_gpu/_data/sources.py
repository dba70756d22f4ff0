"""The retained rows, read a block at a time so that they need not be dense or in one place."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mumi_gpu._data.tables import Rows, encode, encode_rows
from mumi_gpu._forest.forest import distinct
from mumi_gpu.kernels import Device
from mumi_gpu.kernels.cpu.common import Array

_DENSE_BYTES = 256 << 20

MemberTask = tuple[Array, Callable[[Device, Array, Rows, Array, Array | None], Any]]
"""Row numbers, and a function of (device, members, rows, row numbers, weights). `members` are the
same rows, numbered within the `rows` that were fetched for it."""


class Retained(ABC):
    n_features: int
    block_starts: Array

    @abstractmethod
    def map_blocks(self, task: Callable[..., Any], *extras: Sequence[Any]) -> list[Any]:
        """Return ``task(device, rows, *extra)`` for each block."""

    @abstractmethod
    def map_members(self, tasks: list[MemberTask], weights: Array | None) -> list[Any]:
        """Fetch each task's rows and return its result."""

    def most_fetched(self) -> int:
        """Return how many rows one task should ask for."""
        return max(1, _DENSE_BYTES // (12 * self.n_features))


class LocalRows(Retained):
    """A table in this process. Its keys stay on the device if they fit there."""

    def __init__(self, device: Device, table: Any, labels: Array, double: bool) -> None:
        self.device, self.table, self.labels, self.double = device, table, labels, double
        n_rows, self.n_features = table.shape
        self.batches = device.batches(n_rows, 12 * self.n_features) or [slice(0, 0)]
        key_bytes = n_rows * self.n_features * (12 if double else 4)
        self.resident = key_bytes <= (
            _DENSE_BYTES if sparse.issparse(table) else device.spare_bytes()
        )
        self.block_starts = [0] if self.resident else [batch.start for batch in self.batches]

    @cached_property
    def _all_rows(self) -> Rows:
        def all_keys(double: bool) -> Array:
            keys = self.device.xp.empty(self.table.shape, np.uint64 if double else np.uint32)

            def fill(batch: slice) -> None:
                keys[batch] = encode(self.device, self.table, batch, double, "retained")

            self.device.run_each(fill, self.batches)
            return keys

        keys = all_keys(self.double)
        return Rows(
            keys, all_keys(False) if self.double else keys, self.device.to_device(self.labels)
        )

    def _fetch(self, index: Any) -> Rows:
        return encode_rows(self.device, self.table, self.labels, index, self.double, "retained")

    def map_blocks(self, task: Callable[..., Any], *extras: Sequence[Any]) -> list[Any]:
        blocks = [self._all_rows] if self.resident else map(self._fetch, self.batches)
        return [task(self.device, *args) for args in zip(blocks, *extras, strict=True)]

    def map_members(self, tasks: list[MemberTask], weights: Array | None) -> list[Any]:
        device, results = self.device, []
        for members, task in tasks:
            if self.resident:
                ids = device.xp.arange(len(self.labels), dtype=np.int32)
                results.append(task(device, members, self._all_rows, ids, weights))
            else:
                ids, members, some_weights = renumber(device.to_host(members), weights)
                results.append(
                    task(device, members, self._fetch(ids), device.to_device(ids), some_weights)
                )
        return results

    def most_fetched(self) -> int:
        return np.iinfo(np.int32).max if self.resident else super().most_fetched()


def renumber(members: Array, weights: Array | None) -> tuple[Array, Array, Array | None]:
    """Return the distinct rows among `members`, the members' indices in them, and weights."""
    ids = distinct(members, np)
    return (
        ids,
        np.searchsorted(ids, members).astype(np.int32),
        None if weights is None else weights[ids],
    )
