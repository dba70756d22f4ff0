"""Grow trees on a fresh bootstrap, as the forest's trainer would."""

from typing import NamedTuple

import numpy as np

from mumi_gpu._forest.trees import Trees, offsets_of, owners_of
from mumi_gpu.kernels import Device, SplitRule
from mumi_gpu.kernels.cpu.common import GOLDEN, Array


class TreeBatch(NamedTuple):
    """The rows for each new tree: ``members[bounds[t]:bounds[t + 1]]``, never none."""

    members: Array
    bounds: Array
    seeds: Array
    max_depths: Array


class TrainingData(NamedTuple):
    """The rows that `TreeBatch.members` points into."""

    keys: Array
    labels: Array
    ids: Array  # decides a row's draws, however the rows were gathered
    rates: Array
    units: Array


def tree_seeds(seed: int, first: int, n_trees: int, xp: Array) -> Array:
    # The kernels step by GOLDEN within a seed, so seeds must differ in another way.
    return (
        xp.arange(first, first + n_trees, dtype=np.uint64) * (GOLDEN >> np.uint64(7))
    ) ^ np.uint64(seed)


def draw(
    device: Device, pool: TrainingData, plots: TreeBatch, bootstrap: bool
) -> tuple[Array, Array, Array]:
    """Return the members that each tree draws, their weights, and the bounds between trees."""
    xp, members = device.xp, plots.members
    owners = owners_of(plots.bounds, len(members), xp)
    if bootstrap:
        draws = device.draw_rows(plots.seeds, owners, members, pool.ids, pool.rates)
    else:
        draws = (pool.rates[members] > 0).astype(np.float32)
    weights = draws * pool.units.astype(np.float32)[members]
    drawn = xp.flatnonzero(weights > 0)
    bounds = xp.searchsorted(drawn, plots.bounds)
    empty = bounds[1:] == bounds[:-1]
    if empty.any():  # a tree needs some rows, so one that drew none takes them all
        drawn = xp.flatnonzero((weights > 0) | empty[owners])
        weights = xp.where(empty[owners], np.float32(1), weights)
        bounds = xp.searchsorted(drawn, plots.bounds)
    return members[drawn], weights[drawn], bounds


def grow(
    device: Device,
    pool: TrainingData,
    plots: TreeBatch,
    n_classes: int,
    rule: SplitRule,
    bootstrap: bool,
) -> Trees:
    xp = device.xp
    members, weights, starts = draw(device, pool, plots, bootstrap)
    n_nodes, splits, counts = device.grow_trees(
        pool.keys,
        pool.labels,
        n_classes,
        members,
        weights,
        starts,
        ~plots.seeds,
        plots.max_depths,
        rule,
    )
    bounds = offsets_of(n_nodes, xp)
    total = int(bounds[-1])
    used = xp.arange(total) + (2 * starts - bounds)[owners_of(bounds, total, xp)]
    splits, counts = splits.take(used, axis=0), counts.take(used, axis=0)
    left = splits[:, 0].copy()
    counts *= (left == 0)[:, None]
    return Trees(
        bounds, left, splits[:, 1], splits[:, 2] != 0, splits[:, 3].copy().view(np.float32), counts
    )


def samples_per_batch(n_classes: int) -> int:
    """Return how many samples can be grown at once in about 256 MB."""
    return (256 << 20) // (96 + 8 * n_classes)
