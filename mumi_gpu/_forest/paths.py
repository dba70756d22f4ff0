"""Name nodes by the way down to them, which does not depend on where a process keeps them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mumi_gpu._forest.forest import Forest
from mumi_gpu.kernels import DeviceArray, HostArray
from mumi_gpu.kernels.core import nodes as node_format
from mumi_gpu.kernels.leaf_index import Subtrees

_NO_TURN = b"\2"  # pads paths to one length


class NodePath(NamedTuple):
    tree: int
    turns: bytes = b""  # 0 for left and 1 for right, from the root down

    def with_ancestors(self) -> list["NodePath"]:
        return [NodePath(self.tree, self.turns[:depth]) for depth in range(len(self.turns) + 1)]

    def is_within(self, other: "NodePath") -> bool:
        return self.tree == other.tree and self.turns.startswith(other.turns)


def gather(forest: Forest, array: DeviceArray, places: HostArray) -> HostArray:
    """Return some rows of one of the forest's arrays, on the host."""
    return forest.device.to_host(array.take(forest.device.to_device(places), axis=0))


def offsets_to_left(forest: Forest, slots: HostArray) -> HostArray:
    """Return how far each node's left child is from it, or 0 for a leaf."""
    return node_format.offsets_to_left(gather(forest, forest.slots.nodes, slots), forest.shift)


def paths_to(forest: Forest, slots: HostArray) -> list[NodePath]:
    trees = forest.offsets.searchsorted(slots, "right") - 1
    levels = []
    while True:
        to_parents = gather(forest, forest.slots.parents, slots >> 1)
        has_parent = to_parents != node_format.ROOT
        levels.append(np.where(has_parent, slots & 1, ord(_NO_TURN)))
        if not has_parent.any():
            break
        slots = np.where(has_parent, (slots & ~1) + to_parents, slots)
    turns = np.array(levels[::-1], np.uint8).T
    return [
        NodePath(tree, own.tobytes().lstrip(_NO_TURN))
        for tree, own in zip(trees.tolist(), turns, strict=True)
    ]


def follow(forest: Forest, paths: Sequence[NodePath], entries: HostArray | None = None) -> Subtrees:
    """Return the node at each path, or the leaf at which it ends early.

    Their ranges are in the leaf index whose trees start at `entries`, and without one are empty.
    """
    trees = np.array([path.tree for path in paths], np.int64)
    n_levels = max((len(path.turns) for path in paths), default=0)
    padded = b"".join(path.turns.ljust(n_levels, _NO_TURN) for path in paths)
    slots = forest.offsets[trees]
    depths = np.zeros_like(slots)
    starts = np.zeros_like(slots) if entries is None else entries[trees]
    stops = np.zeros_like(slots) if entries is None else entries[trees + 1]
    for turns in np.frombuffer(padded, np.uint8).reshape(len(paths), n_levels).T:
        to_left = offsets_to_left(forest, slots)
        goes_on = (to_left != 0) & (turns != ord(_NO_TURN))
        lefts = slots + to_left
        if entries is not None:
            middles = starts + gather(forest, forest.slots.left_sizes, lefts >> 1)
            starts = np.where(goes_on & (turns == 1), middles, starts)
            stops = np.where(goes_on & (turns == 0), middles, stops)
        slots = np.where(goes_on, lefts + turns, slots)
        depths += goes_on
    return Subtrees(slots, depths, starts, stops)


def outermost(paths: Iterable[NodePath]) -> list[NodePath]:
    """Sort the paths, and leave out each that goes through another."""
    kept: list[NodePath] = []
    for path in sorted(paths):
        if not kept or not path.is_within(kept[-1]):
            kept.append(path)
    return kept
