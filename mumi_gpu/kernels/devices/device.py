"""The primitives. Each allocates its outputs here, then runs as a CUDA kernel or as its twin."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mumi_gpu.kernels.cpu import features, grow, leaves, rows, walk
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.split import SplitRule
from mumi_gpu.kernels.devices.threads import Item

Work: TypeAlias = tuple[int, int, int]
"""Items that the CPU's threads share, GPU threads per item, and rough CPU nanoseconds for each."""


class Walkable(NamedTuple):
    """What it takes to send a row down trees. `common` describes the layout."""

    nodes: Array
    shift: int
    roots: Array


class LeafCopies(NamedTuple):
    """A working copy of the leaves that some rows reach. Its order differs between devices."""

    counts: Array  # (n_slots, n_classes)
    requested: Array  # (n_slots, n_classes) how many of the rows are in the leaf
    slots: Array  # (n_trees, n_rows)
    labels: Array  # (n_rows,)


class Device(ABC):
    name: str
    xp: Any
    n_jobs: int | None = 1

    @abstractmethod
    def to_device(self, array: Array) -> Array: ...

    @staticmethod
    def to_host(array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else array.get()

    @abstractmethod
    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which new arrays land here, and at whose end all work is done."""

    @abstractmethod
    def spare_bytes(self) -> float:
        """Return how large an array may be kept for the length of a request."""

    @abstractmethod
    def batches(self, n_rows: int, row_bytes: int) -> list[slice]:
        """Cut rows into batches that fit this device's working memory."""

    @abstractmethod
    def run_each(self, task: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Call `task` on every item, several at a time."""

    @abstractmethod
    def _run(self, twin: Any, work: Work, args: tuple[Any, ...], sizes: tuple[int, ...]) -> None:
        """Run one primitive. `sizes` are what a kernel cannot read off its bare pointers."""

    def encode_rows(self, values: Array, double: bool = False) -> tuple[Array, Array]:
        """Return the keys of a float matrix on any device, and ``[1]`` if it overflows float32."""
        n_rows, n_features = shape = values.shape
        by_column = values.strides[0] < values.strides[1] and n_rows > 1 and n_features > 1
        values = values.T if by_column else values
        values = self.to_device(values if values.flags.c_contiguous else values.copy(order="C"))
        keys = self.xp.empty(shape, np.uint64 if double else np.uint32)
        overflow = self.xp.zeros(1, np.int32)
        self._run(
            rows.encode_rows, (n_rows, n_features, 1), (values, by_column, keys, overflow), shape
        )
        return keys, overflow

    def digest_rows(self, keys: Array, labels: Array) -> Array:
        """Return an odd 64-bit hash of each row's float32 values and label."""
        n_rows, n_features = keys.shape
        digests = self.xp.empty(n_rows, np.uint64)
        self._run(rows.digest_rows, (n_rows, 1, n_features), (keys, labels, digests), (n_features,))
        return digests

    def draw_rows(
        self, seeds: Array, owners: Array, members: Array, row_ids: Array, rates: Array
    ) -> Array:
        """Return how often tree ``owners[i]`` draws row ``members[i]``: Poisson at its rate."""
        draws = self.xp.empty(len(members), np.float32)
        args = (seeds, owners, members, row_ids, rates, draws)
        self._run(rows.draw_rows, (len(members), 1, 10), args, ())
        return draws

    def find_leaves(self, trees: Walkable, keys: Array) -> Array:
        """Return the leaf of each row in each tree, of shape (n_trees, n_rows)."""
        found = self.xp.empty((len(trees.roots), len(keys)), np.int32)
        self._run(walk.find_leaves, (len(found), len(keys), 40), (*trees, keys, found), keys.shape)
        return found

    def tally_votes(
        self,
        trees: Walkable,
        keys: Array,
        counts: Array,
        weights: Array,
        soft: bool,
        early_exit: bool,
    ) -> tuple[Array, Array]:
        """Return each class's share of the vote, and the first class with the largest.

        With `early_exit` a row stops once its winner is certain, and its shares are partial.
        """
        n_rows, n_features = keys.shape
        sizes = (len(weights), n_features, counts.shape[1])
        shares, winners = self.xp.zeros((n_rows, sizes[2])), self.xp.empty(n_rows, np.int32)
        args = (*trees, keys, counts, weights, soft, early_exit, shares, winners)
        self._run(walk.tally_votes, (n_rows, 1, 20 * sizes[0]), args, sizes)
        return shares, winners

    def collect_rows(
        self, trees: Walkable, keys: Array, cell_of_leaf: Array, cursors: Array, n_listed: int = 0
    ) -> Array:
        """Advance each cell's cursor by the rows that reach it; -1 is no cell.

        A cell lies within one tree. With `n_listed`, return the rows, listed where the cursors
        passed and in any order within a cell.
        """
        listed, n_trees = self.xp.empty(n_listed, np.int32), len(trees.roots)
        args = (*trees, keys, cell_of_leaf, cursors, listed)
        self._run(walk.collect_rows, (n_trees, len(keys), 1), args, (n_trees, keys.shape[1]))
        return listed

    def grow_trees(
        self,
        keys: Array,
        labels: Array,
        n_classes: int,
        members: Array,
        weights: Array,
        bounds: Array,
        seeds: Array,
        max_depths: Array,
        rule: SplitRule,
    ) -> tuple[Array, Array, Array]:
        """Grow tree t on the rows ``members[bounds[t]:bounds[t + 1]]``, with those `weights`.

        Returns each tree's node count, and the nodes' splits and class weights, where tree t starts
        at ``2 * bounds[t]``. A split is (left child in the tree, feature, missing goes right, bits
        of the float32 threshold), and all zeros for a leaf.
        """
        xp, n_trees = self.xp, len(seeds)
        n_nodes = xp.ones(n_trees, np.int32)
        splits = xp.zeros((2 * len(members), 4), np.int32)
        counts = xp.zeros((2 * len(members), n_classes), np.float32)
        args = (
            keys,
            labels,
            members,
            weights,
            bounds,
            seeds,
            max_depths,
            rule,
            n_nodes,
            splits,
            counts,
        )
        work = (n_trees, 1, 100 * rule.max_features * len(members) // n_trees)
        self._run(grow.grow_trees, work, args, (keys.shape[1], n_classes))
        return n_nodes, splits, counts

    def store_leaves(self, nodes: Array, counts: Array, places: Array, new_counts: Array) -> None:
        """Make leaves at `places`, with these class counts and the vote they imply; skip -1."""
        args = (nodes, counts, places, new_counts)
        self._run(
            leaves.store_leaves, (len(places), 1, 3 * counts.shape[1]), args, counts.shape[1:]
        )

    def copy_leaves(
        self, counts: Array, found: Array, labels: Array, most: int
    ) -> tuple[LeafCopies, Array]:
        """Copy the leaves in `found`, at `most` so many a tree, and give each slot's leaf or -1."""
        xp, (n_trees, n_rows), n_classes = self.xp, found.shape, counts.shape[1]
        size = min(n_rows, most) * 3 // 2
        places, shape = xp.full(n_trees * size, -1, np.int32), (n_trees * size, n_classes)
        copy = LeafCopies(
            xp.zeros(shape, np.float32), xp.zeros(shape, np.int32), xp.empty_like(found), labels
        )
        args = (counts, found, labels, copy.slots, places, copy.counts, copy.requested)
        self._run(
            leaves.copy_leaves, (n_trees, n_rows, 5 * n_classes), args, (n_rows, n_classes, size)
        )
        return copy, places

    def measure_cover(
        self, copy: LeafCopies, row_sizes: Array, chances: Array, share: float, surprise: float
    ) -> Array:
        """Count the trees in which each row has unusual company from the request.

        A row of class c adds ``row_sizes[c]`` to a leaf, and a random request would include it with
        ``chances[c]``. The company must be `share` of its class in the leaf, and have a Poisson
        probability below ``exp(-surprise)``.
        """
        n_trees, n_rows = copy.slots.shape
        n_covered = self.xp.zeros(n_rows, np.int32)
        args = (*copy, row_sizes, chances, share, surprise, n_covered)
        self._run(leaves.measure_cover, (n_rows, 1, 5 * n_trees), args, (n_trees, len(chances)))
        return n_covered

    def decrement_counts(
        self, copy: LeafCopies, rates: Array, units: Array, least_draws: int, seed: int
    ) -> tuple[Array, Array]:
        """Take the rows' expected draws out, in whole draws and leaving at least `least_draws`.

        Returns the new counts, and for each slot whether a class has gone from it.
        """
        n_trees, n_rows = copy.slots.shape
        decremented, cleared = (
            self.xp.zeros_like(copy.counts),
            self.xp.zeros(len(copy.counts), bool),
        )
        args = (*copy, rates, units, least_draws, seed, decremented, cleared)
        self._run(
            leaves.decrement_counts, (n_trees, n_rows, 4 * len(rates)), args, (n_rows, len(rates))
        )
        return decremented, cleared

    def propose_relabels(
        self,
        copy: LeafCopies,
        targets: Array,
        soft: bool,
        reaches: Array,
        penalties: Array,
        seed: int,
    ) -> Array:
        """Pick each row's smallest supporting leaves, until its vote would be near its target.

        Returns, for each slot, -1 or ``(priority, old class, new class)`` packed in `CLASS_BITS`
        each. No leaf is picked in which more than ``reaches[label]`` would have to move. A leaf
        counts as ``penalties[label]`` larger for each requested row of another class in it.
        """
        n_trees, n_rows = copy.slots.shape
        proposals = self.xp.full(len(copy.counts), -1, np.int32)
        args = (*copy, targets, soft, reaches, penalties, seed, proposals)
        self._run(
            leaves.propose_relabels,
            (n_rows, 1, 5 * n_trees * len(reaches)),
            args,
            (n_trees, len(reaches)),
        )
        return proposals

    def relabel_leaves(self, counts: Array, proposals: Array, units: Array, soft: bool) -> None:
        """Hand the claimed leaves to their new classes, in whole draws like any other."""
        args = (counts, proposals, units, soft)
        self._run(leaves.relabel_leaves, (len(proposals), 1, 2), args, counts.shape[1:])

    def pool_leaf_features(
        self, counts: Array, found: Array, labels: Array, rates: Array, units: Array
    ) -> Array:
        """Average statistics of each row's leaves, starting with its hard and its soft vote."""
        (n_trees, n_rows), n_classes = found.shape, counts.shape[1]
        pooled = self.xp.zeros((n_rows, features.N_LEAF_FEATURES))
        args = (counts, found, labels, rates, units, pooled)
        self._run(
            features.pool_leaf_features,
            (n_rows, 1, 10 * n_trees * n_classes),
            args,
            (n_trees, n_classes),
        )
        return pooled

    def run_network(
        self,
        pooled: Array,
        labels: Array,
        first: Array,
        class_offsets: Array,
        second: Array,
        last: Array,
    ) -> Array:
        """Run two ReLU layers and a linear one. `second` and `last` end in their offsets."""
        outputs = self.xp.empty(len(pooled))
        args = (pooled, labels, first, class_offsets, second, last, outputs)
        self._run(features.run_network, (len(pooled), 1, 400), args, ())
        return outputs
