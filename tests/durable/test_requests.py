"""Handles that take turns on one file agree with each other, and with a model in memory."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

import mumi_gpu
from mumi_gpu import CannotForgetError, DurableModel, MUMIForestRegressor, Receipt
from mumi_gpu._data import sources
from mumi_gpu._durable import ledger, pieces, row_blocks
from mumi_gpu.compile import _as_from_cuml
from tests.durable.helpers import Table, assert_in_step, writers_forests
from tests.helpers import (
    assert_same_state,
    blobs,
    file_of,
    fit,
    leaf_index_of,
    snapshot,
    without_rows,
)

X, Y = blobs(900, 6, 3, missing=0.02)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, 900)
N_TRAINED = 700


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Small forests then have pieces within pieces, and many blocks."""
    monkeypatch.setattr(pieces, "ONE_CHUNK", 0)
    monkeypatch.setattr(pieces, "_LEAST_NODES", 15)
    monkeypatch.setattr(row_blocks, "_BLOCK_BYTES", 4096)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.db"


def _trained(table, **settings):
    if settings.get("method") != "exact":
        settings = {"cell_size": 30} | settings
    return fit(**table.rows(), **{"n_estimators": 4} | settings)


CASES = {
    "default": lambda: (Table(X, Y, N_TRAINED), {}),
    "weighted": lambda: (Table(X, Y, N_TRAINED, WEIGHTS), {}),
    "balanced": lambda: (Table(X, Y, N_TRAINED), {"class_weight": "balanced"}),
    "leaf limit": lambda: (Table(X, Y, N_TRAINED), {"max_leaf_nodes": 40}),
    "equal rows": lambda: (Table(np.nan_to_num(X[:, :3]).round(), Y, N_TRAINED), {}),
    "regressor": lambda: (Table(X, Y + WEIGHTS, N_TRAINED), {"kind": MUMIForestRegressor}),
    "sparse": lambda: (Table(sparse.csr_array(np.nan_to_num(X)), Y, N_TRAINED), {}),
    "exact": lambda: (Table(X, Y, N_TRAINED), {"method": "exact"}),
    "exact weighted": lambda: (Table(X, Y, N_TRAINED, WEIGHTS), {"method": "exact"}),
    "exact equal rows": lambda: (Table(X[:, :3].round(), Y, N_TRAINED), {"method": "exact"}),
    "exact regressor": lambda: (
        Table(X, Y + WEIGHTS, N_TRAINED),
        {"method": "exact", "kind": MUMIForestRegressor},
    ),
}


def _take_turns(table, handles, n_requests):
    for step in range(n_requests):
        table.request(handles[table.rng.integers(len(handles))])
        if step % 8 == 7:
            assert_in_step(*handles)


@pytest.mark.parametrize("case", CASES)
def test_writers_that_take_turns_stay_in_step(path, monkeypatch, case):
    if case == "sparse":
        monkeypatch.setattr(sources, "_DENSE_BYTES", 10_000)
    table, settings = CASES[case]()
    handles = [DurableModel.create(path, _trained(table, **settings)), DurableModel.open(path)]
    _take_turns(table, handles, 32)
    live = DurableModel.open(path)
    live.verify()
    assert len(live.receipts()) == 32
    np.testing.assert_array_equal(live.contains(range(len(Y))), table.held)
    assert live.sync(**table.rows()).guarantee is None
    if "exact" in case:
        fresh = _trained(table, **settings)
        for with_rows in (False, True):
            assert file_of(live.snapshot(), with_rows) == file_of(fresh, with_rows)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_thresholds_on_a_grid_are_followed(path, real):
    table = Table((8 * np.nan_to_num(X)).round(), Y, N_TRAINED)
    rows = table.rows()
    model = _as_from_cuml(_trained(table), rows["X"], rows["y"], real)
    _take_turns(table, [DurableModel.create(path, model), DurableModel.open(path)], 16)


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_gpu_and_a_cpu_share_a_file(path, cupy, method):
    table = Table(X, Y, 300)
    on_cpu = DurableModel.create(path, _trained(table, method=method, n_estimators=2), device="cpu")
    on_gpu = DurableModel.open(path, device="gpu")
    _take_turns(table, [on_cpu, on_gpu], 8)
    np.testing.assert_array_equal(on_gpu.predict_proba(X[:50]), on_cpu.predict_proba(X[:50]))


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_one_writer_does_what_a_model_in_memory_does(path, method):
    model = _trained(Table(X, Y, N_TRAINED), method=method)
    live = DurableModel.create(path, model)
    for row in range(20):
        ours = live.unlearn(X[row], Y[row])
        assert ours.fingerprint_after == model.unlearn(X[row], Y[row]).fingerprint_after
        np.testing.assert_array_equal(live.predict_proba(X), model.predict_proba(X))
    assert_same_state(snapshot(live.snapshot()), snapshot(model))


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_catching_up_keeps_the_caches_and_the_rows(path, method):
    first = DurableModel.create(path, _trained(Table(X, Y, N_TRAINED), method=method))
    second = DurableModel.open(path)
    second.unlearn(ids=[0])
    index = leaf_index_of(writers_forests(second)[0])
    first.unlearn(ids=[1])
    second.unlearn(ids=[2])
    assert index is not None
    assert leaf_index_of(writers_forests(second)[0]) is index


def test_rows_that_came_and_went_in_the_meantime_leave_no_gap(path):
    table = Table(X, Y, N_TRAINED)
    first = DurableModel.create(path, _trained(table, method="exact"))
    second = DurableModel.open(path)
    second.unlearn(ids=[0])
    first.learn(**table.rows(np.arange(700, 705)))
    first.unlearn(ids=[701, 704])
    second.learn(**table.rows(np.array([705])))
    assert_in_step(first, second)
    second.verify()


def test_the_draws_are_known_only_while_every_process_would_agree(path):
    table = Table(X, Y, N_TRAINED)
    first = DurableModel.create(path, _trained(table))
    second = DurableModel.open(path)
    first.learn(**table.rows(np.array([700])))
    second.unlearn(ids=[1])
    assert leaf_index_of(writers_forests(second)[0]).draws_are_known
    first.learn(X[0], Y[0], ids=[999])  # its draws would change if the equal row went
    for live, row in ((second, 2), (first, 3)):
        live.unlearn(ids=[row])
        assert not leaf_index_of(writers_forests(live)[0]).draws_are_known


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_large_changes_reach_every_handle(path, monkeypatch, method):
    monkeypatch.setattr(ledger, "N_KEPT_CHANGES", 3)
    first = DurableModel.create(path, fit(X[:700], Y[:700], n_estimators=4, method=method))
    second = DurableModel.open(path)
    for request in (
        lambda: [first.unlearn(X[row], Y[row]) for row in range(5)],  # more than are kept
        lambda: first.sync(X[5:700], Y[5:700], ids=range(5, 700)),  # which gives ids
        lambda: first.learn(X[:2], [7, 7], ids=[0, 1], sample_weight=[2, 3]),
        lambda: first.unlearn(ids=[0, 1]),
        lambda: first.unlearn(ids=range(10, 60)),
        lambda: first.unlearn(ids=range(100, 500)),
        lambda: first.sync(X[600:], Y[600:], ids=range(600, 900)),
    ):
        second.unlearn(X[:0], Y[:0])
        request()
        assert_in_step(first, second)
        np.testing.assert_array_equal(second.classes_, first.snapshot().classes_)
    second.verify()


def test_a_request_that_is_sent_again_returns_the_first_receipt(path):
    frame = pd.DataFrame(X[700:702])
    first = DurableModel.create(path, _trained(Table(X, Y, N_TRAINED)))
    second = DurableModel.open(path)
    receipts = [
        first.unlearn(ids=[1, 2], request_id=1),
        first.learn(frame, Y[700:702], ids=["a", "b"], request_id="1"),
    ]
    content = path.read_bytes()
    assert second.unlearn(ids=iter(["1", "2"]), request_id=np.int64(1)) == receipts[0]
    again = second.learn(X[700:702].tolist(), list(Y[700:702]), ids=("a", "b"), request_id="1")
    assert again == receipts[1]
    for other in (
        lambda: second.unlearn(ids=[3], request_id=1),
        lambda: second.unlearn(ids=[2, 1], request_id=1),  # its skipped positions would differ
        lambda: second.learn(frame.add_prefix("x"), Y[700:702], ids=["a", "b"], request_id="1"),
        lambda: second.unlearn(ids=[1, 2], request_id="1"),
        lambda: second.learn(frame + 1, Y[700:702], ids=["a", "b"], request_id="1"),
        lambda: second.learn(frame, Y[700:702], ids=["b", "a"], request_id="1"),
        lambda: second.learn(frame, Y[700:702], ids=["a", "b"], replace=True, request_id="1"),
    ):
        with pytest.raises(ValueError, match="was used for another request"):
            other()
    with pytest.raises(ValueError, match="is unknown"):
        second.unlearn(ids=[3, 1], request_id=2)
    assert path.read_bytes() == content
    assert second.unlearn(ids=[3], request_id=2).n_forgotten == 1


def test_receipts_verify_only_as_a_whole_chain(path):
    model = _trained(Table(X, Y, N_TRAINED))
    live = DurableModel.create(path, model)
    mumi_gpu.verify_receipts([], live)
    sent = [live.unlearn(ids=[row, "nobody"], errors="ignore") for row in range(4)]
    receipts = [Receipt.from_json(receipt.to_json()) for receipt in live.receipts()]
    assert receipts == sent
    mumi_gpu.verify_receipts(receipts, live)
    mumi_gpu.verify_receipts(receipts, without_rows(live.snapshot()))
    with pytest.raises(ValueError, match="position 1, "):
        mumi_gpu.verify_receipts(receipts[:1] + receipts[2:], live)
    for some, end in ((receipts[:-1], live), (receipts, model)):
        with pytest.raises(ValueError, match="does not end at this model"):
            mumi_gpu.verify_receipts(some, end)
    for text in ("", "[]", "{}", '{"method": 1, "n_forgotten": 1, "n_skipped": 0, "seconds": 0}'):
        with pytest.raises(ValueError, match="not the JSON of a receipt"):
            Receipt.from_json(text)


def test_create_refuses_what_could_not_go_on_removing(path):
    model = _trained(Table(X, Y, N_TRAINED))
    masked = copy.deepcopy(model).set_params(method="global", n_image_trees=1)
    masked.unlearn(ids=[0])
    for estimator, error, message in (
        (without_rows(model), CannotForgetError, "does not hold them"),
        (masked, ValueError, "masks them"),
        (RandomForestClassifier(1).fit(X, Y), TypeError, "first adopt"),
    ):
        with pytest.raises(error, match=message):
            DurableModel.create(path, estimator)
        assert not path.exists()
    with pytest.raises(FileNotFoundError):
        DurableModel.open(path)
    live = DurableModel.create(path, model)
    with pytest.raises(FileExistsError):
        DurableModel.create(path, model)
    with pytest.raises(ValueError, match="has training rows"):
        model.save(path)
    live.unlearn(ids=[0])
    assert model.contains([0]).all()
    assert not pickle.loads(pickle.dumps(live)).contains([0]).any()
