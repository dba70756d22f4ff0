"""What calls would cost on a card, as the harness counts it: waits, launches and allocations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mumi_gpu.kernels import Gpu
from tests.helpers import blobs, fit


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


def test_growth_does_not_wait_for_each_level(emulated):
    X, y = np.arange(200.0)[:, None], np.arange(200) % 2
    waits = {}
    for depth in (2, 20, 150):
        model = fit(X, y, "gpu", n_estimators=2, bootstrap=False, max_depth=depth, cell_size=999)
        model.unlearn(X[0], y[0])
        waits[depth] = _costs(emulated, lambda model=model: model.unlearn(X[1], y[1]))["waits"]
        assert model.to_sklearn().estimators_[0].get_depth() == depth
    assert waits[2] == waits[20] <= 12
    assert waits[150] <= waits[20] + 3


def test_a_large_node_is_shared_among_blocks(emulated, monkeypatch):
    X, y = blobs(3000, 4, 2)
    model = fit(X, y, "gpu", n_estimators=1, bootstrap=False, max_depth=1, cell_size=3000)
    grids, launch = {}, emulated.emulator.launch

    def record(source, name, n_blocks, *args):
        grids[name] = n_blocks
        launch(source, name, n_blocks, *args)

    monkeypatch.setattr(emulated.emulator, "launch", record)
    model.unlearn(X[0], y[0])
    assert (
        min(grids[name] for name in ("sort_tiles", "merge_runs", "score_tiles", "partition_tiles"))
        >= 12
    )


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
