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


class Start(NamedTuple):
    """A piece on the way to a node, from which the search for it can start."""

    number: int
    depth: int  # of the piece's top


class _Found(NamedTuple):
    start: Start
    piece: HostArray
    first: int  # the subtree's place within the piece
    stop: int

    @property
    def subtree(self) -> HostArray:
        return self.piece[self.first : self.stop]


class Pieces:
    """It serves for one transaction."""

    def __init__(self, shelf: Shelf, n_trees: int, node_type: NodeType) -> None:
        self._shelf = shelf
        self._n_trees = n_trees
        self._n_words = node_type.n_words
        self._most_nodes = max(ONE_CHUNK // (4 * self._n_words), _LEAST_NODES)
        self._may_shrink = 4 * self._n_words * self._most_nodes > ONE_CHUNK
        self._next_number: int | None = None
        self._expanded: set[int] = set()
        self._fetched: dict[int, memoryview] = {}

    def read_trees(self) -> list[HostArray]:
        self._fetched = self._shelf.read_all()
        return [self.read_subtree(NodePath(tree), Start(tree, 0)) for tree in range(self._n_trees)]

    def read_subtree(self, path: NodePath, start: Start) -> HostArray:
        """Return its listing, without links. No two subtrees that are read may overlap."""
        parts = []
        waiting: list[HostArray | int] = []

        def expand(nodes: HostArray) -> None:
            stop = len(nodes)
            for place in reversed(_links_in(nodes)):
                waiting.extend([nodes[place + 1 : stop], int(nodes[place, LOW])])
                stop = place
            parts.append(nodes[:stop])

        expand(self._find(path, start).subtree)
        while waiting:
            part = waiting.pop()
            if isinstance(part, int):
                expand(self._read_once(part))
            else:
                parts.append(part)
        return np.concatenate(parts)

    def read_key(self, path: NodePath, start: Start) -> int:
        """Return that of a split's threshold."""
        node = self._find(path, start).subtree[0]
        require(node[HEAD] >= SPLIT, "it is damaged: a leaf stands where a split should")
        return int(node[HIGH]) << 32 | int(node[LOW])

    def write_tree(self, tree: int, nodes: HostArray) -> None:
        """Write a tree that the file does not have."""
        self._write(tree, nodes)

    def replace_subtree(self, path: NodePath, nodes: HostArray) -> Start:
        """The result holds until a subtree above this one is replaced."""
        found = self._find(path, Start(path.tree, 0))
        waiting = [found.subtree]
        while waiting:
            part = waiting.pop()
            for place in _links_in(part):
                number = int(part[place, LOW])
                waiting.append(self._read(number))
                self._shelf.delete(number)
        piece = np.concatenate([found.piece[: found.first], nodes, found.piece[found.stop :]])
        self._write(found.start.number, piece)
        return found.start

    def replace_threshold(self, path: NodePath, key: int) -> Start:
        found = self._find(path, Start(path.tree, 0))
        piece = found.piece.copy()
        piece[found.first, [HIGH, LOW]] = divmod(key, 1 << 32)
        self._write(found.start.number, piece)
        return found.start

    def _find(self, path: NodePath, start: Start) -> _Found:
        require(0 <= path.tree < self._n_trees, "it is damaged: it names a tree that it lacks")
        turns = np.frombuffer(path.turns, np.uint8)
        number, top_depth = start
        while True:
            piece = self._read(number)
            place, depth = listing.descend(piece, turns, top_depth)
            if piece[place, HEAD] != LINK:
                break
            number = int(piece[place, LOW])
            top_depth = depth
        require(depth == len(turns), "it is damaged: it names a node that it lacks")
        return _Found(Start(number, top_depth), piece, place, listing.end_of(piece, place))

    def _read(self, number: int) -> HostArray:
        content = self._fetched.pop(number, None) or self._shelf.read(number)
        piece = np.frombuffer(content, np.uint32).reshape(-1, self._n_words)
        require(listing.is_piece(piece), "it is damaged: a piece of a tree is not whole")
        return piece

    def _read_once(self, number: int) -> HostArray:
        """Pieces that were linked twice could make a small file into an endless tree."""
        require(number not in self._expanded, "it is damaged: a tree has a cycle or a shared node")
        self._expanded.add(number)
        return self._read(number)

    def _write(self, number: int, nodes: HostArray) -> None:
        if len(nodes) <= self._most_nodes:
            self._shelf.write(nodes.tobytes(), number, self._may_shrink)
            return
        first = self._next_number or max(self._shelf.next_number(), self._n_trees)
        pieces, offsets = listing.cut(nodes, self._most_nodes, first)
        self._next_number = first + len(offsets) - 2
        numbers = [number, *range(first, self._next_number)]
        for own, (start, stop) in zip(numbers, pairwise(offsets.tolist()), strict=True):
            self._shelf.write(pieces[start:stop].tobytes(), own, self._may_shrink)


def _links_in(nodes: HostArray) -> list[int]:
    return list((nodes[:, HEAD] == LINK).nonzero()[0].tolist())
