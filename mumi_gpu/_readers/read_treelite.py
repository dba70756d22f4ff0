"""Read Treelite models."""

from dataclasses import replace
from typing import Any

import numpy as np

from mumi_gpu._data.vectors import ONE_CLASS
from mumi_gpu._forest.trees import Trees
from mumi_gpu._readers.source import Source
from mumi_gpu._training.params import rows_for_draws
from mumi_gpu.kernels import HostArray, Task
from mumi_gpu.kernels.core.task import MEAN

# Treelite's codes for <, <=, > and >=.
_LESS = 2
_AT_MOST = 3
_MORE = 4
_AT_LEAST = 5
_REGRESSOR = 1
_MULTICLASS = 2


def is_treelite_regressor(model: Any) -> bool:
    return bool(model.get_header_accessor().get_field("task_type")[0] == _REGRESSOR)


def read_treelite(model: Any) -> Source:
    source = read_trees(model)
    binned = source.has_counts and source.leaf_rows is None
    return replace(source, settings=_guess_settings(source), tells_sampling=False, binned=binned)


def counts_from(fractions: HostArray, sizes: HostArray) -> HostArray:
    """Return class counts, as whole numbers if only the fractions' rounding keeps them from it."""
    counts = fractions * sizes[:, None]
    whole = np.rint(counts)
    return whole if np.allclose(counts, whole, rtol=2e-7, atol=0) else counts


def read_trees(model: Any) -> Source:
    header = model.get_header_accessor().get_field
    n_outputs, n_classes = header("leaf_vector_shape")
    regression = is_treelite_regressor(model)
    if not (
        model.num_tree
        and header("average_tree_output")[0]
        and header("postprocessor") in ("identity", "identity_multiclass")
        and not header("base_scores").any()
        and n_outputs == header("num_target")[0] == 1
        and header("task_type")[0] in (_REGRESSOR, _MULTICLASS)
        and n_classes == header("num_class")[0]
    ):
        raise ValueError(
            "Cannot adopt this model: its leaves must hold class fractions, or one number, that "
            "are averaged as in a random forest. Boosted and multi-output models are not."
        )
    read = [_read_tree(model, index, n_classes, regression) for index in range(model.num_tree)]
    has_counts = all(has_counts for _, has_counts, _ in read)
    leaf_rows = [rows for _, _, rows in read if rows is not None]
    return Source(
        "treelite",
        [tree for tree, _, _ in read],
        model.num_feature,
        ONE_CLASS if regression else None,
        has_counts=has_counts,
        leaf_rows=leaf_rows if len(leaf_rows) == len(read) else None,
    )


def _read_tree(
    model: Any, index: int, n_classes: int, regression: bool
) -> tuple[Trees, bool, HostArray | None]:
    # Fields are views of the model's memory. Everything returned here is a copy.
    get = model.get_tree_accessor(index).get_field
    left = get("cleft")
    right = get("cright")
    comparison = get("cmp")
    feature = get("split_index")
    is_split = left >= 0
    thresholds = get("threshold")
    if (get("node_type") > 1).any() or (comparison[is_split] < _LESS).any():
        raise ValueError("Cannot adopt a model with categorical or equality splits.")
    if (
        np.isnan(thresholds[is_split]).any()
        or not np.isin(feature[is_split] // model.num_feature, 0).all()
    ):
        raise ValueError(f"Tree {index} has a NaN threshold or a feature index out of range.")
    swapped = is_split & (comparison >= _MORE)
    strict = is_split & ((comparison == _LESS) | (comparison == _AT_LEAST))
    thresholds = np.where(
        strict, np.nextafter(thresholds, thresholds.dtype.type(-np.inf)), thresholds
    )

    starts = get("leaf_vector_begin")[~is_split].astype(np.int64)
    fractions = np.zeros((len(left), n_classes))
    if (get("leaf_vector_end")[~is_split] - starts == n_classes).all():
        fractions[~is_split] = get("leaf_vector")[starts[:, None] + np.arange(n_classes)]
    elif regression:
        fractions[:, 0] = get("leaf_value")
    if not regression and (
        not fractions.min() >= 0 or not np.allclose(fractions[~is_split].sum(axis=1), 1, atol=1e-4)
    ):
        raise ValueError(
            f"Cannot adopt this model: the leaves of tree {index} are not class fractions."
        )

    # A forest from cuML has its draws in data_count. One from scikit-learn has them in sum_hess,
    # and its distinct rows in data_count.
    rows, weights = (np.asarray(get(name), np.float64) for name in ("data_count", "sum_hess"))
    has_rows, has_weights = (
        len(sizes) > 0 and bool((sizes[~is_split] > 0).all()) for sizes in (rows, weights)
    )
    counts = fractions
    sizes = weights if has_weights else rows if has_rows else np.ones(len(left))
    if regression:
        counts = np.c_[sizes, fractions]
    elif has_rows or has_weights:
        counts = counts_from(fractions, sizes)
    tree, order = Trees.from_links(
        np.where(swapped, right, left),
        np.where(swapped, left, right),
        feature,
        (get("default_left") == 0) ^ swapped,
        thresholds,
        counts,
        Task.of(regression),
    )
    leaf_rows = rows[order] * (tree.left == 0) if has_rows and has_weights else None
    return tree, has_rows or has_weights, leaf_rows


def _guess_settings(source: Source) -> dict[str, Any]:
    """Read what can be read off the trees, since a Treelite model keeps no settings."""
    depths = np.array([tree.depth() for tree in source.trees])
    totals = np.array([tree.subtree_counts()[0] for tree in source.trees])
    if source.regression:  # measured against the spread of the leaves, a common offset is no matter
        totals[:, 1] += (
            np.ptp(source.trees[0].counts[source.trees[0].left == 0, MEAN]) or 1
        ) - totals[0, 1]
    settings: dict[str, Any] = {"n_estimators": len(depths)}
    if depths.max() > 0 and np.mean(depths == depths.max()) > 0.5:
        settings["max_depth"] = int(depths.max())
    if source.has_counts:
        # Without a bootstrap, every tree holds the same rows.
        settings["bootstrap"] = totals.shape[1] == 1 or not np.allclose(
            totals, totals[0], rtol=1e-6, atol=0
        )
        if source.leaf_rows and np.ptp([rows.sum() for rows in source.leaf_rows]):
            settings["bootstrap"] = True  # "balanced_subsample" evens out the totals
        sizes = source.leaf_rows or [tree.as_classes().counts.sum(axis=1) for tree in source.trees]
        smallest = float(min(size[size > 0].min() for size in sizes))
        if not source.leaf_rows and settings["bootstrap"]:
            smallest = rows_for_draws(smallest, 1.0)
        # Shallow trees have no small leaves whatever the limit was.
        settings["min_samples_leaf"] = max(1, round(smallest)) if smallest <= 50 else 1
    return settings
