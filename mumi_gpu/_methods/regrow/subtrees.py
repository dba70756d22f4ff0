"""Find the subtrees that ``"regrow"`` replaces, its *cells*, and the retained rows in each."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mumi_gpu._data.sources import Retained
from mumi_gpu._data.tables import Rows
from mumi_gpu._forest.forest import ROOT, Forest, distinct
from mumi_gpu._forest.trees import offsets_of, owners_of
from mumi_gpu.kernels import Device, Walkable
from mumi_gpu.kernels.cpu.common import LEAF, Array

_LISTED_AT_ONCE = 1 << 24


class PathSubforest(NamedTuple):
    """The forest cut down to some paths: a row that steps off them is in a leaf at once."""

    trees: Walkable
    slots: Array  # each node's slot in the forest
    left: Array  # each node's left child, or 0
    on_path: Array
    levels: list[Array]


def skeleton_of(forest: Forest, leaves: Array) -> PathSubforest:
    xp = forest.device.xp
    steps = [distinct(leaves, xp)]
    while len(steps[-1]):
        steps.append(distinct(forest.parents_of(steps[-1]), xp))
    path = distinct(xp.concatenate(steps), xp)
    pairs = distinct(path >> 1, xp)
    slots = (2 * pairs[:, None].astype(np.int64) + xp.arange(2)).ravel()
    on_path = xp.zeros(len(slots), bool)
    on_path[xp.searchsorted(slots, path)] = True

    offsets = forest.child_offsets(slots) * on_path
    left = xp.searchsorted(slots, slots + offsets) * (offsets != 0)
    nodes = forest.nodes.take(slots, axis=0)
    questions = (nodes[:, 1] & ((1 << forest.shift) - 1)).astype(np.int64)
    nodes[:, 1] = ((left - xp.arange(len(slots))) << forest.shift | questions).astype(nodes.dtype)
    _end_walks(nodes, xp.flatnonzero(left == 0))
    roots = 2 * xp.flatnonzero(forest.parents[pairs] == ROOT)

    levels = [roots]
    while len(children := (lefts := left[levels[-1]])[lefts > 0]):
        levels.append(xp.concatenate([children, children + 1]))
    return PathSubforest(
        Walkable(nodes, forest.shift, roots.astype(np.int32)), slots, left, on_path, levels
    )


def _end_walks(nodes: Array, places: Array) -> None:
    words = nodes.view(f"i{nodes.itemsize}")
    words[places, 0], words[places, 1] = LEAF, 0


def survey(
    trees: Walkable, n_classes: int, device: Device, rows: Rows
) -> tuple[Array, Array, Array]:
    """Return a block's rows in each leaf of the skeleton and in each class, and their digests."""
    xp, trees = device.xp, _on(device, trees)
    sizes = xp.zeros(len(trees.nodes), np.int64)
    device.collect_rows(trees, rows.keys, xp.arange(len(sizes), dtype=np.int32), sizes)
    return (
        sizes,
        xp.bincount(rows.labels, minlength=n_classes),
        device.digest_rows(rows.single_keys, rows.labels),
    )


def sum_upwards(skeleton: PathSubforest, sizes: Array) -> None:
    """Fill in the splits of `sizes` (n_blocks, n_nodes) from their leaves."""
    for level in reversed(skeleton.levels):
        splits = level[skeleton.left[level] > 0]
        sizes[:, splits] = sizes[:, skeleton.left[splits]] + sizes[:, skeleton.left[splits] + 1]


def choose_cells(skeleton: PathSubforest, large: Array, xp: Array) -> tuple[Array, Array]:
    """Return the last large node on each path, unless it is under another, and its depth."""
    left, too_small = skeleton.left, skeleton.on_path & ~large
    ends = (left == 0) | too_small[left] | too_small[left + 1]
    depths, level, depth = xp.full(len(left), -1), skeleton.levels[0], 0
    while len(level):
        depths[level[ends[level]]] = depth
        children = left[level[~ends[level]]]
        children = xp.concatenate([children, children + 1])
        level, depth = children[skeleton.on_path[children]], depth + 1
    cells = xp.flatnonzero(depths >= 0)
    return cells, depths[cells]


def groups(bounds: Array, budget: int) -> Iterator[tuple[int, int]]:
    """Join neighbouring ranges into groups of about `budget` items."""
    starts = np.flatnonzero(np.diff(bounds[:-1] // budget, prepend=-1))
    return pairwise([*starts.tolist(), len(bounds) - 1])


def list_members(
    device: Device, retained: Retained, skeleton: PathSubforest, cells: Array, sizes: Array
) -> Iterator[tuple[int, Array, Array]]:
    """Yield, some trees at a time, their first cell, their cells' rows, and the bounds of those."""
    xp, (nodes, shift, roots) = device.xp, skeleton.trees
    nodes = nodes.copy()
    _end_walks(nodes, cells)
    first_cells = np.append(device.to_host(xp.searchsorted(cells, roots)), len(cells))
    all_bounds = offsets_of(sizes.sum(axis=0), xp)
    for start, stop in groups(device.to_host(all_bounds)[first_cells], _LISTED_AT_ONCE):
        first, last = int(first_cells[start]), int(first_cells[stop])
        cell_of_leaf = xp.full(len(nodes), -1, np.int32)
        cell_of_leaf[cells[first:last]] = xp.arange(last - first, dtype=np.int32)
        task = partial(_collect, Walkable(nodes, shift, roots[start:stop]), cell_of_leaf)
        lists = [
            device.to_device(rows) for rows in retained.map_blocks(task, list(sizes[:, first:last]))
        ]
        bounds = all_bounds[first : last + 1] - all_bounds[first]
        yield (
            first,
            _interleave(lists, retained.block_starts, sizes[:, first:last], bounds, xp),
            bounds,
        )


def _collect(
    trees: Walkable, cell_of_leaf: Array, device: Device, rows: Rows, sizes: Array
) -> Array:
    bounds = offsets_of(device.to_device(sizes), device.xp)
    return device.collect_rows(
        _on(device, trees), rows.keys, device.to_device(cell_of_leaf), bounds, int(bounds[-1])
    )


def _interleave(
    lists: list[Array], block_starts: Array, sizes: Array, bounds: Array, xp: Array
) -> Array:
    """Merge the blocks' lists, each ordered by cell, into one that numbers rows across blocks."""
    if len(lists) == 1:
        return lists[0]
    members, cursors = xp.empty(int(bounds[-1]), np.int32), bounds[:-1].copy()
    for rows, start, block_sizes in zip(lists, block_starts, sizes, strict=False):
        filled = xp.flatnonzero(block_sizes)
        own_bounds = offsets_of(block_sizes[filled], xp)
        moves = (cursors[filled] - own_bounds[:-1])[owners_of(own_bounds, len(rows), xp)]
        members[xp.arange(len(rows)) + moves] = rows + int(start)
        cursors += block_sizes
    return members


def _on(device: Device, trees: Walkable) -> Walkable:
    return Walkable(device.to_device(trees.nodes), trees.shift, device.to_device(trees.roots))
