"""Trees as plain arrays: the form in which they are read, grown, saved and exported."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from mumi_gpu.kernels import Array, HostArray, Task
from mumi_gpu.kernels.core.jit import compiled
from mumi_gpu.kernels.core.task import MEAN
from mumi_gpu.kernels.edit import NewTrees

_PER_NODE = ("left", "feature", "missing_right", "threshold", "counts")
_ARRAYS = ("offsets", *_PER_NODE)


class Trees(NamedTuple):
    """The nodes of several trees, end to end.

    Within a tree the root is node 0, and siblings are neighbours with the left one at an odd index.
    A row goes left when its value is at most the threshold. What does not apply to a node is 0.
    """

    offsets: Array  # (n_trees + 1,) where each tree starts
    left: Array  # index of the left child within the tree
    feature: Array
    missing_right: Array
    threshold: Array
    # (n_nodes, n_classes) in float32: the weight of each class's draws in a leaf. For regression
    # (n_nodes, 2) in float64: the weight of its draws, and their mean target.
    counts: Array
    task: Task

    @property
    def regression(self) -> bool:
        return self.task.is_regression

    def arrays(self) -> dict[str, HostArray]:
        """Return all fields but the task, in their order and by the names that files use."""
        return {name: getattr(self, name) for name in _ARRAYS}

    @classmethod
    def from_saved(cls, arrays: Mapping[str, HostArray]) -> Self:
        return cls(**{name: arrays[name] for name in _ARRAYS}, task=cls.saved_task(arrays))

    @staticmethod
    def saved_task(arrays: Mapping[str, HostArray]) -> Task:
        """A file tells its task only by the type of its counts."""
        return Task.of(regression=arrays["counts"].dtype == Task.REGRESSION.count_type)

    def with_arrays(self, arrays: Iterable[Array]) -> Self:
        """Return trees of the same task with other arrays, in the order of `arrays()`."""
        return type(self)(**dict(zip(_ARRAYS, arrays, strict=True)), task=self.task)

    def map_arrays(self, convert: Callable[[Array], Array]) -> Self:
        """Return the trees with each array converted, as in a move to another device."""
        return self.with_arrays([convert(getattr(self, name)) for name in _ARRAYS])

    @classmethod
    def from_links(
        cls,
        left: HostArray,
        right: HostArray,
        feature: HostArray,
        missing_right: HostArray,
        threshold: HostArray,
        counts: HostArray,
        task: Task = Task.CLASSIFICATION,
        roots: HostArray | tuple[int] = (0,),
    ) -> tuple[Self, HostArray]:
        """Renumber one tree level by level, and also return each node's old index.

        A leaf has a negative `left`. Nodes that the root does not reach are dropped. With several
        `roots`, those come first, and their trees are joined as `pruning` describes.
        """
        order = _level_order(
            left.astype(np.int64), right.astype(np.int64), np.array(roots, np.int64)
        )
        if not len(order):
            raise ValueError("A tree has a cycle, a shared node or a child index out of range.")
        is_split = left[order] >= 0
        tree = cls(
            np.array([0, len(order)]),
            (2 * np.cumsum(is_split, dtype=np.int32) + len(roots) - 2) * is_split,
            feature[order].astype(np.int32) * is_split,
            (missing_right[order] != 0) & is_split,
            np.where(is_split, threshold[order], 0),
            np.take(counts, order, axis=0).astype(task.count_type, copy=False),
            task,
        )
        tree.counts[np.flatnonzero(is_split)] = 0
        return tree, order

    @classmethod
    def stumps(cls, n_trees: int, n_classes: int, task: Task) -> Self:
        """Return trees of one empty leaf."""
        return cls(
            offsets=np.arange(n_trees + 1),
            left=np.zeros(n_trees, np.int32),
            feature=np.zeros(n_trees, np.int32),
            missing_right=np.zeros(n_trees, np.bool_),
            threshold=np.zeros(n_trees, np.float32),
            counts=np.zeros((n_trees, task.n_counts(n_classes)), task.count_type),
            task=task,
        )

    @classmethod
    def join(cls, parts: Sequence[Self], xp: Any = np) -> Self:
        if len(parts) == 1:
            return parts[0]
        sizes = xp.concatenate([xp.zeros(1, np.int64), *(xp.diff(part.offsets) for part in parts)])
        per_node = {
            name: xp.concatenate([getattr(part, name) for part in parts]) for name in _PER_NODE
        }
        return cls(offsets=xp.cumsum(sizes), **per_node, task=parts[0].task)

    def one_by_one(self) -> Iterator[Self]:
        for start, stop in zip(self.offsets[:-1], self.offsets[1:], strict=True):
            per_node = {name: getattr(self, name)[start:stop] for name in _PER_NODE}
            yield self._replace(offsets=np.array([0, stop - start]), **per_node)

    def without_thresholds(self) -> NewTrees:
        return NewTrees(self.offsets, self.left, self.feature, self.missing_right, self.counts)

    def with_classes(self, kept: HostArray | slice) -> Self:
        return (
            self
            if self.regression
            else self._replace(counts=np.ascontiguousarray(self.counts[:, kept]))
        )

    def as_classes(self) -> Self:
        """For all that is about draws and weights, a regression tree has one class."""
        if not self.regression:
            return self
        task = Task.CLASSIFICATION
        return self._replace(counts=self.counts[:, :1].astype(task.count_type), task=task)

    def sum_upwards(self, values: HostArray) -> HostArray:
        """Add to each node's row of values all those under it, in one level-ordered tree."""
        return _sum_upwards(self.left, values.astype(np.float64))

    def subtree_counts(self) -> HostArray:
        """Return what every node of one level-ordered tree would hold as a leaf."""
        if not self.regression:
            return self.sum_upwards(self.counts)
        weights, means = self.counts.T
        centre = np.median(self.counts[self.left == 0, MEAN])
        totals, errors = self.sum_upwards(np.c_[weights, weights * (means - centre)]).T
        return np.c_[totals, np.where(self.left, centre + errors / totals, means)]

    def depth(self) -> int:
        """Return the depth of one level-ordered tree."""
        splits = np.flatnonzero(self.left)
        node = len(self.left) - 1
        depth = 0
        while node:
            node = splits[(node - 1) // 2]
            depth += 1
        return depth


def impurity(counts: HostArray, entropy: bool) -> HostArray:
    shares = counts / counts.sum(axis=1, keepdims=True)
    if entropy:
        return -(shares * np.log2(shares, where=shares > 0, out=np.zeros_like(shares))).sum(axis=1)
    return 1 - (shares**2).sum(axis=1)


def split_gains(tree: Trees, entropy: bool) -> HostArray:
    """Return the weighted impurity that each split of one tree removes."""
    counts = tree.subtree_counts()
    lefts = tree.left[tree.left > 0]
    if tree.regression:
        n_left, left = counts[lefts].T
        n_right, right = counts[lefts + 1].T
        return (left - right) ** 2 * (n_left * n_right / (n_left + n_right))
    weighted = impurity(counts, entropy) * counts.sum(axis=1)
    return weighted[tree.left > 0] - weighted[lefts] - weighted[lefts + 1]


def full_trees(trees: Sequence[Trees], most_leaves: int) -> list[Trees]:
    """Return the trees that have reached a limit on leaves, or none unless most have."""
    full = [tree for tree in trees if len(tree.left) >= 2 * most_leaves - 1]
    return full if 2 * len(full) > len(trees) else []


def weakest_split(trees: Sequence[Trees], entropy: bool) -> float:
    """Return the ``min_impurity_decrease`` that a typical one of these trees just meets."""
    gains = [
        split_gains(tree, entropy).min() / tree.as_classes().counts.sum()
        for tree in trees
        if len(tree.left) > 1
    ]
    return max(0.0, float(np.median(gains))) if gains else 0.0


def offsets_of(sizes: HostArray, xp: Any) -> HostArray:
    return xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(sizes, dtype=np.int64)])


def batches_of(offsets: HostArray, budget: int) -> list[slice]:
    """Group neighbouring ranges, which start at `offsets`, into batches of about `budget` items."""
    firsts = np.flatnonzero(np.diff(offsets[:-1] // budget, prepend=-1))
    return [slice(*ends) for ends in pairwise([*firsts.tolist(), len(offsets) - 1])]


@compiled
def _level_order(left: HostArray, right: HostArray, roots: HostArray) -> HostArray:
    """Return the nodes that the roots reach, or none if they are not trees."""
    order = np.zeros(len(left), np.int64)
    seen = np.zeros(len(left), np.bool_)
    n_done = 0
    n_found = min(len(roots), len(left))
    for place in range(n_found):
        order[place] = roots[place]
    while n_done < n_found:
        node = order[n_done]
        n_done += 1
        if left[node] >= 0:
            for child in (left[node], right[node]):
                if not 0 < child < len(left) or seen[child]:
                    return order[:0]
                seen[child] = True
                order[n_found] = child
                n_found += 1
    return order[:n_found]


@compiled
def _sum_upwards(left: HostArray, counts: HostArray) -> HostArray:
    for node in range(len(left) - 1, -1, -1):
        if left[node]:
            for label in range(counts.shape[1]):
                counts[node, label] += counts[left[node], label] + counts[left[node] + 1, label]
    return counts
