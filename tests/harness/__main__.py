"""Run a module with the stand-in in CuPy's place: ``python -m tests.harness bench.gpu ...``."""

import runpy
import sys

from mumi_gpu._training import trainers
from tests.harness import cupy

sys.modules["cupy"], trainers.has_cuml = cupy, lambda: False
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
