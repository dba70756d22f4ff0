"""The row store: the one owner of a model's training rows, and of what is derived from them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from mumi_gpu._data.replay import Replay
from mumi_gpu._data.row_index import RowIndex, digests_of
from mumi_gpu._data.sources import RowSource, RowTask
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import Array, Device, walk
from mumi_gpu.kernels.cpu.common import MISSING
from mumi_gpu.kernels.rows import hash_rows


class RowStore:
    """Rows keep their numbers for good. A forgotten one has the label -1, and zeros elsewhere."""

    def __init__(
        self,
        source: RowSource,
        labels: Array,
        index: RowIndex,
        n_classes: int,
        replay: Replay | None = None,
    ) -> None:
        self.source, self.index, self.replay = source, index, replay
        self.labels = source.device.to_device(labels.astype(np.int32))
        self.class_rows = np.bincount(labels[labels >= 0], minlength=n_classes)
        # What methods build on first use, by name. Each is None or has a `wipe(rows, journal)`.
        self.derived: dict[str, Any] = {}

    @property
    def device(self) -> Device:
        return self.source.device

    def host_labels(self) -> Array:
        return self.device.to_host(self.labels)

    def take(self, rows: Array) -> tuple[Encoded, Array]:
        """Return some rows and their labels, on the device."""
        encoded, labels = self.source.take(rows), self.labels[self.device.to_device(rows)]
        if self.source.is_referenced:
            _check_unchanged(
                self.index.digests[rows], _digest(self.device, encoded, labels), labels
            )
        return encoded, labels

    def map_rows(self, tasks: Iterable[RowTask]) -> Iterator[Any]:
        """Like the source's, but make sure that referenced rows are as they were."""
        if not self.source.is_referenced:
            return self.source.map_rows(tasks)

        def checked(rows: Array, task: Callable[..., Any]) -> RowTask:
            digests = self.index.digests[self.device.to_host(rows)]
            return rows, partial(
                _run_checked, task, digests, self.device.to_host(self.labels[rows])
            )

        return self.source.map_rows(checked(*task) for task in tasks)

    def check_unchanged(self) -> None:
        if self.source.is_referenced:
            _check_unchanged(
                self.index.digests, digest_source(self.source, self.labels), self.labels
            )

    def has_nan(self) -> bool:
        return any(self.source.map_blocks(_has_nan))

    def find_leaves(self, trees: walk.Walkable, wanted: Array = None) -> Array:
        """Return the leaves of all rows, or of those that a mask on the device picks."""
        columns = () if wanted is None else (wanted,)
        blocks = self.source.map_blocks(partial(_find_leaves, trees), *columns)
        blocks = [self.device.to_device(block) for block in blocks]
        return blocks[0] if len(blocks) == 1 else self.device.xp.concatenate(blocks, axis=1)

    def exclude(self, rows: Array, class_rows: Array, journal: Journal) -> None:
        """Stop counting these rows among the remaining ones."""
        rows = self.device.to_device(rows)
        journal.keep(self.labels, rows)
        self.labels[rows] = -1
        journal.assign(self, "class_rows", self.class_rows - class_rows)

    def wipe(self, rows: Array, journal: Journal) -> None:
        self.source.wipe(rows, journal)
        for derived in filter(None, self.derived.values()):
            derived.wipe(self.device.to_device(rows), journal)
        if self.replay is not None and self.replay.chances is not None:
            journal.assign(self, "replay", None)  # it has the rows' weights

    def with_classes(self, kept: Array) -> Self:
        """Renumber the labels, and with them the digests, for the classes in a mask."""
        labels = np.append(np.cumsum(kept) - 1, -1)[self.host_labels()].astype(np.int32)
        self.check_unchanged()
        digests = digest_source(self.source, labels) * (labels >= 0)
        index = RowIndex(digests, self.index.weights, self.index.ids)
        return type(self)(self.source, labels, index, int(kept.sum()))


def digest_source(source: RowSource, labels: Array) -> Array:
    """Return the digest of every row, on the host."""
    return np.concatenate([np.zeros(0, np.uint64), *source.map_blocks(_digest, labels)])


def _digest(device: Device, rows: Encoded, labels: Array) -> Array:
    return digests_of(device.to_host(hash_rows(device, rows.single)), device.to_host(labels))


def _has_nan(device: Device, rows: Encoded) -> bool:
    return bool((rows.single == MISSING).any())


def _find_leaves(
    trees: walk.Walkable, device: Device, rows: Encoded, wanted: Array = None
) -> Array:
    X_encoded = rows.compared
    if wanted is not None:
        X_encoded = X_encoded.take(device.xp.flatnonzero(device.to_device(wanted)), axis=0)
    trees = trees._replace(nodes=device.to_device(trees.nodes), roots=device.to_device(trees.roots))
    return walk.find_leaves(device, trees, X_encoded)


def _run_checked(
    task: Callable[..., Any],
    digests: Array,
    labels: Array,
    device: Device,
    rows: Encoded,
    within: Array,
) -> Any:
    _check_unchanged(digests, _digest(device, rows.take(within), labels), labels)
    return task(device, rows, within)


def _check_unchanged(expected: Array, found: Array, labels: Array) -> None:
    if ((expected != found) & (Device.to_host(labels) >= 0)).any():
        raise ValueError(
            "The memory map or Dask collection that holds the training rows has changed since the "
            "model got it. Call attach with the remaining rows as they were at training."
        )
