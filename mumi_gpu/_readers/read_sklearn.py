"""Read scikit-learn's forests, those converted to it from cuML, and imbalanced-learn's."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mumi_gpu._data.replay import Replay
from mumi_gpu._data.tables import library_of
from mumi_gpu._data.vectors import ONE_CLASS
from mumi_gpu._forest.trees import Trees
from mumi_gpu._readers.read_cuml import with_cuml_sizes
from mumi_gpu._readers.read_treelite import counts_from
from mumi_gpu._readers.source import SHARED_SETTINGS, Source, check_criterion
from mumi_gpu.kernels import Device, HostArray, Task

_BALANCED = "imblearn", "BalancedRandomForestClassifier"
_FORESTS = [
    kind + task for kind in ("RandomForest", "ExtraTrees") for task in ("Classifier", "Regressor")
]


def _kind(forest: Any) -> tuple[str, str]:
    return library_of(forest), type(forest).__name__


def is_sklearn_forest(forest: Any) -> bool:
    """Subclasses do not count, since they may train in any way. Those of `cuml.accel` do."""
    library, name = _kind(forest)
    if library == "cuml" and not type(forest).__module__.startswith("cuml.accel"):
        return False
    known = library in ("sklearn", "cuml") and name in _FORESTS
    return known or (library, name) == _BALANCED


def read_sklearn(forest: Any, device: Device) -> Source:
    check_is_fitted(forest)
    regression = type(forest).__name__.endswith("Regressor")
    _check_supported(forest, regression)
    members = [member.tree_ for member in forest.estimators_]
    read: dict[int, tuple[Trees, HostArray]] = {}
    device.run_on_host(
        lambda t: read.update({t: _read_tree(members[t], regression)}), range(len(members))
    )
    trees, leaf_rows = map(list, zip(*(read[t] for t in range(len(members))), strict=True))

    names = *SHARED_SETTINGS, "criterion", "max_leaf_nodes", "min_weight_fraction_leaf", "ccp_alpha"
    settings = {name: getattr(forest, name) for name in names}
    settings |= {"n_estimators": len(trees), "splitter": forest.estimators_[0].splitter}
    settings["oob_score"] = forest.oob_score
    # No public attribute gives these, and a forest converted from another library may lack them.
    n_rows, n_draws = (
        getattr(forest, name, None) for name in ("_n_samples", "_n_samples_bootstrap")
    )
    source = Source(
        "sklearn",
        trees,
        forest.n_features_in_,
        ONE_CLASS if regression else forest.classes_.copy(),
        settings,
        feature_names=getattr(forest, "feature_names_in_", None),
        n_rows=n_rows,
        draw_rate=(n_draws / n_rows if n_draws else 1.0) if n_rows else None,
        warm_start=forest.warm_start,
    )
    if is_converted(members[0]):
        source.has_counts = all((member.n_node_samples > 0).all() for member in members)
        return with_cuml_sizes(source)
    if not n_rows and forest.estimators_[0].random_state is None:
        source.has_counts = False  # no trainer grew these trees; an export's hold votes, not draws
        return source
    if _kind(forest) == _BALANCED:
        # Each tree draws as many rows of every class, which is a bootstrap by class weight.
        source.settings["bootstrap"] = source.weighted = True
        source.tells_sampling = False
        n_draws = int(members[0].n_node_samples[0])
        source.likely_settings = {"class_weight": "balanced", "max_samples": n_draws}
        source.n_rows = None
        source.draw_rate = None
        unweighted = all(
            tree.weighted_n_node_samples[0] == tree.n_node_samples[0] for tree in members
        )
        source.has_row_weights = not unweighted and forest.class_weight is None
        return source
    source.leaf_rows = leaf_rows
    if n_rows:
        _read_weights(source, forest, n_draws or n_rows)
    else:
        source.weighted = forest.class_weight is not None
    return source


def _check_supported(forest: Any, regression: bool) -> None:
    check_criterion(forest.criterion, regression)
    if forest.n_outputs_ != 1:
        raise ValueError(
            f"Cannot adopt a forest with {forest.n_outputs_} outputs; it must have one."
        )
    if getattr(forest, "monotonic_cst", None) is not None:
        raise ValueError(
            "Cannot adopt a forest with monotonic_cst: unlearning would break the constraints."
        )
    if getattr(forest, "is_categorical_", None) is not None:
        raise ValueError(
            "Cannot adopt a forest with categorical_features: our trees split only numbers. "
            "Train it on the output of a OneHotEncoder or OrdinalEncoder, in a Pipeline."
        )
    for index, member in enumerate(forest.estimators_):
        for name, size, expected in (
            ("classes", member.tree_.max_n_classes, 1 if regression else len(forest.classes_)),
            ("features", member.tree_.n_features, forest.n_features_in_),
        ):
            padded = name == "classes" and (size, expected) == (2, 1) and is_converted(member.tree_)
            if size != expected and not padded:
                raise ValueError(
                    f"Cannot adopt this forest: tree {index} has {size} {name} and the forest "
                    f"{expected}. Its trees were trained on different data and merged, or added "
                    "by warm_start."
                )
    if _kind(forest) == _BALANCED:
        found = forest.sampling_strategy, forest.replacement, forest.bootstrap, forest.max_samples
        if found != ("all", True, False, None):
            raise ValueError(
                "Cannot adopt this BalancedRandomForestClassifier: we can regrow its trees only "
                "with sampling_strategy='all', replacement=True and bootstrap=False, its defaults."
            )


def is_converted(tree: Any) -> bool:
    """Treelite's exporter, which cuML uses, puts draws in the plain sizes and NaN here."""
    return bool(np.isnan(tree.weighted_n_node_samples[0]))


def _read_weights(source: Source, forest: Any, n_draws: int) -> None:
    """Before 1.9 weights multiply the counts and may not be kept; from then they are chances."""
    assert source.n_rows is not None
    weights = source.row_weights = getattr(forest, "_sample_weight", None)
    totals = [member.tree_.weighted_n_node_samples[0] for member in forest.estimators_]
    plain_counts = np.allclose(totals, n_draws, rtol=1e-9, atol=0)
    by_class = forest.class_weight is not None
    by_tree = forest.class_weight == "balanced_subsample" and forest.bootstrap
    source.weighted = by_class or weights is not None or not plain_counts
    if weights is not None:
        source.has_row_weights = len(np.unique(weights)) > (
            len(forest.classes_) if by_class and not by_tree else 1
        )
    else:
        source.has_row_weights = not (by_class or plain_counts)
    seeds = [member.random_state for member in forest.estimators_]
    if forest.bootstrap and all(isinstance(seed, int | np.integer) for seed in seeds):
        chances = weights.copy() if weights is not None and plain_counts else None
        source.replay = Replay(seeds, source.n_rows, n_draws, chances)


def _holds_counts(tree: Any) -> bool:
    """Up to 1.3 a node's values were the weights of its classes, and since then their shares."""
    totals = tree.value[:, 0].sum(axis=1)
    return not np.allclose(totals, 1) and np.allclose(totals, tree.weighted_n_node_samples)


def _read_tree(tree: Any, regression: bool) -> tuple[Trees, HostArray]:
    # scikit-learn compares float32 values with float64 thresholds. The nearest float32 may be above
    # the threshold, and would then send itself the other way.
    thresholds = tree.threshold.astype(np.float32)
    np.nextafter(thresholds, np.float32(-np.inf), out=thresholds, where=thresholds > tree.threshold)
    if regression:
        sizes = (
            np.maximum(tree.n_node_samples, 1)
            if is_converted(tree)
            else tree.weighted_n_node_samples
        )
        counts = np.c_[sizes, tree.value[:, 0, 0]]
    elif is_converted(tree):
        counts = counts_from(tree.value[:, 0], np.maximum(tree.n_node_samples, 1))
    elif _holds_counts(tree):
        counts = tree.value[:, 0]
    else:
        counts = tree.value[:, 0] * tree.weighted_n_node_samples[:, None]
    with np.errstate(over="ignore"):  # the caller refuses what is not finite
        plain, order = Trees.from_links(
            tree.children_left,
            tree.children_right,
            tree.feature,
            tree.missing_go_to_left == 0,
            thresholds,
            counts,
            Task.of(regression),
        )
    return plain, tree.n_node_samples[order] * (plain.left == 0)
