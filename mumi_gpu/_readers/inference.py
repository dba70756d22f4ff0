"""Work out how a forest was trained, from its settings and its counts."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mumi_gpu._forest.trees import full_trees, weakest_split
from mumi_gpu._readers.source import Source
from mumi_gpu._training.params import (
    NO_DEPTH_LIMIT,
    Basis,
    Sampling,
    Shares,
    TreeParams,
    count_features,
    count_rows,
    uses_entropy,
)
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.grow import SplitRule


def infer_params(
    source: Source, settings: dict[str, Any], class_rows: HostArray | None
) -> TreeParams:
    """`class_rows` has the size of each class, if the rows were given."""
    drawn = replace(source, trees=[tree.as_classes() for tree in source.trees])
    totals = np.array([np.ones(len(tree.left)) @ tree.counts for tree in drawn.trees])
    sampling = _infer_sampling(drawn, settings["bootstrap"], totals, class_rows)
    if isinstance(settings["class_weight"], str):
        sampling = sampling.as_balanced()
    n_rows = round(sampling.class_rows.sum())
    tree_weight = totals.sum(axis=1).mean()
    rule = SplitRule(
        max_features=count_features(settings["max_features"], source.n_features),
        min_split=count_rows(settings["min_samples_split"], n_rows),
        min_leaf=count_rows(settings["min_samples_leaf"], n_rows),
        min_gain=float(_least_decrease(source, settings) * tree_weight),
        entropy=uses_entropy(settings),
        random_splits=settings["splitter"] == "random",
        min_weight=float(settings["min_weight_fraction_leaf"] * tree_weight),
    )
    unseen_rows = (source.n_rows or 0) if class_rows is None else 0
    return TreeParams(
        rule,
        max_depth=int(min(settings["max_depth"] or NO_DEPTH_LIMIT, NO_DEPTH_LIMIT)),
        sampling=sampling,
        binned=source.binned,
        n_rows=int(unseen_rows),
        max_leaves=int(settings["max_leaf_nodes"] or 0),
        shares=Shares.of_settings(settings),
    )


def _least_decrease(source: Source, settings: dict[str, Any]) -> float:
    """Return the ``min_impurity_decrease`` that gives trees of about this size without pruning.

    Only the probe trees of the masking methods are grown by it. Requests prune.
    """
    limit = settings["max_leaf_nodes"]
    if limit and (full := full_trees(source.trees, limit)):
        return weakest_split(full, uses_entropy(settings))
    return float(max(settings["min_impurity_decrease"], settings["ccp_alpha"]))


def has_whole_counts(source: Source) -> bool:
    """Say whether the leaves count draws, and not weights."""
    return not any((tree.as_classes().counts % 1).any() for tree in source.trees[:3])


def _infer_sampling(
    source: Source, bootstrap: bool, totals: HostArray, class_rows: HostArray | None
) -> Sampling:
    """Work out rates and weights per draw from `totals`, the weight of each class in each tree.

    `class_rows` has the size of each class, if the rows were given.
    """
    class_weights = totals.mean(axis=0)
    ones = np.ones(len(class_weights))
    scales = source.weight_scales
    if scales is None:
        scales = np.zeros(len(ones)) if source.has_row_weights else ones
    sampling = Sampling(
        bootstrap=bootstrap,
        has_counts=source.has_counts,
        basis="unknown",
        weights_draw=True,
        lacks_weights=False,
        rates=ones,
        draw_weights=ones,
        weight_scales=scales,
        class_rows=class_weights if class_rows is None else class_rows,
    )
    if not source.has_counts:
        return sampling

    # If weights only decide the draws, then every tree has the same whole number of them.
    weights_draw = bool(bootstrap and np.ptp(totals.sum(axis=1)) == 0 and has_whole_counts(source))
    sampling = sampling._replace(weights_draw=weights_draw, basis="known")
    rate = source.draw_rate if bootstrap else 1.0
    if class_rows is not None:
        per_row = class_weights / np.maximum(class_rows, 1)
    else:
        per_row, basis = _guess_weight_per_row(source, sampling, rate)
        sampling = sampling._replace(
            basis="unknown" if source.has_row_weights else basis,
            lacks_weights=source.has_row_weights,
            class_rows=class_weights / np.maximum(per_row, 1e-9),
        )

    if weights_draw:
        mean_rate = class_weights.sum() / sampling.class_rows.sum()
        return sampling._replace(rates=_rates_of_draws(source, per_row, rate, mean_rate))
    if source.replay is not None and source.replay.chances is not None:
        return _as_balanced_subsample(source, sampling, per_row, rate or 1.0)
    return _with_weighted_draws(source, sampling, per_row, rate or 1.0)


def _guess_weight_per_row(
    source: Source, sampling: Sampling, rate: float | None
) -> tuple[HostArray, Basis]:
    """Return what a row of each class adds to a tree on average, and how sure that is."""
    n_classes = len(sampling.rates)
    if sampling.weights_draw and rate and source.weighted is False:
        return np.full(n_classes, rate), "known"
    if source.leaf_rows is None:
        return np.full(n_classes, rate or 1.0), "unknown" if source.weighted else "assumed"
    per_drawn_row = _weight_per_drawn_row(source)
    if sampling.weights_draw:
        return _rate_for(per_drawn_row), "known"
    chance_of_a_draw = -math.expm1(-(rate or 1.0)) if sampling.bootstrap else 1.0
    return per_drawn_row * chance_of_a_draw, "known"


def _rates_of_draws(
    source: Source, per_row: HostArray, rate: float | None, mean_rate: float
) -> HostArray:
    """Take the classes' rates to be equal, unless they differ by more than luck would make them."""
    if source.weighted is False:
        return np.full(len(per_row), rate or mean_rate)
    return np.full(len(per_row), mean_rate) if np.allclose(per_row, mean_rate, 0.05) else per_row


def _as_balanced_subsample(
    source: Source, sampling: Sampling, per_row: HostArray, rate: float
) -> Sampling:
    """Rows are drawn by their sample weights, and the classes are weighted on top of that."""
    ones = np.ones(len(per_row))
    rates = rate * (ones if source.class_chances is None else source.class_chances)
    draw_weights = np.divide(per_row, rates, out=ones, where=per_row * rates > 0)
    return sampling._replace(weights_draw=True, rates=rates, draw_weights=draw_weights)


def _with_weighted_draws(
    source: Source, sampling: Sampling, per_row: HostArray, rate: float
) -> Sampling:
    """All rows are drawn alike, and weights scale what a draw adds to its leaf."""
    draw_weights = np.where(per_row > 0, per_row / rate, 1)
    if not source.has_row_weights:
        # Some leaf nearly always holds a single draw of a class, which gives its weight exactly.
        counts = np.concatenate([tree.counts for tree in source.trees[:10]])
        single = np.where(counts > 0, counts, np.inf).min(axis=0)
        draw_weights = np.where(np.abs(single / draw_weights - 1) < 0.2, single, draw_weights)
    return sampling._replace(rates=rate * (per_row > 0), draw_weights=draw_weights)


def _weight_per_drawn_row(source: Source) -> HostArray:
    """Solve ``rows in a leaf = sum over classes of count / weight``, exactly if leaves are pure."""
    n_classes = source.trees[0].counts.shape[1]
    moments = np.zeros((n_classes, n_classes))
    rows = np.zeros(n_classes)
    for tree, leaf_rows in zip(source.trees[:32], source.leaf_rows or (), strict=False):
        counts = tree.counts[tree.left == 0].astype(np.float64)
        shares = (counts / counts.sum(axis=1, keepdims=True)).T ** 4  # trust purer leaves more
        moments += shares @ counts
        rows += shares @ leaf_rows[tree.left == 0]
    scale = np.maximum(moments.sum(axis=1), 1e-300)
    inverse = np.linalg.lstsq(moments / scale[:, None], rows / scale)[0]
    return np.divide(1, inverse, where=inverse > 0, out=np.zeros(n_classes))


def _rate_for(draws_per_drawn_row: HostArray) -> HostArray:
    """Invert ``rate / (1 - exp(-rate))``."""
    rates = np.geomspace(1e-3, 1e7, 4000)
    return np.interp(draws_per_drawn_row, rates / -np.expm1(-rates), rates) * (
        draws_per_drawn_row > 0
    )
