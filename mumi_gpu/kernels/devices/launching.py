"""Turn one call of a primitive into launches of CUDA kernels."""

import re
from collections.abc import Mapping
from importlib import resources
from types import SimpleNamespace
from typing import Any

import numpy as np

from mumi_gpu.kernels.devices.kernel import KERNELS, Kernel

# Fused multiply-adds round differently from the CPU, which could change a choice of split.
OPTIONS = ("--std=c++17", "--fmad=false")
BLOCK = 256
_DEFAULT_SHARED_BYTES = 48 << 10
# What one multiprocessor can hold at a time.
_RESIDENT_BLOCKS = 32
_RESIDENT_THREADS = 2048


def kernel_source(file: str, **macros: int) -> str:
    """Return all the text to compile. CuPy's disk cache would not notice a change in an include."""
    folder = resources.files("mumi_gpu.kernels") / "cuda"

    def read(name: str) -> str:
        return re.sub(r'#include "(.+)"', lambda found: read(found[1]), (folder / name).read_text())

    defines = [f"#define {name} {value}\n" for name, value in sorted(macros.items())]
    own = (kernel.struct for kernel in KERNELS if kernel.file == file)
    structs = {part.name: part.declaration() for struct in own for part in struct.with_nested()}
    return "".join([*defines, read("common.cuh"), *structs.values(), read(f"{file}.cu")])


class GpuCall:
    """The arguments of one call, as `args` for Python and as a struct for its launches."""

    def __init__(self, gpu: Any, kernel: Kernel, n_threads: int, args: Mapping[str, Any]) -> None:
        self.gpu = gpu
        self.n_threads = n_threads
        self.args = SimpleNamespace()
        self._kernel = kernel
        self._struct = np.zeros(1, kernel.struct.dtype)
        self._macros: dict[str, int] = {}
        self.set(**dict(zip(kernel.parameters, kernel.in_order(args), strict=True)))

    def set(self, **fields: Any) -> None:
        """Fill in fields for the launches that follow. The call keeps their arrays alive."""
        vars(self.args).update(fields)
        self._kernel.struct.fill(self._struct[0], fields, self._macros)

    def choose(self, **options: int) -> None:
        """Pick the variant for the launches that follow."""
        self._macros.update(options)

    def launch(
        self,
        stage: str | None = None,
        n_threads: int | None = None,
        block: int = BLOCK,
        shared_bytes: int = 0,
    ) -> None:
        """Launch the kernel, or a `stage` of it that has its own name."""
        n_threads = self.n_threads if n_threads is None else n_threads
        compiled = self._compiled(stage or self._kernel.name)
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            compiled.max_dynamic_shared_size_bytes = max(
                shared_bytes, compiled.max_dynamic_shared_size_bytes
            )
        self._struct["n_threads"] = n_threads
        # CuPy passes a host array with one item by value.
        n_blocks = max(1, -(-n_threads // block))
        compiled((n_blocks,), (block,), (self._struct,), shared_mem=shared_bytes)

    def count_blocks(self, n_items: int, block: int) -> int:
        """Return how many blocks to start for items that they loop over: at most a full card."""
        resident = min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // block)
        return int(min(n_items, resident * self.gpu.card.attributes["MultiProcessorCount"]))

    def _compiled(self, name: str) -> Any:
        key = (name, *sorted(self._macros.items()))
        kernels = self.gpu.card.kernels
        if key not in kernels:
            source = kernel_source(self._kernel.file, **self._macros)
            kernels[key] = self.gpu.xp.RawKernel(source, name, options=OPTIONS)
        return kernels[key]
