"""The primitives that everything else is built on.

A family of primitives, such as `walk`, has three files: `walk.py` describes the kernels and
allocates their outputs, `cpu/walk.py` has them in Numba, and `cuda/walk.cu` in CUDA. The layers
above import the first of these, and `core`, but nothing from `cpu`. Quicker forms of the plain
Numba kernels are in `cpu/tuned`.
"""

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray
from mumi_gpu.kernels.core.task import Task
from mumi_gpu.kernels.devices.cpu import Cpu
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.gpu import Gpu, gpu_problem, is_cupy

__all__ = [
    "Array",
    "Cpu",
    "Device",
    "DeviceArray",
    "Gpu",
    "HostArray",
    "Task",
    "gpu_problem",
    "is_cupy",
    "select_device",
]


def select_device(name: str, n_jobs: int | None) -> Device:
    """Resolve the ``device`` setting."""
    if name != "cpu" and gpu_problem() is None:
        return Gpu(n_jobs)
    if name == "gpu":
        raise RuntimeError(f"device='gpu' needs a working GPU, but {gpu_problem()}.")
    return Cpu(n_jobs)
