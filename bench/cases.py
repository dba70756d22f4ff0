"""For calibration: a forest, some probe rows, and the votes of trees that never saw them."""

from typing import NamedTuple

import numpy as np

from bench.problems import make_problem
from mumi_gpu._data.row_index import MaskedRows
from mumi_gpu._data.tables import Encoded, encode
from mumi_gpu._forest.forest import Forest
from mumi_gpu._methods.local.method import Local
from mumi_gpu._model import Model
from mumi_gpu._training import growth
from mumi_gpu._training.bags import PoissonBags
from mumi_gpu._training.params import NO_DEPTH_LIMIT, Sampling, TreeParams, count_features
from mumi_gpu.kernels import Array, Cpu
from mumi_gpu.kernels.grow import SplitRule

CPU = Cpu(n_jobs=1)
REFERENCE_TREES = 120
GROUP_ROWS = 48


class Case(NamedTuple):
    model: Model
    rows: Encoded
    labels: Array
    probes: Array
    unseen_votes: Array  # (n_probes, 2) hard and soft


def _grow(
    rows: Encoded, labels: Array, params: TreeParams, n_trees: int, seed: int, left_out: Array
) -> tuple[Forest, Array]:
    """Return a forest, and which rows each tree drew. Our grower stands in for a trainer."""
    rates, draw_weights = params.sampling.for_rows(labels, None)
    rates[left_out], seeds = 0, growth.tree_seeds(seed, 0, n_trees)
    draws = PoissonBags(CPU, np.arange(len(labels), dtype=np.uint64), rates, True).draws(seeds)
    trees = growth.grow_whole(
        CPU, rows, labels, draws * draw_weights, seeds, len(params.sampling.rates), params
    )
    return Forest.build(trees, np.ones(n_trees), n_trees, rows.single.shape[1], CPU), draws > 0


def make_case(seed: int) -> Case:
    X, y, settings = make_problem(seed)
    rows, y, sizes = encode(CPU, X, slice(None), False), y.astype(np.int32), np.bincount(y)
    balance, ones = sizes.mean() / sizes, np.ones(len(sizes))
    rates = (settings["max_samples"] or 1.0) * (
        balance if settings["class_weight"] == "balanced" else ones
    )
    draw_weights = balance if settings["class_weight"] == "balanced_subsample" else ones
    n_tried, entropy = (
        count_features(settings["max_features"], X.shape[1]),
        settings["criterion"] == "entropy",
    )
    tree_params = TreeParams(
        SplitRule(n_tried, 2, settings["min_samples_leaf"], 0.0, entropy, False),
        settings["max_depth"] or NO_DEPTH_LIMIT,
        Sampling(True, True, "known", True, False, rates, draw_weights, ones, sizes.astype(float)),
        binned=False,
        n_rows=0,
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
        rows, y, tree_params, settings["n_estimators"], int(rng.integers(2**62)), probes[:0]
    )
    reference, drawn = _grow(
        rows, y, tree_params, REFERENCE_TREES, int(rng.integers(2**62)), probes[heavy[y[probes]]]
    )
    counts = reference.counts[reference.find_leaves(rows.compared[probes])]
    own = counts[:, np.arange(len(probes)), y[probes]]
    votes = np.stack([counts.argmax(axis=2) == y[probes], own / counts.sum(axis=2)], axis=2)
    unseen = ~drawn[:, probes, None]
    states = {Local.name: Local().new_state(len(sizes))}
    model = Model(
        forest, tree_params, np.arange(len(sizes)), MaskedRows(), None, seed, 0, 0 * sizes, states
    )
    return Case(model, rows, y, probes, (votes * unseen).sum(axis=0) / unseen.sum(axis=0))
