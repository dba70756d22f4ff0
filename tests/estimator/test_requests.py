"""Which rows may be forgotten, and what a failed or concurrent request leaves behind."""

import copy
import json
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

import mumi_gpu
from tests.harness import cuml
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot, without_rows

METHODS = ["local", "regrow", "global"]


@pytest.mark.parametrize("method", METHODS)
def test_repeated_and_unknown_rows_are_refused_or_skipped(device, small, method):
    X, y = small
    model = fit(X, y, device, method=method, n_image_trees=2, cell_size=20)
    model.unlearn(X[0], y[0], retained=(X[1:], y[1:]))
    before = snapshot(model)
    for rows, labels in (
        (X[[1, 0]], y[[1, 0]]),
        (X[[1, 1]], y[[1, 1]]),
        (X[1:3] + np.c_[[0, 1]], y[1:3]),
        (X[1:3], y[1:3] ^ [0, 1]),
    ):
        with pytest.raises(ValueError, match="position 1 "):
            model.unlearn(rows, labels, retained=(X[3:], y[3:]))
    assert_same_state(snapshot(model), before)
    receipt = model.unlearn(
        X[[0, 1, 1, 2]], y[[0, 1, 1, 2]], retained=(X[3:], y[3:]), errors="ignore"
    )
    assert (receipt.method, receipt.n_forgotten, receipt.n_skipped, model.n_forgotten_) == (
        method,
        2,
        2,
        3,
    )


def test_true_duplicates_count_separately(small):
    X, y = (np.concatenate([part, part[:1], part[:1]]) for part in small)
    model = fit(X, y, method="local")
    model.unlearn(X[[0, 0]], y[[0, 0]])
    model.unlearn(X[0], y[0])
    with pytest.raises(ValueError, match="already forgotten"):
        model.unlearn(X[0], y[0])
    forest = RandomForestClassifier(5).fit(X, y)
    for model in (adopt(forest), adopt(forest, X, y)):
        assert model.unlearn(X[0], y[0], retained=(X[1:], y[1:])).n_forgotten == 1


def test_a_model_without_its_rows_never_forgets_twice(small):
    X, y = small
    model = adopt(RandomForestClassifier(12, random_state=0).fit(X, y), method="local")
    for row in range(40):
        model.unlearn(X[row], y[row])
    assert (
        copy.deepcopy(model).unlearn(X[:45].astype(float), y[:45], errors="ignore").n_skipped == 40
    )
    with pytest.raises(ValueError, match=r"position 1 .*requested twice"):
        model.unlearn(X[[50, 50]], y[[50, 50]])


@pytest.mark.parametrize("knows_rows", [True, False])
def test_retained_rows_cannot_teach_forgotten_ones_again(device, small, knows_rows):
    X, y = small
    model = adopt(
        RandomForestClassifier(5, random_state=0).fit(X, y),
        *(small if knows_rows else ()),
        device=device,
    )
    model.set_params(method="local").unlearn(X[0], y[0])
    before = snapshot(model.set_params(method="auto"))
    rest, swapped = np.arange(2, 300), np.r_[0, 3:300]
    for retained in (
        np.r_[1, rest],
        np.r_[0, rest],
        np.r_[0, 1, rest],
        swapped,
    ):
        with pytest.raises(ValueError, match=r"retained holds \d rows that are forgotten.*\[0"):
            model.unlearn(X[1], y[1], retained=(X[retained], y[retained]))
    assert_same_state(snapshot(model), before)
    with pytest.raises(ValueError, match=r"has 100 .* 298 "):
        model.unlearn(X[1], y[1], retained=(X[200:], y[200:]))


def test_a_forgotten_rows_digest_is_dropped(small):
    X, y = small
    model = fit(X, y)
    before = set(model._model.row_index.digests)
    model.unlearn(X[:30], y[:30])
    kept = set(fit(X[30:], y[30:])._model.row_index.digests)
    assert len(before - kept) == 30
    assert set(model._model.row_index.digests) - {0} == kept


def test_the_receipt(small):
    X, y = small
    model = fit(X, y, method="local")
    receipt = model.unlearn(X[:20], y[:20])
    record = json.loads(receipt.to_json())
    assert (record["method"], record["n_forgotten"], record["n_skipped"]) == ("local", 20, 0)
    assert 0 < record["leaves_turned"] < record["leaves_edited"] <= 20 * 12
    assert record["seconds"] > 0
    assert str(receipt).startswith("Forgot 20 rows by 'local' in ")
    before = snapshot(model)
    for empty in (([], []), (X[:0], y[:0])):
        assert model.unlearn(*empty).n_forgotten == 0
    assert_same_state(snapshot(model), before)


def _fail_at_line(n_lines, error):
    """Return a trace function that raises before our package's n-th line."""
    remaining = iter(range(n_lines))

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(mumi_gpu.__path__[0]):
            return None
        if event == "line" and next(remaining, None) is None:
            raise error
        return trace

    return trace


@pytest.mark.parametrize(
    ("method", "rows_are"),
    [
        *product(METHODS, ["held", "unknown"]),
        ("regrow", "known"),
        ("regrow", "a whole class"),
        ("regrow", "on a grid"),
    ],
)
@pytest.mark.slow
def test_an_interrupt_at_any_line_changes_nothing(method, rows_are):
    X, y = blobs(60, 3, 2)
    y[:6] = 2 if rows_are == "a whole class" else y[:6]
    trainer = cuml.RandomForestClassifier if rows_are == "on a grid" else RandomForestClassifier
    forest = trainer(n_estimators=3, random_state=0).fit(X, y)
    rows, ids = ((), None) if rows_are == "unknown" else ((X, y), range(60))
    model = adopt(forest, *rows, ids=ids, method=method, n_image_trees=2, cell_size=5, n_jobs=1)
    model = without_rows(model) if rows_are == "known" else model
    finished, before = copy.deepcopy(model), snapshot(model)
    request = {"X": X[:6], "y": y[:6], "retained": None if model.holds_rows_ else (X[6:], y[6:])}
    finished.unlearn(**request)
    for n_lines in range(10**4):
        previous = sys.gettrace()
        sys.settrace(_fail_at_line(n_lines, (KeyboardInterrupt, MemoryError)[n_lines % 2]))
        try:
            model.unlearn(**request)
            break
        except (KeyboardInterrupt, MemoryError):
            pass
        finally:
            sys.settrace(previous)
        assert_same_state(snapshot(model), before)
        assert model.n_classes_ == len(model.classes_) == y.max() + 1
        assert_tidy(model)
    assert n_lines > 100
    assert_same_state(snapshot(model), snapshot(finished))


@pytest.mark.parametrize("method", METHODS)
def test_a_late_failure_is_undone_on_either_device(device, monkeypatch, small, method):
    X, y = small
    model = fit(X, y, device, method=method, n_image_trees=2, cell_size=10)
    before = snapshot(model)
    monkeypatch.setattr("mumi_gpu._estimator.transaction.Receipt", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.unlearn(X[:9], y[:9])
    assert_same_state(snapshot(model), before)
    assert_tidy(model)


def test_concurrent_predictions_see_only_whole_states(small):
    X, y = small
    model, copied, rows = fit(X, y, cell_size=20), fit(X, y, cell_size=20), np.tile(X, (8, 1))
    states = {copied.predict_proba(rows).tobytes()}
    for start in range(0, 100, 4):
        copied.unlearn(X[start : start + 4], y[start : start + 4])
        states.add(copied.predict_proba(rows).tobytes())
    done, seen = threading.Event(), set()

    def predict():
        while not done.is_set():
            seen.add(model.predict_proba(rows).tobytes())

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(predict) for _ in range(3)]
        try:
            for start in range(0, 100, 4):
                model.unlearn(X[start : start + 4], y[start : start + 4])
                done.wait(0.003)
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None] * 3
    assert len(seen) > 3
    assert seen <= states


def test_racing_requests_forget_each_row_once(small):
    X, y = small
    model = fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        receipts = pool.map(
            lambda i: model.unlearn(X[i % 20], y[i % 20], errors="ignore"), range(80)
        )
        assert sum(receipt.n_forgotten for receipt in receipts) == model.n_forgotten_ == 20
    assert_tidy(model)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_forked_during_predictions_can_work(small):
    X, y = small
    model, rows, done = fit(X, y, n_jobs=2), np.tile(X, (20, 1)), threading.Event()
    expected = model.predict(rows)

    def busy():
        while not done.is_set():
            model.predict(rows)

    def child():
        np.testing.assert_array_equal(model.predict(rows), expected)
        model.unlearn(X[0], y[0])

    fit(X, y).unlearn(X[0], y[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(busy)
        children = [
            multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(4)
        ]
        for process in children:
            process.start()
        done.set()
    for process in children:
        process.join(60)
    assert [process.exitcode for process in children] == [0] * 4
