"""Compile and launch the CUDA kernels through CuPy."""

import contextlib
import functools
import importlib
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from types import SimpleNamespace
from typing import Any

import numpy as np

from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel, Work
from mumi_gpu.kernels.devices.threads import Item, run_each

# Fused multiply-adds round differently from the CPU, which could change a choice of split.
OPTIONS = ("--std=c++17", "--fmad=false")
BLOCK = 256
_DEFAULT_SHARED_BYTES = 48 << 10
# The share of the card's memory that may stay in our pool, unused, between calls.
_IDLE_SHARE = 1 / 16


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


def kernel_source(file: str, **macros: int) -> str:
    """Return all the text to compile. CuPy's disk cache would not notice a change in an include."""
    folder = resources.files("mumi_gpu.kernels") / "cuda"
    defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    text = '#include "common.cuh"\n' + (folder / f"{file}.cu").read_text()
    return defines + re.sub(r'#include "(.+)"', lambda found: (folder / found[1]).read_text(), text)


class _Card:
    """What all models on one card share."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.cupy, self.number = cupy, number
        self.attributes = cupy.cuda.Device(number).attributes
        self.total_bytes = cupy.cuda.runtime.memGetInfo()[1]
        # Importing cuML or cuDF leaves CuPy without a pool, so that every temporary is a
        # cudaMalloc.
        self.pool = cupy.cuda.MemoryPool()
        # A pool has an arena for each stream, so there are two for good and not one for each
        # thread.
        self.streams = [cupy.cuda.Stream() for _ in range(2)]
        self.kernels: dict[tuple[Any, ...], Any] = {}


card_of = functools.cache(_Card)


class Gpu(Device):
    """The CUDA device that is current when this object is made."""

    name = "gpu"

    def __init__(self, n_jobs: int | None = -1) -> None:
        super().__init__(n_jobs)
        self.xp = importlib.import_module("cupy")
        self.card = card_of(self.xp, self.xp.cuda.Device().id)

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def fetch(self, *arrays: Array) -> Sequence[Array]:
        parts = [self.xp.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        ends = np.cumsum([len(part) for part in parts])
        copies = np.split(self.xp.concatenate(parts).get(), ends[:-1])
        return [
            copy.copy().view(array.dtype).reshape(array.shape)
            for copy, array in zip(copies, arrays, strict=True)
        ]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        cuda, pool = self.xp.cuda, self.card.pool
        with cuda.Device(self.card.number), cuda.using_allocator(pool.malloc):
            try:
                yield
            finally:
                self._synchronize()  # a caller's lock must outlast its kernels
                if pool.free_bytes() > _IDLE_SHARE * self.card.total_bytes:
                    pool.free_all_blocks()

    @contextlib.contextmanager
    def lent_to_cuml(self) -> Iterator[None]:
        """Free our idle memory for cuML, and undo the change of allocator that its import makes."""
        cuda = self.xp.cuda
        allocator = cuda.get_allocator()
        with cuda.Device(self.card.number):
            self.card.pool.free_all_blocks()
            try:
                yield
            finally:
                if cuda.get_allocator() != allocator:
                    cuda.set_allocator(allocator)

    def spare_bytes(self) -> float:
        return (self.xp.cuda.runtime.memGetInfo()[0] + self.card.pool.free_bytes()) / 4

    def working_bytes(self) -> int:
        return self.card.total_bytes // 32

    def batches(self, n_rows: int, row_bytes: int) -> list[slice]:
        budget = 1 << 20
        if n_rows * row_bytes > budget:
            budget = max(budget, min(256 << 20, int(self.spare_bytes()) // 4))
        size = max(1, budget // row_bytes)
        return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]

    def run_each(
        self, task: Callable[[Item], object], items: Sequence[Item], uploads: bool = False
    ) -> None:
        if len(items) < 2 or not uploads:
            for item in items:
                task(item)
            return
        stopped = threading.Event()

        # With two streams, one batch is copied while the other is computed.
        def run_stream(number: int) -> None:
            try:
                with (
                    self.xp.cuda.Device(self.card.number),
                    self.card.streams[number],
                    self.active(),
                ):
                    for item in items[number::2]:
                        if not stopped.is_set():
                            task(item)
            except BaseException:
                stopped.set()
                raise

        self._synchronize()
        run_each(run_stream, (0, 1), 2)

    def run(self, kernel: Kernel, work: Work, *args: Any) -> None:
        if work[0] * work[1]:  # CuPy would run one block
            kernel.launch(GpuCall(self, kernel, work[0] * work[1], args))

    def _synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()


class GpuCall:
    """One call of a kernel, which its description turns into launches."""

    def __init__(self, gpu: Gpu, kernel: Kernel, n_threads: int, args: tuple[Any, ...]) -> None:
        self.gpu, self.n_threads, self._kernel = gpu, n_threads, kernel
        self.args = SimpleNamespace(**dict(zip(kernel.parameters, args, strict=True)))
        given = (
            kernel.absent.get(name) if arg is None else arg for name, arg in vars(self.args).items()
        )
        self._values = _typed((*given, *kernel.sizes(self.args)))
        self._widths = {
            macro: getattr(self.args, name).itemsize for macro, name in kernel.widths.items()
        }

    def launch(
        self,
        *extra: Any,
        stage: str | None = None,
        n_threads: int | None = None,
        block: int = BLOCK,
        shared_bytes: int = 0,
        **options: int,
    ) -> None:
        """Launch the kernel, or a `stage` of it with its own name, with `extra` arguments last."""
        n_threads = self.n_threads if n_threads is None else n_threads
        compiled = self._compiled(stage or self._kernel.name, self._widths | options)
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            compiled.max_dynamic_shared_size_bytes = max(
                shared_bytes, compiled.max_dynamic_shared_size_bytes
            )
        values = (np.int64(n_threads), *self._values, *_typed(extra))
        compiled((max(1, -(-n_threads // block)),), (block,), values, shared_mem=shared_bytes)

    def _compiled(self, name: str, macros: dict[str, int]) -> Any:
        key, kernels = (name, *macros.items()), self.gpu.card.kernels
        if key not in kernels:
            source = kernel_source(self._kernel.file, **macros)
            kernels[key] = self.gpu.xp.RawKernel(source, name, options=OPTIONS)
        return kernels[key]


def _typed(arguments: Sequence[Any]) -> list[Any]:
    """CuPy does not check arguments against the kernel, so every scalar gets one of two types."""
    values: list[Any] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            values += _typed(argument)
        elif isinstance(argument, int | np.integer | np.bool_):
            values.append(np.int64(argument))
        elif isinstance(argument, float):
            values.append(np.float64(argument))
        else:
            values.append(argument if argument is not None and argument.size else None)
    return values
