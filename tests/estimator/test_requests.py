"""Which rows may be forgotten, and what a failed or concurrent request leaves behind."""

import copy
import json
import multiprocessing
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

import mumi_gpu
from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._forest.journal import Journal
from tests.helpers import adopt, assert_same_state, assert_tidy, fit, snapshot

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
    model = adopt(RandomForestClassifier(12, random_state=0).fit(X, y))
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
    model.unlearn(X[0], y[0])
    before = snapshot(model)
    rest, swapped = np.arange(2, 300), np.r_[0, 3:300]
    for retained in (
        np.r_[1, rest],
        np.r_[0, rest],
        np.r_[0, 1, rest],
        *([swapped] if knows_rows else []),
    ):
        with pytest.raises(ValueError, match=r"retained holds \d rows that are forgotten.*\[0"):
            model.unlearn(X[1], y[1], retained=(X[retained], y[retained]))
    assert_same_state(snapshot(model), before)
    with pytest.warns(UserWarning, match="100 of about 298"):
        model.unlearn(X[1], y[1], retained=(X[200:], y[200:]))


def test_a_forgotten_rows_digest_is_dropped(small):
    X, y = small
    model = fit(X, y)
    before = set(snapshot(model)[1]["digests"])
    model.unlearn(X[:30], y[:30])
    kept = set(snapshot(fit(X[30:], y[30:]))[1]["digests"])
    assert len(before - kept) == 30
    assert set(model._model.row_index._table.digests) - {0} == kept


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=60),
    st.lists(st.lists(st.integers(0, 40), max_size=6)),
)
def test_the_ledger_is_a_multiset(rows, requests):
    def digests(values):  # these crowd the end of the table, so that probes collide and wrap
        return ~(np.array(values, np.uint64) << np.uint64(55))

    row_index, expected = RowIndex(True, digests(rows), np.array(rows, np.float32)), Counter(rows)
    for turn, request in enumerate(requests):
        allowed = [
            request[: place + 1].count(row) <= expected[row] for place, row in enumerate(request)
        ]
        assert row_index.can_forget(digests(request)).tolist() == allowed
        chosen, journal = [row for row, ok in zip(request, allowed, strict=True) if ok], Journal()
        row_index.forget(digests(chosen), journal)
        journal.roll_back() if turn % 3 == 2 else expected.subtract(chosen)
        left = sorted(expected.elements(), reverse=True)
        assert [part.tolist() for part in row_index.contents()] == [digests(left).tolist(), left]
        assert row_index.is_exactly(len(left), sum(digests(left).tolist()))


def test_the_receipt(small):
    X, y = small
    model = fit(X, y)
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
        # Python itself never delivers a signal between a `with` block and its exit.
        if (
            event == "line"
            and frame.f_code.co_name not in ("edit", "unlearn")
            and next(remaining, None) is None
        ):
            raise error
        return trace

    return trace


@pytest.mark.parametrize("knows_rows", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_an_interrupt_at_any_line_is_all_or_nothing(small, method, knows_rows):
    X, y = small[0][:120], small[1][:120]
    forest = RandomForestClassifier(3, random_state=0).fit(X, y)
    model = adopt(
        forest,
        *((X, y) if knows_rows else ()),
        method=method,
        n_image_trees=2,
        cell_size=10,
        n_jobs=1,
    )
    finished, before = copy.deepcopy(model), snapshot(model)
    finished.unlearn(X[:14], y[:14], retained=(X[14:], y[14:]))
    for n_lines in range(10**4):
        previous = sys.gettrace()
        sys.settrace(_fail_at_line(n_lines, (KeyboardInterrupt, MemoryError)[n_lines % 2]))
        try:
            model.unlearn(X[:14], y[:14], retained=(X[14:], y[14:]))
        except (KeyboardInterrupt, MemoryError):
            pass
        finally:
            sys.settrace(previous)
        if model.n_forgotten_:
            break
        assert_same_state(snapshot(model), before)
        assert_tidy(model)
    assert n_lines > 100
    assert_same_state(snapshot(model), snapshot(finished))


def test_concurrent_predictions_see_only_whole_states(small):
    X, y = small
    model, twin, rows = fit(X, y), fit(X, y), np.tile(X, (8, 1))
    states = {twin.predict_proba(rows).tobytes()}
    for start in range(0, 100, 4):
        twin.unlearn(X[start : start + 4], y[start : start + 4])
        states.add(twin.predict_proba(rows).tobytes())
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
