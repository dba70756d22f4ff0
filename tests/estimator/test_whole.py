"""`mumi_gpu.unlearn`, `learn` and `sync` on whole estimators, with raw tables."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, RandomTreesEmbedding
from sklearn.feature_selection import SelectFromModel, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)

import mumi_gpu
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._audit.records import held_rows
from mumi_gpu._estimator.whole.wrappers import forests_in
from tests.helpers import assert_same_state, blobs, file_of, snapshot, without_rows

VALUES, Y = blobs(420, 4, 2)
RAW = pd.DataFrame(VALUES).add_prefix("x").assign(kind=["b", "m", "y"] * 140)
RAW.loc[[6, 7], "kind"] = "atlantis"  # the rows of person c-3
IDS = np.array([f"c-{row // 2}" for row in range(420)])
TRAIN = slice(400)


def _table(rows):
    return {"X": RAW.iloc[rows], "y": Y[rows], "ids": IDS[rows]}


def _forest():
    return RandomForestClassifier(6, random_state=0)


def _pipeline(last=None, encoder=None, *more_steps):
    encoder = OneHotEncoder(handle_unknown="ignore") if encoder is None else encoder
    columns = make_column_transformer((encoder, ["kind"]), remainder=StandardScaler())
    return make_pipeline(columns, *more_steps, _forest() if last is None else last)


def _fitted(estimator):
    return estimator.fit(RAW[TRAIN], Y[TRAIN])


def _adopted(estimator):
    return mumi_gpu.adopt(_fitted(estimator), **_table(TRAIN))


def _search(estimator):
    return GridSearchCV(estimator, {"randomforestclassifier__max_depth": [8, None]}, cv=2)


WRAPPERS = {
    "pipeline": _pipeline,
    "search": lambda: _search(_pipeline()),
    "calibrated": lambda: CalibratedClassifierCV(_pipeline(), cv=3),
    "calibrated last": lambda: _pipeline(CalibratedClassifierCV(_forest(), cv=3)),
    "tuned": lambda: TunedThresholdClassifierCV(_pipeline(), cv=2),
    "tuned search": lambda: TunedThresholdClassifierCV(_search(_pipeline()), cv=2),
    "fixed": lambda: FixedThresholdClassifier(_fitted(_pipeline()), threshold=0.3),
    "fixed frozen": lambda: FixedThresholdClassifier(FrozenEstimator(_fitted(_pipeline()))),
    "frozen": lambda: FrozenEstimator(_fitted(_pipeline())),
    "built with ours": lambda: _pipeline(MUMIForestClassifier(6, random_state=0)),
    "exact": lambda: _pipeline(MUMIForestClassifier(6, method="exact")),
    "calibrated ours": lambda: CalibratedClassifierCV(
        _pipeline(MUMIForestClassifier(6, random_state=0)), cv=3
    ),
}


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


@pytest.mark.parametrize(
    "step",
    [
        KNNImputer(),
        KernelPCA(3),
        Nystroem(n_components=5),
        SelectFromModel(_forest()),
        RandomTreesEmbedding(2),
        make_union(PCA(2), make_pipeline(StandardScaler(), KNNImputer())),
        FrozenEstimator(SelectFromModel(_forest()).fit(VALUES, Y)),
        FunctionTransformer(KNNImputer().fit(VALUES).transform),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_step_that_keeps_rows_or_trees_is_refused(step):
    message = r"step step\w* \(\w+\) keeps (whole rows|trees)"
    with pytest.raises(ValueError, match=message):
        mumi_gpu.adopt(Pipeline([("step", step), ("last", _forest())]).fit(VALUES, Y), VALUES, Y)
    built = Pipeline([("step", step), ("last", MUMIForestClassifier(2))]).fit(VALUES, Y)
    with pytest.raises(ValueError, match=message):
        mumi_gpu.unlearn(built, VALUES[:1], Y[:1])


def _dense(**settings):
    return OneHotEncoder(sparse_output=False, **settings)


ENCODINGS = {
    "one-hot": lambda: _pipeline(None, OneHotEncoder()),
    "dropped": lambda: _pipeline(None, OneHotEncoder(drop="first")),
    "ordinal": lambda: _pipeline(None, OrdinalEncoder()),
    "scaled ordinal": lambda: _pipeline(None, make_pipeline(OrdinalEncoder(), StandardScaler())),
    "imputed": lambda: _pipeline(
        None, make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    ),
    "frames": lambda: _pipeline(None, _dense(), StandardScaler(), VarianceThreshold()).set_output(
        transform="pandas"
    ),
    "two column transformers": lambda: _pipeline(
        None, _dense(), make_column_transformer((StandardScaler(), [-1]), remainder="passthrough")
    ).set_output(transform="pandas"),
    "names in another format": lambda: (
        _pipeline(None, _dense(), StandardScaler())
        .set_params(
            columntransformer__verbose_feature_names_out="{feature_name}.{transformer_name}"
        )
        .set_output(transform="pandas")
    ),
    "fitted template": lambda: _pipeline(None, OneHotEncoder().fit(RAW[["kind"]])),
}


@pytest.mark.parametrize("case", ENCODINGS)
def test_a_category_leaves_with_its_last_row(case):
    whole = _adopted(ENCODINGS[case]())
    others = RAW[8:]
    encoded = np.asarray(whole[:-1].transform(others))
    mumi_gpu.unlearn(whole, RAW[6:7], Y[6:7])
    whole.predict(RAW[6:7])  # one row still has it
    receipt = mumi_gpu.unlearn(whole, ids=["c-3"])
    assert not any("Encoder" in name for name in receipt.unchanged_steps)
    assert b"atlantis" not in pickle.dumps(whole)
    assert "atlantis" not in str(whole[:-1].get_feature_names_out())
    with pytest.raises(ValueError, match="unknown categories"):
        whole.predict(RAW[6:7])
    np.testing.assert_array_equal(whole[:-1].transform(others), encoded)
    assert whole.score(others, Y[8:]) > 0.8


@pytest.mark.parametrize("code", [1, 40217, 99999, 40217.5])
def test_a_category_that_is_a_number_leaves_too(code):
    raw = RAW.assign(kind=RAW["kind"].map({"b": 40216, "m": 40218, "y": 5, "atlantis": code}))
    whole = _pipeline(None, _dense()).set_output(transform="pandas").fit(raw, Y)
    whole = mumi_gpu.adopt(whole, raw, Y, ids=IDS)
    encoded = np.asarray(whole[0].transform(raw[8:]))
    mumi_gpu.unlearn(whole, ids=["c-3"])
    assert code not in whole[0].transformers_[0][1].categories_[0]
    with pytest.raises(ValueError, match="unknown categories"):
        whole.predict(raw[6:7])
    np.testing.assert_array_equal(whole[0].transform(raw[8:]), encoded)
    assert whole.score(raw[8:], Y[8:]) > 0.8


def test_a_category_stays_while_any_row_has_it():
    raw = pd.concat([RAW] * 5, ignore_index=True)
    raw["kind"] = raw["kind"].replace("atlantis", "b")
    raw.loc[[0, 2099], "kind"] = "atlantis"
    labels = np.tile(Y, 5)
    whole = mumi_gpu.adopt(_pipeline().fit(raw, labels), raw, labels, ids=range(2100))
    mumi_gpu.unlearn(whole, ids=[0])
    mumi_gpu.learn(whole, raw[2099:], labels[2099:], ids=[2099], replace=True)
    assert b"atlantis" in pickle.dumps(whole)
    mumi_gpu.unlearn(whole, ids=[2099])
    assert b"atlantis" not in pickle.dumps(whole)


@pytest.mark.parametrize(
    ("estimator", "named"),
    [
        (_pipeline(None, _dense(), PCA(3)), {"OneHotEncoder", "StandardScaler", "PCA"}),
        (_pipeline(None, _dense(min_frequency=5)), {"OneHotEncoder", "StandardScaler"}),
        (_pipeline(None, _dense(), Normalizer()), {"OneHotEncoder", "StandardScaler"}),
        (
            _pipeline(None, _dense(drop="first", handle_unknown="ignore")),
            {"OneHotEncoder", "StandardScaler"},
        ),
        (WRAPPERS["calibrated"](), {"CalibratedClassifierCV", "StandardScaler"}),
        (
            WRAPPERS["tuned search"](),
            {"TunedThresholdClassifierCV", "GridSearchCV", "StandardScaler"},
        ),
    ],
)
def test_the_receipt_names_all_that_still_holds_a_share(estimator, named):
    receipt = mumi_gpu.unlearn(_adopted(estimator), ids=["c-3"])
    assert {name.partition("(")[2].rstrip(")") for name in receipt.unchanged_steps} == named


@pytest.mark.parametrize("last", [_forest(), MUMIForestClassifier(6, random_state=0)], ids=type)
def test_a_pipeline_with_pca_gets_its_rows_back(last):
    table, labels = blobs(420, 40, 2)
    table = table.astype(np.float32)
    whole = make_pipeline(PCA(9, svd_solver="full"), last).fit(table[TRAIN], labels[TRAIN])
    whole = mumi_gpu.adopt(whole, table[TRAIN], labels[TRAIN], ids=IDS[TRAIN], sync=True)
    for row in range(400, 420):
        mumi_gpu.learn(whole, table[row], labels[row], ids=[IDS[row]])
    for row in range(6):
        assert mumi_gpu.unlearn(whole, table[row], labels[row]).n_forgotten == 1
    with pytest.raises(ValueError, match="already forgotten"):
        mumi_gpu.unlearn(whole, table[0], labels[0])

    # Another machine's sums may differ in the last digit, as these do.
    rows = np.nextafter(table[6:], np.float32(9)), labels[6:]
    restarted = mumi_gpu.adopt(without_rows(whole), *rows, ids=IDS[6:])
    np.testing.assert_array_equal(restarted.predict_proba(table), whole.predict_proba(table))
    # Somebody else may have passed for a rounded row, also before a later restart.
    for unsure in (copy.deepcopy(restarted), without_rows(restarted)):
        assert [mumi_gpu.sync(unsure, *rows, ids=IDS[6:]).rebuilt for _ in "12"] == [True, False]
    assert mumi_gpu.unlearn(restarted, ids=["c-9"]).n_forgotten == 2
    with pytest.raises(ValueError, match="each with its label and id"):
        mumi_gpu.adopt(without_rows(whole), *rows, ids=IDS[:-6])
    with pytest.raises(ValueError, match="cannot be the forest's"):
        mumi_gpu.adopt(without_rows(whole), rows[0][::-1], rows[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", ["lattice", "timestamp", "one column"])
def test_rounding_never_takes_another_persons_row(case, dtype):
    rng = np.random.default_rng(0)
    step = PCA()
    table = np.unique(rng.integers([18, 0, 20], [80, 4, 300], (3000, 3)), axis=0) * [1, 1, 1000]
    if case == "timestamp":
        table = np.c_[rng.normal(40, 10, (3000, 2)), rng.uniform(1.7e9, 1.702e9, 3000)]
        step = make_column_transformer((PCA(), [0, 1]), remainder="passthrough")
    elif case == "one column":
        table = rng.permutation(np.unique(rng.uniform(1, 2, 20_000).round(5)))[:, None]
    table = table.astype(dtype)
    labels = rng.integers(0, 2, len(table))
    whole = make_pipeline(step, RandomForestClassifier(1, max_depth=3)).fit(table, labels)
    whole = mumi_gpu.adopt(whole, table, labels, ids=range(len(table)))
    mumi_gpu.unlearn(whole, ids=range(200))
    assert mumi_gpu.unlearn(whole, table[:200], labels[:200], errors="ignore").n_forgotten == 0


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


def test_a_category_stays_in_every_fold_while_one_has_it():
    raw = RAW.copy()
    raw.loc[[398, 399], "kind"] = "atlantis"
    whole = CalibratedClassifierCV(_pipeline(None, OneHotEncoder()), cv=3).fit(raw[TRAIN], Y[TRAIN])
    whole = mumi_gpu.adopt(whole, raw[TRAIN], Y[TRAIN], ids=IDS[TRAIN])
    mumi_gpu.unlearn(whole, ids=["c-3"])
    whole.predict(raw[398:])
    mumi_gpu.unlearn(whole, ids=["c-199"])
    assert b"atlantis" not in pickle.dumps(whole)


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
