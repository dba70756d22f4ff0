"""Trouble with compiled code may cost a compile, and never a failure."""

import importlib
import multiprocessing
import sys
import threading
import time

import numba
import pytest
from numba.core.compiler_lock import global_compiler_lock

SOURCE = """
from typing import NamedTuple
from mumi_gpu.kernels.core.jit import compiled

class {name}(NamedTuple):
    size: int

@compiled
def size_of(box):
    return box.size
"""


def test_an_index_that_names_a_renamed_type_is_replaced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    cache_hits = []
    for name in ("Old", "Renamed", "Renamed"):
        (tmp_path / "boxes.py").write_text(SOURCE.format(name=name))
        importlib.invalidate_caches()
        boxes = importlib.import_module("boxes")
        try:
            assert boxes.size_of(getattr(boxes, name)(3)) == 3
            cache_hits.append(len(boxes.size_of.stats.cache_hits))
        finally:
            del sys.modules["boxes"]
    assert cache_hits == [0, 0, 1]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("n_kept", [0, 30])
def test_a_file_that_was_cut_short_costs_one_compile(tmp_path, monkeypatch, suffix, n_kept):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "boxes.py").write_text(SOURCE.format(name="Box"))
    importlib.invalidate_caches()
    cache_hits = []
    for run in range(3):
        boxes = importlib.import_module("boxes")
        try:
            assert boxes.size_of(boxes.Box(3)) == 3
            cache_hits.append(len(boxes.size_of.stats.cache_hits))
        finally:
            del sys.modules["boxes"]
        if run == 0:
            (file,) = tmp_path.glob(f"cache/**/*.{suffix}")
            file.write_bytes(file.read_bytes()[:n_kept])
    assert cache_hits == [0, 0, 1]


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_forked_during_a_compile_can_compile():
    has_started = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            has_started.set()
            time.sleep(0.3)

    threading.Thread(target=compile_slowly).start()
    has_started.wait()
    child = multiprocessing.get_context("fork").Process(target=numba.njit(lambda: 1), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
