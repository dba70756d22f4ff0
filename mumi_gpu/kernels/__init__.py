"""The primitives that everything else is built on, each a CUDA kernel with a Numba twin."""

import functools
import importlib
import sys
from typing import Any

from mumi_gpu.kernels.cpu.split import SplitRule
from mumi_gpu.kernels.devices.cpu import Cpu
from mumi_gpu.kernels.devices.device import Device, Walkable
from mumi_gpu.kernels.devices.gpu import Gpu

__all__ = [
    "Cpu",
    "Device",
    "Gpu",
    "SplitRule",
    "Walkable",
    "gpu_problem",
    "is_cupy",
    "select_device",
]


def is_cupy(data: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(data, cupy.ndarray)


@functools.cache
def gpu_problem() -> str | None:
    """Say why no GPU can be used, if none can."""
    try:
        n_devices = importlib.import_module("cupy").cuda.runtime.getDeviceCount()
    except ImportError as error:
        return f"CuPy cannot be imported ({error}); install the cu12 or cu13 extra"
    except RuntimeError as error:
        return f"CUDA reports: {error}"
    return None if n_devices else "CUDA finds no device"


def select_device(name: str, n_jobs: int | None) -> Device:
    """Resolve the ``device`` setting."""
    if name != "cpu" and gpu_problem() is None:
        return Gpu()
    if name == "gpu":
        raise RuntimeError(f"device='gpu' needs a working GPU, but {gpu_problem()}.")
    return Cpu(n_jobs)
