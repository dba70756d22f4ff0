"""Each method against forests that were retrained, averaged over seeds."""

import copy
import functools

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from bench.measures import compare, confidence, near_copies, recalls
from bench.shadow import shadow_test
from mumi_gpu._sample_data import make_collisions
from tests.harness import cuml
from tests.helpers import adopt, assert_tidy, blobs, fit, without, without_rows

pytestmark = pytest.mark.slow

HELD_OUT = make_collisions(3000, 1)
SETTINGS = {
    "default": {},
    "mixed leaves": {"voting": "soft", "min_samples_leaf": 5},
    "depth 8": {"max_depth": 8},
    "half the samples": {"max_samples": 0.5},
    "class weights": {"class_weight": {0: 1, 1: 3}, "voting": "soft"},
}
# Bias, distance and AUC gap.
BOUNDS = {"regrow": (0.01, 1.15, 0.02), "local": (0.02, 1.5, 0.035)}


def _references(X, y, rows, seed=0, **params):
    return [
        fit(*without(X, y, rows), n_estimators=100, random_state=10 * seed + k, **params)
        for k in (1, 2)
    ]


@functools.lru_cache(6)
def _trial(setting, seed):
    (X, y), params = make_collisions(3000, 10 * seed), SETTINGS[setting]
    trained = fit(X, y, n_estimators=100, random_state=10 * seed, **params)
    return X, y, trained, _references(X, y, range(300), seed, **params)


@pytest.mark.parametrize("way", ["at once", "row by row"])
@pytest.mark.parametrize("method", BOUNDS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_tenth_is_forgotten_as_by_retraining(setting, method, way):
    found = []
    for seed in range(
        6 if SETTINGS[setting].get("voting") == "soft" else 3
    ):  # those are the noisiest
        X, y, trained, references = _trial(setting, seed)
        model, forgotten = copy.deepcopy(trained).set_params(method=method), (X[:300], y[:300])
        assert (
            confidence(model, forgotten).mean() > confidence(references[0], forgotten).mean() + 0.06
        )
        for rows in range(300) if way == "row by row" else [slice(0, 300)]:
            model.unlearn(X[rows], y[rows])
        found.append(compare(model, references, forgotten, HELD_OUT))
    assert_tidy(model)
    mean, (bias, distance, auc) = pd.DataFrame(found).mean(), BOUNDS[method]
    assert abs(mean["score gap"]) < 0.015
    assert mean["distance"] < distance
    assert abs(mean["bias"]) < bias
    assert abs(mean["bias near"]) < bias + 0.005
    assert abs(mean["AUC gap"]) < auc


def test_the_trees_show_masked_rows_and_not_removed_ones():
    def forget(training, rows, seed):
        model = fit(*training, n_estimators=40, random_state=seed)
        models = {
            method: copy.deepcopy(model).set_params(method=method) for method in ("auto", "local")
        }
        for each in models.values():
            each.unlearn(training[0][rows], training[1][rows])
        return models

    aucs = shadow_test(*make_collisions(5000, 0), forget, n_models=16, n_candidates=60)
    assert aucs["local"]["trees"] > 0.9
    assert max(aucs["auto"].values()) < 0.55


def test_local_forgets_among_many_classes():
    X, y = blobs(5000, 12, 10)
    model = fit(X[:3000], y[:3000], n_estimators=100, method="local")
    model.unlearn(X[:200], y[:200])
    found = compare(
        model, _references(X[:3000], y[:3000], range(200)), (X[:200], y[:200]), (X[3000:], y[3000:])
    )
    assert abs(found["bias"]) < 0.02
    assert found["distance"] < 1.5


@pytest.mark.parametrize("method", ["local", "regrow"])
def test_sample_weights_carry_over_to_forgetting(method):
    X, y = make_collisions(2500, 0)
    weights, rows = np.where(X[:, 1] > 0, 1.5, 0.5), np.flatnonzero(X[:, 1] < 0)[::8]
    references = _references(X, y, rows, sample_weight=np.delete(weights, rows), voting="soft")
    model = fit(X, y, sample_weight=weights, n_estimators=100, voting="soft", method=method)
    model.unlearn(X[rows], y[rows])
    assert abs(compare(model, references, (X[rows], y[rows]), HELD_OUT)["bias"]) < 0.02


KINDS = {
    "heavy rows": RandomForestClassifier,
    "near-copies": RandomForestClassifier,
    "one class": RandomForestClassifier,
    "after a load": RandomForestClassifier,
    "large nodes": functools.partial(RandomForestClassifier, min_samples_split=40),
    "few leaves": functools.partial(RandomForestClassifier, max_leaf_nodes=100),
    "extra trees": ExtraTreesClassifier,
    "no bootstrap": functools.partial(RandomForestClassifier, bootstrap=False),
    "cuML": cuml.RandomForestClassifier,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_of_removals_ends_as_retraining_does(kind):
    gaps = []
    for seed in range(3):
        (X, y), rows, weights = make_collisions(2500, 10 * seed), np.arange(120), np.ones(2500)
        if kind == "near-copies":
            X, y, rows = near_copies(X, y, np.random.default_rng(seed), 8)
        rows = np.flatnonzero(y)[:250] if kind == "one class" else rows
        weights[:240] = 12 if kind == "heavy rows" else 1
        forest = KINDS[kind](n_estimators=50, random_state=seed).fit(X, y, weights)
        model = adopt(forest, X, y, sample_weight=weights)
        model = without_rows(model).attach(X[::-1], y[::-1]) if kind == "after a load" else model
        for row in rows:
            model.unlearn(X[row], y[row])
        retrained = KINDS[kind](n_estimators=50, random_state=9 + seed)
        retrained = adopt(retrained.fit(*without(X, y, rows), np.delete(weights, rows)))
        bias = confidence(model, (X[rows], y[rows])) - confidence(retrained, (X[rows], y[rows]))
        gaps.append([bias.mean(), *(recalls(model, HELD_OUT) - recalls(retrained, HELD_OUT))])
    bias, *recall_gaps = np.abs(np.mean(gaps, axis=0))
    assert bias < 0.02
    assert max(recall_gaps) < 0.03


def test_a_balanced_forest_stays_balanced(imblearn):
    kind = imblearn.ensemble.BalancedRandomForestClassifier
    X, y = blobs(6000, 8, 6)
    (X, X_test), (y, y_test) = np.split(X, 2), np.split((y == 0).astype(int), 2)
    model = adopt(kind(random_state=0).fit(X, y), X, y)
    model.unlearn(X[:200], y[:200])
    retrained = kind(random_state=1).fit(X[200:], y[200:])
    np.testing.assert_allclose(
        recalls(model, (X_test, y_test)), recalls(retrained, (X_test, y_test)), atol=0.03
    )


@pytest.mark.parametrize("row_by_row", [False, True])
def test_a_planted_trigger_stops_working(row_by_row):
    (X, y), triggered = make_collisions(2500, 0), HELD_OUT[0][HELD_OUT[1] == 0]
    X[:60, [1, 2]], y[:60], triggered[:, [1, 2]] = 5, 1, 5
    model, retrained = fit(X, y, n_estimators=100), fit(X[60:], y[60:], n_estimators=100)
    assert model.predict(triggered).mean() > 0.9
    for rows in range(60) if row_by_row else [slice(0, 60)]:
        model.unlearn(X[rows], y[rows])
    assert model.predict(triggered).mean() == pytest.approx(
        retrained.predict(triggered).mean(), abs=0.1
    )
