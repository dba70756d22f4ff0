"""The leaf index: for each tree, the rows that it drew, ordered by leaf.

Any subtree's rows are then one range of *entries*, of 4 bytes each. The range is found on the way
down, from the number of entries that each split sends left. Those `left_sizes` lie beside the
forest's nodes, so that they move with them. Ranges never move: a removed row leaves a vacant entry,
and a new row takes the nearest one. If the store expects rows, some are vacant from the start.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import offsets_of
from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray
from mumi_gpu.kernels import leaf_index as kernels
from mumi_gpu.kernels.leaf_index import Ranges, Subtrees
from mumi_gpu.kernels.subtrees import (
    Closeness,
    CloseSplits,
    Leaving,
    Reach,
    Stored,
    choose_subtrees,
)

ENTRIES_PER_VACANCY = 8
_CELL_BYTES = 32  # for a row in a tree, while the index is built
_GUESS_MARGIN = 0.02


class LeafIndex:
    def __init__(
        self,
        forest: Forest,
        store: RowStore,
        draws_of: Callable[[slice], DeviceArray],
        draw_weights: HostArray,
        draws_are_known: bool,
        most_weight: float = 0.0,
    ) -> None:
        """Index the rows that ``draws_of(trees)`` says, as (n_trees, n_rows), are drawn.

        If the `draws_are_known`, they are those that the trees were grown on. `most_weight` is
        the bound on a tree's weight for which `draw_weights` were rounded.
        """
        device = forest.device
        n_rows = store.source.shape[0]
        self.draw_weights = device.to_device(draw_weights)
        self.draws_are_known = draws_are_known
        self.most_weight = most_weight
        self._task = forest.task
        self._row_bits = n_rows.bit_length()
        self._most_per_row = 1
        self._vacancy_step = ENTRIES_PER_VACANCY if store.expects_rows else 0
        self.offsets = np.zeros(forest.n_original + 1, np.int64)
        self.entries = kernels.Entries(device.xp.empty(0, np.uint32), self._row_bits)
        # Where vacancies go depends on the groups, so both devices must then make the same ones.
        working_bytes = (device.host if store.expects_rows else device).working_bytes()
        # Rows that are read in blocks are read once for each group of trees.
        step = max(
            2, working_bytes * (1 + 7 * store.source.is_referenced) // (_CELL_BYTES * n_rows)
        )
        for first in range(0, forest.n_original, step):
            trees = slice(first, min(first + step, forest.n_original))
            self._sort(forest, store, trees, draws_of(trees))
        self.entries = self.entries._replace(entries=self.entries.entries[: self.offsets[-1]])
        self.device_offsets = device.to_device(self.offsets)

    def _sort(self, forest: Forest, store: RowStore, trees: slice, draws: DeviceArray) -> None:
        """Add the entries of the next group of trees."""
        device = forest.device
        xp = forest.device.xp
        sizes, most_draws = kernels.survey_draws(device, draws, self._row_bits)
        self._note_draws(most_draws)
        rows = xp.arange(draws.shape[1], dtype=np.int32)
        wanted = None
        if 2 * sizes.sum() < len(rows):
            wanted = draws.any(axis=0)
            rows = xp.flatnonzero(wanted).astype(np.int32)
            draws = draws.take(rows, axis=1)
        if self._vacancy_step:
            sizes, _ = kernels.survey_draws(device, draws, self._row_bits, self._vacancy_step)
        offsets = self.offsets[trees.start] + offsets_of(sizes, np)
        self.offsets[trees.start : trees.stop + 1] = offsets
        self._make_room(device, trees, forest.n_original)
        slots = slice(*forest.offsets[[trees.start, trees.stop]].tolist())
        kernels.sort_by_leaf(
            device,
            forest.part(slots),
            forest.some_trees(trees),
            store.find_leaves(forest.some_trees(trees), wanted),
            draws,
            rows,
            device.to_device(offsets),
            self.entries,
            self._vacancy_step,
        )

    def _make_room(self, device: Device, trees: slice, n_trees: int) -> None:
        """Trees draw about equally many rows, so the first group's guess at the whole mostly holds.

        The index is then never copied, nor held twice.
        """
        old = self.entries.entries
        n_done, n_needed = self.offsets[[trees.start, trees.stop]]
        if n_needed <= len(old):
            return
        n_to_come = int(n_needed / trees.stop * (n_trees - trees.stop) * (1 + _GUESS_MARGIN))
        entries = device.xp.empty(n_needed + n_to_come, np.uint32)
        entries[:n_done] = old[:n_done]
        self.entries = self.entries._replace(entries=entries)

    def _note_draws(self, most_draws: int) -> None:
        n_entries = ((most_draws - 1) >> (32 - self._row_bits)) + 1
        self._most_per_row = max(self._most_per_row, n_entries)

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
        self,
        forest: Forest,
        store: RowStore,
        rows: Leaving,
        reach: Reach,
        closeness: Closeness,
        seed: int,
    ) -> tuple[Subtrees, HostArray, CloseSplits]:
        """Return each row's subtree in each tree, which stay leaves, and the close splits above.

        The subtrees may overlap. If the rows have `numbers`, a tree that did not draw one has none
        for it.
        """
        return choose_subtrees(
            forest.device,
            forest.task,
            forest.slots,
            forest.original,
            self.device_offsets,
            self.entries,
            Stored(store.labels, self.draw_weights, store.source.resident_keys()),
            rows,
            reach,
            closeness,
            seed,
        )

    def insert(
        self,
        forest: Forest,
        X_encoded: DeviceArray,
        rows: DeviceArray,
        draws: DeviceArray,
        draw_weights: Array,
    ) -> bool:
        """Enter new rows in their leaves. If there is no room, the index must be dropped."""
        self.draw_weights[rows] = forest.device.to_device(draw_weights)
        self._note_draws(int(draws.max()))
        index = self.device_offsets, self.entries
        return kernels.insert_entries(
            forest.device, forest.slots, forest.original, *index, X_encoded, rows, draws
        )

    def read(
        self,
        store: RowStore,
        starts: DeviceArray,
        offsets: DeviceArray,
        n_entries: int,
        keeps_old: bool,
    ) -> Ranges:
        """Lay the ranges from `starts` end to end at `offsets`. Both are on the device."""
        return kernels.read_ranges(
            store.device,
            self.entries,
            store.labels,
            self.draw_weights,
            self._task,
            store.targets,
            starts,
            offsets,
            n_entries,
            keeps_old,
        )

    def remaining_rows(
        self, store: RowStore, starts: HostArray, sizes: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return the remaining rows in some ranges, and each one's range. All is on the host."""
        offsets = offsets_of(sizes, np)
        on_device = store.device.upload(starts, offsets)
        ranges = self.read(store, on_device[0], on_device[1], int(offsets[-1]), keeps_old=False)
        rows, n_remaining = store.device.fetch(ranges.samples.rows, ranges.samples.sizes)
        owners = np.arange(len(sizes)).repeat(sizes)
        remains = np.arange(len(rows)) < (offsets[:-1] + n_remaining)[owners]
        return rows[remains], owners[remains]

    def drawn_rows(self, store: RowStore, tree: int) -> HostArray:
        """Return the remaining rows that a tree drew."""
        ends = self.offsets[tree : tree + 2]
        return self.remaining_rows(store, ends[:1], np.diff(ends))[0]

    def count_remaining(self, store: RowStore, subtrees: Subtrees) -> HostArray:
        """Return how many entries of remaining rows each subtree has, on the host."""
        offsets = offsets_of(subtrees.stops - subtrees.starts, np)
        on_device = store.device.upload(subtrees.starts, offsets)
        ranges = self.read(store, on_device[0], on_device[1], int(offsets[-1]), keeps_old=False)
        return store.device.to_host(ranges.samples.sizes)

    def write(
        self, device: Device, ranges: Ranges, order: DeviceArray, journal: Journal | None
    ) -> None:
        """Put the remaining rows of these ranges in this order."""
        # The journal gets only what undoing needs, since a large request has many ranges.
        offsets = ranges.samples.offsets
        old = ranges.old
        write = partial(kernels.write_ranges, device, self.entries.entries, ranges.starts, offsets)
        if journal is not None:
            journal.record(lambda: write(device.xp.diff(offsets).astype(np.int32), old))
        write(ranges.samples.sizes, ranges.kept, order)

    def row_columns(self) -> dict[str, DeviceArray]:
        return {"draw_weights": self.draw_weights}


def draws_per_entry(n_rows: int) -> int:
    """Return the most draws that one entry can tell, beside the number of its row."""
    return 1 << (32 - n_rows.bit_length())


def outermost_places(subtrees: Subtrees) -> HostArray:
    """List the subtrees that lie within no other, in the order of their entries."""
    order = np.lexsort([subtrees.depths, subtrees.starts])
    covered = np.append(0, np.maximum.accumulate(subtrees.stops[order]))[:-1]
    return order[subtrees.starts[order] >= covered]
