"""One forest in flat arrays, laid out for the kernels and for editing in place.

Siblings fill a *pair* of slots, 2i and 2i + 1; a root has a pair to itself. Each tree owns a range
of pairs with some to spare, and there is room after the last tree, so that an edit writes only the
nodes that it changes. Free slots hold zeros. All links are relative, so a tree can move as a block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import setitem
from typing import Self

import numpy as np

from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees, offsets_of, owners_of
from mumi_gpu.kernels import Cpu, Device, Walkable
from mumi_gpu.kernels.cpu.common import MIXED_LEAF, Array

MAX_FEATURES = 1 << 20
MAX_CLASSES = 1 << 12
MAX_NODES = (1 << 31) - 1
FREE, ROOT = 0, 1  # no parent lies at these offsets, which point into the pair itself


@dataclass(frozen=True)
class Forest:
    device: Device
    nodes: Array  # (n_slots, 2), see `kernels.common`
    counts: Array  # (n_slots, n_classes) float32, zero except in leaves
    parents: Array  # (n_slots / 2,) the offset from a pair to its parent
    bounds: Array  # (n_trees + 1,) on the host: the slot at which each tree starts
    weights: Array  # (n_trees,) on the host: the weight of each tree's vote
    n_original: int  # the trees after these are image trees
    n_features: int
    double: bool  # whether rows are compared in float64

    @classmethod
    def build(
        cls, trees: Sequence[Trees], weights: Array, n_original: int, n_features: int, host: Cpu
    ) -> Self:
        """Lay out single trees on the host."""
        n_classes, double = trees[0].counts.shape[1], trees[0].threshold.dtype == np.float64
        check_limits(n_features, n_classes)
        empty = (
            np.zeros((0, 2), np.uint32),
            np.zeros((0, n_classes), np.float32),
            np.zeros(0, np.int32),
        )
        bounds = np.zeros(len(trees) + 1, np.int64)
        forest = cls(host, *empty, bounds, weights, n_original, n_features, double)
        forest = forest._relocated(_with_slack(np.array([len(tree.left) + 1 for tree in trees])))
        host.run_each(
            lambda t: forest._write_whole(trees[t], forest.bounds[t : t + 1]), range(len(trees))
        )
        return forest

    def on(self, device: Device) -> Self:
        nodes, counts, parents = map(device.to_device, (self.nodes, self.counts, self.parents))
        return replace(self, device=device, nodes=nodes, counts=counts, parents=parents)

    @property
    def n_classes(self) -> int:
        return int(self.counts.shape[1])

    @property
    def shift(self) -> int:
        return (self.n_features - 1).bit_length() + 1

    @cached_property
    def everything(self) -> Walkable:
        return Walkable(
            self.nodes, self.shift, self.device.to_device(self.bounds[:-1].astype(np.int32))
        )

    @property
    def original(self) -> Walkable:
        return self.everything._replace(roots=self.everything.roots[: self.n_original])

    @cached_property
    def vote_weights(self) -> Array:
        return self.device.to_device(self.weights)

    @cached_property
    def most_leaves(self) -> int:
        """Return a bound on the leaves of any one tree."""
        return int(np.diff(self.bounds).max()) // 2

    def emptied(self) -> Self:
        """Return a forest of the same kind with no trees."""
        arrays = {
            name: getattr(self, name)[:0] for name in ("nodes", "counts", "parents", "weights")
        }
        return replace(self, **arrays, bounds=self.bounds[:1], n_original=0)

    def tally(self, keys: Array, soft: bool, early_exit: bool = False) -> tuple[Array, Array]:
        return self.device.tally_votes(
            self.everything, keys, self.counts, self.vote_weights, soft, early_exit
        )

    def child_offsets(self, slots: Array) -> Array:
        """Return the distance to each node's left child, which is 0 for a leaf."""
        return self.nodes[:, 1][slots].view(f"i{self.nodes.itemsize}") >> self.shift

    def parents_of(self, slots: Array) -> Array:
        """Return the parent of each node that has one."""
        offsets = self.parents[slots >> 1]
        return ((slots & ~1) + offsets)[offsets != ROOT]

    def read(self, tree: int) -> tuple[Trees, Array]:
        """Return a tree in level order, which shows nothing of past edits, and its nodes' slots."""
        start, stop = self.bounds[tree : tree + 2]
        nodes, counts = (
            self.device.to_host(part[start:stop]) for part in (self.nodes, self.counts)
        )
        links = nodes[:, 1].view(f"i{nodes.itemsize}")
        left = np.where(links, np.arange(len(links)) + (links >> self.shift), -1)
        flag = 1 << (self.shift - 1)
        thresholds = _values_of(nodes[:, 0].astype(np.uint64 if self.double else np.uint32))
        plain, order = Trees.from_links(
            left, left + 1, links & (flag - 1), links & flag, thresholds, counts
        )
        return plain, start + order

    @cached_property
    def level_order_numbers(self) -> Array:
        """Return each slot's number in `read`."""
        numbers = np.zeros(len(self.nodes), np.int32)
        for tree in range(len(self.weights)):
            slots = self.read(tree)[1]
            numbers[slots] = np.arange(len(slots))
        return self.device.to_device(numbers)

    def drop_numbers(self) -> None:
        """Call this after an edit in place, which renumbers nodes."""
        vars(self).pop("level_order_numbers", None)

    def read_all(self) -> list[Trees]:
        return [self.read(tree)[0] for tree in range(len(self.weights))]

    def with_images(self, images: Trees, weight: float, journal: Journal) -> Self:
        """Return the forest with more image trees, written into the room at its end."""
        sizes = np.diff(self.device.to_host(images.bounds)) + 1
        forest = self
        if self.bounds[-1] + sizes.sum() > len(self.nodes) or not self._reaches(
            self.nodes.dtype, sizes
        ):
            forest = self._relocated(np.diff(self.bounds), sizes)
        bounds = forest.bounds[-1] + offsets_of(sizes, np)
        for array, span in forest._spans(bounds[0], bounds[-1]):
            journal.record(partial(setitem, array, span, 0))
        forest._write_whole(images, self.device.to_device(bounds[:-1]))
        weights = np.append(self.weights, np.full(len(sizes), weight))
        return replace(forest, bounds=np.append(forest.bounds, bounds[1:]), weights=weights)

    def without_images(self, journal: Journal) -> Self:
        for array, span in self._spans(self.bounds[self.n_original], self.bounds[-1]):
            journal.record(partial(setitem, array, span, array[span].copy()))
            array[span] = 0
        return replace(
            self, bounds=self.bounds[: self.n_original + 1], weights=self.weights[: self.n_original]
        )

    def with_subtrees(self, tops: Array, subtrees: Trees, journal: Journal) -> Self:
        """Return the forest with `subtrees` in place of those at the ascending slots `tops`."""
        xp = self.device.xp
        pairs, level = [], tops
        while len(level):
            offsets = self.child_offsets(level)
            left = (level + offsets)[offsets != 0]
            pairs.append(left >> 1)
            level = xp.concatenate([left, left + 1])
        self._free(xp.concatenate(pairs), journal)
        journal.keep(self.counts, tops)
        self.counts[tops] = 0
        return self._graft(tops, subtrees, journal)

    def _graft(self, tops: Array, subtrees: Trees, journal: Journal) -> Self:
        """Write each subtree into the first free pairs of its tree, making room if need be."""
        xp, bounds = self.device.xp, self.device.to_device(self.bounds)
        first_subtrees = xp.searchsorted(tops, bounds)
        first_pairs = (subtrees.bounds - xp.arange(len(tops) + 1)) // 2
        first_needed = first_pairs[first_subtrees]
        free = xp.flatnonzero(self.parents[: self.bounds[-1] // 2] == FREE)
        first_free = xp.searchsorted(free, bounds // 2)
        lacking = self.device.to_host(xp.diff(first_needed) - xp.diff(first_free))
        tree_of_top = xp.searchsorted(bounds, tops, side="right") - 1
        if lacking.max() > 0:
            sizes = np.diff(self.bounds)
            roomy = self._relocated(np.where(lacking > 0, _with_slack(sizes + 2 * lacking), sizes))
            moves = self.device.to_device(roomy.bounds - self.bounds)
            return roomy._graft(tops + moves[tree_of_top], subtrees, journal)

        owners = owners_of(subtrees.bounds, len(subtrees.left), xp)
        within = xp.arange(len(owners)) - subtrees.bounds[owners] - 1
        first_taken = first_pairs[:-1] + (first_free - first_needed)[tree_of_top]
        is_child = within >= 0
        places = tops[owners]
        places[is_child] = 2 * free[(first_taken[owners] + (within >> 1))[is_child]] + (
            within[is_child] & 1
        )
        journal.keep(self.nodes, places)
        journal.keep(self.counts, places)
        journal.keep(self.parents, places >> 1)
        self._write(subtrees, owners, places)
        return self

    def merge_siblings(self, leaves: Array, journal: Journal) -> None:
        """Fold each of `leaves` into its parent while it and its sibling hold the same one class.

        No trainer makes such a split, so it would point at an edit. No vote changes.
        """
        xp, words = self.device.xp, self.nodes.reshape(-1, 4)
        while len(leaves):
            votes = words.take(leaves >> 1, axis=0)
            twins = leaves[(votes[:, 0] == votes[:, 2]) & ((votes[:, 0] & MIXED_LEAF) == 0)]
            if not len(twins):
                return
            pairs = distinct(twins >> 1, xp)
            _, counts, offsets = self._free(pairs, journal)
            leaves = 2 * pairs + offsets[:, 0]
            journal.keep(self.nodes, leaves)
            journal.keep(self.counts, leaves)
            merged = counts[:, : self.n_classes] + counts[:, self.n_classes :]
            self.device.store_leaves(self.nodes, self.counts, leaves, merged)

    def _free(self, pairs: Array, journal: Journal) -> list[Array]:
        """Blank these pairs, and return their old nodes, counts and offsets to parents."""
        old = []
        for array in (self.nodes, self.counts, self.parents):
            by_pair = array.reshape(len(self.parents), -1)
            old.append(journal.keep(by_pair, pairs))
            by_pair[pairs] = 0
        return old

    def _spans(self, start: int, stop: int) -> list[tuple[Array, slice]]:
        slots = slice(start, stop)
        return [
            (self.nodes, slots),
            (self.counts, slots),
            (self.parents, slice(start // 2, stop // 2)),
        ]

    def _reaches(self, word: np.dtype, sizes: Array) -> bool:
        """Say whether a link of this type can span trees of these sizes."""
        return bool(sizes.max() <= 1 << (8 * word.itemsize - self.shift - 1))

    def _relocated(self, sizes: Array, appended: Array = ()) -> Self:
        """Copy the trees into new arrays, in ranges of these sizes and with room for more."""
        xp, bounds, all_sizes = self.device.xp, offsets_of(sizes, np), np.append(sizes, appended)
        check_limits(self.n_features, self.n_classes, all_sizes.sum())
        n_slots = min(int(_with_slack(all_sizes.sum() + 4096, 4)), MAX_NODES - 1)
        narrow = not self.double and self._reaches(np.dtype(np.uint32), all_sizes)
        forest = replace(
            self,
            nodes=xp.zeros((n_slots, 2), self.nodes.dtype if narrow else np.uint64),
            counts=xp.zeros((n_slots, self.n_classes), np.float32),
            parents=xp.zeros(n_slots // 2, np.int32),
            bounds=bounds,
        )
        for old, size, new in zip(self.bounds, np.diff(self.bounds), bounds, strict=False):
            spans = zip(self._spans(old, old + size), forest._spans(new, new + size), strict=True)
            for (source, old_span), (target, new_span) in spans:
                target[new_span] = source[old_span]
        if forest.nodes.itemsize > self.nodes.itemsize and len(self.nodes):
            forest.nodes.view(np.int64)[:] = (forest.nodes << 32).view(np.int64) >> 32
            is_split = forest.nodes[:, 1] != 0
            forest.nodes[:, 0][is_split] &= 0xFFFFFFFF
        return forest

    def _write_whole(self, trees: Trees, roots: Array) -> None:
        xp = self.device.xp
        owners = owners_of(trees.bounds, len(trees.left), xp)
        places = xp.arange(1, len(owners) + 1) + (roots - trees.bounds[:-1])[owners]
        places[trees.bounds[:-1]] = roots
        self.parents[roots >> 1] = ROOT
        self._write(trees, owners, places)

    def _write(self, trees: Trees, owners: Array, places: Array) -> None:
        xp, is_leaf = self.device.xp, trees.left == 0
        leaf_places = xp.where(is_leaf, places, -1).astype(np.int32)
        self.device.store_leaves(self.nodes, self.counts, leaf_places, trees.counts)
        splits = xp.flatnonzero(~is_leaf)
        here, left = places[splits], places[trees.bounds[owners[splits]] + trees.left[splits]]
        flags = trees.missing_right[splits].astype(np.int64) << (self.shift - 1)
        keys, _ = self.device.encode_rows(trees.threshold[splits][None], self.double)
        self.nodes[:, 0][here] = keys[0]
        links = ((left - here) << self.shift) | flags | trees.feature[splits]
        self.nodes[:, 1][here] = links.astype(self.nodes.dtype)
        self.parents[left >> 1] = (here - left).astype(np.int32)


def check_limits(n_features: int, n_classes: int, n_nodes: int = 0) -> None:
    for name, size, limit in (
        ("features", n_features, MAX_FEATURES),
        ("classes", n_classes, MAX_CLASSES),
        ("nodes", n_nodes, MAX_NODES),
    ):
        if size > limit:
            raise ValueError(f"A forest can have at most {limit:,} {name}, got {int(size):,}.")


def distinct(values: Array, xp: Array) -> Array:
    """Return the sorted distinct values; NumPy's `unique` hashes, which is several times slower."""
    values = xp.sort(values)
    return xp.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _with_slack(sizes: Array, fraction: int = 16) -> Array:
    return (sizes + sizes // fraction + 16) // 2 * 2


def _values_of(keys: Array) -> Array:
    zero = keys.dtype.type(1 << (8 * keys.itemsize - 1))
    return np.where(keys >= zero, keys - zero, -keys).view(f"f{keys.itemsize}")
