"""Write a forest out for other libraries."""

import copy
import warnings
from fractions import Fraction
from typing import Any

import numpy as np

from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees, impurity, split_gains
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.task import MEAN

_MOST_COPIES = 20
# These are scikit-learn's kinds of node.
_LEAF = -1
_NUMERIC_SPLIT = 0


def _ballots(tree: Trees, soft: bool) -> tuple[HostArray, HostArray]:
    """Return each node's class counts and its vote as fractions, or its weight and its mean."""
    counts = tree.subtree_counts()
    if tree.regression:
        return counts[:, :1], counts[:, 1:]
    if soft:
        return counts, counts / counts.sum(axis=1, keepdims=True)
    return counts, (counts.argmax(axis=1)[:, None] == np.arange(counts.shape[1])).astype(np.float64)


def _equal_votes(forest: Forest) -> tuple[list[int], HostArray]:
    """Return how often to repeat each tree, and how to scale its leaves, in a plain average.

    Repeats come first: they keep ties exact, and survive converters that renormalise leaves.
    """
    ratios = [Fraction(weight).limit_denominator(_MOST_COPIES) for weight in forest.weights]
    common = int(np.lcm.reduce([ratio.denominator for ratio in ratios]))
    if common <= _MOST_COPIES and np.allclose(
        np.array(ratios, float), forest.weights, rtol=1e-12, atol=0
    ):
        return [int(ratio * common) for ratio in ratios], np.ones(len(ratios))
    return [1] * len(ratios), forest.weights / forest.weights.mean()


def _widened(thresholds: HostArray) -> HostArray:
    """Return the largest float64 that rounds to each float32, so that all input goes our way."""
    with np.errstate(over="ignore"):
        middles = (thresholds.astype(np.float64) + np.nextafter(thresholds, np.inf)) / 2
        return np.where(
            middles.astype(np.float32) > thresholds, np.nextafter(middles, -np.inf), middles
        )


def to_treelite(forest: Forest, soft: bool, on_values: bool) -> Any:
    """If thresholds lie `on_values` of training rows, float32 ones would misroute float64 input."""
    from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

    copies, scales = _equal_votes(forest)
    n_trees = sum(copies)
    n_classes = 1 if forest.regression else max(2, forest.n_classes)
    real = np.dtype(np.float64 if forest.double or forest.regression or on_values else np.float32)
    task, link = (
        ("kRegressor", "identity") if forest.regression else ("kMultiClf", "identity_multiclass")
    )
    builder = ModelBuilder(
        threshold_type=real.name,
        leaf_output_type=real.name,
        metadata=Metadata(forest.n_features, task, True, 1, [n_classes], (1, n_classes)),
        tree_annotation=TreeAnnotation(
            n_trees, [0] * n_trees, [0 if forest.regression else -1] * n_trees
        ),
        postprocessor=PostProcessorFunc(link),
        base_scores=[0.0] * n_classes,
    )
    # The builder takes microseconds a node, so it makes stumps, whose arrays are then replaced.
    for _ in range(n_trees):
        builder.start_tree()
        builder.start_node(0)
        builder.leaf(0.0 if forest.regression else [0.0] * n_classes)
        builder.end_node()
        builder.end_tree()
    model = builder.commit()
    places = iter(range(n_trees))
    for tree, n_copies, scale in zip(forest.read_all(), copies, scales, strict=True):
        is_split = tree.left > 0
        n_nodes = len(tree.left)
        votes = np.pad(
            scale * _ballots(tree, soft)[1][~is_split], ((0, 0), (0, n_classes - forest.n_classes))
        )
        ends = np.cumsum(~is_split) * n_classes
        fields: dict[str, tuple[Any, Any]] = {
            "num_nodes": ([n_nodes], np.int32),
            "node_type": (is_split, np.int8),
            "cleft": (np.where(is_split, tree.left, -1), np.int32),
            "cright": (np.where(is_split, tree.left + 1, -1), np.int32),
            "split_index": (np.where(is_split, tree.feature, -1), np.int32),
            "default_left": (is_split & ~tree.missing_right, np.uint8),
            "threshold": (
                tree.threshold if tree.threshold.dtype == real else _widened(tree.threshold),
                real,
            ),
            "cmp": (3 * is_split, np.int8),  # <=
            "leaf_value": (np.zeros(n_nodes), real),
            "leaf_vector": (votes.ravel(), real),
            "leaf_vector_begin": (ends - ~is_split * n_classes, np.uint64),
            "leaf_vector_end": (ends, np.uint64),
            "category_list_right_child": (np.zeros(n_nodes), np.uint8),
            "category_list_begin": (np.zeros(n_nodes), np.uint64),
            "category_list_end": (np.zeros(n_nodes), np.uint64),
        }
        if forest.regression:
            fields |= {
                name: (np.zeros(n_nodes), np.uint64)
                for name in ("leaf_vector_begin", "leaf_vector_end")
            }
            fields |= {"leaf_value": (tree.counts[:, MEAN], real)}
            del fields["leaf_vector"]
        for _ in range(n_copies):
            accessor = model.get_tree_accessor(next(places))
            for name, (values, dtype) in fields.items():
                accessor.set_field(name, np.ascontiguousarray(values, dtype))
    return model


def to_sklearn(
    forest: Forest, soft: bool, entropy: bool, classes: HostArray, feature_names: HostArray | None
) -> Any:
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    copies, scales = _equal_votes(forest)
    if (scales != 1).any():
        warnings.warn(
            f"image_weight is not a fraction with a denominator up to {_MOST_COPIES}, so the "
            "exported leaves are scaled. scikit-learn predicts correctly from them, but skl2onnx "
            "does not.",
            stacklevel=3,
        )
    shared: dict[str, Any] = {
        "n_features_in_": forest.n_features,
        "n_outputs_": 1,
        "is_categorical_": None,
    }
    if forest.regression:
        exported = RandomForestRegressor(sum(copies))
        template = DecisionTreeRegressor()
        own = shared
    else:
        criterion = "entropy" if entropy else "gini"
        shared = shared | {"n_classes_": len(classes)}
        exported = RandomForestClassifier(sum(copies), criterion=criterion)
        template = DecisionTreeClassifier(criterion=criterion)
        exported.classes_ = classes.copy()
        own = shared | {"classes_": np.arange(len(classes), dtype=np.float64)}
    vars(exported).update(shared, estimator_=template, estimators_=[])
    if feature_names is not None:
        exported.feature_names_in_ = feature_names.copy()
    for tree, n_copies, scale in zip(forest.read_all(), copies, scales, strict=True):
        member = copy.copy(template)
        vars(member).update(own)
        member.tree_ = _sklearn_tree(tree, forest.n_features, soft, entropy, scale)
        exported.estimators_ += [member] * n_copies
    return exported


def _sklearn_tree(tree: Trees, n_features: int, soft: bool, entropy: bool, scale: float) -> Any:
    # scikit-learn has no public way to build a tree, so this goes through its pickle state.
    from sklearn.tree._tree import NODE_DTYPE, Tree

    counts, votes = _ballots(tree, soft)
    is_split = tree.left > 0
    nodes = np.zeros(len(counts), NODE_DTYPE)
    nodes["left_child"] = np.where(is_split, tree.left, -1)
    nodes["right_child"] = np.where(is_split, tree.left + 1, -1)
    nodes["feature"] = np.where(is_split, tree.feature, -2)
    nodes["threshold"] = np.where(is_split, tree.threshold, -2)
    nodes["missing_go_to_left"] = is_split & ~tree.missing_right
    if tree.regression:  # the spread within a leaf is not kept, so only that between leaves counts
        gains = np.zeros((len(counts), 1))
        gains[is_split, 0] = split_gains(tree, False)
        nodes["impurity"] = (tree.sum_upwards(gains) / counts)[:, 0]
    else:
        nodes["impurity"] = impurity(counts, entropy)
    nodes["weighted_n_node_samples"] = counts.sum(axis=1)
    nodes["n_node_samples"] = np.ceil(counts.sum(axis=1))
    shape = [n_features, np.array([counts.shape[1]], np.intp), 1]
    if "split_kind" in NODE_DTYPE.names:  # from 1.10, where a feature can have categories
        nodes["split_kind"] = np.where(is_split, _NUMERIC_SPLIT, _LEAF)
        shape.append(np.full(n_features, -1, np.intp))
    built = Tree(*shape)
    built.__setstate__(
        {
            "max_depth": tree.depth(),
            "node_count": len(nodes),
            "nodes": nodes,
            "values": scale * votes[:, None],
        }
    )
    return built
