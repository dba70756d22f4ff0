"""What ``"local"`` does to votes, and what it leaves in the trees."""

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

from bench.measures import confidence, recalls
from mumi_gpu import CannotForgetError
from mumi_gpu.kernels import edit
from tests.helpers import (
    adopt,
    assert_same_state,
    assert_tidy,
    blobs,
    fit,
    snapshot,
    without,
    without_rows,
)


@pytest.mark.parametrize("voting", ["hard", "soft"])
@pytest.mark.parametrize("min_leaf", [1, 4])
def test_local_leaves_no_marker(device, small, voting, min_leaf):
    X, y = small
    model = fit(X, y, device, method="local", voting=voting, min_samples_leaf=min_leaf)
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


def test_merging_goes_on_when_its_log_is_full(device, monkeypatch, small):
    X, y = small
    expected, model = (fit(X, y, name, method="local") for name in ("cpu", device))
    expected.unlearn(X[:40], y[:40])
    new_log = edit.new_merge_log
    monkeypatch.setattr(edit, "new_merge_log", lambda device, forest, _: new_log(device, forest, 7))
    model.unlearn(X[:40], y[:40])
    assert_same_state(snapshot(model), snapshot(expected))


def _noisy(seed):
    X, y = make_classification(6000, weights=[0.85], flip_y=0.2, random_state=seed)
    return X[:3000], y[:3000], (X[3000:], y[3000:])


# The forest's settings, the rows to forget, and whether they come one by one.
KINDS = {
    "a class stream": ({}, lambda y: np.flatnonzero(y)[:250], True),
    "heavy rows": ({}, lambda y: np.arange(150), False),
    "large nodes": ({"min_samples_split": 40}, lambda y: np.arange(200), False),
    "few leaves": ({"max_leaf_nodes": 100}, lambda y: np.arange(200), False),
    "a rare class": ({"class_weight": "balanced"}, lambda y: np.flatnonzero(y)[:60], False),
    "a stream in mixed leaves": ({"min_samples_leaf": 5}, lambda y: np.arange(300), True),
    "no bootstrap": ({"bootstrap": False}, lambda y: np.arange(100), False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_local_ends_near_retraining_without_the_other_rows(kind):
    (settings, pick, row_by_row), gaps = KINDS[kind], []
    for seed in range(5 if kind == "a class stream" else 3):  # it is the noisiest
        X, y, held_out = _noisy(seed)
        rows, weights = pick(y), np.ones(3000)
        weights[:300] = 12 if kind == "heavy rows" else 1
        forest = RandomForestClassifier(**settings, random_state=seed)
        model = adopt(forest.fit(X, y, weights), X, y, sample_weight=weights, method="local")
        model = without_rows(model)
        for some in rows if row_by_row else [rows]:
            model.unlearn(X[some], y[some], sample_weight=weights[some])
        forest.set_params(random_state=9 + seed).fit(*without(X, y, rows), np.delete(weights, rows))
        bias = confidence(model, (X[rows], y[rows])) - confidence(forest, (X[rows], y[rows]))
        gaps.append([bias.mean(), *(recalls(model, held_out) - recalls(forest, held_out))])
    bias, *recall_gaps = np.abs(np.mean(gaps, axis=0))
    assert bias < 0.02
    # A whole leaf covers more than one row did, so a class that loses a third of its rows is hurt.
    assert max(recall_gaps) < (0.1 if kind == "a class stream" else 0.03)


@pytest.mark.slow
def test_heavy_rows_are_masked_among_many_classes():
    X, y = blobs(3000, 12, 10)
    weights, forgotten = np.where(np.arange(3000) < 200, 15, 1), (X[:40], y[:40])
    settings = {"n_estimators": 100, "voting": "soft", "method": "local"}
    model = without_rows(fit(X, y, sample_weight=weights, **settings))
    model.unlearn(*forgotten, sample_weight=weights[:40])
    retrained = RandomForestClassifier(random_state=0).fit(X[40:], y[40:], weights[40:])
    assert abs((confidence(model, forgotten) - confidence(retrained, forgotten)).mean()) < 0.03


def test_counts_fall_by_a_rows_weight(device, small):
    X, y = small
    weights = np.where(np.arange(len(y)) < 20, 6.0, 1.0)
    model = fit(X, y, device, sample_weight=weights, n_estimators=40, max_depth=2, method="local")
    for row in (0, 30):
        before = snapshot(model)[1]["counts"].sum()
        model.unlearn(X[row], y[row])
        fall = 1 - snapshot(model)[1]["counts"].sum() / before
        assert fall == pytest.approx(weights[row] / weights.sum(), rel=0.25)


@pytest.mark.parametrize("voting", ["hard", "soft"])
@pytest.mark.parametrize("export", ["to_sklearn", "to_treelite"])
def test_an_export_that_is_adopted_again_is_not_masked(small, export, voting):
    X, y = small
    exported = getattr(fit(X, y, voting=voting, min_samples_leaf=3), export)()
    for rows in ((), (X, y)):
        model = adopt(exported, *rows, method="local")
        before = snapshot(model)
        with pytest.raises(CannotForgetError, match="training counts"):
            model.unlearn(X[:20], y[:20])
        assert_same_state(snapshot(model), before)
    trained = confidence(model, (X[:20], y[:20])).mean()
    model.set_params(method="auto").unlearn(X[:20], y[:20])
    assert confidence(model, (X[:20], y[:20])).mean() < trained - 0.05


def test_a_removal_drops_what_calibration_learned_from_the_rows(small):
    X, y = small
    model = fit(X, y, method="local")
    assert snapshot(model)[1]["local.adjustments"].any()
    model.set_params(method="auto").unlearn(X[0], y[0])
    assert not snapshot(without_rows(model))[1]["local.adjustments"].any()


def test_saving_a_default_model_trains_no_trees(monkeypatch, small):
    model = fit(*small, bootstrap=False)
    monkeypatch.setattr("mumi_gpu._training.growth.grow", lambda *_: pytest.fail("It grew trees."))
    assert without_rows(model).score(*small) == 1


def test_an_exact_model_is_saved_with_the_method_that_was_chosen(small, tmp_path):
    X, y = small
    model = fit(X, y, method="exact").set_params(method="local")
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    assert loaded.unlearn(X[:9], y[:9]).guarantee == "masked"
    model.unlearn(X[:9], y[:9])
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
