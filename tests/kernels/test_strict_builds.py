"""The CPU kernels stay within their arrays, and give the same results without AVX-512."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# Between them these fit, predict and remove with both engines, and compare with pinned results.
TESTS = [
    "tests/training/test_exact_checksums.py",
    "tests/kernels/test_walk.py",
    "tests/methods/test_regrow.py",
]
WITHOUT_AVX_512 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}
PAST_THE_END = """
import numpy as np
from mumi_gpu._data.row_index import digests_of
digests_of(np.ones(2, np.uint64), np.ones(1, np.int32))
"""


def test_with_bounds_checks_and_without_avx_512(tmp_path):
    # Numba's cache does not tell code with bounds checks from code without.
    settings = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    if platform.machine() == "x86_64":
        settings |= WITHOUT_AVX_512

    def python(*arguments):
        root = Path(__file__).parents[2]
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=root, env=settings, capture_output=True, text=True)

    assert "IndexError" in python("-c", PAST_THE_END).stderr
    done = python("-m", "pytest", "-q", *TESTS)
    assert done.returncode == 0, done.stdout
