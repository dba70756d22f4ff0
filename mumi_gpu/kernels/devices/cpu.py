"""Run the Numba kernels on threads."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.cpu.tuned import paths
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel, Work
from mumi_gpu.kernels.devices.threads import count_threads

# Waking another thread takes about this many nanoseconds.
_HANDOVER = 100_000
_NO_CONTEXT = contextlib.nullcontext()
_CGROUP = Path("/sys/fs/cgroup")


class Cpu(Device):
    name = "cpu"
    xp = np
    has_lazy_pages = True

    @property
    def host(self) -> Device:
        return self

    def to_device(self, array: Array) -> Array:
        return self.to_host(array)

    def upload(self, *arrays: Array) -> Sequence[Array]:
        return [np.ascontiguousarray(array) for array in arrays]

    def fetch(self, *arrays: Array) -> Sequence[Array]:
        return arrays

    def counters(self, n_items: int, dtype: Any) -> Array:
        return np.zeros(n_items, dtype)

    def active(self, waits: bool = True) -> contextlib.AbstractContextManager[Any]:
        return _NO_CONTEXT

    def spare_bytes(self) -> float:
        available = psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
            limit, used = (
                int((_CGROUP / f"memory.{name}").read_text()) for name in ("max", "current")
            )
            available = min(available, limit - used)
        return available / 2

    def working_bytes(self) -> int:
        return 256 << 20

    def batches(self, n_rows: int, row_bytes: int) -> list[slice]:
        n_threads = count_threads(self.n_jobs)
        most = max(1, min(8 << 20, (64 << 20) // n_threads) // row_bytes)
        n_batches = -(-n_rows // most)
        if n_rows >= 64 * n_threads:
            n_batches += -n_batches % n_threads
        return _cut(n_rows, n_batches)

    def run_each[Item](
        self, task: Callable[[Item], object], items: Sequence[Item], uploads: bool = False
    ) -> None:
        self.run_on_host(task, items)

    def run(self, kernel: Kernel, work: Work, **args: Any) -> Sequence[Array]:
        n_items, width, nanoseconds = work
        values = kernel.in_order(args)
        if kernel.has_tuned_paths:
            values.append(paths.enabled)
        n_parts = n_items * width * nanoseconds // (2 * _HANDOVER)
        if n_parts < 2:
            kernel.cpu(0, n_items, *values)
        else:
            n_threads = count_threads(self.n_jobs)
            # Long jobs are cut finer, so that threads end together when items differ in cost.
            n_parts = min(n_items, n_parts, n_threads * (8 if n_parts > 500 else 1))
            self.run_each(
                lambda part: kernel.cpu(part.start, part.stop, *values), _cut(n_items, n_parts)
            )
        return [args[name] for name in kernel.results]


def _cut(n_items: int, n_parts: int) -> list[slice]:
    edges = [n_items * part // max(n_parts, 1) for part in range(n_parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges) if start < stop]
