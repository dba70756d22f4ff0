"""The estimator in the Python data ecosystem, and under bad input."""

import gc
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from mumi_gpu import MUMIForestClassifier
from mumi_gpu._data import sources
from mumi_gpu.kernels import walk
from tests.helpers import assert_same_state, blobs, fit, snapshot

BOOTSTRAP = (
    "a bootstrap over weighted rows is not one over repeated rows, as in scikit-learn's forests"
)
EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": BOOTSTRAP for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [MUMIForestClassifier(10, device="cpu", method=method) for method in ("auto", "exact")],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_sklearn_conventions(estimator, check):
    if estimator.method == "exact" and check.func.__name__ == "check_class_weight_classifiers":
        # This check turns on a setting that no exact forest can have.
        with pytest.raises(ValueError, match="min_weight_fraction_leaf"):
            check(estimator)
    else:
        check(estimator)


@pytest.mark.parametrize(
    "params", [{}, {"class_weight": {5: 3.0}, "max_samples": 200, "criterion": "entropy"}]
)
def test_settings_mean_what_they_do_in_sklearn(small, probe, params):
    X, y = small[0], 5 * small[1]
    expected = RandomForestClassifier(12, random_state=0, **params).fit(X, y).predict_proba(probe)
    np.testing.assert_allclose(
        fit(X, y, voting="soft", **params).predict_proba(probe), expected, atol=1e-7
    )


def _frame(X):
    return pd.DataFrame(X).add_prefix("x")


CONTAINERS = {
    "float64": lambda X: X.astype(np.float64),
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "big-endian": lambda X: X.astype(">f4"),
    "float16": lambda X: X.astype(np.float16),
    "list": np.ndarray.tolist,
    "masked": lambda X: np.ma.masked_equal(np.nan_to_num(X, nan=99), 99),
    "pandas": _frame,
    "nullable": lambda X: _frame(X).astype({"x0": "Float64", "x1": "Int64", "x2": "boolean"}),
    "Polars": lambda X: pl.DataFrame(X, nan_to_null=True).cast(
        {"column_1": pl.Int32, "column_2": pl.Boolean}
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_model(device, name):
    X, y = blobs(150, 5, 3, missing=0.1)
    X, wrap = X.astype(np.float16).astype(np.float32), CONTAINERS[name]
    expected, model = (
        fit(X, y, n_estimators=4, cell_size=20),
        fit(wrap(X), pd.Series(y), device, n_estimators=4, cell_size=20),
    )
    expected.unlearn(X[:3], y[:3], retained=(X[3:], y[3:]))
    model.unlearn(wrap(X[:3]), pl.Series(y[:3]), retained=(wrap(X[3:]), y[3:].tolist()))
    assert_same_state(snapshot(model), snapshot(expected))
    np.testing.assert_array_equal(model.predict_proba(wrap(X)), expected.predict_proba(X))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_rows_are_densified_a_batch_at_a_time(kind, monkeypatch):
    X, y = blobs(3000, 3, 2)
    X = sparse.hstack(
        [sparse.csr_array(X), sparse.csr_array((3000, 9997), dtype=np.float32)], format="csr"
    )
    monkeypatch.setattr(sources, "_DENSE_BYTES", 1 << 24)
    model = fit(kind(X), y, n_estimators=3, max_features=None, max_depth=6, cell_size=20, n_jobs=2)
    tracemalloc.start()
    model.unlearn(kind(X[:1]), y[:1], retained=(kind(X[1:]), y[1:]))
    shares = model.predict_proba(kind(X))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 10_000 * 4 / 2
    np.testing.assert_array_equal(shares[:100], model.predict_proba(X[:100].toarray()))


def test_more_than_two_to_the_31_cells():
    X, y = blobs(200, 1024, 2)
    model = fit(X, y, n_estimators=1, max_depth=2)
    # Each row is the one before it moved along by a cell, so the table takes no memory.
    stream = np.random.default_rng(0).normal(size=2**21 + 2048).astype(np.float32)
    huge = np.lib.stride_tricks.sliding_window_view(stream, 1024)
    assert huge.size > 2**31
    np.testing.assert_array_equal(model.predict(huge)[-500:], model.predict(huge[-500:].copy()))


def test_memory_mapped_rows(small, tmp_path):
    np.save(tmp_path / "X", small[0])
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    np.testing.assert_array_equal(
        fit(mapped, small[1]).predict(mapped), fit(*small).predict(small[0])
    )


@pytest.mark.parametrize(
    "classes",
    [
        [-7, -1],
        [3, 10**12],
        [-1.0, 2.0],
        [False, True],
        ["<=50K", "é"],
        np.array(["a", "b"], object),
        np.array([1, 200], np.uint8),
    ],
    ids=str,
)
def test_any_label_type(small, tmp_path, classes):
    X, codes = small
    y = np.array(classes)[codes]
    expected, model = fit(X, codes), fit(X, y)
    expected.unlearn(X[0], codes[0])
    model.unlearn(X[0], y[0])
    model.save(tmp_path / "model")
    predicted = MUMIForestClassifier.load(tmp_path / "model", device="cpu").predict(X)
    np.testing.assert_array_equal(predicted, np.array(classes)[expected.predict(X)], strict=True)


def test_a_forest_of_one_class(device, small):
    X, y = small[0], np.full(300, "only")
    model = fit(X, y, device)
    model.unlearn(X[:9], y[:9])
    model.unlearn(X[9], y[9], retained=(X[10:], y[10:]))
    assert (model.predict(X[:1]).tolist(), model.predict_proba(X[:1]).tolist()) == (
        ["only"],
        [[1.0]],
    )
    assert model.predict(X[:0]).shape == (0,)
    with pytest.raises(ValueError, match="second class"):
        model.set_params(method="global").unlearn(X[20], y[20])


def test_raw_rows_are_forgotten_through_a_searched_pipeline(small):
    raw, y = (
        _frame(small[0][:, 20:]).assign(kind=np.array(list("abc"))[np.arange(300) % 3]),
        pd.Series(small[1]),
    )
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    grid = {"mumiforestclassifier__max_depth": [3, None]}
    search = GridSearchCV(
        make_pipeline(encoder, MUMIForestClassifier(10, device="cpu")), grid, cv=2
    ).fit(raw, y)
    pipeline = search.best_estimator_
    assert pipeline[-1].unlearn(pipeline[:-1].transform(raw[:5]), y[:5]).n_forgotten == 5


def test_one_row_of_a_frame(small):
    X, y = _frame(small[0]).assign(flag=True), pd.Series(small[1])
    assert fit(X, y).unlearn(X.iloc[7], y.iloc[7]).n_forgotten == 1


def _with(X, value):
    return X.astype(np.float64).assign(x3=[0, value, *[0] * (len(X) - 2)])


BAD_ROWS = {
    "yet now missing": lambda X: X.iloc[:, :-1],
    "same order": lambda X: X.iloc[:, ::-1],
    r"infinity.*inf in row 1, column 3": lambda X: _with(X, np.inf),
    r"too large for float32: -1e\+39 in row 1": lambda X: _with(X, -1e39),
    r"do not hold numbers: \['x3'\]": lambda X: X.assign(x3="text"),
    r"do not hold numbers: \['x4'\]": lambda X: X.assign(x4=pd.Timestamp(0)),
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_bad_rows_are_named_and_change_nothing(device, small, message):
    X, y, spoil = _frame(small[0]), small[1], BAD_ROWS[message]
    model = fit(X, y, device, n_estimators=3)
    before = snapshot(model)
    calls = [
        lambda: model.predict(spoil(X)),
        lambda: model.unlearn(spoil(X[:5]), y[:5]),
        lambda: model.unlearn(X[:5], y[:5], retained=(spoil(X[5:]), y[5:])),
    ]
    if "row 1" in message or "numbers" in message:
        calls.append(lambda: model.fit(spoil(X).iloc[:, :9], y))
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_state(snapshot(model), before)
    assert model.n_features_in_ == len(model.feature_names_in_) == 28


def test_other_bad_requests(small):
    X, y = small
    model = fit(X, y)
    before = snapshot(model)
    for message, call in {
        "27 features.*expecting 28": lambda: model.unlearn(X[:2, 1:], y[:2]),
        "unknown label, 2 at position 1": lambda: model.unlearn(X[:2], [0, 2]),
        "unknown label, '0' at position 0": lambda: model.unlearn(X[:2], ["0", "1"]),
        "unknown label, nan": lambda: model.unlearn(X[:1], [np.nan]),
        "2 rows, but y has shape": lambda: model.unlearn(X[:2], y[:3]),
        "retained y has shape": lambda: model.unlearn(X[0], y[0], retained=(X[1:], y)),
        "retained must be a pair": lambda: model.unlearn(X[0], y[0], retained=X),
        "retained is empty": lambda: model.unlearn(X, y, retained=(X[:0], y[:0])),
        "'errors' parameter": lambda: model.unlearn(X[0], y[0], errors="skip"),
        "all the remaining rows": lambda: model.unlearn(X, y),
        "either X and y, or ids": lambda: model.unlearn(X[0], y[0], ids=[1]),
        "Say what to forget": model.unlearn,
        "has no ids": lambda: model.unlearn(ids=[1]),
        "one id for each of 300": lambda: model.fit(X, y, ids=[1, 2]),
        "at most 1,048,576 features": lambda: model.fit(sparse.csr_array((2, 2**20 + 1)), [0, 1]),
        "at most 4,096 classes": lambda: model.fit(np.zeros((15_000, 1)), np.arange(15_000) % 5000),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_state(snapshot(model), before)


@pytest.mark.parametrize("name", MUMIForestClassifier().get_params())
def test_every_setting_is_checked(small, name):
    for value in ("nonsense", -2.5, float("nan"), [1]):
        with pytest.raises(ValueError, match=f"The '{name}' parameter must be"):
            MUMIForestClassifier(**{name: value}).fit(*small)


def test_an_unfitted_model(small, tmp_path):
    model = MUMIForestClassifier()
    for call in (
        model.to_sklearn,
        model.to_treelite,
        lambda: model.unlearn(*small),
        lambda: model.save(tmp_path / "m"),
    ):
        with pytest.raises(NotFittedError):
            call()


def test_n_jobs_limits_the_threads(small, monkeypatch):
    model, rows, threads, tally = fit(*small), np.tile(small[0], (1000, 1)), set(), walk.tally_votes
    monkeypatch.setattr(
        walk, "tally_votes", lambda *args: threads.add(threading.get_ident()) or tally(*args)
    )
    for n_jobs, expected in ((1, 1), (None, 1), (2, 2)):
        threads.clear()
        model.set_params(n_jobs=n_jobs).predict(rows)
        assert len(threads) == expected


@pytest.mark.slow
def test_memory_does_not_grow_with_use(small):
    def cycle(n_times):
        for _ in range(n_times):
            model.fit(*small).predict(small[0])
            model.unlearn(small[0][:9], small[1][:9])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    model = fit(*small, n_jobs=1)
    cycle(1)
    tracemalloc.start()
    growth = -cycle(3) + cycle(15)
    tracemalloc.stop()
    assert growth < model._model.forest.slots.nodes.nbytes
