"""What a device must know to run a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any, TypeAlias

Work: TypeAlias = tuple[int, ...]
"""Items that the CPU's threads share, GPU threads per item, and rough CPU nanoseconds for each."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One primitive, described once for both devices.

    The CUDA kernel has the name of the Numba function, in the file of the same name. It takes the
    number of threads with work, the Numba function's arguments after `start` and `stop`, and then
    `sizes`. Every integer is an ``i64`` and every real a ``double``.

    Attributes
    ----------
    cpu : Numba function
    sizes : callable
        From the arguments, by name, to what CUDA cannot read off its bare pointers.
    widths : dict
        Macros that are set to the item size, 4 or 8, of the argument that they name.
    options : dict
        Macros that `launch` sets, each with all of its values.
    launch : callable
        Takes a `GpuCall`, and launches anything other than one thread an item.
    absent : dict
        What CUDA gets for a tuple that is None.
    """

    cpu: Any
    sizes: Callable[[Any], Sequence[int]] = lambda _: ()
    widths: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Sequence[int]] = field(default_factory=dict)
    launch: Callable[[Any], None] = lambda call: call.launch()
    absent: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return str(self.cpu.__name__)

    @cached_property
    def file(self) -> str:
        return str(self.cpu.__module__.rpartition(".")[2])

    @cached_property
    def parameters(self) -> list[str]:
        return list(signature(self.cpu).parameters)[2:]
