"""The CUDA kernels and the CPU's give equal results through the public interface."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from mumi_gpu import MUMIForestClassifier, kernels
from mumi_gpu.kernels import Cpu, Gpu, grow_launches
from tests.conftest import HAS_GPU
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot, without_rows

WHOLE_TREES = {"n_estimators": 3, "max_depth": 3, "cell_size": 10**4}
CASES = {
    "binary": ((300, 9, 2), {}),
    "soft with mixed leaves": ((300, 9, 3), {"voting": "soft", "min_samples_leaf": 4}),
    "entropy and NaN": ((250, 6, 4, 0, 0.15), {"criterion": "entropy", "max_depth": 6}),
    "extra trees": ((200, 6, 2, 0, 0.1), {"splitter": "random", "bootstrap": False}),
    "weights": ((300, 5, 2), {"class_weight": "balanced_subsample", "max_samples": 0.7}),
    "weights far apart": (
        (300, 5, 2),
        {"bootstrap": False, "sample_weight": np.geomspace(1e-9, 1e3, 300), "max_depth": 5},
    ),
    "least gain": ((300, 5, 2), {"min_impurity_decrease": 0.004}),
    "wide": ((90, 1200, 2), {"n_estimators": 5, "max_features": 6}),
    "many classes": ((960, 4, 120), {"n_estimators": 3, "max_depth": 4, "voting": "soft"}),
    "large nodes": ((5000, 4, 2), WHOLE_TREES),
    "large nodes with NaN": ((3500, 6, 3, 0, 0.2), WHOLE_TREES | {"criterion": "entropy"}),
    "large nodes of extra trees": ((3500, 6, 2, 0, 0.2), WHOLE_TREES | {"splitter": "random"}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_devices_reach_the_same_model(cupy, case):
    shape, params = CASES[case]
    X, y = blobs(*shape)
    models = [
        fit(X, y, name, **{"n_image_trees": 2, "cell_size": 10} | params) for name in ("cpu", "gpu")
    ]
    assert [model.device_ for model in models] == ["cpu", "gpu"]
    steps = ("local", 15), ("regrow", 1), ("global", 15), ("local", 15), ("regrow", 5)
    for step, (method, n_rows) in enumerate(steps):
        rows = slice(15 * step, 15 * step + n_rows)
        for model in models:
            model.set_params(method=method).unlearn(X[rows], y[rows])
            assert_tidy(model)
        assert_same_state(*map(snapshot, models))
    for output in ("predict", "predict_proba", "apply"):
        np.testing.assert_array_equal(*(getattr(model, output)(X) for model in models))


def test_large_nodes_with_constant_features_and_few_columns_at_a_time(cupy, monkeypatch):
    X, y = blobs(3500, 2, 2, missing=0.1)
    X = np.c_[np.ones((3500, 5)), X, np.full(3500, np.nan)]
    monkeypatch.setattr(grow_launches, "_COLUMN_BYTES", 400_000)
    models = [fit(X, y, name, **WHOLE_TREES, max_features=2) for name in ("cpu", "gpu")]
    for model in models:
        assert model.unlearn(X[:9], y[:9]).subtrees_regrown == 3
    assert_same_state(*map(snapshot, models))


def test_cupy_input_works_on_either_device(cupy, device, small):
    X, y = small
    expected, model = fit(X, y), fit(cupy.asarray(X), cupy.asarray(y), device)
    expected.unlearn(X[0], y[0])
    model.unlearn(cupy.asarray(X)[0], cupy.asarray(y)[0])
    for layout in (X, np.asfortranarray(X, np.float64), X[::2]):
        shares = Cpu.to_host(model.predict_proba(cupy.asarray(layout)))
        np.testing.assert_array_equal(shares, expected.predict_proba(layout))
    assert model.score(cupy.asarray(X), cupy.asarray(y)) == expected.score(X, y)


@pytest.mark.parametrize("voting", ["hard", "soft"])
@pytest.mark.parametrize("n_classes", [2, 5, 11])
def test_results_do_not_depend_on_batches_or_launches(emulated, monkeypatch, n_classes, voting):
    X, y = blobs(12_000, 20, n_classes)
    forest = RandomForestClassifier(21, min_samples_leaf=2, random_state=0).fit(X[:300], y[:300])
    monkeypatch.setattr(emulated, "free_bytes", 1 << 20)
    monkeypatch.setattr(emulated, "cache_bytes", 1 << 10)
    on_cpu, on_gpu = (adopt(forest, device=name, voting=voting) for name in ("cpu", "gpu"))
    emulated.launches.clear()
    np.testing.assert_array_equal(on_gpu.predict(X), on_cpu.predict(X))
    assert emulated.launches.count("encode_rows") > 1
    assert emulated.launches.count("tally_votes") > emulated.launches.count("encode_rows")
    np.testing.assert_array_equal(on_gpu.predict_proba(X[:600]), on_cpu.predict_proba(X[:600]))


@pytest.mark.parametrize("held", [True, False])
def test_rows_stream_when_they_do_not_fit(cupy, monkeypatch, small, held):
    X, y = small
    expected = fit(X, y, cell_size=10)
    monkeypatch.setattr("mumi_gpu._data.sources._ALWAYS_FITS", 0)
    monkeypatch.setattr(Gpu, "spare_bytes", lambda _: 0)
    monkeypatch.setattr(Gpu, "working_bytes", lambda _: 10_000)
    monkeypatch.setattr(
        Gpu, "batches", lambda _, n, __: [slice(i, min(i + 70, n)) for i in range(0, n, 70)]
    )
    model = fit(cupy.asarray(X), y, "gpu", cell_size=10)
    assert isinstance(model._model.store.source.table, np.ndarray)
    if not held:
        expected, model = without_rows(expected), without_rows(model)
    expected.unlearn(X[:3], y[:3], retained=(X[3:], y[3:]))
    model.unlearn(X[:3], y[:3], retained=(cupy.asarray(X[3:]), cupy.asarray(y[3:])))
    assert_same_state(snapshot(model), snapshot(expected))


def test_a_model_moves_between_devices_through_a_file(cupy, small, tmp_path):
    X, y = small
    for source in ("gpu", "cpu"):
        model = fit(X, y, source, cell_size=10)
        model.unlearn(X[:5], y[:5])
        model.save(tmp_path / "model", with_rows=True)
        loaded = [MUMIForestClassifier.load(tmp_path / "model", device=d) for d in ("cpu", "gpu")]
        assert [each.device_ for each in loaded] == ["cpu", "gpu"]
        for each in loaded:
            assert_same_state(snapshot(each), snapshot(model))
            each.unlearn(X[5:9], y[5:9])
        assert_same_state(*map(snapshot, loaded))


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_asking_for_a_missing_gpu_names_the_cause(small):
    with pytest.raises(RuntimeError, match=r"needs a working GPU, but (CuPy|CUDA)"):
        fit(*small, "gpu")
    assert kernels.select_device("auto", 1).name == "cpu"


def test_the_cpu_knows_its_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("mumi_gpu.kernels.devices.cpu._CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    assert Cpu().spare_bytes() == 500
    (tmp_path / "memory.current").write_text("300\n")
    for limit, spare in (("max\n", 500), ("700\n", 200)):
        (tmp_path / "memory.max").write_text(limit)
        assert Cpu().spare_bytes() == spare
