"""Compiled code that an older release left on disk does no harm."""

import importlib
import sys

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
