"""Requests keep to the settings with which the forest was trained."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from bench.measures import compare
from mumi_gpu import MUMIForestClassifier
from tests.harness import cuml
from tests.helpers import (
    adopt,
    assert_same_state,
    assert_tidy,
    blobs,
    fit,
    noisy_targets,
    snapshot,
    without_rows,
)

ROWS, LABELS = make_classification(3000, 8, flip_y=0.3, random_state=0)
X, y, HELD_OUT = ROWS[:2000], LABELS[:2000], (ROWS[2000:], LABELS[2000:])
LIMITS = {
    "ccp_alpha": {"ccp_alpha": 0.004},
    "min_weight_fraction_leaf": {"min_weight_fraction_leaf": 0.03},
    "max_leaf_nodes": {"max_leaf_nodes": 12},
    "min_impurity_decrease": {"min_impurity_decrease": 0.003},
    "min_samples_leaf": {"min_samples_leaf": 0.03},
    "together": {"ccp_alpha": 0.003, "max_leaf_nodes": 25, "min_weight_fraction_leaf": 0.01},
}


def trees_of(model):
    forest = model.to_sklearn() if hasattr(model, "to_sklearn") else model
    return [member.tree_ for member in forest.estimators_]


def mean_leaves(model):
    return np.mean([tree.n_leaves for tree in trees_of(model)])


@pytest.mark.parametrize("task", ["gini", "entropy", "regression"])
@pytest.mark.parametrize("limit", LIMITS)
def test_a_regrown_tree_is_scikit_learns(limit, task):
    """Without luck in draws or features there is one right tree, also when half the rows go."""
    table, targets = noisy_targets(1200)
    weights = np.random.default_rng(0).uniform(0.5, 2, 1200)
    settings = LIMITS[limit] | {"n_estimators": 1, "bootstrap": False, "max_features": None}
    forest = RandomForestRegressor(**settings, max_depth=5)
    if task != "regression":
        forest = RandomForestClassifier(**settings, max_depth=5, criterion=task)
        targets = np.digitize(targets, [0.5, 2.5])
    model = adopt(forest.fit(table, targets, weights), table, targets, sample_weight=weights)
    assert model.get_params().items() >= LIMITS[limit].items()
    model = without_rows(model).attach(table, targets, sample_weight=weights)
    model.unlearn(table[:600], targets[:600])
    retrained = clone(forest).fit(table[600:], targets[600:], weights[600:])
    assert mean_leaves(model) == mean_leaves(retrained) > 3
    predict = "predict" if task == "regression" else "predict_proba"
    np.testing.assert_allclose(
        *(getattr(each, predict)(table[600:]) for each in (model, retrained)), atol=1e-5
    )


@pytest.mark.slow
def test_pruning_keeps_a_weak_split_that_strong_ones_need():
    scores = []
    for seed in range(4):
        table = np.random.default_rng(seed).normal(size=(4000, 6))
        labels = table[:, 0] * table[:, 1] > 0
        settings = {"n_estimators": 20, "ccp_alpha": 0.003}
        model = fit(table[:3000], labels[:3000], **settings, random_state=seed)
        for rows in [*range(30), slice(30, 130)]:
            model.unlearn(table[rows], labels[rows])
        retrained = fit(table[130:3000], labels[130:3000], **settings, random_state=50 + seed)
        scores.append([each.score(table[3000:], labels[3000:]) for each in (model, retrained)])
    score, retrained_score = np.mean(scores, axis=0)
    assert score == pytest.approx(retrained_score, abs=0.01)


@pytest.mark.parametrize(
    "limit", [{"max_leaf_nodes": 30}, {"ccp_alpha": 0.003}, {"min_impurity_decrease": 0.003}]
)
@pytest.mark.slow
def test_a_stream_of_removals_leaves_trees_like_retrained_ones(limit):
    found = []
    for seed in range(0, 30, 10):
        forests = [RandomForestClassifier(40, random_state=seed + k, **limit) for k in range(3)]
        model = adopt(forests[0].fit(X, y), X, y)
        for row in range(100):
            model.unlearn(X[row], y[row])
        assert max(tree.n_leaves for tree in trees_of(model)) <= limit.get("max_leaf_nodes", 99)
        references = [forest.fit(X[100:], y[100:]) for forest in forests[1:]]
        distance = compare(model, references, (X[:100], y[:100]), HELD_OUT)["distance"]
        found.append([distance, mean_leaves(model) / mean_leaves(references[0])])
    distance, size = np.mean(found, axis=0)
    assert distance <= 1.1
    assert size == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_no_request_goes_over_the_limit_on_leaves(method):
    model = fit(X[:1500], y[:1500], n_estimators=4, max_leaf_nodes=30, method=method)
    model.set_params(method="regrow")
    for row in range(15):
        model.unlearn(X[row], y[row])
        model.learn(X[1500 + row], y[1500 + row])
        assert {tree.n_leaves for tree in trees_of(model)} <= {28, 29, 30}
    assert_tidy(model)


def test_a_cuml_forest_keeps_its_limit_on_leaves():
    forest = cuml.RandomForestClassifier(n_estimators=6, max_leaves=24).fit(X, y)
    model = adopt(forest, X, y)
    depth = max(tree.max_depth for tree in trees_of(model))
    for rows in (*range(20), slice(20, 600)):
        model.unlearn(X[rows], y[rows])
        assert max(tree.n_leaves for tree in trees_of(model)) <= 24
    assert max(tree.max_depth for tree in trees_of(model)) == depth
    assert mean_leaves(model) > 22


def test_a_pruned_forest_learns_a_new_cluster():
    model = fit(X, y, n_estimators=20, max_leaf_nodes=12, max_features=4, voting="soft")
    centre = X[model.predict_proba(X)[:, 1].argmax()] + 4 * np.eye(8)[7]
    cluster = centre + np.random.default_rng(0).normal(0, 0.1, (200, 8))
    assert model.predict_proba(cluster)[:, 1].mean() > 0.8
    for row in cluster[:100]:
        model.learn(row, 0)
    assert model.predict_proba(cluster[100:])[:, 1].mean() < 0.05


def test_no_leaf_falls_below_the_least_weight():
    model = fit(X, y, n_estimators=5, min_weight_fraction_leaf=0.1, bootstrap=False)
    # These rows are neighbours, so they drain few leaves.
    rows = X[:, trees_of(model)[0].feature[0]].argsort()[:120]
    for row in rows:
        model.unlearn(X[row], y[row])
    assert min(tree.weighted_n_node_samples.min() for tree in trees_of(model)) >= 188


def test_both_devices_prune_alike(cupy):
    table, labels = blobs(700, 4, 3)
    settings = LIMITS["together"] | {"n_estimators": 3, "cell_size": 10}
    models = [fit(table, labels, name, **settings) for name in ("cpu", "gpu")]
    for model in models:
        for rows in (0, 1, slice(2, 20)):
            model.unlearn(table[rows], labels[rows])
            model.learn(table[rows], labels[rows])
        assert_tidy(model)
    assert_same_state(*map(snapshot, models))


@pytest.mark.parametrize("setting", ["ccp_alpha", "min_weight_fraction_leaf"])
def test_an_exact_forest_refuses_a_share_of_the_weight(setting):
    with pytest.raises(ValueError, match=f"{setting}=0.01 would make every tree depend"):
        fit(X, y, method="exact", **{setting: 0.01})


BALANCINGS = {
    "balanced": {"class_weight": "balanced"},
    "balanced_subsample": {"class_weight": "balanced_subsample"},
    "no bootstrap": {"class_weight": "balanced", "bootstrap": False},
}


@pytest.mark.parametrize("change", ["a new class", "a class grows", "a class shrinks"])
@pytest.mark.parametrize("balancing", BALANCINGS)
def test_balanced_classes_stay_balanced(balancing, change):
    table, labels = blobs(2400, 6, 3)
    table, probes = table[:1200], table[1200:]
    labels = labels[:1200]
    third = np.flatnonzero(labels == 2)
    n_before, n_after = {"a new class": (0, 40), "a class grows": (10, 70)}.get(change, (70, 15))
    before, after = (np.delete(np.arange(1200), third[n:]) for n in (n_before, n_after))
    settings = BALANCINGS[balancing] | {"max_depth": 4, "n_estimators": 30, "voting": "soft"}
    model = without_rows(fit(table[before], labels[before], **settings))
    model.attach(table[before], labels[before])
    for row in np.setxor1d(before, after):
        (model.learn if n_after > n_before else model.unlearn)(table[row], labels[row])
    retrained = fit(table[after], labels[after], **settings, random_state=1)
    shares = [each.predict_proba(probes).mean(axis=0) for each in (model, retrained)]
    np.testing.assert_allclose(*shares, atol=0.03)
    weights = [trees_of(each)[0].weighted_n_node_samples[0] for each in (model, retrained)]
    assert weights[0] == pytest.approx(weights[1], rel=0.2)


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize("settings", [{}, {"bootstrap": False}, {"class_weight": {2: 3}}])
@pytest.mark.parametrize("new_weight", [None, [2.0] * 50])
def test_a_class_without_weight_can_be_learned(method, settings, new_weight):
    table, labels = blobs(900, 6, 3)
    table[labels == 2, 0] += 8
    weights = 1.0 * (labels != 2)
    model = fit(table[:600], labels[:600], sample_weight=weights[:600], method=method, **settings)
    new, probes = np.split(table[600:][labels[600:] == 2], [50])
    assert not (model.predict(probes) == 2).any()
    model.learn(new, [2] * 50, sample_weight=new_weight)
    assert (model.predict(probes) == 2).mean() > 0.9
    # The old rows of the class still weigh nothing.
    model.unlearn(new, [2] * 50)
    assert not (model.predict(probes) == 2).any()


@pytest.mark.parametrize("weight", [1e4, 1e9, 1e13])
def test_a_heavy_row_counts_as_one(weight):
    model = fit(X[1:], y[1:], n_estimators=5, min_samples_leaf=20)
    for each in (model, without_rows(model).attach(X[1:], y[1:])):
        each.learn(X[0], y[0], sample_weight=[weight])
        leaves = each.apply(X)
        assert (leaves == leaves[0]).sum(axis=0).min() >= 20
        heaviest = [tree.weighted_n_node_samples[0] for tree in trees_of(each)]
        np.testing.assert_allclose(heaviest, weight + 2000, rtol=0.1)


def test_a_heavy_training_row_counts_as_one():
    """In a large table, the leaf index has room for few draws in an entry."""
    weights = np.ones(2**17)
    weights[0] = 2**17
    table = np.random.default_rng(0).normal(size=(2**17, 1))
    model = MUMIForestClassifier(1, max_depth=1, device="cpu", random_state=0)
    model.fit(table, table[:, 0] > 0, weights).unlearn(table[1], table[1, 0] > 0)
    index = model._model.engine.index
    assert np.count_nonzero(index.entries.entries % 2**18 == 0) == 1
