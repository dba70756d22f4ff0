"""`mumi_gpu.unlearn`, `learn` and `sync` on whole estimators, with raw tables."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import (
    FixedThresholdClassifier,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    StandardScaler,
    TargetEncoder,
)

import mumi_gpu
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._audit.records import held_rows
from mumi_gpu._estimator.whole.wrappers import forests_in
from tests.estimator.whole_estimators import (
    IDS,
    RAW,
    TRAIN,
    VALUES,
    WRAPPERS,
    Y,
    _adopted,
    _fitted,
    _forest,
    _pipeline,
    _table,
)
from tests.helpers import assert_same_state, file_of, snapshot, without_rows


def _has(estimator, person):
    return any(forest.contains([person]).all() for forest in forests_in(estimator))


@pytest.mark.parametrize("case", WRAPPERS)
def test_every_call_takes_the_whole_estimator(case):
    fitted = _fitted(WRAPPERS[case]())
    whole = mumi_gpu.adopt(fitted, **_table(TRAIN))
    np.testing.assert_allclose(whole.predict_proba(RAW), fitted.predict_proba(RAW), atol=1e-12)
    assert b"sklearn.tree._tree" not in pickle.dumps(whole)
    assert b"atlantis" in pickle.dumps(whole)

    receipts = [
        mumi_gpu.unlearn(whole, ids=["c-3"], request_id=1),
        mumi_gpu.unlearn(whole, RAW[:2], Y[:2]),
        mumi_gpu.learn(whole, **_table(slice(400, 402))),
        mumi_gpu.learn(whole, **_table(slice(10, 12)), replace=True),
    ]
    assert b"atlantis" not in pickle.dumps(whole)
    assert [_has(whole, each) for each in ("c-3", "c-0", "c-200", "c-5")] == [0, 0, 1, 1]
    assert any("StandardScaler" in name for name in receipts[0].unchanged_steps)
    assert not any("OneHotEncoder" in name for name in receipts[0].unchanged_steps)
    assert "StandardScaler" in str(receipts[0])

    table = _table(np.r_[2:4, 8:404])
    receipts.append(mumi_gpu.sync(whole, **table))
    assert not receipts[-1].rebuilt
    assert [_has(whole, each) for each in ("c-2", "c-201")] == [False, True]
    receipts.append(mumi_gpu.sync(whole, **table))
    assert receipts[-1].guarantee is None
    ends = [receipt.fingerprint_after for receipt in receipts[:-1]]
    assert ends == [receipt.fingerprint_before for receipt in receipts[1:]]


@pytest.mark.parametrize("case", WRAPPERS)
def test_a_restart_goes_on_from_any_table(case):
    whole = _adopted(WRAPPERS[case]())
    mumi_gpu.unlearn(whole, ids=["c-0"])
    mumi_gpu.learn(whole, **_table(slice(400, 402)))
    restarted = without_rows(whole)
    assert not mumi_gpu.sync(restarted, **_table(slice(2, 402))).rebuilt
    np.testing.assert_array_equal(restarted.predict_proba(RAW), whole.predict_proba(RAW))
    assert _has(restarted, "c-3")

    changed = _table(slice(8, 410))
    restarted = without_rows(whole)
    assert mumi_gpu.sync(restarted, **changed).rebuilt
    for result in (restarted, mumi_gpu.adopt(_fitted(WRAPPERS[case]()), **changed, sync=True)):
        assert [_has(result, each) for each in ("c-3", "c-204")] == [False, True]
        assert b"atlantis" not in pickle.dumps(result)
        assert b"sklearn.tree._tree" not in pickle.dumps(result)
        assert mumi_gpu.sync(result, **changed).guarantee is None


@pytest.mark.parametrize("case", [case for case in WRAPPERS if "frozen" not in case])
def test_a_refit_leaves_no_share_in_any_step(case):
    whole = mumi_gpu.adopt(_fitted(WRAPPERS[case]()), **_table(TRAIN), random_state=0)
    forests = forests_in(whole)
    table = _table(slice(8, 420))
    table["X"] = table["X"].assign(kind=list("bmyzw") * 82 + ["b", "m"])
    receipt = mumi_gpu.sync(whole, **table, refit=True)
    assert (receipt.rebuilt, receipt.unchanged_steps) == (True, ())
    assert forests_in(whole) == forests
    assert {forest.n_features_in_ for forest in forests} == {9}
    assert b"atlantis" not in pickle.dumps(whole)
    assert b"sklearn.tree._tree" not in pickle.dumps(whole)
    fresh = WRAPPERS[case]().fit(table["X"], table["y"])
    if case != "exact":  # which has a test of its own
        np.testing.assert_allclose(whole.predict_proba(RAW), fresh.predict_proba(RAW), atol=1e-12)
    assert mumi_gpu.sync(whole, **table).guarantee is None
    assert mumi_gpu.unlearn(whole, ids=["c-205"]).n_forgotten >= 2


@pytest.mark.parametrize("scaled", [False, True])
def test_a_refit_counts_the_rows_that_changed(scaled):
    X = VALUES[:200]
    y = Y[:200]
    forest = RandomForestClassifier(3, random_state=0)
    trained = make_pipeline(StandardScaler(), forest) if scaled else forest
    whole = mumi_gpu.adopt(trained.fit(X, y), X, y, ids=range(200), cell_size=77)
    changed = np.concatenate([X[:30] + 1, X[30:190]])
    receipt = mumi_gpu.sync(whole, changed, y[:190], ids=range(190), refit=True)
    assert (receipt.n_forgotten, receipt.n_learned) == (40, 30)
    assert forests_in(whole)[0].cell_size == 77


def test_a_refitted_exact_pipeline_is_a_fresh_one():
    whole = _adopted(WRAPPERS["exact"]())
    table = _table(slice(8, 420))
    fresh = _pipeline(MUMIForestClassifier(6, method="exact", random_state=whole[-1].seed_))
    fresh.fit(table["X"], table["y"], mumiforestclassifier__ids=table["ids"])
    mumi_gpu.sync(whole, **table, refit=True)
    assert file_of(whole[-1]) == file_of(fresh[-1])
    np.testing.assert_array_equal(whole[0].transform(RAW), fresh[0].transform(RAW))


def test_a_frozen_forest_is_not_refitted():
    with pytest.raises(ValueError, match="frozen"):
        mumi_gpu.sync(_adopted(WRAPPERS["fixed frozen"]()), **_table(TRAIN), refit=True)


@pytest.mark.parametrize("call", ["unlearn", "sync", "refit"])
def test_all_forests_and_steps_change_or_none(monkeypatch, call):
    whole = _adopted(WRAPPERS["calibrated"]())
    before = whole.predict_proba(RAW), [snapshot(forest) for forest in forests_in(whole)]
    monkeypatch.setattr("mumi_gpu._estimator.whole.requests.Receipt", None)  # the last thing used
    with pytest.raises(AttributeError, match="total"):
        if call == "unlearn":
            mumi_gpu.unlearn(whole, ids=["c-3", "c-150"])
        else:
            mumi_gpu.sync(whole, **_table(slice(8, 402)), refit=call == "refit")
    np.testing.assert_array_equal(whole.predict_proba(RAW), before[0])
    for forest, state in zip(forests_in(whole), before[1], strict=True):
        assert_same_state(snapshot(forest), state)
    assert _has(whole, "c-3")
    assert b"atlantis" in pickle.dumps(whole)


def test_a_row_that_no_forest_has_is_refused_or_skipped():
    whole = _adopted(WRAPPERS["calibrated"]())
    with pytest.raises(ValueError, match="position 1 was already forgotten"):
        mumi_gpu.unlearn(whole, RAW[399:401], Y[399:401])
    receipt = mumi_gpu.unlearn(whole, RAW[399:401], Y[399:401], errors="ignore")
    assert (receipt.n_forgotten, receipt.skipped) == (2, (1,))
    assert mumi_gpu.unlearn(whole, RAW.iloc[0], Y[0]).n_forgotten == 2
    assert mumi_gpu.unlearn(whole, RAW[:0], Y[:0]).guarantee is None
    with pytest.raises(ValueError, match="first or the last rows of a class"):
        mumi_gpu.learn(whole, RAW[:1], [5], ids=["new"])


def test_targets_are_transformed():
    prices = np.exp(VALUES[:, 0] + Y)
    trained = TransformedTargetRegressor(
        _pipeline(RandomForestRegressor(6, random_state=0)), func=np.log, inverse_func=np.exp
    ).fit(RAW[TRAIN], prices[TRAIN])
    whole = mumi_gpu.adopt(trained, RAW[TRAIN], prices[TRAIN], ids=IDS[TRAIN])
    np.testing.assert_allclose(whole.predict(RAW), trained.predict(RAW))
    mumi_gpu.learn(whole, RAW[400:], prices[400:], ids=IDS[400:])
    assert mumi_gpu.unlearn(whole, RAW[:40], prices[:40]).n_forgotten == 40
    held = held_rows(forests_in(whole)[0]).y
    np.testing.assert_allclose(np.sort(held), np.sort(np.log(prices[40:])))
    assert mumi_gpu.sync(whole, RAW[40:], prices[40:], ids=IDS[40:]).guarantee is None
    kept = RAW[100:140], prices[100:140]
    assert mumi_gpu.audit(whole, kept, (RAW[:40], prices[:40]), progress=False).verdict == "fail"


def test_other_estimators_are_refused_by_name():
    with pytest.raises(TypeError, match="OneVsRestClassifier"):
        _adopted(_pipeline(OneVsRestClassifier(_forest())))
    with pytest.raises(TypeError, match=r"RandomForestClassifier cannot forget.*adopt"):
        mumi_gpu.unlearn(_fitted(_pipeline()), ids=["c-3"])
    ours = _fitted(_pipeline(MUMIForestClassifier(3)))
    with pytest.raises(ValueError, match="fitted MUMIForestClassifier to clone"):
        mumi_gpu.unlearn(_fitted(FixedThresholdClassifier(ours)), RAW[:1], Y[:1])
    with pytest.raises(ValueError, match=r"TargetEncoder.*FrozenEstimator"):
        encoded = _fitted(_pipeline(MUMIForestClassifier(3), TargetEncoder()))
        mumi_gpu.sync(encoded, **_table(TRAIN))


@pytest.mark.parametrize("n_folds", [2, 3])
def test_the_folds_share_out_equal_rows(n_folds):
    table = np.random.default_rng(0).integers(0, 4, (300, 3))
    whole = CalibratedClassifierCV(MUMIForestClassifier(3), cv=n_folds).fit(table, Y[:300])
    assert mumi_gpu.sync(whole, table, Y[:300]).guarantee is None
    assert mumi_gpu.sync(whole, table, Y[:300], ids=range(300)).guarantee is None
    n_holders = sum(forest.contains(range(300)).astype(int) for forest in forests_in(whole))
    assert (n_holders == n_folds - 1).all()


def test_rebuilt_folds_keep_to_their_own_rows():
    whole = _adopted(WRAPPERS["calibrated"]())
    kept = IDS[20:380]
    before = [forest.contains(kept) for forest in forests_in(whole)]
    table = _table(np.r_[20:420])
    assert mumi_gpu.sync(whole, **table | {"ids": iter(table["ids"])}).rebuilt
    np.testing.assert_array_equal([forest.contains(kept) for forest in forests_in(whole)], before)
    assert all(forest.contains(IDS[400:]).all() for forest in forests_in(whole))


@pytest.mark.parametrize("case", ["on the forest alone", "masked", "masked without rows"])
def test_sync_finishes_what_an_earlier_request_left(case):
    method = "local" if "masked" in case else "auto"
    whole = mumi_gpu.adopt(_fitted(_pipeline()), RAW[TRAIN], Y[TRAIN], method=method)
    if case == "masked without rows":
        whole = without_rows(whole)
        assert "OneHotEncoder" in str(mumi_gpu.unlearn(whole, RAW[6:8], Y[6:8]))
    else:
        whole[-1].unlearn(whole[0].transform(RAW[6:8]), Y[6:8])
    rest = np.r_[:6, 8:400]
    assert mumi_gpu.sync(whole, RAW.iloc[rest], Y[rest]).rebuilt == (method == "local")
    assert b"atlantis" not in pickle.dumps(whole)
    assert mumi_gpu.sync(whole, RAW.iloc[rest], Y[rest]).guarantee is None


@pytest.mark.parametrize("case", ["pipeline", "calibrated"])
def test_sync_does_not_drop_the_ids(case):
    whole = _adopted(WRAPPERS[case]())
    for estimator, refit in ((whole, True), (without_rows(whole), False)):
        with pytest.raises(ValueError, match="pass ids="):
            mumi_gpu.sync(estimator, RAW[2:400], Y[2:400], refit=refit)


def test_metadata_requests_survive_adoption():
    weights = 1.0 + np.arange(420) % 2
    with sklearn.config_context(enable_metadata_routing=True):
        forest = _forest().set_fit_request(sample_weight="importance")
        trained = make_pipeline(forest.set_score_request(sample_weight=True))
        trained.fit(VALUES, Y, importance=weights)
        whole = without_rows(mumi_gpu.adopt(trained, VALUES, Y, sample_weight=weights))
        scores = [each.score(VALUES + 1, Y, sample_weight=weights) for each in (whole, trained)]
        assert scores[0] == scores[1]
        assert sklearn.clone(whole).fit(VALUES, Y, importance=weights)[-1]._model.has_weights
