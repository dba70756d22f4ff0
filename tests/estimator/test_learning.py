"""Adding rows to a forest that is not exact, against forests that were trained with them."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from bench.measures import compare, confidence
from mumi_gpu import CannotForgetError, MUMIForestClassifier
from mumi_gpu._data import sources
from mumi_gpu._forest import editing
from mumi_gpu._sample_data import make_collisions
from tests.harness import cuml
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot, without_rows

HELD_OUT = make_collisions(3000, 1)
KINDS = {
    "default": (RandomForestClassifier, {}),
    "mixed leaves": (RandomForestClassifier, {"min_samples_leaf": 5}),
    "half the samples": (RandomForestClassifier, {"max_samples": 0.5}),
    "heavy rows": (RandomForestClassifier, {}),
    "after a load": (RandomForestClassifier, {}),
    "extra trees": (ExtraTreesClassifier, {"min_samples_leaf": 2}),
    "cuML": (cuml.RandomForestClassifier, {}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_stream_of_rows_is_learned_as_by_retraining(kind):
    found, (trainer, params) = [], KINDS[kind]
    for seed in range(2):
        X, y = make_collisions(2000, 10 * seed)
        weights = (
            np.where(np.arange(2000) < 300, 0.4, 0.1) if kind == "heavy rows" else np.ones(2000)
        )
        forest = trainer(n_estimators=60, random_state=seed, **params).fit(
            X[200:], y[200:], weights[200:]
        )
        model = adopt(forest, X[200:], y[200:], sample_weight=weights[200:])
        model = without_rows(model).attach(X[200:], y[200:]) if kind == "after a load" else model
        for row in range(200):
            model.learn(X[row], y[row], sample_weight=weights[row])
        references = [
            adopt(trainer(n_estimators=60, random_state=k + seed, **params).fit(X, y, weights))
            for k in (5, 9)
        ]
        found.append(compare(model, references, (X[:200], y[:200]), HELD_OUT))
    mean = pd.DataFrame(found).mean()
    # As for removal: a retraining would draw every row less often beside more heavy ones.
    assert abs(mean["bias"]) < (0.02 if kind == "heavy rows" else 0.01)
    assert mean["distance"] < 1.1
    assert abs(mean["score gap"]) < 0.015
    assert_tidy(model)


@given(st.integers(0, 10**6), st.lists(st.integers(-9, 40), min_size=2, max_size=8))
def test_the_leaves_count_exactly_the_rows_that_are_there(device, seed, sizes):
    X, y = blobs(520, 4, 3, seed, missing=0.1)
    X[200:] = X[200:] * 0.01 if seed % 2 else X[200:]  # so that they crowd a few leaves
    model = fit(
        X[:200], y[:200], device, ids=range(200), n_estimators=2, bootstrap=False, cell_size=2
    )
    first, stop = 0, 200
    for size in sizes:
        if size < 0:
            model.unlearn(ids=range(first, first := first - size))
        else:
            rows = np.arange(stop, stop := stop + size)
            assert model.learn(X[rows], y[rows], ids=rows).n_learned == size
        assert_tidy(model)
    for tree, leaves in zip(
        model._model.forest.read_all(), model.apply(X[first:stop]).T, strict=True
    ):
        expected = np.zeros_like(tree.counts)
        np.add.at(expected, (leaves, y[first:stop]), 1)
        np.testing.assert_array_equal(tree.counts, expected)


@pytest.mark.parametrize(
    "class_weight", [None, {"elm": 2, "fir": 3}, "balanced", "balanced_subsample"]
)
def test_a_new_class_is_weighted_as_in_training(device, class_weight):
    X, codes = blobs(900, 6, 3)
    y, old = np.array(["ash", "elm", "fir"])[codes], codes != 1
    y = np.where(old, y, "birch or beech") if class_weight is None else y
    named = class_weight if not isinstance(class_weight, dict) else class_weight | {"ash": 1}
    params = {"class_weight": named, "voting": "soft", "max_depth": 3, "n_estimators": 30}
    model = fit(X[old], y[old], device, **params)
    receipt = model.learn(X[~old][:100], y[~old][:100].tolist())
    assert str(receipt).startswith("Learned 100 rows by 'regrow'")
    rows = np.append(np.flatnonzero(old), np.flatnonzero(~old)[:100])
    retrained = fit(X[rows], y[rows], **params)
    assert model.classes_.tolist() == retrained.classes_.tolist()
    np.testing.assert_allclose(
        *(each.predict_proba(X).mean(axis=0) for each in (model, retrained)), atol=0.03
    )


@pytest.mark.parametrize("kind", ["memory map", "sparse", "dask"])
def test_rows_are_added_to_those_that_are_kept_elsewhere(monkeypatch, small, tmp_path, kind):
    X, y = small
    np.save(tmp_path / "X.npy", X[:200])
    monkeypatch.setattr(sources, "_DENSE_BYTES", 1 << 14)
    table = {
        "memory map": np.load(tmp_path / "X.npy", "r"),
        "sparse": sparse.csr_array(X[:200]),
        "dask": da.from_array(X[:200], (70, -1)),
    }[kind]
    forest = RandomForestClassifier(3, random_state=0).fit(X[:200], y[:200])
    models = [
        adopt(forest, rows, y[:200], ids=range(200), cell_size=9) for rows in (table, X[:200])
    ]
    for number, model in enumerate(models):
        for rows in np.split(np.arange(200, 300), [2, 4]):
            model.learn(X[rows], y[rows], ids=rows)
        model.unlearn(ids=[3, 203])
        model.save(tmp_path / f"{number}", with_rows=True)
        MUMIForestClassifier.load(tmp_path / f"{number}").unlearn(ids=[4, 204])
    np.testing.assert_array_equal(*(model.predict_proba(X) for model in models))
    assert not isinstance(models[0]._model.store.source, sources.DeviceRows)


def test_a_new_class_may_come_without_weight(small):
    model = fit(*small)
    model.learn(small[0][0], 7, sample_weight=0)
    assert model.predict_proba(small[0])[:, 2].max() == 0


def test_a_correction_flips_the_rows_vote(small):
    X, y = small
    model = fit(X, y, ids=range(300), n_estimators=50, bootstrap=False)
    model.unlearn(ids=[7])
    model.learn(X[7], 1 - y[7], ids=7)
    assert confidence(model, (X[7:8], 1 - y[7:8])) == 1
    assert model.unlearn(ids=[7]).n_forgotten == 1


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_bad_input_or_a_failure_changes_nothing(monkeypatch, small, method):
    X, y = small
    model = fit(X[9:], y[9:], ids=range(9, 300), method=method)
    model.learn(X[8], y[8], ids=[8])
    before, good = snapshot(model), {"X": X[:2], "y": y[:2], "ids": [0, 1]}
    for change, message in [
        ({"ids": None}, "pass ids="),
        ({"ids": [0]}, "one id for each"),
        ({"y": ["0", "1"]}, "unknown label"),
        ({"y": [0.5, 1]}, "unknown label"),
        ({"y": [np.nan, 1]}, "unknown label"),
        ({"y": None}, "requires y"),
        ({"X": X[:2, 1:]}, "features"),
        ({"X": X[:2] * np.inf}, "infinity"),
        ({"sample_weight": [1, -1]}, "non-negative"),
        ({"sample_weight": [1, 1e300]}, "too large"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.learn(**good | change)
        assert_same_state(snapshot(model), before)
    monkeypatch.setattr(editing, "replace_subtrees", lambda *_, **__: 1 / 0)
    for change in ({}, {"y": [0, 5]}, {"sample_weight": [2, 3]}):
        with pytest.raises(ZeroDivisionError):
            model.learn(**good | change)
        assert_same_state(snapshot(model), before)
    monkeypatch.undo()
    model.learn(**good)
    assert_tidy(model)
    with pytest.raises(CannotForgetError, match="attach"):
        without_rows(model).learn(**good)
    with pytest.raises(ValueError, match="no ids"):
        fit(X, y, method=method).learn(**good)


def test_weights_of_an_unknown_scale_are_refused(small):
    X, y = small
    weights = np.linspace(1, 3, 300)
    model = adopt(RandomForestClassifier(3, class_weight={0: 2}).fit(X, y, weights), X, y)
    with pytest.raises(ValueError, match="not their scale"):
        model.learn(X[0], y[0], sample_weight=2)
    model.attach(X, y, sample_weight=weights).learn(X[0] + 1, y[0], sample_weight=4)
    assert model._model.row_index.weights[300] == pytest.approx(4 / weights[y == y[0]].mean())


def test_a_failed_first_learn_leaves_an_index_that_still_works(monkeypatch, small):
    X, y = small
    model = fit(X[1:], y[1:], cell_size=8)
    model.unlearn(X[1], y[1])
    with monkeypatch.context() as patch:
        patch.setattr(editing, "replace_subtrees", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.learn(X[0], y[0])
    model.unlearn(X[2], y[2])
    assert_tidy(model)


def test_a_cuml_forest_learns_beyond_its_old_thresholds():
    X, y = blobs(1500, 3, 2)
    X[1000:, 0] += 50
    y[1000:] = X[1000:, 0] > 50
    model = adopt(
        cuml.RandomForestClassifier(n_estimators=20).fit(X[:1000], y[:1000]), X[:1000], y[:1000]
    )
    for rows in np.split(np.arange(1000, 1300), 30):
        model.learn(X[rows], y[rows])
    assert model.score(X[1300:], y[1300:]) > 0.95
