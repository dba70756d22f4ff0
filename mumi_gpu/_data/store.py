"""The row store: the one owner of a model's training rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import setitem
from typing import Any, Self

import numpy as np

from mumi_gpu._data.replay import Replay
from mumi_gpu._data.row_index import RowIndex, digests_of
from mumi_gpu._data.sources import DeviceRows, RowSource, RowTask
from mumi_gpu._data.tables import Encoded
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray, walk
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.rows import hash_rows, take_out_rows


class RowStore:
    """Rows keep their numbers for good. One forgotten or yet to come has zeros and the label -1."""

    def __init__(
        self,
        source: RowSource,
        outcomes: Outcomes,
        index: RowIndex,
        n_classes: int,
        replay: Replay | None = None,
    ) -> None:
        self.source = source
        self.index = index
        self.replay = replay
        labels, targets = outcomes
        # The host has these too, so that it need not wait for them. On the CPU there is one copy.
        self._host = Outcomes(labels.astype(np.int32), None if targets is None else targets.copy())
        self.labels = source.device.to_device(self._host.labels)
        self.targets = None if targets is None else source.device.to_device(self._host.targets)
        self.class_rows = np.bincount(labels[labels >= 0], minlength=n_classes)
        self._class_weights: HostArray | None = None
        self.n_first = self.n_used = len(labels)  # the rows between these two were learned
        self.expects_rows = False

    @property
    def device(self) -> Device:
        return self.source.device

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.labels, self.targets)

    def host_outcomes(self, rows: Array = None) -> Outcomes:
        """Return those of some rows, or of all. The latter are the store's own, so do not edit."""
        return self._host if rows is None else self._host.take(self.device.to_host(rows))

    def host_labels(self) -> HostArray:
        return self._host.labels

    def class_weights(self) -> HostArray:
        """Return the sum of the remaining rows' own weights in each class."""
        if self.index.weights is None:
            return self.class_rows
        if self._class_weights is None:
            self._class_weights = self._weigh(np.flatnonzero(self._host.labels >= 0))
        return self._class_weights

    def _weigh(self, rows: HostArray) -> HostArray:
        weights = None if self.index.weights is None else self.index.weights[rows]
        return np.bincount(self._host.labels[rows], weights, len(self.class_rows))

    def _count_weights(self, rows: HostArray, sign: int, journal: Journal) -> None:
        old = self._class_weights
        if old is None:
            journal.assign(self, "_class_weights", None)  # in case the request adds them up
            return
        new = old + sign * self._weigh(rows)
        # What is left after a heavy row may be mostly rounding error, so it is added up anew.
        is_sound = (new >= old / 2).all()
        journal.assign(self, "_class_weights", new if is_sound else None)

    def take(self, rows: HostArray) -> tuple[Encoded, Outcomes]:
        """Return some rows on the device, and their outcomes on the host."""
        encoded = self.source.take(rows)
        outcomes = self.host_outcomes(rows)
        if self.source.is_referenced:
            found = _digest(self.device, encoded, outcomes.codes)
            _check_unchanged(self.index.digests[rows], found, outcomes.labels)
        return encoded, outcomes

    def map_rows(self, tasks: Iterable[RowTask]) -> Iterator[Any]:
        """Like the source's, but make sure that referenced rows are as they were."""
        if not self.source.is_referenced:
            return self.source.map_rows(tasks)

        def checked(rows: DeviceArray, task: Callable[..., Any]) -> RowTask:
            digests = self.index.digests[self.device.to_host(rows)]
            return rows, partial(_run_checked, task, digests, self.host_outcomes(rows))

        return self.source.map_rows(checked(*task) for task in tasks)

    def check_unchanged(self) -> None:
        if self.source.is_referenced:
            _check_unchanged(
                self.index.digests, digest_source(self.source, self.outcomes), self.labels
            )

    def has_nan(self) -> bool:
        return any(self.source.map_blocks(_has_nan))

    def find_leaves(self, trees: walk.Walkable, wanted: DeviceArray | None = None) -> DeviceArray:
        """Return the leaves of all rows, or of those that a mask on the device picks."""
        columns = () if wanted is None else (wanted,)
        blocks = self.source.map_blocks(partial(_find_leaves, trees), *columns)
        blocks = [self.device.to_device(block) for block in blocks]
        return blocks[0] if len(blocks) == 1 else self.device.xp.concatenate(blocks, axis=1)

    def take_out(
        self,
        rows: HostArray,
        class_rows: HostArray,
        cached: dict[str, DeviceArray],
        journal: Journal,
    ) -> None:
        """Stop counting these rows among the remaining ones, and wipe all that is kept of them.

        They are also wiped from the `cached` columns. No prediction reads any of this, so it need
        not wait for the edit of the trees.
        """
        journal.assign(self, "class_rows", self.class_rows - class_rows)
        if not len(rows):
            return
        self._count_weights(rows, -1, journal)
        columns = {"labels": self.labels} | self.source.row_columns() | cached
        if self.targets is not None:
            columns["targets"] = self.targets
        take_out_rows(self.device, rows, columns, journal.record)
        if "values" not in columns:
            self.source.wipe(rows, journal)
        for column, blank in zip(self._host, (-1, 0), strict=True):
            if column is not None:
                journal.keep(column, rows)
                column[rows] = blank
        if self.replay is not None and self.replay.chances is not None:
            journal.assign(self, "replay", None)  # it has the rows' weights

    def add(
        self,
        values: Encoded,
        outcomes: Outcomes,
        digests: HostArray,
        weights: HostArray | None,
        ids: HostArray | None,
        journal: Journal,
    ) -> HostArray:
        """Put rows into room that the store has, and return their numbers."""
        labels = outcomes.labels
        span = slice(self.n_used, self.n_used + len(labels))
        rows = np.arange(span.start, span.stop, dtype=np.int32)
        journal.assign(self, "n_used", span.stop)
        journal.record(lambda: self.source.wipe(rows, Journal()))
        self.source.put(span, values)
        for on_host, on_device, new, blank in zip(
            self._host, self.outcomes, outcomes, (-1, 0), strict=True
        ):
            if on_host is not None and on_device is not None:
                journal.record(partial(setitem, on_host, span, blank))
                journal.record(partial(setitem, on_device, span, blank))
                on_host[span] = new
                on_device[span] = self.device.to_device(new)
        class_rows = self.class_rows + np.bincount(labels, minlength=len(self.class_rows))
        journal.assign(self, "class_rows", class_rows)
        self.index.add(rows, digests, weights, ids, journal)
        self._count_weights(rows, 1, journal)
        return rows

    def with_room_for(self, n_rows: int) -> Self:
        """Return this store, or if it is too full a larger one, whose indexes are built anew."""
        n_lacking = self.n_used + n_rows - len(self.labels)
        if n_lacking <= 0:
            return self
        return self._moved(self.source.extended(n_lacking + _spare_rows(self.n_used + n_rows)))

    def on_device(self) -> Self:
        """Return a store with our own dense copy of the rows, and room for more."""
        n_rows, n_features = self.source.shape
        is_there = isinstance(self.source, DeviceRows)
        if not is_there and 4 * n_rows * n_features > self.device.spare_bytes():
            raise ValueError(
                "method='exact' keeps the rows as a dense table on the "
                f"{self.device.name.upper()}, and {n_rows:,} x {n_features:,} values do not fit "
                "there."
            )
        return self._moved(DeviceRows.of_source(self.source, _spare_rows(n_rows)))

    def relabelled(
        self, new_labels: HostArray, n_classes: int, zeroed: HostArray | None = None
    ) -> Self:
        """Give each class its number in `new_labels`, which changes the digests too.

        The rows of the old classes that are `zeroed` get a weight of 0.
        """
        labels = np.append(new_labels, -1)[self.host_labels()].astype(np.int32)
        self.check_unchanged()
        outcomes = self.host_outcomes()._replace(labels=labels)
        weights = self.index.weights
        if zeroed is not None and zeroed.any():
            weights = np.ones(len(labels), np.float32) if weights is None else weights
            weights = weights * ~zeroed[self.host_labels()]
        remains = labels >= 0
        index = RowIndex(
            digest_source(self.source, outcomes) * remains,
            None if weights is None else weights * remains,
            None if self.index.ids is None else self.index.ids * remains,
        )
        return self._successor(self.source, outcomes, index, n_classes, None)

    def _moved(self, source: RowSource) -> Self:
        more = (0, source.shape[0] - len(self.labels))
        index = self.index.converted(lambda column: np.pad(column, more))
        labels, targets = self.host_outcomes()
        outcomes = Outcomes(
            np.pad(labels, more, constant_values=-1),
            None if targets is None else np.pad(targets, more),
        )
        store = self._successor(source, outcomes, index, len(self.class_rows), self.replay)
        store.expects_rows = True
        return store

    def _successor(
        self,
        source: RowSource,
        outcomes: Outcomes,
        index: RowIndex,
        n_classes: int,
        replay: Replay | None,
    ) -> Self:
        store = type(self)(source, outcomes, index, n_classes, replay)
        store.n_first = self.n_first
        store.n_used = self.n_used
        store.expects_rows = self.expects_rows
        return store


def _spare_rows(n_rows: int) -> int:
    return n_rows // 16 + 64


def digest_source(source: RowSource, outcomes: Outcomes) -> HostArray:
    """Return the digest of every row, on the host."""
    return np.concatenate([np.zeros(0, np.uint64), *source.map_blocks(_digest, outcomes.codes)])


def _digest(device: Device, rows: Encoded, codes: Array) -> HostArray:
    return digests_of(device.to_host(hash_rows(device, rows.single)), device.to_host(codes))


def _has_nan(device: Device, rows: Encoded) -> bool:
    return bool((rows.single == MISSING).any())


def _find_leaves(
    trees: walk.Walkable, device: Device, rows: Encoded, wanted: DeviceArray | None = None
) -> DeviceArray:
    X_encoded = rows.compared
    if wanted is not None:
        X_encoded = X_encoded.take(device.xp.flatnonzero(device.to_device(wanted)), axis=0)
    trees = trees._replace(nodes=device.to_device(trees.nodes), roots=device.to_device(trees.roots))
    return walk.find_leaves(device, trees, X_encoded)


def _run_checked(
    task: Callable[..., Any],
    digests: HostArray,
    outcomes: Outcomes,
    device: Device,
    rows: Encoded,
    within: DeviceArray,
) -> Any:
    _check_unchanged(digests, _digest(device, rows.take(within), outcomes.codes), outcomes.labels)
    return task(device, rows, within)


def _check_unchanged(expected: HostArray, found: HostArray, labels: Array) -> None:
    if ((expected != found) & (Device.to_host(labels) >= 0)).any():
        raise ValueError(
            "The memory map or Dask collection that holds the training rows has changed since the "
            "model got it. Call attach with the remaining rows as they were at training."
        )
