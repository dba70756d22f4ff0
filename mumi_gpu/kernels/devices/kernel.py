"""What a device must know to run a kernel."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from typing import Any

from mumi_gpu.kernels.devices.structs import Struct

type Work = tuple[int, ...]
"""Items that the CPU's threads share, GPU threads per item, and rough CPU nanoseconds for each."""

KERNELS: list["Kernel"] = []
"""Every kernel whose family has been imported."""


class Kernel:
    """One primitive, described once for both devices.

    The CUDA kernel has the name of the Numba function, in the file of the same name. It takes one
    struct, which is generated from `fields`: for ``find_leaves``, a ``FindLeaves``. That also has
    ``n_threads``, the number of threads with work.

    Parameters
    ----------
    cpu : Numba function
        It takes a range ``start, stop`` of items, and then the arguments of the call. If its last
        parameter is `paths`, the device fills that in from `cpu.tuned.paths`.
    launch : callable, optional
        Takes a `GpuCall`, and launches anything other than one thread an item. If the kernel has
        `results`, it returns those.
    options : dict, optional
        Macros that `launch` sets, each with all of its values.
    results : tuple of str, optional
        The arguments that the call returns, on the host.
    **fields
        The declaration, as `structs` describes, of each argument and of all that `launch` adds.
    """

    def __init__(
        self,
        cpu: Any,
        launch: Callable[[Any], Any] = lambda call: call.launch(),
        options: Mapping[str, Sequence[int]] | None = None,
        results: tuple[str, ...] = (),
        **fields: str | Struct,
    ) -> None:
        self.cpu = cpu
        self.launch = launch
        self.options = options or {}
        self.results = results
        self.name: str = cpu.__name__
        self.file: str = cpu.__module__.rpartition(".")[2]
        names = list(signature(cpu).parameters)[2:]
        self.has_tuned_paths = names[-1] == "paths"
        self.parameters = names[:-1] if self.has_tuned_paths else names
        self.struct = Struct(self.name.title().replace("_", ""), n_threads="i64", **fields)
        KERNELS.append(self)

    def in_order(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Return named arguments in the order of the Numba function, which must take just these."""
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self.name} takes {self.parameters}, got {list(arguments)}.")
        return [arguments[name] for name in self.parameters]
