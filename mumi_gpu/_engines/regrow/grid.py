"""cuML's thresholds are training values, from one small set for each feature.

New splits must come from that grid, or they would mark where rows were. A value that only forgotten
rows had must leave it, in every tree.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest import editing
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import Array, Cpu, Device, HostArray
from mumi_gpu.kernels.bins import survey_bins
from mumi_gpu.kernels.rows import encode_rows

_QUANTILES = 128  # cuML's default


class Grid:
    def __init__(self, features: HostArray, keys: HostArray, store: RowStore) -> None:
        largest = np.finfo(np.float32).max
        self.lowest, self.highest = encode_rows(
            Cpu(1), np.array([[-largest, largest]]), keys.itemsize == 8
        )[0]
        self.edges = self._lay_out(features, keys, store.source.shape[1])
        self.device_edges = store.device.to_device(self.edges)
        self.witnesses = _survey(self.edges, store)[1]  # a row with each edge's value, or -1
        self.n_seen = store.n_first

    @classmethod
    def of_forest(cls, forest: Forest, store: RowStore, requested: Encoded) -> Self | None:
        """Return the thresholds in use, unless the rows show that they are not training values."""
        grid = cls(*editing.distinct_thresholds(forest), store)
        device = forest.device
        labels = np.zeros(len(requested.compared), np.int32)
        on_edge = (grid.witnesses >= 0) | (
            _survey_block(grid.edges, device, requested, labels)[1] >= 0
        )
        return grid if 2 * on_edge.sum() > np.count_nonzero(grid.edges != grid.highest) else None

    def take_new_values(self, store: RowStore, journal: Journal) -> None:
        """Make edges of as many learned rows' values as cuML would, or none could part new ones."""
        digests = store.index.digests[self.n_seen : store.n_used]
        is_chosen = (digests > 0) & (digests * 2.0**-64 < _QUANTILES / store.index.n_remaining)
        chosen = self.n_seen + np.flatnonzero(is_chosen)
        journal.assign(self, "n_seen", store.n_used)
        if len(chosen):
            keys = np.c_[self.edges, store.device.to_host(store.source.take(chosen).compared).T]
            self._set_edges(keys, store, journal)

    def _set_edges(self, keys: HostArray, store: RowStore, journal: Journal) -> None:
        features = np.arange(len(keys)).repeat(keys.shape[1])
        journal.assign(self, "edges", self._lay_out(features, keys.ravel(), len(keys)))
        journal.assign(self, "device_edges", store.device.to_device(self.edges))
        journal.assign(self, "witnesses", _survey(self.edges, store)[1])

    def drop_forgotten_values(
        self, store: RowStore, journal: Journal
    ) -> Callable[[Forest, Journal], None] | None:
        """Move each edge that no remaining row lies on down to the nearest value that one has.

        No remaining row changes sides. Returns the edit of the forest's thresholds, if any move.
        """
        old = self.edges
        labels = store.host_labels()[np.maximum(self.witnesses, 0)]
        if (((self.witnesses >= 0) & (labels >= 0)) | (old == self.highest)).all():
            return None
        below = np.maximum(np.maximum.accumulate(_survey(old, store)[0], axis=1), self.lowest)
        moved = np.where(old == self.highest, old, below)
        self._set_edges(moved, store, journal)
        return None if (moved == old).all() else partial(_move_thresholds, old, moved)

    def _lay_out(self, features: HostArray, keys: HostArray, n_features: int) -> HostArray:
        real = (self.lowest < keys) & (keys < self.highest)
        order = np.lexsort([keys[real], features[real]])
        features = features[real][order]
        keys = keys[real][order]
        is_new = np.append(True, (features[1:] != features[:-1]) | (keys[1:] != keys[:-1]))[
            : len(keys)
        ]
        features = features[is_new]
        keys = keys[is_new]
        places = np.arange(len(keys)) - features.searchsorted(features)
        edges = np.full((n_features, places.max(initial=-1) + 2), self.highest)
        edges[features, places] = keys
        return edges


def _survey(edges: HostArray, store: RowStore) -> tuple[HostArray, HostArray]:
    """Return the greatest remaining value in each bin, and a remaining row on its edge or -1."""
    greatest = np.zeros_like(edges)
    witnesses = np.full(edges.shape, -1)
    first = 0
    for most, rows, n_rows in store.source.map_blocks(partial(_survey_block, edges), store.labels):
        greatest = np.maximum(greatest, most)
        witnesses = np.where(rows < 0, witnesses, first + rows)
        first += n_rows
    return greatest, witnesses


def _survey_block(
    edges: HostArray, device: Device, rows: Encoded, labels: Array
) -> tuple[HostArray, HostArray, int]:
    found = survey_bins(device, *device.upload(edges, rows.compared, labels))
    greatest, witnesses = device.fetch(*found)
    return greatest, witnesses, len(labels)


def _move_thresholds(old: HostArray, new: HostArray, forest: Forest, journal: Journal) -> None:
    slots, features, keys = editing.list_thresholds(forest)
    for feature in np.flatnonzero((old != new).any(axis=1)):
        own = np.flatnonzero(features == feature)
        places = old[feature, :-1].searchsorted(keys[own])
        moving = (old[feature, places] == keys[own]) & (new[feature, places] != keys[own])
        moved = own[moving]
        on_device = forest.device.upload(slots[moved], keys[moved], new[feature, places[moving]])
        editing.replace_thresholds(forest, on_device[0], on_device[1], on_device[2], journal)
