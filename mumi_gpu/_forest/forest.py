"""One forest in flat arrays, laid out for the kernels and for editing in place.

Each tree owns a range of slots with some to spare, and there is room after the last tree, so that
an edit writes only the nodes that it changes. All links are relative, so a tree can move as a
block. `kernels.core.nodes` describes the slots.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mumi_gpu._forest.edit_log import EditLog
from mumi_gpu._forest.trees import Trees, offsets_of
from mumi_gpu.kernels import Device, DeviceArray, HostArray, Task, edit, walk
from mumi_gpu.kernels.core import nodes as node_format
from mumi_gpu.kernels.core.keys import FLOATS, decode
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.rows import encode_rows
from mumi_gpu.kernels.walk import Walkable

MAX_FEATURES = 1 << 20
MAX_CLASSES = 1 << 12
MAX_NODES = (1 << 31) - 1
_FEW_WALKS = 16_000  # which take about as long as waking a second thread


@dataclass
class Forest:
    device: Device
    task: Task
    slots: Slots
    offsets: HostArray  # (n_trees + 1,) on the host: the slot at which each tree starts
    weights: HostArray  # (n_trees,) on the host: the weight of each tree's vote
    n_original: int  # the trees after these are image trees
    n_features: int
    double: bool  # whether rows are compared in float64
    cursors: DeviceArray  # (n_original,) where the search for each tree's free slots goes on
    edit_log: "EditLog[Forest] | None" = None

    def __post_init__(self) -> None:
        # These are uploaded now. On first use, another stream might read them before they arrive.
        self.shift = node_format.shift_for(self.n_features)
        running_sum = np.append(0.0, self.weights.cumsum())
        self.device_offsets, roots, weights, cast_before = self.device.upload(
            self.offsets, self.offsets[:-1].astype(np.int32), self.weights, running_sum
        )
        self.everything = Walkable(self.slots.nodes, self.shift, roots)
        self.original = self.everything._replace(roots=roots[: self.n_original])
        self._votes = weights, cast_before
        row_work = len(self.weights) + self.n_features // 32 + 1
        self._most_few = _FEW_WALKS // row_work if self.device.name == "cpu" else 0

    @classmethod
    def build(
        cls, trees: Trees, weights: HostArray, n_original: int, n_features: int, device: Device
    ) -> Self:
        """Lay out trees that are on the host."""
        n_counts = trees.counts.shape[1]
        check_limits(n_features, n_counts)
        forest = cls(
            device=device,
            task=trees.task,
            slots=_blank_slots(device, trees.task, 0, n_counts, np.dtype(np.uint32)),
            offsets=np.zeros_like(trees.offsets),
            weights=weights,
            n_original=n_original,
            n_features=n_features,
            double=trees.threshold.dtype == np.float64,
            cursors=device.xp.zeros(n_original, np.int64),
        )
        forest = forest.relocated(with_slack(np.diff(trees.offsets) + 1))
        forest.write_whole(trees.map_arrays(device.to_device), np.diff(trees.offsets))
        return forest

    @property
    def counts(self) -> DeviceArray:
        return self.slots.counts

    @property
    def n_classes(self) -> int:
        """For all that is about draws and weights, a regression forest has one class."""
        return 1 if self.regression else int(self.counts.shape[1])

    @property
    def regression(self) -> bool:
        return self.task.is_regression

    @cached_property
    def most_leaves(self) -> int:
        """Return a bound on the leaves of any one tree."""
        return int(np.diff(self.offsets).max()) // 2

    def first_trees(self, n_trees: int) -> Self:
        """Return a view of the forest without its later trees."""
        return replace(self, offsets=self.offsets[: n_trees + 1], weights=self.weights[:n_trees])

    def some_trees(self, trees: slice) -> Walkable:
        """Return neighbouring trees alone, with their slots numbered from the first."""
        first = self.offsets[trees.start]
        stop = self.offsets[trees.stop]
        roots = self.everything.roots[trees] - int(first)
        return Walkable(self.slots.nodes[first:stop], self.shift, roots)

    def part(self, slots: slice) -> Slots:
        return Slots(*(array[span] for array, span in self.spans(slots.start, slots.stop)))

    def emptied(self) -> Self:
        """Return a forest of the same kind with no trees and no room."""
        return replace(self.first_trees(0), slots=self.part(slice(0, 0)), n_original=0)

    def tally(
        self, X_encoded: DeviceArray, soft: bool, early_exit: bool = False
    ) -> tuple[DeviceArray, DeviceArray]:
        return walk.tally_votes(
            self.device,
            self.everything,
            X_encoded,
            self.counts,
            self.task,
            *self._votes,
            soft,
            early_exit,
        )

    def tally_few(
        self, table: Any, soft: bool, early_exit: bool
    ) -> tuple[HostArray, HostArray] | None:
        """Like `tally`, for a few plain rows of floats on the CPU. Any other table gives None."""
        if not (
            type(table) is np.ndarray
            and 0 < len(table) <= self._most_few
            and table.dtype in FLOATS
            and table.flags.c_contiguous
        ):
            return None
        return walk.tally_few(
            self.everything,
            table,
            self.double,
            self.slots.counts,
            self.task,
            self._votes,
            soft,
            early_exit,
        )

    def find_leaves(self, X_encoded: DeviceArray) -> DeviceArray:
        """Return each row's slot in each original tree."""
        return walk.find_leaves(self.device, self.original, X_encoded)

    def read(self, tree: int) -> tuple[Trees, HostArray]:
        """Return a tree in level order, which shows nothing of past edits, and its nodes' slots."""
        return self._read(self.offsets[tree : tree + 2])

    def read_joined(self) -> tuple[Trees, HostArray]:
        """Return all the original trees, joined as `pruning` describes, and their nodes' slots."""
        return self._read(self.offsets[: self.n_original + 1])

    def _read(self, offsets: HostArray) -> tuple[Trees, HostArray]:
        start = offsets[0]
        stop = offsets[-1]
        nodes, counts = self.device.fetch(self.slots.nodes[start:stop], self.counts[start:stop])
        to_left, feature, missing_right, keys = node_format.unpack(nodes, self.shift)
        left = np.where(to_left, np.arange(len(nodes)) + to_left, -1)
        threshold = decode(keys.astype(np.uint64 if self.double else np.uint32))
        roots = offsets[:-1] - start
        plain, order = Trees.from_links(
            left, left + 1, feature, missing_right, threshold, counts, self.task, roots
        )
        return plain, start + order

    def read_all(self) -> list[Trees]:
        return [self.read(tree)[0] for tree in range(len(self.weights))]

    def has_same_trees(self, other: Self) -> bool:
        if len(self.weights) != len(other.weights):
            return False
        for tree in range(len(self.weights)):
            ours, theirs = (forest.read(tree)[0].arrays().values() for forest in (self, other))
            if not all(map(np.array_equal, ours, theirs)):
                return False
        return True

    @cached_property
    def level_order_numbers(self) -> DeviceArray:
        """Return each slot's number in `read`."""
        numbers = np.zeros(len(self.counts), np.int32)
        for tree in range(len(self.weights)):
            slots = self.read(tree)[1]
            numbers[slots] = np.arange(len(slots))
        with self.device.active():  # so that they have arrived before another stream reads them
            return self.device.to_device(numbers)

    def drop_numbers(self) -> None:
        """Call this after an edit in place, which renumbers nodes."""
        vars(self).pop("level_order_numbers", None)

    def spans(self, start: int, stop: int) -> list[tuple[DeviceArray, slice]]:
        """Return each array with its part for a range of slots."""
        slots = slice(start, stop)
        pairs = slice(start // 2, stop // 2)
        return [
            (self.slots.nodes, slots),
            (self.slots.counts, slots),
            (self.slots.parents, pairs),
            (self.slots.left_sizes, pairs),
        ]

    def has_room_for(self, sizes: HostArray) -> bool:
        """Say whether trees of these sizes can follow the last one."""
        word = node_format.word_type(self.shift, sizes.max(), self.double)
        fits = self.offsets[-1] + sizes.sum() <= len(self.counts)
        return bool(fits and word.itemsize <= self.slots.nodes.itemsize)

    def relocated(self, sizes: HostArray, appended: ArrayLike = ()) -> Self:
        """Copy the trees into new arrays, in ranges of these sizes and with room for more."""
        all_sizes = np.append(sizes, appended)
        old = self
        check_limits(self.n_features, self.n_classes, all_sizes.sum())
        n_slots = min(int(with_slack(all_sizes.sum() + 4096, 4)), MAX_NODES - 1)
        word = node_format.word_type(self.shift, all_sizes.max(), self.double)
        if word.itemsize > self.slots.nodes.itemsize:
            old = replace(
                self, slots=self.slots._replace(nodes=node_format.widened(self.slots.nodes))
            )
        slots = _blank_slots(
            self.device, self.task, n_slots, self.counts.shape[1], old.slots.nodes.dtype
        )
        new = replace(self, slots=slots, offsets=offsets_of(sizes, np))
        for start, size, moved in zip(old.offsets, np.diff(old.offsets), new.offsets, strict=False):
            spans = zip(old.spans(start, start + size), new.spans(moved, moved + size), strict=True)
            for (source, old_span), (target, new_span) in spans if size else ():
                target[new_span] = source[old_span]
        return new

    def write_whole(self, trees: Trees, sizes: HostArray, first_tree: int = 0) -> None:
        """Write trees of these `sizes`, on the host, to the free ranges from `first_tree` on."""
        starts = self.offsets[first_tree:-1] // 2
        first_pairs = offsets_of(sizes // 2, np)
        pairs = np.repeat(starts + 1 - first_pairs[:-1], sizes // 2) + np.arange(first_pairs[-1])
        roots = self.everything.roots[first_tree:]
        self.slots.parents[roots >> 1] = node_format.ROOT
        pairs = self.device.to_device(pairs.astype(np.int32))
        keys = encode_rows(self.device, trees.threshold[None], self.double)[0]
        new = trees.without_thresholds()
        edit.write_trees(self.device, self.slots, self.shift, roots, pairs, new, keys)


def _blank_slots(device: Device, task: Task, n_slots: int, n_counts: int, word: np.dtype) -> Slots:
    return Slots(
        nodes=device.xp.zeros((n_slots, 2), word),
        counts=device.xp.zeros((n_slots, n_counts), task.count_type),
        parents=device.xp.zeros(n_slots // 2, np.int32),
        left_sizes=device.xp.zeros(n_slots // 2, np.int32),
    )


def check_limits(n_features: int, n_classes: int, n_nodes: int = 0) -> None:
    for name, size, limit in (
        ("features", n_features, MAX_FEATURES),
        ("classes", n_classes, MAX_CLASSES),
        ("nodes", n_nodes, MAX_NODES),
    ):
        if size > limit:
            raise ValueError(f"A forest can have at most {limit:,} {name}, got {int(size):,}.")


def with_slack(sizes: HostArray, fraction: int = 16) -> HostArray:
    return (sizes + sizes // fraction + 16) // 2 * 2
