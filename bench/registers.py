"""Compile every kernel variant with NVRTC, which needs no GPU, and report its registers."""

import argparse
import importlib
import pkgutil
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from mumi_gpu import kernels
from mumi_gpu.kernels.devices.gpu import OPTIONS, kernel_source
from mumi_gpu.kernels.devices.kernel import Kernel


def all_kernels() -> list[Kernel]:
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    ]
    found = (value for module in modules for value in vars(module).values())
    return [value for value in found if isinstance(value, Kernel)]


def all_variants() -> list[tuple[str, dict[str, int]]]:
    """Return each file with each set of macros that any of its kernels may be compiled with."""
    macros: dict[str, dict[str, Sequence[int]]] = {}
    for kernel in all_kernels():
        macros.setdefault(kernel.file, {}).update(dict.fromkeys(kernel.widths, (4, 8)))
        macros[kernel.file].update(kernel.options)
    return [
        (file, dict(zip(choices, values, strict=True)))
        for file, choices in macros.items()
        for values in product(*choices.values())
    ]


class Usage(NamedTuple):
    kernel: str
    stack_bytes: int
    spilled_bytes: int
    registers: int


def compile_variant(file: str, variant: dict[str, Any], architecture: str) -> list[Usage]:
    from cuda.bindings import nvrtc

    source = kernel_source(file, **variant).encode()
    _, program = nvrtc.nvrtcCreateProgram(source, f"{file}.cu".encode(), 0, [], [])
    # CuPy adds -ftz=true. A cached compilation would print no report.
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    if status or b"warning" in log:
        raise RuntimeError(log.decode())
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+)"
    return [
        Usage(name, *map(int, sizes)) for name, *sizes in re.findall(pattern, log.decode(), re.S)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="sm_90")
    architecture = parser.parse_args().architecture
    table = pd.DataFrame(
        [usage for variant in all_variants() for usage in compile_variant(*variant, architecture)]
    )
    summary = table.groupby("kernel").agg(
        fewest_registers=("registers", "min"),
        most_registers=("registers", "max"),
        spilled_bytes=("spilled_bytes", "max"),
    )
    print(summary.to_string())


if __name__ == "__main__":
    main()
