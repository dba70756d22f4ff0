"""`adopt` on pipelines, searches and calibrated classifiers."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

from mumi_gpu import MUMIForestClassifier, adopt
from mumi_gpu._estimator.whole.wrappers import forests_in
from tests.helpers import assert_same_state, blobs, snapshot

X, y = blobs(300, 12, 3)
RAW = pd.DataFrame(X).add_prefix("x").assign(kind=list("abc") * 100)
IDS = np.array([f"c-{row // 2}" for row in range(300)])


def _forest():
    return RandomForestClassifier(10, random_state=0)


def _pipeline(last=None, encoder=None):
    columns = make_column_transformer(
        (encoder or OneHotEncoder(), ["kind"]), remainder=StandardScaler()
    )
    return make_pipeline(columns, "passthrough", _forest() if last is None else last)


def _search():
    return GridSearchCV(_pipeline(), {"randomforestclassifier__max_depth": [8, None]}, cv=2)


CASES = {
    "pipeline": (_pipeline, lambda result: result[-1]),
    "nested": (lambda: _pipeline(make_pipeline(StandardScaler(), _forest())), lambda r: r[-1][-1]),
    "search": (_search, lambda result: result.best_estimator_[-1]),
    "calibrated": (lambda: CalibratedClassifierCV(_pipeline(), cv=3), lambda result: result),
    "calibrated search": (lambda: CalibratedClassifierCV(_search(), cv=2), lambda result: result),
    "calibrated last": (
        lambda: _pipeline(CalibratedClassifierCV(_forest(), cv=3)),
        lambda r: r[-1],
    ),
    "one forest": (
        lambda: CalibratedClassifierCV(_pipeline(), ensemble=False),
        lambda result: result,
    ),
    "calibrated twice": (
        lambda: CalibratedClassifierCV(CalibratedClassifierCV(_pipeline(), cv=2), cv=2),
        lambda r: r,
    ),
    "frozen last": (
        lambda: _pipeline(
            CalibratedClassifierCV(FrozenEstimator(_pipeline().fit(RAW, y)[-1]), ensemble=True)
        ),
        lambda r: r[-1],
    ),
    "frozen": (
        lambda: CalibratedClassifierCV(FrozenEstimator(_pipeline().fit(RAW, y))),
        lambda r: r,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_copy_predicts_the_same_and_forgets_by_id(case):
    make, forgetter = CASES[case]
    fitted = make().fit(RAW, y)
    before, result = fitted.predict_proba(RAW), adopt(fitted, RAW, y, ids=IDS, device="cpu")
    assert isinstance(result, type(fitted))
    np.testing.assert_allclose(result.predict_proba(RAW), before, atol=1e-12)
    assert b"sklearn.tree._tree" not in pickle.dumps(result)
    assert forgetter(result).unlearn(ids=IDS[:60]).n_forgotten >= 60
    own = np.arange(60), y[:60]
    assert result.predict_proba(RAW)[own].mean() < before[own].mean() - 0.03
    np.testing.assert_array_equal(fitted.predict_proba(RAW), before)

    restarted = adopt(pickle.loads(pickle.dumps(result)), RAW[60:], y[60:], ids=IDS[60:])
    with pytest.raises(ValueError, match="position 0 is unknown"):
        forgetter(restarted).unlearn(ids=IDS[59:61])
    receipt = forgetter(restarted).unlearn(ids=IDS[59:61], errors="ignore")
    assert (receipt.n_forgotten >= 2, receipt.n_skipped) == (True, 1)


def test_a_bare_forest_and_settings():
    model = adopt(_forest().fit(X, y), X, y, ids=IDS, method="local")
    assert isinstance(model, MUMIForestClassifier)
    assert model.unlearn(ids=["c-3"]).method == "local"


def test_a_template_that_was_fitted_is_not_kept():
    fitted = CalibratedClassifierCV(_forest().fit(X, y), cv=2).fit(X, y)
    assert not hasattr(adopt(fitted, X, y).estimator, "estimators_")


def test_the_forests_of_a_calibrated_model_change_together():
    labels = np.where(np.isin(np.arange(300), [0, 1, 298, 299]), 3, y)
    fitted = CalibratedClassifierCV(_forest(), cv=KFold(3)).fit(X, labels)
    result = adopt(fitted, X, labels, ids=IDS)
    forests = forests_in(result)
    before = list(map(snapshot, forests))
    with pytest.raises(ValueError, match="last rows of a class"):
        result.unlearn(ids=["c-0", "c-70"])  # only the last forest has no other rows of class 3
    for forest, state in zip(forests, before, strict=True):
        assert_same_state(snapshot(forest), state)
    result.unlearn(ids=["c-70"])
    assert [forest.n_forgotten_ for forest in forests] == [2, 0, 2]


def test_folds_that_cannot_be_drawn_again_are_refused():
    shuffled = CalibratedClassifierCV(_forest(), cv=KFold(3, shuffle=True)).fit(X, y)
    with pytest.raises(ValueError, match="random_state"):
        adopt(shuffled, X, y)
    grouped = CalibratedClassifierCV(_forest(), cv=list(GroupKFold(3).split(X, y, IDS))).fit(X, y)
    grouped.cv = GroupKFold(3)
    assert adopt(grouped, X, y, ids=IDS, groups=IDS).unlearn(ids=["c-0"]).n_forgotten == 4


def test_a_resampling_step_is_refused(imblearn):
    pipeline = imblearn.pipeline.make_pipeline(imblearn.over_sampling.SMOTE(), _forest())
    with pytest.raises(ValueError, match=r"resampling step 'smote' \(SMOTE\)"):
        adopt(pipeline.fit(X, y == 0), X, y == 0)


def test_steps_that_train_the_forest_on_other_rows_are_refused():
    raw = RAW.assign(kind=(np.arange(300) // 6).astype(str))
    with pytest.raises(ValueError, match="TargetEncoder"):
        adopt(_pipeline(encoder=TargetEncoder()).fit(raw, y), raw, y)
    with pytest.raises(ValueError, match="refit=False"):
        adopt(_search().set_params(refit=False).fit(RAW, y), RAW, y)


def test_a_step_that_rounds_a_lone_row_differently():
    pipeline = make_pipeline(PCA(8), MUMIForestClassifier(10, device="cpu"))
    pipeline.fit(X, y, mumiforestclassifier__ids=IDS)
    with pytest.raises(ValueError, match=r"round a row differently.*ids="):
        pipeline[-1].unlearn(np.nextafter(pipeline[0].transform(X[:1]), np.float32(9)), y[:1])
    assert pipeline[-1].unlearn(ids=["c-0"]).n_forgotten == 2
    adopted = adopt(make_pipeline(PCA(8), _forest()).fit(X, y), X, y, ids=IDS)
    assert adopted[-1].unlearn(ids=["c-0"]).n_forgotten == 2


def test_equal_rows_keep_one_id_each_after_a_restart():
    rows, labels = np.r_[X[:-1], X[:1]], np.r_[y[:-1], y[:1]]
    result = adopt(
        CalibratedClassifierCV(_forest(), cv=3).fit(rows, labels), rows, labels, ids=range(300)
    )
    result = adopt(pickle.loads(pickle.dumps(result)), rows, labels, ids=range(300))
    assert [result.unlearn(ids=[row]).n_forgotten for row in (299, 0)] == [2, 2]


def test_a_fitted_candidate_of_a_search_is_not_kept():
    search = GridSearchCV(Pipeline([("last", _forest())]), {"last": [_forest().fit(X, y)]}, cv=2)
    assert b"sklearn.tree._tree" not in pickle.dumps(adopt(search.fit(X, y), X, y))


@pytest.mark.parametrize(
    "copier", [copy.copy, lambda model: copy.deepcopy(FrozenEstimator(model)).estimator]
)
def test_a_copy_in_memory_has_its_own_rows(copier):
    model = adopt(_forest().fit(X, y), X, y, ids=IDS)
    assert (
        copier(model).unlearn(ids=["c-0"]).n_forgotten
        == model.unlearn(ids=["c-0"]).n_forgotten
        == 2
    )
