"""The CUDA kernels and their twins give equal results through the public interface."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from mumi_gpu import MUMIForestClassifier, kernels
from mumi_gpu.kernels import Cpu, Gpu
from tests.conftest import HAS_GPU
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot

CASES = {
    "binary": ((300, 9, 2), {}),
    "soft with mixed leaves": ((300, 9, 3), {"voting": "soft", "min_samples_leaf": 4}),
    "entropy and NaN": ((250, 6, 4, 0, 0.15), {"criterion": "entropy", "max_depth": 6}),
    "extra trees": ((200, 6, 2, 0, 0.1), {"splitter": "random", "bootstrap": False}),
    "weights": ((300, 5, 2), {"class_weight": "balanced_subsample", "max_samples": 0.7}),
    "least gain": ((300, 5, 2), {"min_impurity_decrease": 0.004}),
    "wide": ((90, 1200, 2), {"n_estimators": 5, "max_features": 6}),
    "many classes": ((360, 4, 120), {"n_estimators": 5, "max_depth": 6, "voting": "soft"}),
    "nodes beyond shared memory": (
        (2000, 4, 2),
        {"n_estimators": 3, "max_depth": 3, "cell_size": 2000},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_both_devices_reach_the_same_model(cupy, case):
    shape, params = CASES[case]
    X, y = blobs(*shape)
    models = [
        fit(X, y, name, **{"n_image_trees": 2, "cell_size": 30} | params) for name in ("cpu", "gpu")
    ]
    assert [model.device_ for model in models] == ["cpu", "gpu"]
    for start, method in zip(range(0, 60, 15), ("local", "regrow", "global", "local"), strict=True):
        rows, rest = slice(start, start + 15), slice(start + 15, None)
        for model in models:
            model.set_params(method=method).unlearn(X[rows], y[rows], retained=(X[rest], y[rest]))
            assert_tidy(model)
        assert_same_state(*map(snapshot, models))
    for output in ("predict", "predict_proba", "apply"):
        np.testing.assert_array_equal(*(getattr(model, output)(X) for model in models))


def test_cupy_rows_stay_on_the_device(emulated, small):
    X, y = map(emulated.asarray, small)
    model = fit(*small, "gpu", n_image_trees=2)
    emulated.downloads.clear()
    outputs = model.predict(X), model.predict_proba(X)
    assert all(isinstance(output, emulated.ndarray) for output in outputs)
    assert not emulated.downloads
    model.unlearn(X[:5], y[:5])
    model.unlearn(X[5:10], y[5:10], retained=(X[10:], y[10:]))
    model.set_params(method="global").unlearn(X[10:15], y[10:15])
    assert max(emulated.downloads) < 5 * X.shape[1] * X.itemsize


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
    np.testing.assert_array_equal(on_gpu.predict(X), on_cpu.predict(X))
    assert emulated.launches.count("encode_rows") > 1
    assert emulated.launches.count("tally_votes") > emulated.launches.count("encode_rows")
    np.testing.assert_array_equal(on_gpu.predict_proba(X[:600]), on_cpu.predict_proba(X[:600]))


def test_retained_rows_stream_when_they_do_not_fit(cupy, monkeypatch, small):
    X, y = small
    expected, model = fit(X, y, cell_size=40), fit(X, y, "gpu", cell_size=40)
    monkeypatch.setattr(Gpu, "spare_bytes", lambda _: 0)
    monkeypatch.setattr(
        Gpu, "batches", lambda _, n, __: [slice(i, min(i + 70, n)) for i in range(0, n, 70)]
    )
    expected.unlearn(X[:3], y[:3], retained=(X[3:], y[3:]))
    model.unlearn(X[:3], y[:3], retained=(cupy.asarray(X[3:]), cupy.asarray(y[3:])))
    assert_same_state(snapshot(model), snapshot(expected))


def test_a_model_moves_between_devices_through_a_file(cupy, small, tmp_path):
    X, y = small
    for source, target in (("gpu", "cpu"), ("cpu", "gpu")):
        model = fit(X, y, source)
        model.unlearn(X[:5], y[:5])
        model.save(tmp_path / "model")
        loaded = MUMIForestClassifier.load(tmp_path / "model", device=target)
        assert loaded.device_ == target
        for each in (model, loaded):
            each.unlearn(X[5:9], y[5:9])
        assert_same_state(snapshot(loaded), snapshot(model))


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_asking_for_a_missing_gpu_names_the_cause(small):
    with pytest.raises(RuntimeError, match=r"needs a working GPU, but (CuPy|CUDA)"):
        fit(*small, "gpu")
    assert kernels.select_device("auto", 1).name == "cpu"
