"""A forest's trees in the file, cut into pieces so that an edit rewrites only one or two.

A *piece* is a listing of about one page. It ends in leaves, and in links to the pieces below it.
The piece with a tree's root has the tree's number.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mumi_gpu._durable import listing
from mumi_gpu._durable.blobs import ONE_CHUNK, Shelf
from mumi_gpu._durable.listing import HEAD, HIGH, LINK, LOW, SPLIT, NodeType
from mumi_gpu._forest.paths import NodePath
from mumi_gpu._model.saved import require
from mumi_gpu.kernels import HostArray

_LEAST_NODES = 64  # so that pieces of wide nodes are not mostly links


class _Found(NamedTuple):
    number: int
    piece: HostArray
    start: int  # of the subtree within the piece
    stop: int

    @property
    def subtree(self) -> HostArray:
        return self.piece[self.start : self.stop]


class Pieces:
    """It serves for one transaction."""

    def __init__(self, shelf: Shelf, n_trees: int, node_type: NodeType) -> None:
        self._shelf = shelf
        self._n_trees = n_trees
        self._n_words = node_type.n_words
        self._next_number: int | None = None
        self._expanded: set[int] = set()
        self.most_nodes = max(ONE_CHUNK // (4 * self._n_words), _LEAST_NODES)

    def read_subtree(self, path: NodePath) -> HostArray:
        """Return its listing, without links. No two subtrees that are read may overlap."""
        parts = []
        waiting: list[HostArray | int] = [self._find(path).subtree]
        while waiting:
            part = waiting.pop()
            if isinstance(part, int):
                part = self._read_once(part)
            links = _links_in(part)
            if not links:
                parts.append(part)
                continue
            stop = len(part)
            for place in reversed(links):
                waiting += [part[place + 1 : stop], int(part[place, LOW])]
                stop = place
            parts.append(part[:stop])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def read_key(self, path: NodePath) -> int:
        """Return that of a split's threshold."""
        node = self._find(path).subtree[0]
        require(node[HEAD] >= SPLIT, "it is damaged: a leaf stands where a split should")
        return int(node[HIGH]) << 32 | int(node[LOW])

    def write_tree(self, tree: int, nodes: HostArray) -> None:
        """Write a tree that the file does not have."""
        self._write(tree, nodes)

    def replace_subtree(self, path: NodePath, nodes: HostArray) -> None:
        found = self._find(path)
        waiting = [found.subtree]
        while waiting:
            part = waiting.pop()
            for number in part[_links_in(part), LOW].tolist():
                waiting.append(self._read(number))
                self._shelf.delete(number)
        piece = found.piece
        self._write(
            found.number, np.concatenate([piece[: found.start], nodes, piece[found.stop :]])
        )

    def replace_threshold(self, path: NodePath, key: int) -> None:
        found = self._find(path)
        found.piece[found.start, [HIGH, LOW]] = divmod(key, 1 << 32)
        self._write(found.number, found.piece)

    def _find(self, path: NodePath) -> _Found:
        require(0 <= path.tree < self._n_trees, "it is damaged: it names a tree that it lacks")
        turns = np.frombuffer(path.turns, np.uint8)
        number = path.tree
        depth = 0
        while True:
            piece = self._read(number)
            place, depth = listing.descend(piece, turns, depth)
            if piece[place, HEAD] != LINK:
                break
            number = int(piece[place, LOW])
        require(depth == len(turns), "it is damaged: it names a node that it lacks")
        return _Found(number, piece, place, listing.end_of(piece, place))

    def _read(self, number: int) -> HostArray:
        piece = np.frombuffer(self._shelf.read(number), np.uint32).reshape(-1, self._n_words)
        is_tree = listing.end_of(piece, 0) == len(piece) and piece[0, HEAD] != LINK
        require(is_tree, "it is damaged: a piece of a tree is not whole")
        return piece

    def _read_once(self, number: int) -> HostArray:
        """Pieces that were linked twice could make a small file into an endless tree."""
        require(number not in self._expanded, "it is damaged: a tree has a cycle or a shared node")
        self._expanded.add(number)
        return self._read(number)

    def _write(self, number: int, nodes: HostArray) -> None:
        if len(nodes) <= self.most_nodes:
            self._shelf.write(nodes.tobytes(), number)
            return
        first = self._next_number or max(self._shelf.next_number(), self._n_trees)
        pieces, offsets = listing.cut(nodes, self.most_nodes, first)
        self._next_number = first + len(offsets) - 2
        numbers = [number, *range(first, self._next_number)]
        for own, (start, stop) in zip(numbers, pairwise(offsets.tolist()), strict=True):
            self._shelf.write(pieces[start:stop].tobytes(), own)


def _links_in(nodes: HostArray) -> list[int]:
    return list((nodes[:, HEAD] == LINK).nonzero()[0].tolist())
