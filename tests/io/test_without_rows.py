"""A file without rows keeps nothing for any one of them, and still checks them all."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mumi_gpu
from mumi_gpu import CannotForgetError, MUMIForestClassifier
from mumi_gpu._estimator.lazy import _Parcel
from mumi_gpu._estimator.whole.wrappers import forests_in
from tests.helpers import adopt, blobs, file_of, fit, snapshot, without, without_rows

X, y = blobs(300, 4, 2)
WEIGHTS = np.random.default_rng(0).lognormal(size=300) * (1 + 5 * y)
IDS = np.arange(300)
METHODS = pytest.mark.parametrize("method", ["auto", "exact"])
RELEASED = Path(__file__).with_name("released") / "format_4"


def small_fit(rows=slice(None), **params):
    return fit(X[rows], y[rows], **{"n_estimators": 3, "max_depth": 3} | params)


def load(content, tmp_path):
    (tmp_path / "model").write_bytes(content)
    return MUMIForestClassifier.load(tmp_path / "model", device="cpu")


def held_weights(model):
    index = model._model.row_index
    return index.weights[index.in_digest_order()]


def assert_has_no_row(content, model):
    index = model._model.row_index
    rows = index.in_digest_order()
    for column in (index.digests, index.ids):
        assert not any(value.tobytes() in content for value in column[rows])
    if index.weights is not None:
        # A leaf's count of a class is a row's weight if only that row is behind it.
        others = np.setdiff1d(index.weights[rows], snapshot(model)[1]["counts"])
        assert not any(value.tobytes() in content for value in others)


@METHODS
def test_a_loaded_model_does_not_tell_a_rows_label(method):
    loaded = without_rows(small_fit(method=method)).set_params(method="local")
    for label in (0, 1):
        receipt = copy.deepcopy(loaded).unlearn(X[:20], np.full(20, label), errors="ignore")
        assert receipt.n_forgotten == 20


@METHODS
def test_no_file_or_pickle_has_anything_for_each_row(method, tmp_path):
    model = small_fit(method=method, sample_weight=WEIGHTS, ids=IDS + 1000)
    model.unlearn(ids=[1000])
    content = file_of(model)
    assert_has_no_row(content + pickle.dumps(model) + _Parcel(model).content, model)
    assert file_of(load(content, tmp_path)) == content
    assert file_of(without_rows(model)) == content
    assert file_of(load(file_of(model, with_rows=True), tmp_path)) == content
    smaller = small_fit(slice(100), method=method, sample_weight=WEIGHTS[:100], ids=IDS[:100])
    assert len(content) < len(file_of(smaller)) + 400


@pytest.mark.parametrize("ending", [".safetensors", "_rows.safetensors", ".pickle"])
@METHODS
def test_a_released_model_gives_up_its_digests_when_it_is_saved_again(method, ending, tmp_path):
    expected = np.load(RELEASED / "expected.npz")
    rows = expected["X"][3:], expected["classifier"][3:]
    weights = expected["sample_weight"][3:]
    content = (RELEASED / f"{method}_classifier_weights_ids{ending}").read_bytes()
    model = pickle.loads(content) if ending == ".pickle" else load(content, tmp_path)
    content = file_of(model)
    assert not any(digest.tobytes() in content for digest in model._model.row_index.digests[:237])
    again = load(content, tmp_path)
    for wrong in (None, weights[::-1]):
        with pytest.raises(ValueError, match="sample_weight"):
            again.attach(*rows, sample_weight=wrong)
    again.attach(*rows, sample_weight=weights)
    np.testing.assert_allclose(held_weights(again), held_weights(model), rtol=1e-5)


@METHODS
def test_attach_names_what_is_wrong(method):
    model = small_fit(method=method, sample_weight=WEIGHTS)
    model.unlearn(X[0], y[0])
    loaded = without_rows(model)
    one_changed = WEIGHTS[1:] * np.where(IDS[1:] == 7, 1.1, 1)
    for rows, weights, cause in (
        (slice(2, None), WEIGHTS[2:], "has 298 of the 299"),
        (slice(None), WEIGHTS, "has 300 rows, but 299"),
        (slice(299), WEIGHTS[:299], "but other rows"),
        (slice(1, None), None, "does not keep"),
        (slice(1, None), WEIGHTS[:0:-1], "sample_weight is not what"),
        (slice(1, None), one_changed, "sample_weight is not what"),
    ):
        with pytest.raises(ValueError, match=cause):
            loaded.attach(X[rows], y[rows], sample_weight=weights)
    with pytest.raises(CannotForgetError, match=r"attach\(X, y, sample_weight"):
        loaded.unlearn(X[1], y[1], retained=(X[2:], y[2:]))
    with pytest.raises(ValueError, match="sample_weight is not what"):
        without_rows(small_fit(method=method)).attach(X, y, sample_weight=WEIGHTS)
    assert loaded.attach(X[:0:-1], y[:0:-1], sample_weight=WEIGHTS[:0:-1]).holds_rows_


def _from_sklearn(class_weight):
    forest = RandomForestClassifier(3, max_depth=3, class_weight=class_weight, random_state=0)
    forest.fit(X[:290], y[:290], WEIGHTS[:290])
    if not hasattr(forest, "_sample_weight"):
        pytest.skip("this scikit-learn does not keep the weights")
    return adopt(forest, X[:290], y[:290])


@pytest.mark.parametrize("units", [1, 1000])
@pytest.mark.parametrize("source", ["fit", "the forest", "the forest, with class weights"])
def test_the_users_own_weights_are_taken_after_any_requests(source, units):
    weights = WEIGHTS.copy()
    if source == "fit":
        model = small_fit(slice(290), sample_weight=WEIGHTS[:290])
    else:
        model = _from_sklearn({0: 2, 1: 1} if "class" in source else None)
    heavy = np.argsort(WEIGHTS[:290])[-100:]
    model.unlearn(X[heavy], y[heavy])
    rest = np.setdiff1d(IDS[:290], heavy)
    loaded = without_rows(model).attach(X[rest], y[rest], sample_weight=units * weights[rest])
    np.testing.assert_allclose(held_weights(loaded), held_weights(model), rtol=1e-5)

    if "class" in source:  # the scale is not known, so new rows can only have the default
        weights[290:] = 1
        model.learn(X[290:], y[290:])
    else:
        model.learn(X[290:], y[290:], sample_weight=weights[290:])
    rest = np.setdiff1d(IDS, heavy)
    for each in (without_rows(model), model):
        assert each.attach(X[rest], y[rest], sample_weight=units * weights[rest]).holds_rows_


def test_weights_that_are_zero_or_far_apart_are_checked():
    weights = np.where(IDS < 50, 0, WEIGHTS) * np.where(IDS == 60, 1e9, 1)
    loaded = without_rows(small_fit(sample_weight=weights))
    with pytest.raises(ValueError, match="sample_weight is not what"):
        loaded.attach(X, y, sample_weight=np.r_[weights[:100], weights[:99:-1]])
    assert loaded.attach(X, y, sample_weight=weights.astype(np.float32)).holds_rows_


@pytest.mark.parametrize("copy_that_stays", [0, 300])
def test_either_of_two_equal_rows_may_have_been_meant(copy_that_stays):
    rows = np.append(IDS, 0)
    weights = np.append(WEIGHTS, 50)
    model = small_fit(rows, sample_weight=weights)
    model.unlearn(X[0], y[0])
    staying = np.append(copy_that_stays, IDS[1:])
    assert without_rows(model).attach(X, y, sample_weight=weights[staying]).holds_rows_


@METHODS
def test_rows_that_were_masked_after_loading_are_allowed_for(method):
    model = small_fit(method=method, sample_weight=WEIGHTS)
    model.unlearn(X[0], y[0])
    loaded = without_rows(model).set_params(method="local")
    model.set_params(method="local").unlearn(X[1:20], y[1:20])
    loaded.unlearn(X[:20], y[:20])  # it cannot tell that the first has gone
    with pytest.raises(ValueError, match="already forgotten"):
        loaded.unlearn(X[1], y[1])
    loaded = without_rows(loaded)
    for first in (0, 19, 21):
        with pytest.raises(ValueError, match=r"forgotten|remaining training rows"):
            loaded.attach(X[first:], y[first:], sample_weight=WEIGHTS[first:])
    loaded.attach(X[20:], y[20:], sample_weight=WEIGHTS[20:])
    np.testing.assert_allclose(held_weights(loaded), held_weights(model), rtol=1e-5)


@METHODS
def test_retained_rows_tell_a_loaded_model_which_rows_it_has(method):
    rows = np.append(IDS, 5)
    model = small_fit(rows, method=method)
    model.unlearn(X[0], y[0])
    rest = X[1:], y[1:]
    for asked, retained, skipped in (
        ([0], (X[rows[1:]], y[rows[1:]]), (0,)),
        ([0, 5], rest, (0,)),
        ([5, 5], without(*rest, 4), ()),
    ):
        receipt = without_rows(model).unlearn(
            X[asked], y[asked], retained=retained, errors="ignore"
        )
        assert (receipt.skipped, receipt.n_forgotten) == (skipped, len(asked) - len(skipped))
    with pytest.raises(ValueError, match="position 0 was already forgotten"):
        without_rows(model).unlearn(X[[0, 5]], y[[0, 5]], retained=rest)
    with pytest.raises(ValueError, match="retained holds 1 rows that are forgotten"):
        without_rows(model).unlearn(X[1], y[1], retained=(X[rows[1:]], y[rows[1:]]))


def test_a_loaded_model_masks_no_row_of_a_class_that_has_gone():
    labels = np.append(2, y[1:])
    model = fit(X, labels, n_estimators=3)
    model.unlearn(X[0], 2)
    loaded = without_rows(model).set_params(method="local")
    assert loaded.unlearn(X[:2], labels[:2], errors="ignore").skipped == (0,)


def test_a_loaded_model_masks_rows_by_the_weights_that_it_is_given():
    model = small_fit(method="local", sample_weight=WEIGHTS)
    loaded = without_rows(model)
    asked = [0, 0, *range(1, 20)]
    model.unlearn(X[asked], y[asked], errors="ignore")
    loaded.unlearn(X[asked], y[asked], sample_weight=WEIGHTS[asked], errors="ignore")
    np.testing.assert_allclose(snapshot(loaded)[1]["counts"], snapshot(model)[1]["counts"], 1e-5)
    with pytest.raises(ValueError, match="must have shape"):
        loaded.unlearn(X[30], y[30], sample_weight=[1, 2])


def test_a_loaded_model_can_compact():
    model = small_fit(method="global", n_image_trees=1)
    model.unlearn(X[:5], y[:5])
    loaded = without_rows(model)
    with pytest.raises(ValueError, match="compact needs all 5"):
        loaded.compact(X[1:8], y[1:8])
    assert loaded.compact(X[:8], y[:8]).n_forgotten == 3
    assert loaded.attach(X[8:], y[8:]).holds_rows_


@METHODS
@pytest.mark.parametrize("restart", [False, True])
def test_attach_refuses_ids_that_have_moved_to_other_rows(method, restart):
    model = small_fit(method=method, ids=IDS)
    model.unlearn(ids=[0])
    model = without_rows(model) if restart else model
    before = model.fingerprint_
    for wrong in (range(299), np.r_[2, 1, 3:300]):
        with pytest.raises(ValueError, match=r"not paired.*once without ids"):
            model.attach(X[1:], y[1:], ids=wrong)
    model.attach(X[:0:-1], y[:0:-1], ids=IDS[:0:-1].astype(str))
    model.attach(X[1:], y[1:]).attach(X[1:], y[1:], ids=range(299))
    assert model.fingerprint_ == before


def test_ids_cannot_be_checked_after_masking_without_rows():
    loaded = without_rows(small_fit(ids=IDS, method="local"))
    loaded.unlearn(X[0], y[0])
    with pytest.raises(ValueError, match="once without ids"):
        loaded.attach(X[1:], y[1:], ids=range(299))


def test_an_exact_fingerprint_does_not_depend_on_ids():
    models = [small_fit(method="exact", ids=ids) for ids in (None, IDS, IDS + 1)]
    assert len({model.fingerprint_ for model in models}) == 1


def _calibrated(cv):
    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(2, max_depth=3))
    trained = CalibratedClassifierCV(pipeline, cv=cv).fit(X, y)
    return mumi_gpu.adopt(trained, X, y, ids=IDS + 1000)


@pytest.mark.parametrize("cv", [3, KFold(3), TimeSeriesSplit(2)], ids=repr)
def test_a_calibrated_classifier_finds_its_folds_without_keeping_them(cv):
    model = _calibrated(cv)
    gone = np.r_[:20, 150]
    model.unlearn(ids=gone + 1000)
    content = pickle.dumps(model)
    rest = np.setdiff1d(IDS, gone)
    restarted = mumi_gpu.adopt(pickle.loads(content), X[rest], y[rest], ids=rest + 1000)
    for forest, again in zip(forests_in(model), forests_in(restarted), strict=True):
        assert_has_no_row(content, forest)
        assert file_of(again, with_rows=True) == file_of(forest, with_rows=True)


def test_shuffled_folds_must_be_given_once_rows_have_gone():
    cv = KFold(3, shuffle=True, random_state=0)
    model = mumi_gpu.adopt(without_rows(_calibrated(cv)), X, y, ids=IDS + 1000)
    model.unlearn(ids=[1000])
    loaded = without_rows(model)
    with pytest.raises(ValueError, match="set its cv to a list"):
        mumi_gpu.adopt(loaded, X[1:], y[1:], ids=IDS[1:] + 1000)
    loaded.cv = [tuple(part[part > 0] - 1 for part in split) for split in cv.split(X)]
    restarted = mumi_gpu.adopt(loaded, X[1:], y[1:], ids=IDS[1:] + 1000)
    assert restarted.unlearn(ids=[1001]).n_forgotten == 2


def test_a_removal_with_retained_does_not_turn_off_the_check_of_ids():
    loaded = without_rows(small_fit(ids=range(len(y))))
    loaded.unlearn(X[0], y[0], retained=(X[1:], y[1:]))
    for model in (without_rows(loaded), loaded):
        with pytest.raises(ValueError, match="cannot check that these ids"):
            model.attach(X[1:], y[1:], ids=range(len(y) - 1))
        model.attach(X[1:], y[1:]).attach(X[1:], y[1:], ids=range(1, len(y)))


def test_a_retry_with_too_many_rows_to_skip_says_so():
    model = small_fit()
    model.unlearn(X[:50], y[:50])
    with pytest.raises(ValueError, match=r"50 of the 60 rows .* too many ways"):
        without_rows(model).unlearn(X[:60], y[:60], retained=(X[60:], y[60:]), errors="ignore")
