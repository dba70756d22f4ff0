"""The shadow test: can someone who holds a model tell which rows it was trained on and forgot?

Many forests are trained on a fixed base and a random half of some candidate rows, and each forgets
its half. A logistic regression learns from half of the models to say whether a candidate was ever
trained on, and is scored on the others. An AUC of 0.5 means that there is no trace.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from bench.measures import Labelled, confidence, jitter

Forgetter = Callable[[Labelled, NDArray[np.intp], int], dict[str, Any]]
"""From the training rows, the positions to forget and a seed, to each way's model."""
_N_NEAR = 4


def _prediction_features(model: Any, candidates: Labelled, like: NDArray[Any]) -> list[Any]:
    X, y = candidates
    rng = np.random.default_rng(0)
    near = [confidence(model, (jitter(X, like, rng, 0.1), y)) for _ in range(_N_NEAR)]
    return [confidence(model, candidates), np.mean(near, axis=0)]


def _tree_features(forest: Any, candidates: Labelled) -> list[Any]:
    """The size and depth of a row's leaves, apart for those that agree with its label and not.

    A regression leaf agrees if it is nearer to the target than the row's median leaf.
    """
    X, y = candidates
    trees = [member.tree_ for member in forest.estimators_]
    reached = [tree.apply(X) for tree in trees]
    sums = np.zeros((2, 4, len(y)))
    values = np.array([tree.value[leaves, 0] for tree, leaves in zip(trees, reached, strict=True)])
    if hasattr(forest, "classes_"):
        agreements = values.argmax(axis=2) == forest.classes_.searchsorted(y)
    else:
        errors = np.abs(values[:, :, 0] - y)
        agreements = errors <= np.median(errors, axis=0)
    for tree, leaves, agrees in zip(trees, reached, agreements, strict=True):
        size = tree.weighted_n_node_samples[leaves]
        facts = np.array(
            [np.ones(len(y)), np.log(size), size <= 2, tree.compute_node_depths()[leaves]]
        )
        sums += np.array([agrees, ~agrees])[:, None] * facts
    return [*(sums[:, 1:] / np.maximum(sums[:, :1], 1)).reshape(-1, len(y)), *sums[:, 2]]


def _auc(features: NDArray[Any], members: NDArray[np.bool_]) -> float:
    """`features` is (n_models, n_candidates, n_features). Each half tests the other."""
    features = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-9)
    halves = [
        (features[k::2].reshape(-1, features.shape[2]), members[k::2].ravel()) for k in (0, 1)
    ]
    aucs = [
        roc_auc_score(test[1], LogisticRegression().fit(*train).decision_function(test[0]))
        for train, test in (halves, halves[::-1])
    ]
    return float(np.mean(aucs))


def shadow_test(
    X: NDArray[Any], y: NDArray[Any], forget: Forgetter, n_models: int, n_candidates: int = 100
) -> dict[str, dict[str, float]]:
    """Return each way's AUC from predictions alone, and from the trees too."""
    rng = np.random.default_rng(0)
    candidates = (X[:n_candidates], y[:n_candidates])
    members = rng.random((n_models, n_candidates)) < 0.5
    seen: dict[str, list[Any]] = {}
    for seed, chosen in enumerate(members):
        rows = rng.permutation(np.append(np.flatnonzero(chosen), np.arange(n_candidates, len(y))))
        for way, model in forget(
            (X[rows], y[rows]), np.flatnonzero(rows < n_candidates), seed
        ).items():
            features = _prediction_features(model, candidates, X) + _tree_features(
                model.to_sklearn(), candidates
            )
            seen.setdefault(way, []).append(np.array(features).T)
    return {
        way: {
            "predictions": _auc(np.array(found)[:, :, :2], members),
            "trees": _auc(np.array(found), members),
        }
        for way, found in seen.items()
    }
