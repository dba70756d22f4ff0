"""Read cuML's forests."""

from dataclasses import replace
from typing import Any

import numpy as np

from mumi_gpu._data.vectors import ONE_CLASS
from mumi_gpu._forest.trees import full_trees, weakest_split
from mumi_gpu._readers.read_treelite import read_trees
from mumi_gpu._readers.source import SHARED_SETTINGS, Source, check_criterion
from mumi_gpu._training.params import rows_for_draws, uses_entropy

_CRITERIA = {"0": "gini", "1": "entropy", "2": "squared_error", "mse": "squared_error"}


def read_cuml(forest: Any) -> Source:
    source = read_trees(forest.as_treelite())
    params = forest.get_params()
    criterion = _CRITERIA.get(str(params["split_criterion"]), params["split_criterion"])
    check_criterion(criterion, source.regression)
    source.settings = {name: params.get(name) for name in SHARED_SETTINGS} | {
        "criterion": criterion,
        "oob_score": params.get("oob_score", False),
        "max_depth": None if params["max_depth"] == -1 else params["max_depth"],
        "max_leaf_nodes": params["max_leaves"] if params["max_leaves"] > 0 else None,
    }
    source.library = "cuml"
    source.classes = ONE_CLASS if source.regression else np.array(forest.classes_)
    source.feature_names = getattr(forest, "feature_names_in_", None)
    source.n_rows = getattr(forest, "_n_samples", None)
    return with_cuml_sizes(source)


def with_cuml_sizes(source: Source) -> Source:
    """Turn settings that cuML trained with into ones that mean the same in scikit-learn."""
    assert source.classes is not None
    settings = dict(source.settings)
    rate = float(source.settings["max_samples"] or 1)
    if not settings["bootstrap"] or rate == 1:
        settings["max_samples"] = None
    # cuML sizes nodes in draws, and scikit-learn in distinct rows.
    for name, least in (("min_samples_leaf", 1), ("min_samples_split", 2)):
        if settings["bootstrap"] and isinstance(settings[name], int):
            settings[name] = max(least, round(rows_for_draws(settings[name], rate)))
    # cuML does not weight a split's gain by its node's size, so the trees have to tell the effect.
    if settings["min_impurity_decrease"]:
        settings["min_impurity_decrease"] = weakest_split(source.trees, uses_entropy(settings))
    # It spends its leaves level by level and not on the best splits, which also limits the depth.
    limit = settings["max_leaf_nodes"]
    if limit and (full := full_trees(source.trees, limit)):
        settings["max_depth"] = max(tree.depth() for tree in full)
    return replace(
        source,
        # cuML pads a forest of one class with an empty column.
        trees=[tree.with_classes(slice(len(source.classes))) for tree in source.trees],
        settings=settings,
        binned=True,
        draw_rate=rate,
        # It keeps no sign of a sample_weight, so only the rows can tell that there was none.
        weighted=True if settings["class_weight"] is not None else None,
    )
