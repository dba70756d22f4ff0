"""Forests with cuML's conventions, built without cuML.

Thresholds are training values, nodes are in level order, NaN goes left, leaves are float32
fractions, ``data_count`` counts bootstrap duplicates, and one class is padded to two columns.
"""

import numpy as np
from sklearn.tree import DecisionTreeClassifier
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

DEFAULTS = {
    "n_estimators": 100,
    "split_criterion": "gini",
    "bootstrap": True,
    "max_samples": 1.0,
    "max_depth": None,
    "max_leaves": -1,
    "max_features": "sqrt",
    "n_bins": 128,
    "min_samples_leaf": 1,
    "min_samples_split": 2,
    "min_impurity_decrease": 0.0,
    "class_weight": None,
    "random_state": None,
}


def new_builder(n_trees, n_features, n_classes, dtype="float32", task="kMultiClf", average=True):
    return ModelBuilder(
        threshold_type=dtype,
        leaf_output_type=dtype,
        metadata=Metadata(n_features, task, average, 1, [n_classes], (1, n_classes)),
        tree_annotation=TreeAnnotation(n_trees, [0] * n_trees, [-1] * n_trees),
        postprocessor=PostProcessorFunc("identity_multiclass"),
        base_scores=[0.0] * n_classes,
    )


class RandomForestClassifier:
    def __init__(self, **params):
        assert params.keys() <= DEFAULTS.keys()
        self.params = DEFAULTS | params

    def get_params(self):
        return self.params

    def as_treelite(self):
        return self.model

    def fit(self, X, y):
        params, rng = self.params, np.random.default_rng(self.params["random_state"] or 0)
        self.classes_, y = np.unique(y, return_inverse=True)
        n_classes = max(2, len(self.classes_))
        edges = np.quantile(X, np.linspace(0, 1, params["n_bins"]), axis=0, method="lower").T
        bins = np.column_stack(
            [np.searchsorted(edge, x) for edge, x in zip(edges, X.T, strict=True)]
        )
        builder = new_builder(params["n_estimators"], X.shape[1], n_classes, X.dtype.name)
        shared = {name: params[name] for name in ("max_depth", "max_features", "min_samples_leaf")}
        for _ in range(params["n_estimators"]):
            n_draws = round(params["max_samples"] * len(y))
            bag = rng.integers(len(y), size=n_draws) if params["bootstrap"] else np.arange(len(y))
            fitted = DecisionTreeClassifier(**shared, random_state=rng.integers(2**31)).fit(
                bins[bag], y[bag]
            )
            tree, queue = fitted.tree_, [0]
            builder.start_tree()
            for index, node in enumerate(queue):
                builder.start_node(index)
                if tree.children_left[node] < 0:
                    fractions = np.zeros(n_classes)
                    fractions[fitted.classes_] = tree.value[node, 0]
                    builder.leaf(fractions.tolist())
                else:
                    feature = int(tree.feature[node])
                    builder.numerical_test(
                        feature,
                        float(edges[feature, int(tree.threshold[node])]),
                        default_left=True,
                        opname="<=",
                        left_child_key=len(queue),
                        right_child_key=len(queue) + 1,
                    )
                    queue += [tree.children_left[node], tree.children_right[node]]
                builder.data_count(int(tree.n_node_samples[node]))
                builder.end_node()
            builder.end_tree()
        self.model = builder.commit()
        return self
