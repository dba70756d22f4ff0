"""What the layers above may ask of a device."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray
from mumi_gpu.kernels.devices.kernel import Kernel, Work
from mumi_gpu.kernels.devices.threads import count_threads, run_each


class Device(ABC):
    name: str
    xp: Any  # NumPy or CuPy
    has_lazy_pages: bool  # whether an array takes memory only where it has been written

    def __init__(self, n_jobs: int | None = -1) -> None:
        self.n_jobs = n_jobs

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    @property
    @abstractmethod
    def host(self) -> "Device":
        """The CPU, for work that is too small to be worth a launch and a wait."""

    @abstractmethod
    def to_device(self, array: Array) -> DeviceArray: ...

    @abstractmethod
    def upload(self, *arrays: Array) -> Sequence[DeviceArray]:
        """Return several arrays on this device, contiguous, after one copy."""

    @staticmethod
    def to_host(array: Array) -> HostArray:
        return array if isinstance(array, np.ndarray) else array.get()

    @abstractmethod
    def fetch(self, *arrays: DeviceArray) -> Sequence[HostArray]:
        """Return several of this device's arrays on the host, after one wait."""

    @abstractmethod
    def counters(self, n_items: int, dtype: Any) -> DeviceArray:
        """Return zeros for a kernel to count in. They cost no launch to make, nor to `fetch`."""

    @abstractmethod
    def active(self, waits: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which new arrays land here, and at whose end all work is done.

        A caller that enters another before it gives up its locks need not have this one wait.
        """

    @abstractmethod
    def spare_bytes(self) -> float:
        """Return how large an array may be without crowding out other work."""

    @abstractmethod
    def working_bytes(self) -> int:
        """Return how much memory one step of a long job should take."""

    @abstractmethod
    def batches(self, n_rows: int, row_bytes: int) -> list[slice]:
        """Cut rows into batches that fit this device's working memory."""

    @abstractmethod
    def run_each[Item](
        self, task: Callable[[Item], object], items: Sequence[Item], uploads: bool = False
    ) -> None:
        """Call `task` on every item, several at a time if that pays.

        `uploads` says that the tasks copy much from the host.
        """

    def run_on_host[Item](self, task: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Share out tasks that do not touch the device."""
        run_each(task, items, count_threads(self.n_jobs))

    @abstractmethod
    def run(self, kernel: Kernel, work: Work, **args: Any) -> Sequence[HostArray]:
        """Run a primitive, and return its `results` on the host."""
