"""Work out how a forest was trained, from its settings and its counts."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from mumi_gpu._forest.trees import full_trees, weakest_split
from mumi_gpu._readers.source import Source
from mumi_gpu._training.params import (
    NO_DEPTH_LIMIT,
    Sampling,
    Shares,
    TreeParams,
    count_features,
    count_rows,
    uses_entropy,
)
from mumi_gpu.kernels import Array
from mumi_gpu.kernels.grow import SplitRule


def infer_params(source: Source, settings: dict[str, Any], class_rows: Array | None) -> TreeParams:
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
    unseen_rows = source.n_rows or 0 if class_rows is None else 0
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
    return not any((tree.as_classes().counts % 1).any() for tree in source.trees[:3])


def _infer_sampling(
    source: Source, bootstrap: bool, totals: Array, class_rows: Array | None
) -> Sampling:
    """Work out rates and weights per draw from `totals`, the weight of each class in each tree."""
    mean, ones = totals.mean(axis=0), np.ones(totals.shape[1])
    scales = ones * (not source.has_row_weights)
    scales = scales if source.weight_scales is None else source.weight_scales
    if not source.has_counts:
        sizes = mean if class_rows is None else class_rows
        return Sampling(bootstrap, False, "unknown", True, False, ones, ones, scales, sizes)
    weights_draw = bool(bootstrap and np.ptp(totals.sum(axis=1)) == 0 and has_whole_counts(source))
    rate = source.draw_rate if bootstrap else 1.0
    lacks_weights = class_rows is None and source.has_row_weights
    basis: Literal["known", "assumed", "unknown"] = "known"
    if class_rows is not None:
        per_row = mean / np.maximum(class_rows, 1)
    elif weights_draw and rate and source.weighted is False:
        per_row = rate * ones
    elif source.leaf_rows is not None:
        per_row = _weight_per_drawn_row(source)
        if weights_draw:
            per_row = _rate_for(per_row)
        elif bootstrap:
            per_row *= -math.expm1(-(rate or 1.0))
    else:
        per_row, basis = (rate or 1.0) * ones, "unknown" if source.weighted else "assumed"
    if class_rows is None:
        class_rows = mean / np.maximum(per_row, 1e-9)
    link = bootstrap, True, "unknown" if lacks_weights else basis, weights_draw, lacks_weights

    if weights_draw:
        pooled = (rate if source.weighted is False else None) or mean.sum() / class_rows.sum()
        uniform = source.weighted is False or np.allclose(per_row, pooled, rtol=0.05)
        return Sampling(*link, pooled * ones if uniform else per_row, ones, scales, class_rows)
    rate = rate or 1.0
    if source.replay is not None and source.replay.chances is not None:
        # With "balanced_subsample", rows are drawn by weight and the classes are weighted on top.
        rates = rate * (ones if source.class_chances is None else source.class_chances)
        draw_weights = np.divide(per_row, rates, ones, where=per_row * rates > 0)
        return Sampling(*link[:3], True, lacks_weights, rates, draw_weights, scales, class_rows)
    draw_weights = np.where(per_row > 0, per_row / rate, 1)
    if not source.has_row_weights:
        # Some leaf nearly always holds a single draw of a class, which gives its weight exactly.
        counts = np.concatenate([tree.counts for tree in source.trees[:10]])
        single = np.where(counts > 0, counts, np.inf).min(axis=0)
        draw_weights = np.where(np.abs(single / draw_weights - 1) < 0.2, single, draw_weights)
    return Sampling(*link, rate * (per_row > 0), draw_weights, scales, class_rows)


def _weight_per_drawn_row(source: Source) -> Array:
    """Solve ``rows in a leaf = sum over classes of count / weight``, exactly if leaves are pure."""
    n_classes = source.trees[0].counts.shape[1]
    moments, rows = np.zeros((n_classes, n_classes)), np.zeros(n_classes)
    for tree, leaf_rows in zip(source.trees[:32], source.leaf_rows or (), strict=False):
        counts = tree.counts[tree.left == 0].astype(np.float64)
        shares = (counts / counts.sum(axis=1, keepdims=True)).T ** 4  # trust purer leaves more
        moments += shares @ counts
        rows += shares @ leaf_rows[tree.left == 0]
    scale = np.maximum(moments.sum(axis=1), 1e-300)
    inverse = np.linalg.lstsq(moments / scale[:, None], rows / scale)[0]
    return np.divide(1, inverse, where=inverse > 0, out=np.zeros(n_classes))


def _rate_for(draws_per_drawn_row: Array) -> Array:
    """Invert ``rate / (1 - exp(-rate))``."""
    rates = np.geomspace(1e-3, 1e7, 4000)
    return np.interp(draws_per_drawn_row, rates / -np.expm1(-rates), rates) * (
        draws_per_drawn_row > 0
    )
