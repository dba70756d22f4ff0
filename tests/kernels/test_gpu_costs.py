"""What calls would cost on a card, as the harness counts it: waits, launches and memory."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from mumi_gpu._sample_data import make_collisions
from mumi_gpu._training import record_pool, regrowth
from mumi_gpu.kernels import Cpu, Gpu
from mumi_gpu.kernels.devices import transfers
from mumi_gpu.kernels.records import record_bytes
from tests.harness import cuml
from tests.helpers import adopt, blobs, fit, fit_regressor


def _costs(cupy, call):
    cupy.cuda.get_current_stream().synchronize()
    cupy.counts.clear()
    cupy.downloads.clear()
    cupy.launches.clear()
    call()
    return cupy.counts.copy()


@pytest.mark.parametrize("output", ["predict", "predict_proba"])
@pytest.mark.parametrize("n_copies", [1, 40])
def test_predicting_device_rows_waits_once(emulated, monkeypatch, small, output, n_copies):
    model, X = (
        fit(*small, "gpu", n_estimators=4),
        emulated.asarray(np.tile(small[0], (n_copies, 1))),
    )
    monkeypatch.setattr(emulated, "free_bytes", 1 << 20)
    results = []
    assert _costs(emulated, lambda: results.append(getattr(model, output)(X)))["waits"] == 1
    assert isinstance(results[0], emulated.ndarray)
    assert not emulated.downloads
    assert (emulated.launches.count("encode_rows") > 1) == (n_copies > 1)


@pytest.mark.parametrize("n_rows", [1, 60])
@pytest.mark.parametrize("on_device", [True, False])
def test_a_local_request_waits_four_times(emulated, small, n_rows, on_device):
    X, y = map(emulated.asarray, small) if on_device else small
    model = fit(*small, "gpu", method="local")
    model.unlearn(X[-1], y[-1])
    costs = _costs(emulated, lambda: model.unlearn(X[:n_rows], y[:n_rows]))
    assert costs["waits"] <= 4
    assert costs["launches"] <= 45
    assert costs["allocations"] <= 55
    assert costs["uploaded bytes"] < 2000 + 200 * n_rows


def test_rows_stay_on_the_device(emulated, small):
    X, y = map(emulated.asarray, small)
    X = emulated.tile(X, (1, 10))
    model = fit(X, y, "gpu", n_image_trees=2, cell_size=10)
    model.unlearn(X[-1], y[-1])
    emulated.downloads.clear()
    for start, method in enumerate(("local", "regrow", "global")):
        rows = slice(5 * start, 5 * start + 5)
        model.set_params(method=method).unlearn(X[rows], y[rows])
    assert max(emulated.downloads) < 5 * X.shape[1] * X.itemsize


def _request(model, cupy, X, y, row, form):
    if form == "id":
        return partial(model.unlearn, ids=[row])
    xp = cupy if form == "row on the card" else np
    return partial(model.unlearn, xp.asarray(X[row]), xp.asarray(y[row : row + 1]))


def _one_row_models(X, y):
    common = {"ids": range(len(y)), "n_estimators": 4, "max_depth": 9}
    like_cumls = cuml.RandomForestClassifier(n_estimators=4, max_depth=9, random_state=0)
    return {
        "default": lambda: fit(X, y, "gpu", **common),
        "cuML's": lambda: adopt(like_cumls.fit(X, y), X, y, device="gpu", ids=range(len(y))),
        "exact": lambda: fit(X, y, "gpu", method="exact", **common),
        "regressor": lambda: fit_regressor(X, y, "gpu", max_features=3, **common),
        "exact regressor": lambda: fit_regressor(
            X, y, "gpu", method="exact", max_features=3, **common
        ),
    }


@pytest.mark.parametrize("kind", _one_row_models([], []))
def test_one_row_takes_15_launches_3_waits_and_2_uploads(full_size, kind):
    """Only a request that must move a tree or an edge of cuML's, or enlarge a pool, takes more."""
    X, y = make_collisions(2500, 0)
    if kind == "cuML's":  # as in a large table, a threshold seldom rests on one row alone
        X = X.round(1)
    model = _one_row_models(X, y)[kind]()
    model.unlearn(ids=[0])
    for first, form in ((1, "id"), (11, "row on the host"), (21, "row on the card")):
        costs = [
            _costs(full_size, _request(model, full_size, X, y, row, form))
            for row in range(first, first + 10)
        ]
        within = [c["launches"] <= 15 and c["waits"] <= 3 and c["uploads"] <= 2 for c in costs]
        assert sum(within) >= 8, (form, costs)


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_the_budget_holds_for_many_trees(full_size, method):
    X, y = make_collisions(1000, 0)
    model = fit(X, y, "gpu", ids=range(1000), n_estimators=100, max_depth=2, method=method)
    model.unlearn(ids=[0])
    costs = [_costs(full_size, partial(model.unlearn, ids=[row])) for row in range(1, 6)]
    within = [c["launches"] <= 15 and c["waits"] <= 3 and c["uploads"] <= 2 for c in costs]
    assert sum(within) >= 4, costs


def test_moving_a_threshold_stays_within_that_budget(full_size):
    """With 100 trees, about every second request moves one."""
    X, y = make_collisions(2500, 0)
    model = fit(X, y, "gpu", ids=range(2500), n_estimators=1, max_depth=9, bootstrap=False)
    model.unlearn(ids=[0])
    root = model.to_sklearn().estimators_[0].tree_
    nearest = 1 + np.abs(X[1:, root.feature[0]] - root.threshold[0]).argmin()
    costs = _costs(full_size, lambda: model.unlearn(ids=[nearest]))
    assert model.to_sklearn().estimators_[0].tree_.threshold[0] != root.threshold[0]
    assert costs["launches"] <= 15 and costs["waits"] <= 3 and costs["uploads"] <= 2, costs


def test_the_cost_of_growth_does_not_depend_on_depth(emulated):
    X, y = np.arange(200.0)[:, None], np.arange(200) % 2
    costs = {}
    for depth in (2, 150):
        model = fit(X, y, "gpu", n_estimators=2, bootstrap=False, max_depth=depth, cell_size=999)
        model.unlearn(X[0], y[0])
        costs[depth] = _costs(emulated, partial(model.unlearn, X[1], y[1]))
        assert model.to_sklearn().estimators_[0].get_depth() == depth
    assert costs[2] == costs[150]


def _device_bytes(cupy, call):
    """Return what `call` returns, and the bytes that it leaves on the card and has at its peak."""
    gc.collect()
    before = cupy.memory.peak = cupy.memory.used
    result = call()
    gc.collect()
    return result, cupy.memory.used - before, cupy.memory.peak - before


def test_an_exact_model_holds_few_more_records_than_it_uses(full_size):
    X, y = make_collisions(3000, 0)
    fit(X[:200], y[:200], "gpu", method="exact", n_estimators=1)  # for what all models share
    model, resting, peak = _device_bytes(
        full_size, lambda: fit(X, y, "gpu", method="exact", n_estimators=12, max_depth=6)
    )
    n_large = sum(
        np.count_nonzero(tree.tree_.weighted_n_node_samples > 128 / 0.632)
        for tree in model.to_sklearn().estimators_
    )
    records = n_large * record_bytes(n_columns=5, n_classes=2)
    n_entries = 12 * len(y) * 0.632 * 9 / 8
    needed = X.nbytes + 4 * n_entries + records
    assert needed < resting < 1.75 * needed
    # The whole of this small fit is one batch, which has up to 144 bytes for each entry.
    assert peak < 1.5 * resting + 144 * n_entries


def test_an_exact_fit_holds_its_leaf_index_once(emulated, monkeypatch):
    X, y = blobs(1500, 1, 2)
    for device in (Cpu, Gpu):  # two trees at a time, as at scale
        monkeypatch.setattr(device, "working_bytes", lambda _: 1000)
    monkeypatch.setattr(regrowth, "_LEAST_PER_BATCH", 1)
    # All else is kept small, so that a second copy of the index would show.
    monkeypatch.setattr(record_pool, "_ANY_FOREST_BYTES", 20_000)
    monkeypatch.setattr(record_pool, "_BYTES_PER_ENTRY", 0)
    monkeypatch.setattr(transfers, "_BOARD_BYTES", 1 << 14)
    model, resting, peak = _device_bytes(
        emulated, lambda: fit(X, y, "gpu", method="exact", n_estimators=200, max_depth=1)
    )
    index_bytes = model._model.engine.trainer.index.nbytes
    assert index_bytes > resting / 2
    assert peak < resting + index_bytes / 2


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_requests_leave_nothing_on_the_card(emulated, method):
    X, y = blobs(600, 4, 2)
    model = fit(X, y, "gpu", method=method, n_estimators=3, max_depth=4)
    model.unlearn(X[0], y[0])
    _, resting, _ = _device_bytes(
        emulated, lambda: [model.unlearn(X[row], y[row]) for row in range(1, 30)]
    )
    assert resting <= 0


def test_our_pool_serves_when_cuml_has_taken_cupys(emulated, monkeypatch, small):
    X, y = small
    emulated.cuda.set_allocator(emulated.unpooled_malloc)
    monkeypatch.setattr(emulated, "free_bytes", 1 << 20)
    models, many = [], np.tile(X, (30, 1))

    def work():
        models.append(fit(X, y, "gpu", n_estimators=2, cell_size=10))
        models[0].unlearn(X[0], y[0])
        for _ in range(3):
            with ThreadPoolExecutor(1) as another_thread:
                another_thread.submit(models[0].predict, many).result()

    costs = _costs(emulated, work)
    assert costs["allocations"] > 0 == costs["cudaMalloc"]
    assert emulated.cuda.get_allocator() is emulated.unpooled_malloc
    assert len(Gpu().card.pool.arenas) == 3  # the caller's stream and our two


def test_idle_blocks_count_as_free_and_large_amounts_are_returned(emulated, small):
    device, spare = Gpu(), Gpu().spare_bytes()
    for idle, kept in ((1 << 20, 1 << 20), (1 << 30, 0)):
        device.card.pool.idle_bytes = idle
        assert device.spare_bytes() == spare + idle / 4
        with device.active():
            pass
        assert device.card.pool.idle_bytes == kept


@pytest.mark.parametrize("output", ["predict", "apply"])
def test_two_streams_share_no_unfinished_array(emulated, monkeypatch, small, output):
    X, y = small
    model, many = (
        fit(X, y, "gpu", n_estimators=3, method="global", n_image_trees=1),
        np.tile(X, (30, 1)),
    )
    monkeypatch.setattr(emulated, "free_bytes", 1 << 20)
    model.unlearn(X[0], y[0])
    np.testing.assert_array_equal(getattr(model, output)(many)[-300:], getattr(model, output)(X))
