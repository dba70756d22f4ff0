"""Long mixed streams of requests leave the GPU with the CPU's trees, at any block size."""

import numpy as np
import pytest

from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._training import record_pool
from mumi_gpu.kernels import Cpu, Gpu
from tests.helpers import (
    assert_same_state,
    assert_tidy,
    blobs,
    fit,
    leaf_index_of,
    noisy_targets,
    snapshot,
)


def _vacancies(model):
    index = leaf_index_of(model)
    return Cpu.to_host(index.entries.entries) == 0xFFFFFFFF


def _follow_stream(X, y, n_calls, sizes=(1, 2, 2, 5), **params):
    """Send the same random requests to both devices, and compare the models after each."""
    rng = np.random.default_rng(0)
    present = np.arange(len(y)) < 0.8 * len(y)
    first = np.flatnonzero(present)
    models = [fit(X[first], y[first], name, ids=first, **params) for name in ("cpu", "gpu")]
    for call in range(n_calls):
        learns = call == 0 or rng.random() < 0.5
        rows = rng.choice(np.flatnonzero(present != learns), rng.choice(sizes), replace=False)
        present[rows] = learns
        receipts = [
            model.learn(X[rows], y[rows], ids=rows) if learns else model.unlearn(ids=rows)
            for model in models
        ]
        assert len({(r.subtrees_regrown, r.leaves_edited) for r in receipts}) == 1
        assert_same_state(*map(snapshot, models))
        # Other vacancies would part the trees only many requests later.
        np.testing.assert_array_equal(*map(_vacancies, models))
    assert_tidy(models[1])


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_long_stream_of_a_classifier(cupy, method):
    _follow_stream(*blobs(1200, 4, 3), 120, method=method, n_estimators=3, cell_size=25)


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_long_stream_of_a_regressor(cupy, method):
    params = {"kind": MUMIForestRegressor, "max_features": 2, "max_depth": 6, "cell_size": 25}
    _follow_stream(*noisy_targets(1200, missing=0.05), 50, method=method, n_estimators=2, **params)


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("n_classes", [2, 40])
def test_tiled_exact_nodes_with_constant_features(cupy, monkeypatch, has_records, n_classes):
    """The first features tried are mostly constant, and 40 classes overflow shared memory."""
    if not has_records:
        monkeypatch.setattr(record_pool, "_ROWS_PER_CLASS", 10**4)
    X, y = blobs(1600, 2, n_classes, missing=0.05)
    X = np.c_[np.ones((1600, 5)), X, np.full(1600, np.nan), np.arange(1600) % 400 == 0]
    params = {"method": "exact", "max_features": 1, "max_depth": 3, "n_estimators": 3}
    _follow_stream(X, y, 12, sizes=(1, 15), **params)


def test_the_trees_do_not_depend_on_a_devices_memory(cupy, monkeypatch):
    monkeypatch.setattr(Gpu, "working_bytes", lambda _: 1000)
    params = {"n_estimators": 8, "max_samples": 0.2, "cell_size": 5}
    _follow_stream(*blobs(1500, 3, 2), 6, sizes=(15,), **params)


@pytest.mark.parametrize("kind", [MUMIForestClassifier, MUMIForestRegressor])
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_nodes_that_are_tiled_at_a_cards_block_sizes(full_size, kind, method):
    X, y = blobs(48_000 if method == "exact" else 12_000, 2, 3)
    params = {"max_depth": 2, "max_features": 1, "bootstrap": False, "cell_size": 10**6}
    sizes = (1, 500) if method == "exact" else (1,)
    _follow_stream(
        X,
        y,
        5 if method == "exact" else 2,
        sizes,
        kind=kind,
        method=method,
        n_estimators=1,
        **params,
    )
    assert "partition_tiles" in full_size.launches
