"""The leaf index: for each tree, the rows that it drew, ordered by leaf.

Any subtree's rows are then one range of *entries*, of 4 bytes each. The range is found on the way
down, from the number of entries that each split sends left, which the forest keeps in a cell that
splits do not otherwise use. Ranges never move: a removed row leaves a vacant entry,
and a new row takes the nearest one. If the store expects rows, some are vacant from the start.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import offsets_of
from mumi_gpu.kernels import Array, Device
from mumi_gpu.kernels import leaf_index as kernels
from mumi_gpu.kernels.grow import Samples
from mumi_gpu.kernels.subtrees import Leaving, Reach, choose_subtrees

ENTRIES_PER_VACANCY = 8
_CELL_BYTES = 32  # for a row in a tree, while the index is built


class Subtrees(NamedTuple):
    """Nodes, with their ranges of entries. All is on the host."""

    slots: Array
    depths: Array
    starts: Array
    stops: Array

    def some(self, chosen: Array | slice) -> "Subtrees":
        return Subtrees(*(field[chosen] for field in self))


class Ranges(NamedTuple):
    """The entries of some subtrees, laid end to end on the device."""

    starts: Array
    samples: Samples
    remaining: Array  # the entry of each sample
    old: Array


class LeafIndex:
    def __init__(
        self,
        forest: Forest,
        store: RowStore,
        draws_of: Callable[[slice], Array],
        draw_weights: Array,
        draws_are_known: bool,
        most_weight: float = 0.0,
    ) -> None:
        """Index the rows that ``draws_of(trees)`` says, as (n_trees, n_rows), are drawn.

        If the `draws_are_known`, they are those that the trees were grown on. `most_weight` is
        the bound on a tree's weight for which `draw_weights` were rounded.
        """
        device, n_rows = forest.device, store.source.shape[0]
        self.draw_weights, self.draws_are_known = device.to_device(draw_weights), draws_are_known
        self.most_weight = most_weight
        self._row_bits, self._most_per_row = n_rows.bit_length(), 1
        # Rows that are read in blocks are read once for each group of trees.
        step = max(
            2,
            device.working_bytes() * (1 + 7 * store.source.is_referenced) // (_CELL_BYTES * n_rows),
        )
        groups = [
            slice(t, min(t + step, forest.n_original)) for t in range(0, forest.n_original, step)
        ]
        parts = [self._sort(forest, store, trees, draws_of(trees)) for trees in groups]
        self.offsets = offsets_of(np.concatenate([sizes for sizes, _ in parts]), np)
        self.device_offsets = device.to_device(self.offsets)
        self.entries = kernels.Entries(device.xp.empty(self.offsets[-1], np.uint32), self._row_bits)
        for trees in groups:  # one at a time, so that the index is never held twice
            self.entries.entries[self.offsets[trees.start] : self.offsets[trees.stop]] = parts.pop(
                0
            )[1]

    def _sort(
        self, forest: Forest, store: RowStore, trees: slice, draws: Array
    ) -> tuple[Array, Array]:
        device, xp, draw_bits = forest.device, forest.device.xp, min(32 - self._row_bits, 30)
        sizes = xp.count_nonzero(draws, axis=1)
        n_entries = ((int(draws.max()) - 1) >> draw_bits) + 1
        self._most_per_row = max(self._most_per_row, n_entries)
        if n_entries > 1:  # a row with more draws than an entry can tell takes several
            sizes = (((draws - 1) >> draw_bits) + 1).sum(axis=1)
        sizes, rows, wanted = device.to_host(sizes), xp.arange(draws.shape[1], dtype=np.int32), None
        if 2 * sizes.sum() < len(rows):
            wanted = draws.any(axis=0)
            rows = xp.flatnonzero(wanted).astype(np.int32)
            draws = draws.take(rows, axis=1)
        slots = slice(*forest.offsets[[trees.start, trees.stop]].tolist())
        leaves = store.find_leaves(forest.some_trees(trees), wanted)
        if store.expects_rows:  # as if row -1 had been drawn beside some of the others
            some = slice(None, None, ENTRIES_PER_VACANCY)
            vacancies = xp.minimum(draws[:, some], 1)
            leaves = xp.concatenate([leaves, leaves[:, some]], axis=1)
            draws = xp.concatenate([draws, vacancies], axis=1)
            rows = xp.concatenate([rows, xp.full(vacancies.shape[1], -1, np.int32)])
            sizes = sizes + device.to_host(vacancies.sum(axis=1))
        entries = kernels.Entries(xp.empty(sizes.sum(), np.uint32), self._row_bits)
        kernels.sort_by_leaf(
            device,
            forest.part(slots),
            forest.some_trees(trees),
            leaves,
            draws,
            rows,
            device.to_device(offsets_of(sizes, np)),
            entries,
        )
        return sizes, entries.entries

    @property
    def nbytes(self) -> int:
        return int(self.entries.entries.nbytes)

    def most_entries(self, n_rows: int) -> int:
        """Return a bound on the entries that so many rows have in one tree."""
        return n_rows * self._most_per_row

    def roots(self, forest: Forest) -> Subtrees:
        slots = forest.offsets[: forest.n_original]
        return Subtrees(slots, np.zeros_like(slots), self.offsets[:-1], self.offsets[1:])

    def subtrees_around(
        self, forest: Forest, store: RowStore, rows: Leaving, rule: Reach, seed: int
    ) -> Subtrees:
        """Return the subtree to regrow for each row in each tree. They may overlap.

        If the rows have `numbers`, a tree that did not draw one has none for it.
        """
        index = self.device_offsets, self.entries, store.labels
        chosen = choose_subtrees(
            forest.device, forest.slots, forest.original, *index, rows, rule, seed
        )
        chosen = forest.device.to_host(chosen).reshape(-1, 4)
        return Subtrees(*chosen[chosen[:, 0] >= 0].T)

    def insert(
        self, forest: Forest, X_encoded: Array, rows: Array, draws: Array, draw_weights: Array
    ) -> bool:
        """Enter new rows in their leaves. If there is no room, the index must be dropped."""
        self.draw_weights[rows] = forest.device.to_device(draw_weights)
        self._most_per_row = max(
            self._most_per_row, 1 + (int(draws.max()) >> (32 - self._row_bits))
        )
        index = self.device_offsets, self.entries
        return kernels.insert_entries(
            forest.device, forest.slots, forest.original, *index, X_encoded, rows, draws
        )

    def read(self, store: RowStore, subtrees: Subtrees) -> Ranges:
        device, offsets = store.device, offsets_of(subtrees.stops - subtrees.starts, np)
        starts = device.to_device(np.ascontiguousarray(subtrees.starts))
        args = store.labels, self.draw_weights, starts, device.to_device(offsets), int(offsets[-1])
        return Ranges(starts, *kernels.read_ranges(device, self.entries, *args))

    def writer(self, device: Device, ranges: Ranges, order: Array) -> Callable[[Journal], None]:
        """Return the edit that puts the remaining rows of these ranges in this order."""
        # Only what the edit needs is kept, since a large request has many.
        offsets, sizes, old = ranges.samples.offsets, ranges.samples.sizes, ranges.old
        write = partial(kernels.write_ranges, device, self.entries.entries, ranges.starts, offsets)
        new = ranges.remaining.take(order)

        def apply(journal: Journal) -> None:
            journal.record(lambda: write(device.xp.diff(offsets).astype(np.int32), old))
            write(sizes, new)

        return apply

    def wipe(self, rows: Array, journal: Journal) -> None:
        journal.keep(self.draw_weights, rows)
        self.draw_weights[rows] = 0


def outermost_places(subtrees: Subtrees) -> Array:
    """List the subtrees that lie within no other, in the order of their entries."""
    order = np.lexsort([subtrees.depths, subtrees.starts])
    covered = np.append(0, np.maximum.accumulate(subtrees.stops[order]))[:-1]
    return order[subtrees.starts[order] >= covered]
