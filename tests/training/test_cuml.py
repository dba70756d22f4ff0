"""The cuML trainer and adapter: on cuML's conventions, and on the real package if installed."""

import contextlib
import sys
from types import SimpleNamespace

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import treelite
from sklearn.ensemble import RandomForestClassifier

from bench.measures import confidence
from mumi_gpu import MUMIForestClassifier, audit
from mumi_gpu._sample_data import make_collisions
from mumi_gpu._training import trainers
from tests.conftest import HAS_GPU
from tests.harness import cuml as cuml_like
from tests.helpers import (
    adopt,
    assert_tidy,
    blobs,
    fit,
    without,
    without_rows,
)


@pytest.fixture
def stand_in_cuml(emulated, monkeypatch):
    monkeypatch.setattr(trainers, "has_cuml", lambda: True)
    monkeypatch.setattr(sys, "meta_path", [cuml_like.Importer(), *sys.meta_path])
    names = "cuml", "cuml.ensemble", "cuml.dask", "cuml.dask.ensemble"
    real = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    yield emulated
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(real)


@pytest.fixture
def cuml():
    return pytest.importorskip("cuml", reason="cuML is not installed")


def _translate(shape=(1000, 22), random_state=None, **params):
    settings = MUMIForestClassifier(**params)._forest_settings()
    rate = trainers.draw_rate(settings, np.zeros(shape[0], int), None)
    return trainers.cuml_settings(settings, shape, rate, random_state)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_on_thresholds_route_as_in_treelite(device, dtype):
    X, y = blobs(300, 6, 3)
    X = X.astype(dtype) / dtype(3)
    forest = cuml_like.RandomForestClassifier(n_estimators=8, max_depth=6).fit(
        X, np.array(["a", "b", "c"])[y]
    )
    model = adopt(forest, device=device)
    for rows in (X, np.nextafter(X, dtype(9)), np.nextafter(X, dtype(-9))):
        np.testing.assert_array_equal(
            model.apply(rows), treelite.gtil.predict_leaf(forest.model, rows)
        )
    np.testing.assert_allclose(
        model.predict_proba(X), treelite.gtil.predict(forest.model, X)[:, 0], atol=1e-6
    )
    assert (model.trainer_, model.classes_.tolist(), model.max_depth) == (
        "cuml",
        ["a", "b", "c"],
        6,
    )
    for tree in model._model.forest.read_all():
        assert tree.counts.sum() == 300
        np.testing.assert_array_equal(tree.counts, tree.counts.round())
    model.unlearn(X[:2], model.classes_[y[:2]], retained=(X[2:], model.classes_[y[2:]]))
    assert model.n_forgotten_ == 2


def test_the_padding_of_a_one_class_forest_is_dropped(small):
    X, y = small[0], np.full(300, 7)
    forest = cuml_like.RandomForestClassifier(n_estimators=3).fit(X, y)
    for model in (adopt(forest), adopt(forest.model, X, y)):
        assert model.predict_proba(X[:1]).tolist() == [[1.0]]
        assert model.predict(X[:1]).tolist() == [7]


@pytest.mark.parametrize(("max_samples", "bare"), [(1.0, False), (1.0, True), (0.5, False)])
def test_local_forgets_in_a_cuml_forest(max_samples, bare):
    (X, y), held_out = make_collisions(2000, 0), make_collisions(2000, 1)
    forest = cuml_like.RandomForestClassifier(n_estimators=50, max_samples=max_samples).fit(X, y)
    model, rows = adopt(forest.model if bare else forest, method="local"), (X[:200], y[:200])
    assert audit(model, rows, held_out, progress=False).measures["membership AUC"].fails
    model.unlearn(*rows)
    auc = audit(model, rows, held_out, progress=False).measures["membership AUC"]
    assert not auc.fails
    assert auc.margin < 0.1


def test_a_bare_model_learns_its_sampling_from_its_rows(small):
    X, y = small
    sparse_draws = cuml_like.RandomForestClassifier(max_samples=0.2).fit(X, y).model
    assert adopt(sparse_draws, X, y).max_samples == pytest.approx(0.2)
    model = adopt(sparse_draws)
    model.unlearn(X[:30], y[:30], retained=(X[30:], y[30:]))
    assert np.mean([tree.counts.sum() for tree in model._model.forest.read_all()]) == pytest.approx(
        0.2 * 270, rel=0.05
    )


@pytest.mark.parametrize("from_cuml", [True, False])
def test_a_forest_converted_to_sklearn_has_its_draws_in_the_other_array(small, probe, from_cuml):
    X, y = small
    if from_cuml:
        forest = (
            cuml_like.RandomForestClassifier(n_estimators=9, max_depth=5).fit(X, y).as_sklearn()
        )
    else:
        forest = RandomForestClassifier(9, max_depth=5, random_state=0).fit(X, y)
        for member in forest.estimators_:
            member.tree_.n_node_samples[:] = member.tree_.weighted_n_node_samples
            member.tree_.weighted_n_node_samples[:] = np.nan
    for model in (adopt(forest, method="local"), adopt(forest, X, y)):
        np.testing.assert_allclose(
            model.predict_proba(probe), forest.predict_proba(probe), atol=1e-6
        )
        assert [tree.counts.sum() for tree in model._model.forest.read_all()] == [300] * 9
        model.unlearn(X[:40], y[:40])
        assert (
            confidence(model, (X[:40], y[:40])).mean()
            < confidence(forest, (X[:40], y[:40])).mean() - 0.05
        )
    on_rows = [np.isin(t.threshold[t.left > 0], X).mean() for t in model._model.forest.read_all()]
    assert np.mean(on_rows) == (1 if from_cuml else pytest.approx(0, abs=0.05))


def test_a_forest_with_sample_weight_is_not_read_as_unweighted():
    X, y = make_collisions(2000, 0)
    weights = np.where((X[:, 1] > 0) & (y == 1), 20.0, 1.0)
    forest = cuml_like.RandomForestClassifier(n_estimators=20, max_depth=6).fit(X, y, weights)
    for refused in (
        lambda: adopt(forest, X, y),
        lambda: adopt(forest).unlearn(X[0], y[0], retained=(X[1:], y[1:])),
    ):
        with pytest.raises(ValueError, match="trained with sample_weight"):
            refused()
    region = make_collisions(2000, 1)[0]
    region = region[region[:, 1] > 0]
    for model in (
        adopt(forest, X, y, sample_weight=weights),
        adopt(forest).attach(X, y, sample_weight=weights),
    ):
        model.unlearn(X[:300], y[:300])
        assert model.predict(region).mean() > 0.9
    by_class = cuml_like.RandomForestClassifier(n_estimators=20).fit(X, y, 1 + 3.0 * y)
    rates = adopt(by_class, X, y)._model.tree_params.sampling.rates
    assert rates[1] / rates[0] == pytest.approx(4, rel=0.05)
    no_bootstrap = cuml_like.RandomForestClassifier(n_estimators=2, max_depth=3, bootstrap=False)
    with pytest.raises(ValueError, match="weights and bootstrap=False"):
        adopt(no_bootstrap.fit(X, y, weights))


def _splits(model):
    return {
        (int(feature), float(value))
        for tree in model._model.forest.read_all()
        for feature, value in zip(
            tree.feature[tree.left > 0], tree.threshold[tree.left > 0], strict=True
        )
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("held", [True, False])
def test_new_splits_lie_on_the_grid_and_keep_no_forgotten_value(device, dtype, held):
    X, y = blobs(700, 4, 2)
    X = X.astype(dtype) / dtype(3)
    forest = cuml_like.RandomForestClassifier(n_estimators=10, n_bins=32).fit(X, y)
    grid = {(feature, float(value)) for feature, edges in enumerate(forest.grid) for value in edges}
    model = adopt(forest, X, y, device=device, cell_size=20)
    model, before = model if held else without_rows(model), _splits(model)
    on_grid = np.isin(X[:, 0], forest.grid[0]) | np.isin(X[:, 3], forest.grid[3])
    plain, marked = np.flatnonzero(~on_grid)[:4], np.flatnonzero(on_grid)[:4]
    model.unlearn(X[plain], y[plain], retained=None if held else without(X, y, plain))
    assert _splits(model) <= grid
    for n_gone, row in enumerate(marked, 1):
        remaining = without(X, y, np.append(plain, marked[:n_gone]))
        model.unlearn(X[row], y[row], retained=None if held else remaining)
        assert all(value in remaining[0][:, feature] for feature, value in _splits(model))
        assert_tidy(model)
    assert before & {(feature, float(X[row, feature])) for row in marked for feature in (0, 3)}
    assert max(sum(f == feature for f, _ in _splits(model)) for feature in range(4)) <= 32


def test_a_new_split_takes_the_middle_of_the_edges_that_fit():
    X, y = np.arange(40.0)[:, None], (np.arange(40) >= 20).astype(int)
    forest = cuml_like.RandomForestClassifier(n_estimators=200, max_samples=0.2, n_bins=40).fit(
        X, y
    )
    model = adopt(forest, X, y)
    model.unlearn(X[0], y[0])
    ours, theirs = (
        [t.threshold[0] for t in each._model.forest.read_all() if len(t.left) > 1]
        for each in (model, adopt(forest))
    )
    assert np.mean(ours) == pytest.approx(np.mean(theirs), abs=0.7)


@pytest.mark.parametrize("weights", [None, np.arange(300) % 4 + 1.0])
def test_a_fraction_of_samples_means_what_it_does_in_the_installed_sklearn(
    stand_in_cuml, small, weights
):
    models = [
        fit(*small, name, sample_weight=weights, n_estimators=2, max_samples=0.251)
        for name in ("cpu", "gpu")
    ]
    assert [model.trainer_ for model in models] == ["sklearn", "cuml"]
    theirs = RandomForestClassifier(1, max_samples=0.251).fit(*small, weights)
    assert models[1]._model.forest.read(0)[0].counts.sum() == len(theirs.estimators_samples_[0])


def test_fit_uses_cuml_unless_it_cannot_follow(stand_in_cuml, small):
    X, y = small
    with_nan = np.where(X > 3, np.nan, X)
    allocator = stand_in_cuml.cuda.get_allocator()
    model = fit(X, y, "gpu", min_samples_leaf=5)
    assert stand_in_cuml.cuda.get_allocator() == allocator
    assert (model.trainer_, model.device_, model._model.tree_params.rule.min_leaf) == (
        "cuml",
        "gpu",
        5,
    )
    assert model.score(X, y) > 0.7
    for fallback in (
        fit(with_nan, y, "gpu"),
        fit(X, y, "gpu", max_leaf_nodes=9),
        fit(X, y, "gpu", splitter="random"),
    ):
        assert (fallback.trainer_, fallback.device_) == ("sklearn", "gpu")
    assert fit(X, y, "cpu").trainer_ == "sklearn"


def test_settings_avoid_cumls_traps():
    for n_tried in range(1, 23):
        ratio = np.float32(_translate(max_features=n_tried)["max_features"])
        assert int(ratio * np.float32(22)) == n_tried
    params = _translate(
        max_depth=np.int64(5), min_samples_leaf=np.int64(5), max_samples=250, criterion="log_loss"
    )
    assert [type(params[name]) for name in ("max_depth", "min_samples_leaf")] == [int, int]
    assert (params["max_samples"], params["split_criterion"]) == (0.25, "entropy")
    assert _translate(min_samples_leaf=5)["min_samples_leaf"] == 8  # five distinct rows, in draws
    assert _translate(min_samples_leaf=5, bootstrap=False)["min_samples_leaf"] == 5
    assert _translate()["random_state"] != _translate()["random_state"]
    assert _translate(random_state=3) == _translate(random_state=3)
    assert _translate(shape=(40, 3))["n_bins"] == 40


@pytest.mark.parametrize("kind", ["columns apart", "pandas", "NumPy labels", "text labels"])
def test_dask_fit_gives_cuml_only_what_it_takes(stand_in_cuml, small, kind):
    X, y = small[0], np.array(["a", "b"])[small[1]] if kind == "text labels" else small[1]
    rows, labels = da.from_array(X, ((100, 0, 200), -1)), da.from_array(y, 70)
    if kind == "columns apart":
        rows = rows.rechunk((70, 9))
    elif kind == "pandas":
        rows, labels = (
            dd.from_pandas(part, npartitions=3) for part in (pd.DataFrame(X), pd.Series(y))
        )
    elif kind == "NumPy labels":
        labels = y
    with dask.config.set(scheduler="synchronous"):
        models = [
            fit(*each, "gpu", n_estimators=3, cell_size=20) for each in ((rows, labels), (X, y))
        ]
        for model in models:
            assert (model.trainer_, model.unlearn(X[:3], y[:3]).n_forgotten) == ("cuml", 3)
        np.testing.assert_array_equal(*(model.predict(X) for model in models))
        with pytest.raises(ValueError, match="cannot train with class_weight"):
            fit(rows, labels, "gpu", class_weight="balanced")


def test_real_cuml_takes_our_settings_and_is_adopted(cuml, small):
    X, y = small
    params = _translate(
        X.shape, 0, n_estimators=5, max_depth=6, min_samples_leaf=5, max_samples=0.8
    )
    real = cuml.ensemble.RandomForestClassifier(**params)
    assert real.get_params().items() >= params.items()
    assert cuml.ensemble.RandomForestClassifier().get_params().items() >= cuml_like.DEFAULTS.items()
    with pytest.raises(ValueError, match="not fitted"):
        adopt(real)
    # Training needs a GPU, so the estimator gets the state that training would leave.
    trees = cuml_like.RandomForestClassifier(**params).fit(X, y).model
    vars(real).update(
        _treelite_model_bytes=trees.serialize_bytes(), classes_=np.array([3, 8]), n_features_in_=28
    )
    model = adopt(real, X, 3 + 5 * y)
    np.testing.assert_allclose(
        model.predict_proba(X), treelite.gtil.predict(trees, X)[:, 0], atol=1e-6
    )
    assert (model.min_samples_leaf, model.max_samples) == (5, 0.8)
    assert model.unlearn(X[:5], 3 + 5 * y[:5]).n_forgotten == 5


def test_real_cuml_regressor_is_refused(cuml, small):
    from sklearn.ensemble import RandomForestRegressor

    real = cuml.ensemble.RandomForestRegressor()
    trees = treelite.sklearn.import_model(RandomForestRegressor(2).fit(*small))
    vars(real).update(_treelite_model_bytes=trees.serialize_bytes(), n_features_in_=28)
    with pytest.raises(ValueError, match="regression"):
        adopt(real)


@pytest.mark.skipif(not HAS_GPU, reason="cuML trains only on a GPU")
def test_real_cuml_trains_and_forgets(cuml):
    (X, y), held_out = make_collisions(5000, 0), make_collisions(3000, 1)
    forest = cuml.ensemble.RandomForestClassifier(n_estimators=20).fit(X, y)
    np.testing.assert_allclose(
        adopt(forest, device="gpu").predict_proba(X), forest.predict_proba(X), atol=1e-5
    )
    model = fit(X, y, "gpu", n_estimators=100)
    model.unlearn(X[:300], y[:300])
    assert model.trainer_ == "cuml"
    assert audit(model, (X[:300], y[:300]), held_out).passed


def test_real_cuml_as_sklearn_is_adopted(cuml, monkeypatch, small):
    X, y = small
    trees = cuml_like.RandomForestClassifier(n_estimators=5, max_depth=6).fit(X, y).model
    real = cuml.ensemble.RandomForestClassifier(n_estimators=5, max_depth=6)
    vars(real).update(
        _treelite_model_bytes=trees.serialize_bytes(), classes_=np.arange(2), n_classes_=2
    )
    vars(real).update(n_features_in_=28, n_outputs_=1, _n_samples=300, _n_samples_bootstrap=300)
    if not HAS_GPU:  # the conversion enters a CUDA stream, and needs nothing else of a GPU
        monkeypatch.setattr(
            "cuml.internals.outputs.Stream", SimpleNamespace(ptds=contextlib.nullcontext())
        )
    converted = real.as_sklearn()
    assert np.isnan(converted.estimators_[0].tree_.weighted_n_node_samples).all()
    model = adopt(converted, X, y)
    np.testing.assert_allclose(model.predict_proba(X), converted.predict_proba(X), atol=1e-6)
    model.unlearn(X[:5], y[:5])
    assert all(value in X[5:, feature] for feature, value in _splits(model))
