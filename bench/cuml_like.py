"""A stand-in for cuML's forests, which needs no GPU and has cuML's conventions.

Thresholds are training values from one grid, nodes are in level order, NaN goes left, leaves are
float32 fractions, ``data_count`` counts bootstrap duplicates, and one class is padded to two
columns. Weights are chances of being drawn, and the forest keeps no sign of them.
"""

from typing import Any, ClassVar, Self

import numpy as np
import treelite
from sklearn import ensemble
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.class_weight import compute_sample_weight
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from mumi_gpu._data.vectors import on_host

DEFAULTS: dict[str, Any] = {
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
REGRESSOR_DEFAULTS = DEFAULTS | {"split_criterion": "mse", "max_features": 1.0}
del REGRESSOR_DEFAULTS["class_weight"]


def new_builder(
    n_trees: int,
    n_features: int,
    n_classes: int,
    dtype: str = "float32",
    task: str = "kMultiClf",
    average: bool = True,
) -> ModelBuilder:
    return ModelBuilder(
        threshold_type=dtype,
        leaf_output_type=dtype,
        metadata=Metadata(n_features, task, average, 1, [n_classes], (1, n_classes)),
        tree_annotation=TreeAnnotation(n_trees, [0] * n_trees, [-(n_classes > 1)] * n_trees),
        postprocessor=PostProcessorFunc("identity_multiclass" if n_classes > 1 else "identity"),
        base_scores=[0.0] * n_classes,
    )


class RandomForestClassifier:
    defaults: ClassVar[dict[str, Any]] = DEFAULTS
    member: ClassVar[type] = DecisionTreeClassifier
    task = "kMultiClf"

    def __init__(self, **params: Any) -> None:
        assert params.keys() <= self.defaults.keys()
        self.params = self.defaults | params

    def _encode(self, X: Any, y: Any) -> tuple[Any, int]:
        self.classes_, y = np.unique(y, return_inverse=True)
        return y, max(2, len(self.classes_))

    def _leaf(self, fitted: Any, node: int, n_classes: int) -> Any:
        fractions = np.zeros(n_classes)
        fractions[fitted.classes_] = fitted.tree_.value[node, 0]
        return fractions.tolist()

    def get_params(self) -> dict[str, Any]:
        return self.params

    def as_treelite(self) -> treelite.Model:
        return self.model

    def as_sklearn(self) -> Any:
        names = [
            "n_estimators",
            "bootstrap",
            "max_samples",
            "max_depth",
            "max_features",
            "min_samples_leaf",
        ]
        forest = ensemble.RandomForestClassifier(**{name: self.params[name] for name in names})
        forest.estimators_ = treelite.sklearn.export_model(self.model).estimators_
        for member in forest.estimators_:
            member.classes_ = np.arange(len(self.classes_))
            member.n_classes_ = len(self.classes_)
        n_draws = round(self._n_samples * self.params["max_samples"])
        vars(forest).update(classes_=self.classes_, n_classes_=len(self.classes_), n_outputs_=1)
        vars(forest).update(_n_samples=self._n_samples, _n_samples_bootstrap=n_draws)
        forest.n_features_in_ = self.model.num_feature
        return forest

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = (on_host(part) for part in (X, y))
        params = self.params
        rng = np.random.default_rng(self.params["random_state"] or 0)
        y, n_classes = self._encode(X, y)
        sample = np.sort(X[rng.permutation(len(y))[: 4 * params["n_bins"]]], axis=0)
        ranks = np.rint(np.arange(1, params["n_bins"] + 1) * len(sample) / params["n_bins"]) - 1
        edges = self.grid = [np.unique(column[ranks.astype(int).clip(0)]) for column in sample.T]
        weights = compute_sample_weight(params.get("class_weight"), y) * (
            1 if sample_weight is None else sample_weight
        )
        self._n_samples = len(y)
        bins = np.column_stack(
            [np.searchsorted(edge, x) for edge, x in zip(edges, X.T, strict=True)]
        )
        builder = new_builder(
            params["n_estimators"], X.shape[1], n_classes, X.dtype.name, self.task
        )
        shared = {name: params[name] for name in ("max_depth", "max_features", "min_samples_leaf")}
        for _ in range(params["n_estimators"]):
            n_draws = round(params["max_samples"] * len(y))
            bag = (
                rng.choice(len(y), n_draws, p=weights / weights.sum())
                if params["bootstrap"]
                else np.arange(len(y))
            )
            fitted = self.member(**shared, random_state=rng.integers(2**31)).fit(
                bins[bag], y[bag], None if params["bootstrap"] else weights
            )
            tree = fitted.tree_
            queue = [0]
            builder.start_tree()
            for index, node in enumerate(queue):
                builder.start_node(index)
                is_full = 0 < params["max_leaves"] <= (len(queue) + 1) // 2
                if tree.children_left[node] < 0 or is_full:
                    builder.leaf(self._leaf(fitted, node, n_classes))
                else:
                    feature = int(tree.feature[node])
                    builder.numerical_test(
                        feature,
                        float(edges[feature][int(tree.threshold[node])]),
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


class RandomForestRegressor(RandomForestClassifier):
    defaults = REGRESSOR_DEFAULTS
    member = DecisionTreeRegressor
    task = "kRegressor"

    def _encode(self, X: Any, y: Any) -> tuple[Any, int]:
        return y.astype(X.dtype), 1

    def _leaf(self, fitted: Any, node: int, n_classes: int) -> Any:
        return float(fitted.tree_.value[node, 0, 0])

    def as_sklearn(self) -> Any:
        forest = ensemble.RandomForestRegressor(self.params["n_estimators"], max_samples=1.0)
        forest.estimators_ = treelite.sklearn.export_model(self.model).estimators_
        vars(forest).update(n_outputs_=1, n_features_in_=self.model.num_feature)
        return forest
