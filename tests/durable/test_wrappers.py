"""Whole estimators in a durable file."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import mumi_gpu
from mumi_gpu import DurableModel, MUMIForestClassifier
from tests.durable.helpers import assert_in_step
from tests.estimator.whole_estimators import RAW, VALUES, WRAPPERS, Y, _adopted, _pipeline, _table

CASES = [
    "pipeline",
    *(
        pytest.param(case, marks=pytest.mark.slow)
        for case in ("calibrated", "tuned search", "fixed frozen", "exact")
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_the_steps_change_with_the_forests(tmp_path, case):
    path = tmp_path / "model.db"
    whole = _adopted(WRAPPERS[case]())
    first = DurableModel.create(path, whole)
    second = DurableModel.open(path)
    second.unlearn(ids=[])
    assert b"atlantis" in path.read_bytes()
    ours = first.unlearn(ids=["c-3"])
    theirs = mumi_gpu.unlearn(whole, ids=["c-3"])
    assert (ours.fingerprint_after, ours.unchanged_steps) == (
        theirs.fingerprint_after,
        theirs.unchanged_steps,
    )
    assert b"atlantis" not in path.read_bytes()
    np.testing.assert_array_equal(second.predict_proba(RAW), whole.predict_proba(RAW))
    np.testing.assert_array_equal(second.predict(RAW), whole.predict(RAW))

    second.learn(**_table(slice(400, 402)))
    assert_in_step(first, second)
    if "frozen" not in case:
        table = _table(slice(8, 420))
        table["X"] = table["X"].assign(kind=list("pq") * 206)
        assert first.sync(**table, refit=True).rebuilt
        second.unlearn(ids=["c-9"])
        assert_in_step(first, second)
        expected = first.snapshot().predict_proba(table["X"])
        np.testing.assert_array_equal(first.predict_proba(table["X"]), expected)
    second.verify()


def test_targets_are_transformed(tmp_path):
    prices = np.exp(VALUES[:, 0])
    trained = TransformedTargetRegressor(
        _pipeline(RandomForestRegressor(3)), func=np.log, inverse_func=np.exp
    )
    whole = mumi_gpu.adopt(trained.fit(RAW, prices), RAW, prices)
    live = DurableModel.create(tmp_path / "model.db", whole)
    live.unlearn(RAW[:1], prices[:1])
    mumi_gpu.unlearn(whole, RAW[:1], prices[:1])
    np.testing.assert_array_equal(live.predict(RAW), whole.predict(RAW))


def test_column_indexes_and_distributions_are_stored(tmp_path):
    columns = make_column_transformer((StandardScaler(), RAW.select_dtypes("number").columns))
    choices = {
        "randomforestclassifier__max_depth": stats.randint(2, 6),
        "randomforestclassifier__n_estimators": range(2, 4),
    }
    search = RandomizedSearchCV(
        make_pipeline(columns, RandomForestClassifier(random_state=0)),
        choices,
        n_iter=2,
        cv=2,
        random_state=0,
    )
    live = DurableModel.create(tmp_path / "model.db", mumi_gpu.adopt(search.fit(RAW, Y), RAW, Y))
    np.testing.assert_allclose(live.predict_proba(RAW), search.predict_proba(RAW))
    live.sync(RAW[9:], Y[9:], refit=True)
    search.fit(RAW[9:], Y[9:])
    np.testing.assert_allclose(live.predict_proba(RAW), search.predict_proba(RAW))


@pytest.mark.parametrize("trusted", [(), ["pandas.Timestamp"]])
def test_steps_that_could_not_be_read_again_are_not_committed(tmp_path, trusted):
    path = tmp_path / "model.db"
    live = DurableModel.create(path, _adopted(_pipeline()), trusted=trusted)
    before = live.predict_proba(RAW)
    table = _table(slice(400))
    table["X"] = table["X"].assign(kind=pd.Timestamp("2020-01-01", tz="UTC"))
    with pytest.raises(ValueError, match="Cannot store"):
        live.sync(**table, refit=True)
    np.testing.assert_array_equal(DurableModel.open(path).predict_proba(RAW), before)
    assert live.unlearn(ids=["c-3"]).n_forgotten == 2


def doubled(X):
    return 2 * X


def test_other_code_runs_only_if_it_is_trusted(tmp_path):
    path = tmp_path / "model.db"
    name = f"{__name__}.doubled"
    whole = make_pipeline(FunctionTransformer(doubled), MUMIForestClassifier(2)).fit(VALUES, Y)
    with pytest.raises(ValueError, match=f"{name}.*trusted="):
        DurableModel.create(path, whole)
    DurableModel.create(path, whole, trusted=[name])
    with pytest.raises(ValueError, match=name):
        DurableModel.open(path)
    live = DurableModel.open(path, trusted=[name])
    np.testing.assert_array_equal(live.predict_proba(VALUES), whole.predict_proba(VALUES))
