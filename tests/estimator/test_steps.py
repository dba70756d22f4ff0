"""What the steps around a forest keep of the rows, and how they round them."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.ensemble import RandomForestClassifier, RandomTreesEmbedding
from sklearn.feature_selection import SelectFromModel, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)

import mumi_gpu
from mumi_gpu import MUMIForestClassifier
from tests.estimator.whole_estimators import (
    IDS,
    RAW,
    TRAIN,
    VALUES,
    WRAPPERS,
    Y,
    _adopted,
    _forest,
    _pipeline,
)
from tests.helpers import blobs, without_rows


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


def test_a_category_stays_in_every_fold_while_one_has_it():
    raw = RAW.copy()
    raw.loc[[398, 399], "kind"] = "atlantis"
    whole = CalibratedClassifierCV(_pipeline(None, OneHotEncoder()), cv=3).fit(raw[TRAIN], Y[TRAIN])
    whole = mumi_gpu.adopt(whole, raw[TRAIN], Y[TRAIN], ids=IDS[TRAIN])
    mumi_gpu.unlearn(whole, ids=["c-3"])
    whole.predict(raw[398:])
    mumi_gpu.unlearn(whole, ids=["c-199"])
    assert b"atlantis" not in pickle.dumps(whole)
