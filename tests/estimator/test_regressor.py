"""The regressor against scikit-learn's forests, Treelite's predictor and retraining."""

import functools
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import treelite
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import mumi_gpu
from bench.measures import regression_distance
from bench.shadow import shadow_test
from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor, audit
from tests.harness import cuml
from tests.helpers import (
    adopt,
    assert_same_state,
    assert_tidy,
    file_of,
    fit_regressor,
    noisy_targets,
    snapshot,
    without_rows,
)

X_ALL, Y_ALL = noisy_targets(3000)
(X, y), HELD_OUT = (X_ALL[:600], Y_ALL[:600]), (X_ALL[2000:], Y_ALL[2000:])
SCALES = [(1e-9, 0), (1e12, 0), (1, 1e12), (1e-9, 1e-3), (1e100, 0)]


# Without a bootstrap, a weight is the same as repeating the row, which two of the checks ask.
@parametrize_with_checks(
    [MUMIForestRegressor(5, bootstrap=False, device="cpu", method=m) for m in ("auto", "exact")]
)
def test_sklearn_conventions(estimator, check):
    check(estimator)


def _trained(source, weights=None):
    """Return a forest, and a function that predicts as its own library does."""
    if "cuML" in source:
        forest = cuml.RandomForestRegressor(n_estimators=6).fit(X, y, weights)
        model = forest.as_treelite()
        forest = {"cuML": forest, "cuML in Treelite": model}.get(source) or forest.as_sklearn()
        return forest, lambda rows: treelite.gtil.predict(model, rows).ravel()
    kind = ensemble.ExtraTreesRegressor if "extra" in source else ensemble.RandomForestRegressor
    forest = kind(6, min_samples_leaf=2, random_state=0).fit(X, y, weights)
    return treelite.sklearn.import_model(forest) if "Treelite" in source else forest, forest.predict


SOURCES = ["forest", "extra trees", "Treelite", "extra trees in Treelite"]
SOURCES += ["cuML", "cuML in Treelite", "cuML in scikit-learn"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.slow
def test_an_adopted_forest_predicts_as_its_source_and_checks_its_rows(device, source, weighted):
    weights = np.random.default_rng(0).uniform(0.5, 2, 600) if weighted else None
    forest, predict = _trained(source, weights)
    order = np.random.default_rng(0).permutation(600)
    rows = (X[order], y[order]) if not weighted else (X, y)
    model = adopt(forest, *rows, sample_weight=weights, device=device)
    tolerance = 1e-5 if "cuML" in source else 1e-13
    np.testing.assert_allclose(model.predict(HELD_OUT[0]), predict(HELD_OUT[0]), atol=tolerance)
    assert model.bootstrap == ("extra" not in source)
    for wrong in (y[order], y + 0.5, y * 1.5):
        with pytest.raises(ValueError, match="targets would not give"):
            adopt(forest, X, wrong, sample_weight=weights)
    model.unlearn(X[:3], y[:3])
    model.learn(X[:3] + 1, y[:3])
    assert_tidy(model)


def test_shallow_trees_notice_shuffled_targets_and_accept_retained_rows():
    forest = ensemble.RandomForestRegressor(5, max_depth=2, random_state=0).fit(X_ALL, Y_ALL)
    with pytest.raises(ValueError, match="targets would not give"):
        adopt(forest, X_ALL[::-1], Y_ALL)
    with pytest.raises(ValueError, match="targets would not give"):
        adopt(forest).unlearn(X[0], y[0], retained=(X_ALL[1:], Y_ALL[:0:-1]))
    assert adopt(forest).unlearn(X[0], y[0], retained=(X_ALL[1:], Y_ALL[1:])).n_forgotten == 1


@given(st.integers(0, 10**6), st.sampled_from(SCALES), st.sampled_from(["auto", "exact"]))
def test_every_leaf_has_the_mean_of_the_rows_in_it(device, seed, scale, method):
    (rows, targets), rng = noisy_targets(400, seed, missing=0.1), np.random.default_rng(seed)
    targets, weights = targets * scale[0] + scale[1], rng.integers(1, 4, 400) / (1 + 2 * (seed % 2))
    params = {"bootstrap": False, "n_estimators": 2, "max_depth": 1 + seed % 9, "cell_size": 8}
    model = fit_regressor(
        rows[:390], targets[:390], device, sample_weight=weights[:390], method=method, **params
    )
    for row in range(3):
        model.unlearn(rows[row], targets[row])
    model.learn(rows[390:], targets[390:], sample_weight=weights[390:])
    frame = pd.DataFrame({"w": weights, "sum": weights * (targets - scale[1])})[3:]
    sums = [frame.groupby(leaves).transform("sum") for leaves in model.apply(rows[3:]).T]
    expected = np.mean([each["sum"] / each["w"] for each in sums], axis=0)
    errors = model.predict(rows[3:]) - scale[1] - expected
    assert np.abs(errors).max() < 1e-6 * scale[0] + 2e-15 * scale[1]


@pytest.mark.parametrize("limit", [{}, {"min_impurity_decrease": 0.03}])
@pytest.mark.parametrize("weights", [None, np.random.default_rng(0).uniform(0.5, 2, 600)])
def test_regrowing_a_whole_tree_gives_sklearns(device, limit, weights):
    params = {"max_depth": 5, "min_samples_leaf": 9} | limit
    model = fit_regressor(
        X,
        y,
        device,
        sample_weight=weights,
        n_estimators=1,
        bootstrap=False,
        cell_size=10**6,
        **params,
    )
    model.unlearn(X[0], y[0])
    tree = DecisionTreeRegressor(**params).fit(
        X[1:], y[1:], None if weights is None else weights[1:]
    )
    np.testing.assert_allclose(model.predict(X[1:]), tree.predict(X[1:]), atol=1e-6)
    np.testing.assert_allclose(model.feature_importances_, tree.feature_importances_, atol=1e-6)


@functools.cache
def _sklearns_score():
    forests = (ensemble.RandomForestRegressor(40, random_state=seed) for seed in range(4))
    return np.mean([each.fit(X_ALL[50:1000], Y_ALL[50:1000]).score(*HELD_OUT) for each in forests])


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize(("scale", "offset"), SCALES)
def test_the_scale_and_offset_of_the_targets_cost_nothing(method, scale, offset):
    targets, scores = Y_ALL * scale + offset, []
    for seed in range(4):
        model = fit_regressor(
            X_ALL[:1000], targets[:1000], method=method, n_estimators=40, random_state=seed
        )
        model.unlearn(X_ALL[:50], targets[:50])
        scores.append(model.score(HELD_OUT[0], targets[2000:]))
    assert np.mean(scores) > _sklearns_score() - 0.01


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_forgotten_outlier_leaves_nothing_behind(method):
    rows, targets = X_ALL[:2000].copy(), Y_ALL[:2000] * 1e-9
    rows[0, 3], targets[0] = 2.5, 1e12
    model = fit_regressor(rows, targets, method=method, n_estimators=30)
    assert model.predict(rows[:1]) > 1e11
    model.unlearn(rows[0], targets[0])
    fresh = fit_regressor(rows[1:], targets[1:], method=method, n_estimators=30)
    assert np.abs(model.predict(X_ALL)).max() < 2e-8
    held_out = HELD_OUT[0], HELD_OUT[1] * 1e-9
    assert model.score(*held_out) > fresh.score(*held_out) - 0.01
    assert (file_of(model) == file_of(fresh)) == (method == "exact")
    roots = [
        {(t.feature[0], t.threshold[0] > 2) for t in m._model.forest.read_all()}
        for m in (model, fresh)
    ]
    assert (3, True) not in roots[0] - roots[1]


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize("value", [0, 0.1, -1e12])
def test_a_constant_target(device, method, value):
    model = fit_regressor(X, np.full(600, value), device, method=method, n_estimators=4)
    model.learn(X[0], value + 5)
    model.unlearn(X[[0, 0]], [value, value + 5])
    np.testing.assert_array_equal(model.predict(X), value)
    assert {len(tree.left) for tree in model._model.forest.read_all()} == {1}


@pytest.mark.slow
def test_a_stream_of_removals_ends_as_retraining_does():
    found = []
    for seed in range(2):
        rows, targets = noisy_targets(2000, seed)
        model = fit_regressor(rows, targets, n_estimators=50, random_state=seed)
        references = [
            fit_regressor(rows[200:], targets[200:], n_estimators=50, random_state=k + seed)
            for k in (5, 9)
        ]
        assert regression_distance(model, references, rows[:200]) > 3
        for row in range(200):
            model.unlearn(rows[row], targets[row])
        found.append(regression_distance(model, references, rows[:200]))
    assert np.mean(found) < 1.1


@pytest.mark.slow
def test_the_trees_do_not_show_removed_rows():
    def forget(training, rows, seed):
        kept, model = (
            fit_regressor(*training, n_estimators=12, random_state=seed) for _ in range(2)
        )
        model.unlearn(training[0][rows], training[1][rows])
        return {"kept": kept, "removed": model}

    aucs = shadow_test(*noisy_targets(5000), forget, n_models=16, n_candidates=60)
    assert aucs["kept"]["trees"] > 0.8
    assert max(aucs["removed"].values()) < 0.55


def test_the_audit_tells_kept_rows_from_removed_ones():
    model, forgotten = fit_regressor(X, y, n_estimators=30), (X[:150], y[:150])
    retained = {"retained": (X[150:], y[150:]), "progress": False}
    assert audit(model, forgotten, HELD_OUT).verdict == "fail"
    assert audit(model, forgotten, HELD_OUT, **retained).bias > 0.3
    model.unlearn(*forgotten)
    report = audit(model, forgotten, HELD_OUT, **retained)
    assert report.verdict == "pass"
    assert report.held_out_accuracy == pytest.approx(model.score(*HELD_OUT))
    assert "R², held out" in str(report)
    assert report.plot().get_xlabel() == "absolute error"
    plain = make_pipeline(StandardScaler(), ensemble.RandomForestRegressor(20)).fit(X, y * 1e6)
    assert (
        audit(plain, (X[:150], y[:150] * 1e6), (HELD_OUT[0], HELD_OUT[1] * 1e6)).verdict == "fail"
    )


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_exports_files_and_pickles_predict_the_same(tmp_path, method):
    rows, targets = noisy_targets(900, missing=0.1)
    rows, targets = rows.astype(np.float64).round(1), targets + 1e9
    model = fit_regressor(rows, targets, method=method, ids=range(900))
    model.unlearn(ids=[0, 1])
    model.save(tmp_path / "model", with_rows=True)
    loaded, exported = MUMIForestRegressor.load(tmp_path / "model"), model.to_treelite()
    assert_same_state(snapshot(loaded), snapshot(model))
    for predicted in (
        loaded.predict(rows),
        pickle.loads(pickle.dumps(model)).predict(rows),
        model.to_sklearn().predict(rows),
        treelite.gtil.predict(exported, rows).ravel(),
        adopt(exported).predict(rows),
        model.predict(da.from_array(rows, (400, -1))).compute(),
    ):
        np.testing.assert_allclose(predicted, model.predict(rows), rtol=1e-15)
    np.testing.assert_allclose(model.to_sklearn().feature_importances_, model.feature_importances_)
    for each in (
        loaded,
        without_rows(model).attach(
            da.from_array(rows[2:], (400, -1)), targets[2:], ids=range(2, 900)
        ),
    ):
        assert each.unlearn(ids=[2]).n_forgotten == 1
        assert not np.isin(targets[:3], each._model.store.targets).any()
    with pytest.raises(ValueError, match=r"use MUMIForestRegressor\.load"):
        MUMIForestClassifier.load(tmp_path / "model")


def test_adopt_takes_a_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), ensemble.ExtraTreesRegressor(5, random_state=0))
    search = GridSearchCV(pipeline, {"extratreesregressor__max_depth": [2, None]}, cv=2).fit(X, y)
    adopted = mumi_gpu.adopt(search, X, y, ids=range(600))
    np.testing.assert_allclose(adopted.predict(X), search.predict(X), atol=1e-13)
    assert adopted.best_estimator_[-1].unlearn(ids=[0]).n_forgotten == 1


def test_what_has_no_meaning_for_it_is_refused_by_name():
    model = fit_regressor(X, y)
    before = snapshot(model)
    for method in ("local", "global"):
        with pytest.raises(ValueError, match=f"class votes.*got '{method}'"):
            fit_regressor(X, y, method=method)
        with pytest.raises(ValueError, match="class votes"):
            model.set_params(method=method).unlearn(X[0], y[0])
    model.set_params(method="auto")
    for bad, message in [
        (np.r_[y[:-1], np.nan], "NaN"),
        (np.r_[y[:-1], -np.inf], "-inf at position 599"),
        (pd.Series([*y[:-1], None], dtype="Float64"), "NaN"),
        (y.astype(str), "must hold numbers"),
        (np.c_[y, y], "several outputs"),
    ]:
        for call in (MUMIForestRegressor().fit, model.learn, model.unlearn, model.attach):
            with pytest.raises(ValueError, match=message):
                call(X, bad)
    with pytest.raises(ValueError, match="never trained on"):
        model.unlearn(X[0], y[0] + 1e-9)
    assert_same_state(snapshot(model), before)
    with pytest.raises(ValueError, match="'poisson'"):
        fit_regressor(X, y, criterion="poisson")
    boosted = ensemble.GradientBoostingRegressor(n_estimators=2).fit(X, y)
    for forest, message in [
        (ensemble.RandomForestRegressor(2, criterion="absolute_error").fit(X, y), "absolute_error"),
        (ensemble.RandomForestRegressor(2).fit(X, np.c_[y, y]), "2 outputs"),
        (ensemble.RandomForestClassifier(2).fit(X, y > 0), "MUMIForestClassifier.from_forest"),
        (boosted, "Boosted"),
        (treelite.sklearn.import_model(boosted), "Boosted"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            MUMIForestRegressor.from_forest(forest)
