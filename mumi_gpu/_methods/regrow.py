"""``"regrow"``: replace the subtrees around the forgotten rows with ones grown on retained rows."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from .._forest import ROOT, Forest, distinct
from .._input import Rows
from .._journal import Journal
from .._model import Changes, Edit, Model, Request
from .._recipe import Recipe
from .._retained import Retained
from .._trees import Trees, bounds_of, owners_of
from ..kernels import Device, Walkable
from ..kernels.common import LEAF, Array
from . import growth

_LISTED_AT_ONCE = 1 << 24


class Skeleton(NamedTuple):
    """The forest cut down to some paths: a row that steps off them is in a leaf at once."""

    trees: Walkable
    slots: Array  # each node's slot in the forest
    left: Array  # each node's left child, or 0
    on_path: Array
    levels: list[Array]


def plan(
    model: Model, request: Request, retained: Retained, cell_size: int, progress: bool
) -> Edit:
    forest, device, xp = model.forest, model.forest.device, model.forest.device.xp
    skeleton = _skeleton(forest, device.find_leaves(forest.original, request.rows.keys).ravel())
    surveys = retained.map_blocks(partial(_survey, skeleton.trees, forest.n_classes))
    class_rows = sum(device.to_host(survey[1]) for survey in surveys)
    weights = _check_retained(model, request, [survey[2] for survey in surveys])
    recipe = model.recipe._replace(
        sampling=model.recipe.sampling.given_rows(class_rows + request.class_rows + model.forgotten)
    )

    # Block by block, the retained rows under each node.
    sizes = xp.stack([device.to_device(survey[0]) for survey in surveys])
    for level in reversed(skeleton.levels):
        splits = level[skeleton.left[level] > 0]
        sizes[:, splits] = sizes[:, skeleton.left[splits]] + sizes[:, skeleton.left[splits] + 1]
    # With max_samples a tree draws only some of a cell's rows, so the cell must be larger.
    rate = (
        float(class_rows @ recipe.sampling.rates / class_rows.sum())
        if recipe.sampling.bootstrap
        else 1.0
    )
    cells, depths = _choose_cells(
        skeleton, sizes.sum(axis=0) >= cell_size / min(max(rate, 1e-6), 1), xp
    )
    seeds = growth.tree_seeds(model.next_seed, 0, len(cells), xp)
    max_depths = (recipe.max_depth - depths).astype(np.int32)

    parts, budget = [], min(growth.samples_per_batch(forest.n_classes), retained.most_fetched())
    bar = tqdm(desc="subtrees", total=len(cells), disable=not progress, leave=False)
    for first, members, bounds in _list_members(device, retained, skeleton, cells, sizes[:, cells]):
        batches = []
        for start, stop in _groups(device.to_host(bounds), budget):
            chosen, span = slice(first + start, first + stop), bounds[start : stop + 1]
            some = members[int(span[0]) : int(span[-1])]
            batches.append(growth.Plots(some, span - span[0], seeds[chosen], max_depths[chosen]))
        tasks = [
            (plots.members, partial(_grow, recipe, forest.n_classes, plots._replace(members=None)))
            for plots in batches
        ]
        parts += retained.map_members(tasks, weights)
        bar.update(len(bounds) - 1)
    bar.close()
    subtrees = Trees.join([Trees(*map(device.to_device, part)) for part in parts], xp)

    def apply(journal: Journal) -> Model:
        return replace(model, forest=forest.with_subtrees(skeleton.slots[cells], subtrees, journal))

    return Edit(apply, Changes(subtrees_regrown=len(cells)))


def _skeleton(forest: Forest, leaves: Array) -> Skeleton:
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
    return Skeleton(
        Walkable(nodes, forest.shift, roots.astype(np.int32)), slots, left, on_path, levels
    )


def _end_walks(nodes: Array, places: Array) -> None:
    words = nodes.view(f"i{nodes.itemsize}")
    words[places, 0], words[places, 1] = LEAF, 0


def _survey(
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


def _check_retained(model: Model, request: Request, block_digests: list[Array]) -> Array | None:
    """Refuse rows that would teach the model something, and return the others' weights."""
    ledger, n_retained = model.ledger, sum(map(len, block_digests))
    if n_retained == 0:
        raise ValueError("retained is empty; a forest needs at least one row.")
    checksum = sum(int(digests.sum()) for digests in (*block_digests, request.digests))
    complete = ledger.is_exactly(n_retained + len(request.digests), checksum)
    if complete and request.weights is None:
        return None
    digests = np.concatenate([model.forest.device.to_host(digests) for digests in block_digests])
    sampling = model.recipe.sampling
    n_expected = (
        round(sampling.class_rows.sum()) - int(model.forgotten.sum()) - len(request.digests)
    )
    # Without a record of the training rows, only their number can show that a copy is a true twin.
    if not complete and (ledger.knows_rows or n_retained != n_expected):
        strays = ledger.strays(digests, request.digests)
        if len(strays):
            raise ValueError(
                f"retained holds {len(strays)} rows that are forgotten, now or earlier, or were never "
                f"trained on, first at positions {strays[:5].tolist()}. Regrowing would teach them to "
                "the model; remove them from retained."
            )
    if n_retained < 0.9 * n_expected and (ledger.knows_rows or sampling.basis == "known"):
        warnings.warn(
            f"retained has {n_retained:,} of about {n_expected:,} remaining training rows. The regrown "
            "subtrees will not know the others.",
            stacklevel=4,
        )
    return ledger.weights_of(digests)


def _choose_cells(skeleton: Skeleton, large: Array, xp: Array) -> tuple[Array, Array]:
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


def _groups(bounds: Array, budget: int) -> Iterator[tuple[int, int]]:
    """Join neighbouring ranges into groups of about `budget` items."""
    starts = np.flatnonzero(np.diff(bounds[:-1] // budget, prepend=-1))
    return pairwise([*starts.tolist(), len(bounds) - 1])


def _list_members(
    device: Device, retained: Retained, skeleton: Skeleton, cells: Array, sizes: Array
) -> Iterator[tuple[int, Array, Array]]:
    """Yield, some trees at a time, their first cell, the rows of their cells, and the cells' bounds."""
    xp, (nodes, shift, roots) = device.xp, skeleton.trees
    nodes = nodes.copy()
    _end_walks(nodes, cells)
    first_cells = np.append(device.to_host(xp.searchsorted(cells, roots)), len(cells))
    all_bounds = bounds_of(sizes.sum(axis=0), xp)
    for start, stop in _groups(device.to_host(all_bounds)[first_cells], _LISTED_AT_ONCE):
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
    bounds = bounds_of(device.to_device(sizes), device.xp)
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
        own_bounds = bounds_of(block_sizes[filled], xp)
        moves = (cursors[filled] - own_bounds[:-1])[owners_of(own_bounds, len(rows), xp)]
        members[xp.arange(len(rows)) + moves] = rows + int(start)
        cursors += block_sizes
    return members


def _grow(
    recipe: Recipe,
    n_classes: int,
    plots: growth.Plots,
    device: Device,
    members: Array,
    rows: Rows,
    ids: Array,
    weights: Array | None,
) -> Trees:
    pool = growth.Pool(
        rows.single_keys,
        rows.labels,
        ids,
        *recipe.sampling.for_rows(rows.labels, weights, device.xp),
    )
    plots = growth.Plots(*map(device.to_device, plots._replace(members=members)))
    return growth.grow(device, pool, plots, n_classes, recipe.rule, recipe.sampling.bootstrap)


def _on(device: Device, trees: Walkable) -> Walkable:
    return Walkable(device.to_device(trees.nodes), trees.shift, device.to_device(trees.roots))
