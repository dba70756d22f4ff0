"""For calibration: a forest, some probe rows, and the votes of trees that never saw them."""

from typing import NamedTuple

import numpy as np

from bench.problems import make_problem
from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.tables import Rows
from mumi_gpu._forest.forest import Forest
from mumi_gpu._methods.local.out_of_bag import blank_class_means
from mumi_gpu._model import Model
from mumi_gpu._training import growth
from mumi_gpu._training.params import NO_DEPTH_LIMIT, Sampling, TreeParams, count_features
from mumi_gpu.kernels import Cpu, SplitRule
from mumi_gpu.kernels.cpu.common import Array

CPU = Cpu(n_jobs=1)
REFERENCE_TREES = 120
GROUP_ROWS = 48


class Case(NamedTuple):
    model: Model
    rows: Rows
    probes: Array
    unseen_votes: Array  # (n_probes, 2) hard and soft


def _grow(
    rows: Rows, tree_params: TreeParams, n_trees: int, seed: int, left_out: Array
) -> tuple[Forest, Array]:
    """Return a forest, and which rows each tree drew. Our grower stands in for a trainer."""
    n_rows, n_classes = len(rows.labels), len(tree_params.sampling.rates)
    ids = np.arange(n_rows, dtype=np.int32)
    pool = growth.TrainingData(
        rows.keys, rows.labels, ids, *tree_params.sampling.for_rows(rows.labels, None, np)
    )
    pool.rates[left_out] = 0
    seeds, depths = (
        growth.tree_seeds(seed, 0, n_trees, np),
        np.full(n_trees, tree_params.max_depth, np.int32),
    )
    plots = growth.TreeBatch(np.tile(ids, n_trees), np.arange(n_trees + 1) * n_rows, seeds, depths)
    members, _, bounds = growth.draw(CPU, pool, plots, bootstrap=True)
    drawn = np.zeros((n_trees, n_rows), bool)
    drawn[np.repeat(np.arange(n_trees), np.diff(bounds)), members] = True
    trees = list(
        growth.grow(CPU, pool, plots, n_classes, tree_params.rule, bootstrap=True).one_by_one()
    )
    return Forest.build(trees, np.ones(n_trees), n_trees, rows.keys.shape[1], CPU), drawn


def make_case(seed: int) -> Case:
    X, y, settings = make_problem(seed)
    keys, sizes = CPU.encode_rows(X)[0], np.bincount(y)
    rows, balance, ones = (
        Rows(keys, keys, y.astype(np.int32)),
        sizes.mean() / sizes,
        np.ones(len(sizes)),
    )
    rates = (settings["max_samples"] or 1.0) * (
        balance if settings["class_weight"] == "balanced" else ones
    )
    units = balance if settings["class_weight"] == "balanced_subsample" else ones
    n_tried, entropy = (
        count_features(settings["max_features"], X.shape[1]),
        settings["criterion"] == "entropy",
    )
    tree_params = TreeParams(
        SplitRule(n_tried, 2, settings["min_samples_leaf"], 0.0, entropy, False),
        settings["max_depth"] or NO_DEPTH_LIMIT,
        Sampling(True, True, "known", True, rates, units, sizes.astype(float)),
    )
    # Hardly any tree misses a row of a heavily drawn class, so a few such rows are left out.
    rng, heavy = np.random.default_rng(seed), rates > 1.6
    quotas = np.minimum(
        np.where(heavy, np.maximum(sizes // 20, 2), sizes // 2), max(GROUP_ROWS, 400 // len(sizes))
    )
    probes = np.concatenate(
        [rng.permutation(np.flatnonzero(y == c))[:n] for c, n in enumerate(quotas)]
    )
    forest, _ = _grow(
        rows, tree_params, settings["n_estimators"], int(rng.integers(2**62)), probes[:0]
    )
    reference, drawn = _grow(
        rows, tree_params, REFERENCE_TREES, int(rng.integers(2**62)), probes[heavy[y[probes]]]
    )
    counts = reference.counts[CPU.find_leaves(reference.original, keys[probes])]
    own = counts[:, np.arange(len(probes)), y[probes]]
    votes = np.stack([counts.argmax(axis=2) == y[probes], own / counts.sum(axis=2)], axis=2)
    unseen = ~drawn[:, probes, None]
    class_means = blank_class_means(len(sizes))
    model = Model(
        forest, tree_params, RowIndex(False, np.zeros(0, np.uint64)), seed, 0 * sizes, class_means
    )
    return Case(model, rows, probes, (votes * unseen).sum(axis=0) / unseen.sum(axis=0))
