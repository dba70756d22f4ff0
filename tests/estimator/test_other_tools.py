"""What tools around scikit-learn expect of a forest."""

import copy
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mumi_gpu
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._training import growth
from tests.helpers import adopt, assert_same_state, blobs, fit, snapshot, without_rows

X, y = blobs(400, 4, 3)
FRAME = pd.DataFrame(X).add_prefix("x")


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_skops_stores_a_model_without_its_rows(method):
    labels = np.array(["a", "b", "c"])[y]
    labels[0] = "z"
    forest = MUMIForestClassifier(4, method=method, class_weight={"a": 2, "z": 3})
    whole = make_pipeline(StandardScaler(), forest).fit(FRAME, labels)
    trusted = ["mumi_gpu._estimator.classifier.MUMIForestClassifier"]
    assert skops.io.get_untrusted_types(data=skops.io.dumps(whole)) == trusted
    mumi_gpu.unlearn(whole, FRAME[:1], labels[:1])
    data = skops.io.dumps(whole)
    loaded = skops.io.loads(data, trusted=trusted)
    assert not loaded[-1].holds_rows_
    assert_same_state(snapshot(loaded[-1]), snapshot(without_rows(forest)))
    np.testing.assert_array_equal(loaded.predict_proba(FRAME), whole.predict_proba(FRAME))
    assert not mumi_gpu.sync(loaded, FRAME[1:], labels[1:]).rebuilt


def test_gaps_and_decimals_predict_as_in_the_original_forest():
    forest = RandomForestClassifier(8, random_state=0).fit(FRAME, y)
    model = adopt(forest)
    decimals = FRAME[:9].round(3).map(lambda value: Decimal(f"{value:.3f}"))
    with_gap = decimals.copy()
    with_gap.iloc[0, 0] = None
    for table in (pd.DataFrame([{"x0": None, "x1": 1, "x2": True, "x3": 0.5}]), decimals, with_gap):
        np.testing.assert_array_equal(model.predict_proba(table), forest.predict_proba(table))
    in_arrow = with_gap.astype(pd.ArrowDtype(pa.decimal128(9, 3)))
    np.testing.assert_array_equal(model.predict_proba(in_arrow), forest.predict_proba(with_gap))
    with pytest.raises(ValueError, match=r"do not hold numbers: \['x1'\]"):
        model.predict(with_gap.assign(x1=[None, "high", *range(7)]))


@pytest.mark.parametrize(
    "forest",
    [
        RandomForestClassifier(30, oob_score=True, random_state=0),
        RandomForestClassifier(30, oob_score=balanced_accuracy_score, max_depth=3, random_state=0),
        RandomForestRegressor(30, oob_score=True, random_state=0),
    ],
)
def test_the_out_of_bag_score_is_scikit_learns(forest):
    model = adopt(forest.fit(X, y), X, y)
    assert model.oob_score_ == pytest.approx(forest.oob_score_)
    for blind in (adopt(forest), adopt(forest, X[::-1], y[::-1]), without_rows(model)):
        with pytest.raises(AttributeError, match="oob_score_ needs"):
            _ = blind.oob_score_


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_the_out_of_bag_score_follows_the_rows(device, method):
    labels = np.where(np.arange(400) < 130, np.random.default_rng(0).integers(0, 3, 400), y)
    settings = {"n_estimators": 30, "max_depth": 4, "oob_score": True, "method": method}
    model = fit(X, labels, device, **settings)
    before = model.oob_score_
    model.unlearn(X[:130], labels[:130])
    retrained = fit(X[130:], y[130:], **settings)
    assert before < model.oob_score_ - 0.05
    assert model.oob_score_ == pytest.approx(retrained.oob_score_, abs=0.04 * (method == "auto"))
    assert not hasattr(model.set_params(oob_score=False), "oob_score_")


def test_log_probabilities():
    forest = RandomForestClassifier(5, max_depth=2, random_state=0).fit(X, y)
    np.testing.assert_allclose(adopt(forest).predict_log_proba(X), forest.predict_log_proba(X))


def test_leaves_that_hold_counts_as_in_scikit_learn_1_3():
    forest = RandomForestClassifier(6, max_depth=6, random_state=0).fit(X, y)
    old = copy.deepcopy(forest)
    del old._n_samples, old._n_samples_bootstrap, old.monotonic_cst
    vars(old).pop("_sample_weight", None)
    for member in old.estimators_:
        member.tree_.value[:] *= member.tree_.weighted_n_node_samples[:, None, None]
    for model in (adopt(old), adopt(old, X, y)):
        np.testing.assert_allclose(model.predict_proba(X), forest.predict_proba(X), atol=1e-7)
        assert model._model.forest.read(0)[0].counts.sum() == 400
    assert model.unlearn(X[0], y[0]).n_forgotten == 1


def test_a_lazy_frame_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"collect\(\)"):
        fit(pl.DataFrame(X).lazy(), y)
    whole = make_pipeline(StandardScaler(), fit(X, y)).fit(X, y)
    for call in (mumi_gpu.adopt, mumi_gpu.sync, mumi_gpu.learn, mumi_gpu.unlearn):
        with pytest.raises(TypeError, match=r"collect\(\)"):
            call(whole, pl.DataFrame(X).lazy(), y)


def test_a_receipt_shows_as_its_sentence():
    assert repr(fit(X, y).unlearn(X[0], y[0])).startswith("Forgot 1 row by 'regrow' in")


def test_the_progress_of_an_exact_fit_counts_trees(capsys, monkeypatch):
    monkeypatch.setattr(growth, "samples_per_batch", lambda *_: 2000)
    fit(X, y, n_estimators=40, method="exact", verbose=True)
    progress = capsys.readouterr().err
    assert "/40" in progress
    assert "subtrees" not in progress
