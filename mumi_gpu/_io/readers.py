"""Read forests that other libraries trained."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mumi_gpu._data.tables import library_of
from mumi_gpu._forest.trees import Trees, split_gains
from mumi_gpu.kernels import Cpu
from mumi_gpu.kernels.cpu.common import Array

_COPIED_SETTINGS = (
    "n_estimators",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "max_features",
    "min_impurity_decrease",
    "bootstrap",
    "max_samples",
    "class_weight",
)
# Treelite's codes for <, <=, > and >=.
_LESS, _AT_MOST, _MORE, _AT_LEAST = 2, 3, 4, 5


@dataclass
class Source:
    """A trained forest, and what its library tells about its training."""

    library: str
    trees: list[Trees]
    n_features: int
    classes: Array | None
    settings: dict[str, Any] = field(default_factory=dict)  # in our estimator's names
    feature_names: Array | None = None
    has_counts: bool = True  # otherwise leaves hold only class fractions
    leaf_rows: list[Array] | None = None  # the distinct rows in each node of each tree
    n_rows: int | None = None
    row_weights: Array | None = None
    draw_rate: float | None = None  # the draws of a tree for each training row
    weighted: bool | None = None  # whether rows or classes had weights; None if unknown


def read_forest(trained: Any, host: Cpu) -> Source:
    if hasattr(trained, "get_combined_model"):
        trained = trained.get_combined_model()
        if trained is None:
            raise ValueError("This multi-GPU cuML forest is not fitted yet.")
    if hasattr(trained, "as_treelite"):
        return _read_cuml(trained)
    if library_of(trained) == "treelite":
        source = _read_treelite(trained)
        return replace(source, settings=_guess_settings(source))
    from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

    if isinstance(trained, RandomForestClassifier | ExtraTreesClassifier):
        return _read_sklearn(trained, host)
    raise TypeError(
        f"Cannot adopt a {type(trained).__name__}: expected a random forest or extra trees "
        "classifier from scikit-learn, cuML or Treelite. Boosted and regression models have no "
        "class votes to unlearn. For a Pipeline or a search, pass the forest inside it."
    )


def rows_for_draws(n_draws: float, draw_rate: float) -> float:
    """Return how many distinct rows `n_draws` bootstrap draws are, on average."""
    return float(n_draws * -np.expm1(-draw_rate) / draw_rate)


def _read_sklearn(forest: Any, host: Cpu) -> Source:
    from sklearn.utils.validation import check_is_fitted

    check_is_fitted(forest)
    if forest.n_outputs_ != 1:
        raise ValueError(
            f"Cannot adopt a forest with {forest.n_outputs_} outputs; it must have one."
        )
    if forest.monotonic_cst is not None:
        raise ValueError(
            "Cannot adopt a forest with monotonic_cst: unlearning would break the constraints."
        )
    read: dict[int, tuple[Trees, Array]] = {}
    indices = range(len(forest.estimators_))
    host.run_each(
        lambda t: read.update({t: _read_sklearn_tree(forest.estimators_[t].tree_)}), indices
    )
    trees, leaf_rows = [read[t][0] for t in indices], [read[t][1] for t in indices]

    settings = {
        name: getattr(forest, name) for name in (*_COPIED_SETTINGS, "criterion", "max_leaf_nodes")
    }
    settings |= {"n_estimators": len(trees), "splitter": forest.estimators_[0].splitter}
    # No public attribute gives these, and a forest converted from another library lacks them.
    n_rows, n_draws = (
        getattr(forest, "_n_samples", None),
        getattr(forest, "_n_samples_bootstrap", None),
    )
    row_weights = getattr(forest, "_sample_weight", None)
    if forest.min_weight_fraction_leaf:
        settings["min_samples_leaf"] = int(min(rows[rows > 0].min() for rows in leaf_rows))
    if forest.ccp_alpha:
        settings["min_impurity_decrease"] = max(forest.ccp_alpha, forest.min_impurity_decrease)
    return Source(
        "sklearn",
        trees,
        forest.n_features_in_,
        forest.classes_.copy(),
        settings,
        getattr(forest, "feature_names_in_", None),
        leaf_rows=leaf_rows,
        n_rows=n_rows,
        row_weights=row_weights if forest.class_weight is None else None,
        draw_rate=n_draws / n_rows if n_draws and n_rows else None,
        weighted=forest.class_weight is not None or row_weights is not None,
    )


def _read_sklearn_tree(tree: Any) -> tuple[Trees, Array]:
    # scikit-learn compares float32 values with float64 thresholds. The nearest float32 may be above
    # the threshold, and would then send itself the other way.
    thresholds = tree.threshold.astype(np.float32)
    np.nextafter(thresholds, np.float32(-np.inf), out=thresholds, where=thresholds > tree.threshold)
    counts = tree.value[:, 0] * tree.weighted_n_node_samples[:, None]
    plain, order = Trees.from_links(
        tree.children_left,
        tree.children_right,
        tree.feature,
        tree.missing_go_to_left == 0,
        thresholds,
        counts,
    )
    return plain, tree.n_node_samples[order] * (plain.left == 0)


def _read_cuml(forest: Any) -> Source:
    source = _read_treelite(forest.as_treelite())
    params = forest.get_params()
    settings = {name: params[name] for name in _COPIED_SETTINGS}
    settings["criterion"] = (
        "entropy" if params["split_criterion"] in ("entropy", 1, "1") else "gini"
    )
    if params["max_depth"] == -1:
        settings["max_depth"] = None
    rate = float(params["max_samples"])
    if not params["bootstrap"] or rate == 1:
        settings["max_samples"] = None
    # cuML sizes nodes in draws, and scikit-learn in distinct rows.
    for name, least in (("min_samples_leaf", 1), ("min_samples_split", 2)):
        if params["bootstrap"] and isinstance(params[name], int):
            settings[name] = max(least, round(rows_for_draws(params[name], rate)))
    # These two limits mean something else in cuML, so the trees have to tell their effect.
    if params["min_impurity_decrease"] or params["max_leaves"] > 0:
        settings["min_impurity_decrease"] = weakest_split(
            source.trees, settings["criterion"] == "entropy"
        )
    classes = np.array(forest.classes_)
    return replace(
        source,
        library="cuml",
        trees=keep_classes(source.trees, len(classes)),
        classes=classes,
        settings=settings,
        feature_names=getattr(forest, "feature_names_in_", None),
        draw_rate=rate,
        weighted=params["class_weight"] is not None,
    )


def keep_classes(trees: list[Trees], n_classes: int) -> list[Trees]:
    """Drop the empty column with which cuML pads a forest of one class."""
    return [
        tree._replace(counts=np.ascontiguousarray(tree.counts[:, :n_classes])) for tree in trees
    ]


def weakest_split(trees: list[Trees], entropy: bool) -> float:
    """Return the ``min_impurity_decrease`` that a typical one of these trees just meets."""
    gains = [
        split_gains(tree, entropy).min() / tree.counts.sum() for tree in trees if len(tree.left) > 1
    ]
    return max(0.0, float(np.median(gains))) if gains else 0.0


def _read_treelite(model: Any) -> Source:
    header = model.get_header_accessor().get_field
    n_outputs, n_classes = header("leaf_vector_shape")
    if not (
        model.num_tree
        and header("average_tree_output")[0]
        and header("postprocessor") in ("identity", "identity_multiclass")
        and not header("base_scores").any()
        and (n_outputs, header("task_type")[0]) == (1, 2)  # one multiclass target
        and n_classes == header("num_class")[0]
    ):
        raise ValueError(
            "Cannot adopt this model: its leaves must hold class fractions that are averaged, as "
            "in a random forest classifier. Boosted, regression and multi-output models have none."
        )
    read = [_read_treelite_tree(model, index, n_classes) for index in range(model.num_tree)]
    has_counts = all(has_counts for _, has_counts, _ in read)
    leaf_rows = [rows for _, _, rows in read if rows is not None]
    return Source(
        "treelite",
        [tree for tree, _, _ in read],
        model.num_feature,
        None,
        has_counts=has_counts,
        leaf_rows=leaf_rows if len(leaf_rows) == len(read) else None,
    )


def _read_treelite_tree(model: Any, index: int, n_classes: int) -> tuple[Trees, bool, Array | None]:
    # Fields are views of the model's memory. Everything returned here is a copy.
    get = model.get_tree_accessor(index).get_field
    left, right, comparison, feature = get("cleft"), get("cright"), get("cmp"), get("split_index")
    is_split, thresholds = left >= 0, get("threshold")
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
    if fractions.min() < 0 or not np.allclose(fractions[~is_split].sum(axis=1), 1, atol=1e-4):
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
    if has_rows or has_weights:
        counts = fractions * (weights if has_weights else rows)[:, None]
        whole = np.rint(counts)
        counts = whole if np.allclose(counts, whole, rtol=2e-7, atol=0) else counts
    tree, order = Trees.from_links(
        np.where(swapped, right, left),
        np.where(swapped, left, right),
        feature,
        (get("default_left") == 0) ^ swapped,
        thresholds,
        counts,
    )
    leaf_rows = rows[order] * (tree.left == 0) if has_rows and has_weights else None
    return tree, has_rows or has_weights, leaf_rows


def _guess_settings(source: Source) -> dict[str, Any]:
    """Read what can be read off the trees, since a Treelite model keeps no settings."""
    depths = np.array([tree.depth() for tree in source.trees])
    totals = np.array([tree.counts.sum(axis=0, dtype=np.float64) for tree in source.trees])
    settings: dict[str, Any] = {"n_estimators": len(depths)}
    if depths.max() > 0 and np.mean(depths == depths.max()) > 0.5:
        settings["max_depth"] = int(depths.max())
    if source.has_counts:
        # Without a bootstrap, every tree holds the same rows.
        settings["bootstrap"] = totals.shape[1] == 1 or not np.allclose(
            totals, totals[0], rtol=1e-6, atol=0
        )
        sizes = source.leaf_rows or [tree.counts.sum(axis=1) for tree in source.trees]
        smallest = float(min(size[size > 0].min() for size in sizes))
        if not source.leaf_rows and settings["bootstrap"]:
            smallest = rows_for_draws(smallest, 1.0)
        # Shallow trees have no small leaves whatever the limit was.
        settings["min_samples_leaf"] = max(1, round(smallest)) if smallest <= 50 else 1
    return settings
