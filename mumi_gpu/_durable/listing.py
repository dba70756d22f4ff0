"""Subtrees as the file has them: in pre-order, so that each is one run of nodes with no offsets.

A *listing* is an array of 32-bit words, with a row for each node::

    leaf    [ LEAF ]                             [ its counts ... ]
    link    [ LINK ]                             [ the number of the piece that goes on from here ]
    split   [ SPLIT + 2 * feature + NaN's side ] [ low word of the threshold's key ] [ high word ]
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from mumi_gpu._forest import paths
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees, offsets_of
from mumi_gpu.kernels import HostArray, Task
from mumi_gpu.kernels.core import nodes as node_format
from mumi_gpu.kernels.core.jit import compiled
from mumi_gpu.kernels.core.keys import decode

LEAF, LINK, SPLIT = range(3)
HEAD, LOW, HIGH = range(3)


class NodeType(NamedTuple):
    task: Task
    n_counts: int
    double: bool

    @classmethod
    def of(cls, forest: Forest) -> Self:
        return cls(forest.task, forest.counts.shape[1], forest.double)

    @property
    def n_count_words(self) -> int:
        return self.n_counts * self.task.count_type.itemsize // 4

    @property
    def n_words(self) -> int:
        return 1 + max(self.n_count_words, 2)

    @property
    def key_type(self) -> type:
        return np.uint64 if self.double else np.uint32


def list_subtrees(forest: Forest, tops: HostArray) -> tuple[list[HostArray], HostArray]:
    """Return the listing of each subtree, and the slots of all their nodes in that order."""
    levels = [tops]
    while len(level := levels[-1]):
        to_left = paths.offsets_to_left(forest, level)
        children = (level + to_left)[to_left != 0].repeat(2)
        children[1::2] += 1
        levels.append(children)
    slots = np.concatenate(levels)
    nodes = paths.gather(forest, forest.slots.nodes, slots)
    to_left, features, missing_right, keys = node_format.unpack(nodes, forest.shift)
    listing, order, offsets = _in_preorder(
        np.where(to_left != 0, SPLIT + 2 * features + missing_right, LEAF).astype(np.uint32),
        keys.astype(NodeType.of(forest).key_type).astype(np.uint64),
        paths.gather(forest, forest.counts, slots).view(np.uint32),
        len(tops),
        NodeType.of(forest).n_words,
    )
    ends = offsets.tolist()
    return [listing[start:stop] for start, stop in pairwise(ends)], slots[order]


def keys_at(forest: Forest, splits: HostArray) -> HostArray:
    nodes = paths.gather(forest, forest.slots.nodes, splits)
    return node_format.threshold_keys(nodes).astype(NodeType.of(forest).key_type)


def as_trees(listings: Sequence[HostArray], node_type: NodeType) -> tuple[Trees, HostArray]:
    """Return whole subtrees, which have no links, and the keys of their thresholds."""
    offsets = offsets_of(np.array([len(listing) for listing in listings], np.int64), np)
    n_nodes = offsets[-1]
    left = np.zeros(n_nodes, np.int32)
    feature = np.zeros(n_nodes, np.int32)
    missing_right = np.zeros(n_nodes, np.bool_)
    keys: HostArray = np.zeros(n_nodes, node_type.key_type)
    counts = np.zeros((n_nodes, node_type.n_count_words), np.uint32)
    for first, listing in zip(offsets.tolist(), listings, strict=False):
        _with_siblings_together(listing, first, left, feature, missing_right, keys, counts)
    threshold = np.zeros(n_nodes, np.float64 if node_type.double else np.float32)
    splits = np.flatnonzero(left > 0)
    threshold[splits] = decode(keys[splits])
    task = node_type.task
    trees = Trees(
        offsets, left, feature, missing_right, threshold, counts.view(task.count_type), task
    )
    return trees, keys


@compiled
def _in_preorder(
    heads: HostArray, keys: HostArray, counts: HostArray, n_tops: int, n_words: int
) -> tuple[HostArray, HostArray, HostArray]:
    """List nodes that come level by level. Also return their order, and where each top starts."""
    lefts = np.empty(len(heads), np.int64)
    n_placed = n_tops
    for node in range(len(heads)):
        lefts[node] = n_placed
        n_placed += 2 * (heads[node] >= SPLIT)
    listing = np.zeros((len(heads), n_words), np.uint32)
    order = np.empty(len(heads), np.int64)
    offsets = np.zeros(n_tops + 1, np.int64)
    waiting = np.empty(len(heads) + 1, np.int64)
    place = 0
    for top in range(n_tops):
        waiting[0] = top
        n_waiting = 1
        while n_waiting:
            n_waiting -= 1
            order[place] = node = waiting[n_waiting]
            listing[place, HEAD] = heads[node]
            if heads[node] >= SPLIT:
                listing[place, LOW] = keys[node]
                listing[place, HIGH] = keys[node] >> np.uint64(32)
                waiting[n_waiting] = lefts[node] + 1
                waiting[n_waiting + 1] = lefts[node]
                n_waiting += 2
            else:
                for word in range(counts.shape[1]):
                    listing[place, 1 + word] = counts[node, word]
            place += 1
        offsets[top + 1] = place
    return listing, order, offsets


@compiled
def _with_siblings_together(
    listing: HostArray,
    first: int,
    left: HostArray,
    feature: HostArray,
    missing_right: HostArray,
    keys: HostArray,
    counts: HostArray,
) -> None:
    """Write one tree from `first` on, with the k-th split's children at 2k + 1 and 2k + 2."""
    waiting = np.empty(len(listing) + 1, np.int64)
    waiting[0] = 0
    n_waiting = n_placed = 1
    for place in range(len(listing)):
        n_waiting -= 1
        node = first + waiting[n_waiting]
        head = listing[place, HEAD]
        if head < SPLIT:
            for word in range(counts.shape[1]):
                counts[node, word] = listing[place, 1 + word]
            continue
        left[node] = n_placed
        feature[node] = (head - SPLIT) >> 1
        missing_right[node] = head & 1
        keys[node] = np.uint64(listing[place, LOW]) | np.uint64(listing[place, HIGH]) << np.uint64(
            32
        )
        waiting[n_waiting] = n_placed + 1
        waiting[n_waiting + 1] = n_placed
        n_waiting += 2
        n_placed += 2


@compiled
def end_of(listing: HostArray, top: int) -> int:
    """Return the place after a subtree's last node, or -1 if the listing ends first."""
    n_open = 1
    for place in range(top, len(listing)):
        n_open += 1 if listing[place, HEAD] >= SPLIT else -1
        if not n_open:
            return place + 1
    return -1


@compiled
def is_piece(listing: HostArray) -> bool:
    """Say whether it is one whole subtree, and more than a link."""
    return end_of(listing, 0) == len(listing) and listing[0, HEAD] != LINK


@compiled
def descend(listing: HostArray, turns: HostArray, depth: int) -> tuple[int, int]:
    """Take the turns from `depth` on, as far as there are splits. Return the place and depth."""
    place = 0
    while depth < len(turns) and listing[place, HEAD] >= SPLIT:
        place = end_of(listing, place + 1) if turns[depth] else place + 1
        depth += 1
    return place, depth


@compiled
def cut(listing: HostArray, most_nodes: int, first_number: int) -> tuple[HostArray, HostArray]:
    """Cut a listing into pieces, of which all but the first are at least half full.

    Returns them end to end, and their offsets. Links number the later ones from `first_number` on.
    """
    n_nodes = len(listing)
    ends = np.empty(n_nodes, np.int64)
    sizes = np.ones(n_nodes, np.int64)  # of what is still attached to each node
    is_cut = np.zeros(n_nodes, np.bool_)
    for node in range(n_nodes - 1, -1, -1):
        ends[node] = node + 1
        if listing[node, HEAD] < SPLIT:
            continue
        left = node + 1
        right = ends[left]
        ends[node] = ends[right]
        while 1 + sizes[left] + sizes[right] > most_nodes:
            larger = left if sizes[left] > sizes[right] else right
            is_cut[larger] = True
            sizes[larger] = 1
        sizes[node] = 1 + sizes[left] + sizes[right]

    n_pieces = 1 + is_cut.sum()
    pieces = np.zeros((n_nodes + n_pieces - 1, listing.shape[1]), np.uint32)
    offsets = np.zeros(n_pieces + 1, np.int64)
    tops = np.zeros(n_pieces, np.int64)
    n_found = 1
    place = 0
    for piece in range(n_pieces):
        node = top = tops[piece]
        while node < ends[top]:
            if is_cut[node] and node != top:
                pieces[place, HEAD] = LINK
                pieces[place, LOW] = first_number + n_found - 1
                tops[n_found] = node
                n_found += 1
                node = ends[node]
            else:
                for word in range(listing.shape[1]):
                    pieces[place, word] = listing[node, word]
                node += 1
            place += 1
        offsets[piece + 1] = place
    return pieces, offsets
