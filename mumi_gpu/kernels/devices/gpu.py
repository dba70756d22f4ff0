"""Keep arrays on a CUDA card, through CuPy."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray
from mumi_gpu.kernels.devices import transfers
from mumi_gpu.kernels.devices.cpu import Cpu
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel, Work
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.threads import run_each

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


class _Card:
    """What all models on one card share."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.cupy = cupy
        self.number = number
        self.attributes = cupy.cuda.Device(number).attributes
        self.total_bytes = cupy.cuda.runtime.memGetInfo()[1]
        # Importing cuML or cuDF leaves CuPy without a pool, so that every temporary is a
        # cudaMalloc.
        self.pool = cupy.cuda.MemoryPool()
        # A pool has an arena for each stream, so there are two for good and not one for each
        # thread.
        self.streams = [cupy.cuda.Stream() for _ in range(2)]
        self.counters = transfers.CounterBoard(cupy)
        self.kernels: dict[tuple[Any, ...], Any] = {}


card_of = functools.cache(_Card)


class Gpu(Device):
    """The CUDA device that is current when this object is made."""

    name = "gpu"
    has_lazy_pages = False

    def __init__(self, n_jobs: int | None = -1) -> None:
        super().__init__(n_jobs)
        self.xp = importlib.import_module("cupy")
        self.card = card_of(self.xp, self.xp.cuda.Device().id)

    @property
    def host(self) -> Device:
        return Cpu(self.n_jobs)

    def to_device(self, array: Array) -> DeviceArray:
        return self.xp.asarray(array)

    def upload(self, *arrays: Array) -> Sequence[DeviceArray]:
        return transfers.upload(self.xp, arrays)

    def fetch(self, *arrays: DeviceArray) -> Sequence[HostArray]:
        return transfers.download(self.xp, arrays)

    def counters(self, n_items: int, dtype: Any) -> DeviceArray:
        return self.card.counters.cut(n_items, dtype)

    @contextlib.contextmanager
    def active(self, waits: bool = True) -> Iterator[None]:
        cuda = self.xp.cuda
        with cuda.Device(self.card.number), cuda.using_allocator(self.card.pool.malloc):
            try:
                yield
            except BaseException:
                self._finish()
                raise
            if waits:
                self._finish()

    def _finish(self) -> None:
        self._synchronize()  # a caller's lock must outlast its kernels
        if self.card.pool.free_bytes() > _IDLE_SHARE * self.card.total_bytes:
            self.card.pool.free_all_blocks()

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

    def run_each[Item](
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

    def run(self, kernel: Kernel, work: Work, **args: Any) -> Sequence[HostArray]:
        if n_threads := work[0] * work[1]:  # with none, CuPy would run one block
            return kernel.launch(GpuCall(self, kernel, n_threads, args))
        return [self.to_host(args[name]) for name in kernel.results]

    def _synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()
