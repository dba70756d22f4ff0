import itertools
import shutil
import sys

import pytest
from hypothesis import HealthCheck, settings

from mumi_gpu import kernels
from mumi_gpu._masking.local import calibration
from mumi_gpu._sample_data import make_collisions
from mumi_gpu._training import trainers
from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.devices import gpu
from tests.harness import cupy as stand_in

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
HAS_GPU = kernels.gpu_problem() is None
SMALL_TILES = {"THREADS": 64, "SORTED_TILES": 2, "BINNED_TILES": 2, "SWEPT_LEVELS": 3}
REAL_TILES = {name: getattr(tiling, name) for name in SMALL_TILES}


@pytest.hookimpl(tryfirst=True)  # before `-m` picks tests by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "cupy" in item.fixturenames or parameters.get("device") == "gpu":
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") or "emulated" in item.fixturenames:
            item.add_marker("slow")
        if "imblearn" in item.fixturenames:
            item.add_marker("imblearn")
    # One worker starts on tests that need no Numba, while the other fills Numba's cache.
    items.sort(key=lambda item: item.path.name != "test_machine_code.py")


@pytest.fixture
def emulated(monkeypatch):
    """Put the stand-in in CuPy's place."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the kernel harness needs Linux and g++")
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    monkeypatch.setattr(trainers, "has_cuml", lambda: False)
    monkeypatch.setattr(stand_in, "downloads", [])
    monkeypatch.setattr(stand_in, "launches", [])
    monkeypatch.setattr(stand_in, "allocator", stand_in.MemoryPool().malloc)
    # Small tiles are quick to emulate, and send modest nodes through the stages for large ones.
    for name, value in SMALL_TILES.items():
        monkeypatch.setattr(tiling, name, value)
    monkeypatch.setattr(calibration, "_MOST_TREES", 3)  # more probe trees only take longer
    monkeypatch.setattr(stand_in.emulator, "seeds", itertools.count(1))
    gpu.card_of.cache_clear()
    kernels.gpu_problem.cache_clear()
    yield stand_in
    kernels.gpu_problem.cache_clear()


@pytest.fixture
def full_size(emulated, monkeypatch):
    """The stand-in, with the block sizes and limits that a card gets."""
    for name, value in REAL_TILES.items():
        monkeypatch.setattr(tiling, name, value)
    return emulated


@pytest.fixture
def cupy(request, monkeypatch):
    """The real CuPy on a GPU, or else the stand-in. scikit-learn trains, so that devices agree."""
    monkeypatch.setattr(trainers, "has_cuml", lambda: False)
    return sys.modules["cupy"] if HAS_GPU else request.getfixturevalue("emulated")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "gpu":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture
def imblearn():
    return pytest.importorskip("imblearn")


@pytest.fixture(scope="session")
def small():
    return make_collisions(300, seed=0)


@pytest.fixture(scope="session")
def probe():
    return make_collisions(200, seed=1)[0]
