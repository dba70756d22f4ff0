"""The cuML trainer and adapter: on cuML's conventions, and on the real package if installed."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import treelite

from mumi_gpu import CannotForgetError, MUMIForestClassifier, audit
from mumi_gpu._sample_data import make_collisions
from mumi_gpu._training import trainers as _train
from tests import cuml_like
from tests.conftest import HAS_GPU
from tests.helpers import adopt, blobs, fit


@pytest.fixture
def stand_in_cuml(cupy, monkeypatch):
    monkeypatch.setattr(_train, "has_cuml", lambda: True)
    monkeypatch.setitem(sys.modules, "cuml.ensemble", cuml_like)


@pytest.fixture
def cuml():
    return pytest.importorskip("cuml", reason="cuML is not installed")


def _translate(shape=(1000, 22), random_state=None, **params):
    return _train.cuml_settings(
        MUMIForestClassifier(**params)._forest_settings(), shape, random_state
    )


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
    model, rows = adopt(forest.model if bare else forest), (X[:200], y[:200])
    assert not audit(model, rows, held_out).passed
    model.unlearn(*rows)
    assert audit(model, rows, held_out).passed


def test_a_bare_model_is_refused_when_its_sampling_was_guessed_wrong(small):
    X, y = small
    sparse_draws = cuml_like.RandomForestClassifier(max_samples=0.2).fit(X, y).model
    with pytest.raises(CannotForgetError, match="max_samples"):
        adopt(sparse_draws).unlearn(X[:30], y[:30])
    assert adopt(sparse_draws, X, y).max_samples == pytest.approx(0.2)
    no_bootstrap = cuml_like.RandomForestClassifier(n_estimators=5, bootstrap=False).fit(X, y).model
    with pytest.raises(CannotForgetError, match="without bootstrap"):
        adopt(no_bootstrap).unlearn(X[0], y[0])


def test_fit_uses_cuml_unless_it_cannot_follow(stand_in_cuml, small):
    X, y = small
    with_nan = np.where(X > 3, np.nan, X)
    model = fit(X, y, "gpu", min_samples_leaf=5)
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


def test_dask_fit_goes_through_the_multi_gpu_forest(stand_in_cuml, monkeypatch, small):
    import dask.array as da

    class Distributed(SimpleNamespace):
        def fit(self, X, y):
            self.combined = cuml_like.RandomForestClassifier(**vars(self)).fit(
                X.compute(), y.compute()
            )
            return self

        def get_combined_model(self):
            return self.combined

    monkeypatch.setitem(
        sys.modules, "cuml.dask.ensemble", SimpleNamespace(RandomForestClassifier=Distributed)
    )
    X, y = small
    model = fit(da.from_array(X, 70), da.from_array(y, 70), "gpu")
    np.testing.assert_array_equal(model.predict_proba(X), fit(X, y, "gpu").predict_proba(X))
    assert model.unlearn(X[:3], y[:3]).n_forgotten == 3
    with pytest.raises(ValueError, match="never trained on"):
        model.unlearn(X[5] + 1, y[5])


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
