"""``"local"`` and ``"regrow"`` against forests that scikit-learn retrained."""

import copy
import functools

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from bench.measures import compare, near_copies
from mumi_gpu import CannotForgetError
from mumi_gpu._sample_data import make_collisions
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot, without

HELD_OUT = make_collisions(3000, 1)
SETTINGS = [
    {},
    {"voting": "soft", "min_samples_leaf": 5},
    {"max_depth": 8},
    {"max_samples": 0.5},
    {"class_weight": {0: 1, 1: 3}, "voting": "soft"},
]


def _references(X, y, rows, **params):
    return [
        fit(*without(X, y, rows), n_estimators=100, random_state=seed, **params) for seed in (1, 2)
    ]


@functools.cache
def _trial(setting):
    (X, y), params = make_collisions(3000, 0), SETTINGS[setting]
    return X, y, fit(X, y, n_estimators=100, **params), _references(X, y, range(300), **params)


@pytest.mark.parametrize("way", ["regrow", "local", "row by row"])
@pytest.mark.parametrize("setting", range(len(SETTINGS)), ids=lambda index: str(SETTINGS[index]))
def test_a_tenth_is_forgotten_as_by_retraining(request, setting, way):
    X, y, trained, references = _trial(setting)
    model, forgotten = copy.deepcopy(trained), (X[:300], y[:300])
    assert compare(model, references, forgotten, HELD_OUT)["bias"] > 0.06
    for rows in range(300) if way == "row by row" else [slice(0, 300)]:
        model.unlearn(X[rows], y[rows], retained=(X[300:], y[300:]) if way == "regrow" else None)
    assert_tidy(model)
    found = compare(model, references, forgotten, HELD_OUT)
    assert abs(found["score gap"]) < 0.025
    assert found["distance"] < (1.15 if way == "regrow" else 1.5)
    if way == "row by row" and "min_samples_leaf" in SETTINGS[setting]:
        assert abs(found["bias"]) < 0.03
        reason = "in mixed leaves, later requests give back more than is made up for"
        request.applymarker(pytest.mark.xfail(reason=reason))
    # These hold for one seed; the benchmark averages over several.
    bias, auc = {"regrow": (0.01, 0.02), "local": (0.02, 0.05), "row by row": (0.025, 0.05)}[way]
    assert abs(found["bias"]) < bias
    assert abs(found["bias near"]) < bias + 0.005
    assert abs(found["AUC gap"]) < auc


def test_local_forgets_among_many_classes():
    X, y = blobs(5000, 12, 10)
    model = fit(X[:3000], y[:3000], n_estimators=100)
    model.unlearn(X[:200], y[:200])
    found = compare(
        model, _references(X[:3000], y[:3000], range(200)), (X[:200], y[:200]), (X[3000:], y[3000:])
    )
    assert abs(found["bias"]) < 0.02
    assert found["distance"] < 1.5


def test_sample_weights_carry_over_to_forgetting():
    X, y = make_collisions(2500, 0)
    weights, rows = np.where(X[:, 1] > 0, 1.5, 0.5), np.flatnonzero(X[:, 1] < 0)[::8]
    references = [
        RandomForestClassifier(random_state=seed, n_jobs=-1).fit(
            *without(X, y, rows), np.delete(weights, rows)
        )
        for seed in (1, 2)
    ]
    for retained in (None, without(X, y, rows)):
        model = fit(X, y, n_estimators=100, voting="soft").fit(X, y, weights)
        model.unlearn(X[rows], y[rows], retained=retained)
        assert abs(compare(model, references, (X[rows], y[rows]), HELD_OUT)["bias"]) < 0.02


def test_near_copies_are_refused_alone_and_forgotten_by_regrowing():
    X, y, rows = near_copies(*make_collisions(2500, 0), np.random.default_rng(0))
    model = fit(X, y, n_estimators=100)
    before = snapshot(model)
    hidden = np.append(rows[:10], range(50))
    for request in (rows, rows[:10], hidden):
        with pytest.raises(CannotForgetError, match=r"cover for each other.*retained="):
            model.unlearn(X[request], y[request])
    assert_same_state(snapshot(model), before)
    model.unlearn(X[rows], y[rows], retained=without(X, y, rows))
    found = compare(model, _references(X, y, rows), (X[rows], y[rows]), HELD_OUT)
    assert abs(found["bias"]) < 0.025  # only 20 independent records
    assert fit(X, y, method="local").unlearn(X[rows], y[rows]).n_forgotten == 200


def test_a_planted_trigger_stops_working():
    (X, y), triggered = make_collisions(2500, 0), HELD_OUT[0][HELD_OUT[1] == 0]
    X[:60, [1, 2]], y[:60], triggered[:, [1, 2]] = 5, 1, 5
    model, retrained = fit(X, y, n_estimators=100), fit(X[60:], y[60:], n_estimators=100)
    assert model.predict(triggered).mean() > 0.9
    with pytest.raises(CannotForgetError):
        model.unlearn(X[:60], y[:60])
    model.unlearn(X[:60], y[:60], retained=(X[60:], y[60:]))
    assert model.predict(triggered).mean() == pytest.approx(
        retrained.predict(triggered).mean(), abs=0.1
    )


@pytest.mark.parametrize("kind", [ExtraTreesClassifier, RandomForestClassifier])
def test_forests_without_bootstrap_need_the_retained_rows(kind):
    X, y = make_collisions(2000, 0)
    model = adopt(kind(bootstrap=False, random_state=0, n_jobs=-1).fit(X, y))
    with pytest.raises(CannotForgetError, match=r"without bootstrap.*retained="):
        model.unlearn(X[:150], y[:150])
    model.unlearn(X[:150], y[:150], retained=(X[150:], y[150:]))
    references = [
        kind(bootstrap=False, random_state=s, n_jobs=-1).fit(X[150:], y[150:]) for s in (1, 2)
    ]
    found = compare(model, references, (X[:150], y[:150]), HELD_OUT)
    assert abs(found["bias"]) < 0.012
    assert found["distance"] < 1.2


@pytest.mark.parametrize("share", [0.002, 0.02, 0.1, 0.5])
def test_random_requests_with_natural_duplicates_are_not_refused(share):
    rng = np.random.default_rng(0)
    X = rng.geometric(0.6, size=(2000, 5)).astype(float)
    y = (X[:, 0] + rng.normal(size=2000) > 2.5).astype(int)
    assert len(np.unique(X, axis=0)) < 700
    forest = RandomForestClassifier(30, random_state=0).fit(X, y)
    for _ in range(25):
        rows = rng.choice(2000, int(share * 2000), replace=False)
        assert adopt(forest, X, y).unlearn(X[rows], y[rows]).n_forgotten == len(rows)


def test_a_whole_class_can_be_forgotten(device):
    X, y = blobs(240, 6, 3)
    model, gone = fit(X, y, device, cell_size=20), y == 2
    with pytest.raises(CannotForgetError, match="most or all of class"):
        model.unlearn(X[gone], y[gone])
    model.unlearn(X[gone], y[gone], retained=(X[~gone], y[~gone]))
    assert model.classes_.tolist() == [0, 1, 2]
    assert not model.set_params(voting="soft").predict_proba(X)[:, 2].any()


def test_the_cell_size_runs_from_a_few_leaves_to_retraining(small, probe):
    X, y = small
    changed = []
    for cell_size in (8, 64, 10**6):
        model = fit(X, y, cell_size=cell_size, voting="soft", bootstrap=False)
        before = model.predict_proba(probe)
        assert model.unlearn(X[0], y[0], retained=(X[1:], y[1:])).subtrees_regrown == 12
        changed.append(np.abs(model.predict_proba(probe) - before).mean())
        assert all(tree.counts.sum() == 299 for tree in model._model.forest.read_all())
    assert changed == sorted(changed)
    # At full size, nothing of the old trees is left: another forest regrows to the same one.
    other = adopt(
        RandomForestClassifier(12, bootstrap=False, random_state=9).fit(X, y), X, y, cell_size=10**6
    )
    other.unlearn(X[0], y[0], retained=(X[1:], y[1:]))
    np.testing.assert_array_equal(other.predict_proba(probe), model.predict_proba(probe))


def test_rows_that_lie_together_get_larger_cells(small, probe):
    # Ten copies need three times the cell size, which here is the whole tree.
    X, y = np.r_[small[0][:1].repeat(9, axis=0), small[0]], np.r_[small[1][:1].repeat(9), small[1]]
    models = [fit(X, y, cell_size=size, voting="soft") for size in (100, 10**6)]
    for model in models:
        model.unlearn(X[:10], y[:10], retained=(X[10:], y[10:]))
    np.testing.assert_array_equal(*(model.predict_proba(probe) for model in models))


@pytest.mark.parametrize("voting", ["hard", "soft"])
@pytest.mark.parametrize("min_leaf", [1, 4])
def test_local_leaves_no_marker(device, small, voting, min_leaf):
    X, y = small
    model = fit(X, y, device, voting=voting, min_samples_leaf=min_leaf)
    before = snapshot(model)[1]
    for rows in (slice(0, 25), slice(25, 26), slice(26, 40)):
        model.unlearn(X[rows], y[rows])
    after = snapshot(model)[1]
    assert set(after["threshold"]) <= set(before["threshold"])
    np.testing.assert_array_equal(after["counts"], after["counts"].round())
    assert after["counts"].sum(axis=1).min() >= min_leaf
    assert after["counts"].sum() < before["counts"].sum()
    if min_leaf == 1:
        assert (np.count_nonzero(after["counts"], axis=1) == 1).all()
    for tree in model._model.forest.read_all():
        # No trainer would split a node that holds one class.
        assert (np.count_nonzero(tree.subtree_counts()[tree.left > 0], axis=1) > 1).all()
    assert_tidy(model)


def test_regrowing_respects_the_forests_limits(small):
    X, y = small
    model = fit(X, y, max_depth=4, min_samples_leaf=6, cell_size=40)
    model.unlearn(X[:9], y[:9], retained=(X[9:], y[9:]))
    for tree in model.to_sklearn().estimators_:
        assert tree.get_depth() <= 4
        assert tree.tree_.weighted_n_node_samples.min() >= 6
    model = fit(X, y, max_leaf_nodes=10, cell_size=300)
    model.unlearn(X[:9], y[:9], retained=(X[9:], y[9:]))
    assert 6 < np.mean([tree.get_n_leaves() for tree in model.to_sklearn().estimators_]) < 16


def test_links_widen_when_a_tree_outgrows_them(device):
    # With this many features a 32-bit link spans only 2,048 nodes.
    from scipy import sparse

    X, y = blobs(60, 3, 2)
    X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((60, 2**18 + 1))], format="csr")
    forest = RandomForestClassifier(2, max_features=None, random_state=0).fit(X, y)
    model = adopt(forest, device=device)
    narrow = model._model.forest
    wide = narrow._relocated(np.array([4096, 64]))
    assert (narrow.nodes.itemsize, wide.nodes.itemsize) == (4, 8)
    model._model = model._model._replace(forest=wide)
    np.testing.assert_array_equal(model.predict_proba(X[:3]), forest.predict_proba(X[:3]))
    model.set_params(method="local").unlearn(X[:2], y[:2])
    assert_tidy(model)
