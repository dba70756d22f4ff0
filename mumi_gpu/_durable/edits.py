"""Say which parts of a forest a request has changed."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mumi_gpu._durable.pieces import Start
from mumi_gpu._durable.row_blocks import RowLayout
from mumi_gpu._forest import paths
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.paths import NodePath
from mumi_gpu._model import Model
from mumi_gpu._model.saved import as_count, require
from mumi_gpu.kernels import Array, HostArray

# Rewriting one subtree costs about as much as writing this many nodes of a whole tree.
_NODES_PER_SUBTREE = 200
_FEW_SUBTREES = 8


class Edits(NamedTuple):
    subtrees: list[NodePath]  # that were replaced; they are sorted, and none is within another
    splits: list[NodePath]  # outside those, whose thresholds have moved
    blocks: list[int]  # of rows
    starts: dict[NodePath, Start]  # for each of the paths, once they have been written

    @classmethod
    def tidied(cls, subtrees: list[NodePath], splits: list[NodePath], blocks: list[int]) -> Self:
        subtrees = paths.outermost(subtrees)
        tops = set(subtrees)
        outside = [path for path in sorted(set(splits)) if tops.isdisjoint(path.with_ancestors())]
        return cls(subtrees, outside, sorted(set(blocks)), starts={})

    @classmethod
    def joined(cls, edits: Sequence[Self]) -> Self:
        if len(edits) == 1:
            return edits[0]
        tidied = cls.tidied(
            [path for each in edits for path in each.subtrees],
            [path for each in edits for path in each.splits],
            [block for each in edits for block in each.blocks],
        )
        return tidied._replace(starts=dict(item for each in edits for item in each.starts.items()))

    def to_json(self) -> dict[str, Any]:
        def described(some: list[NodePath]) -> list[tuple[Any, ...]]:
            return [(path.tree, path.turns.hex(), *self.starts[path]) for path in some]

        return {
            "subtrees": described(self.subtrees),
            "splits": described(self.splits),
            "blocks": self.blocks,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        subtrees = dict(_checked_place(*each) for each in fields["subtrees"])
        splits = dict(_checked_place(*each) for each in fields["splits"])
        blocks = [as_count(block) for block in fields["blocks"]]
        return cls.tidied(list(subtrees), list(splits), blocks)._replace(starts=subtrees | splits)


def _checked_place(tree: int, digits: str, number: int, depth: int) -> tuple[NodePath, Start]:
    turns = bytes.fromhex(digits)
    is_sound = type(tree) is type(number) is type(depth) is int and 0 <= depth <= len(turns)
    require(is_sound and not turns.strip(b"\0\1"), "it is damaged: a path leads to no node")
    return NodePath(tree, turns), Start(number, depth)


class Watcher:
    """The `EditLog` of one forest, for one request."""

    def __init__(self, model: Model) -> None:
        self._old = model
        self._had_ids = model.rows.index.ids is not None
        self._subtrees: list[NodePath] = []
        self._splits: list[NodePath] = []
        self._rows: list[HostArray] = []
        model.forest.edit_log = self

    def note_subtrees(self, forest: Forest, tops: Array) -> None:
        self._subtrees += paths.paths_to(forest, forest.device.to_host(tops))

    def note_thresholds(self, forest: Forest, splits: Array) -> None:
        self._splits += paths.paths_to(forest, forest.device.to_host(splits))

    def note_rows(self, numbers: HostArray) -> None:
        self._rows.append(numbers)

    def edits(self, new: Model, old_layout: RowLayout) -> Edits | None:
        """Return None if there is a new forest, or if every row or every tree has changed."""
        forest = new.forest
        has_ids = new.rows.index.ids is not None
        if forest.edit_log is not self or new.classes is not self._old.classes:
            return None
        if has_ids != self._had_ids:
            return None
        numbers = np.concatenate([*self._rows, np.arange(old_layout.n_numbers, new.rows.n_used)])
        blocks = np.unique(numbers // old_layout.block_rows).tolist()
        edits = Edits.tidied(self._tops_in(forest), self._splits, blocks)
        n_whole_trees = sum(not path.turns for path in edits.subtrees)
        return None if n_whole_trees == forest.n_original else edits

    def _tops_in(self, forest: Forest) -> list[NodePath]:
        """A merge may have cut a path short. A tree with many changes is taken whole."""
        found = paths.follow(forest, self._subtrees)
        trees = np.array([path.tree for path in self._subtrees], np.int64)
        most = np.maximum(np.diff(forest.offsets) // _NODES_PER_SUBTREE, _FEW_SUBTREES)
        is_whole = np.bincount(trees, minlength=forest.n_original) > most
        depths = np.where(is_whole[trees], 0, found.depths).tolist()
        return [
            NodePath(tree, turns[:depth])
            for (tree, turns), depth in zip(self._subtrees, depths, strict=True)
        ]
