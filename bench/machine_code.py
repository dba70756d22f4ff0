"""Compile every kernel variant with NVRTC, which needs no GPU, and report on the machine code."""

import argparse
import importlib
import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import pandas as pd

from mumi_gpu import kernels
from mumi_gpu.kernels.devices.kernel import KERNELS, Kernel
from mumi_gpu.kernels.devices.launching import OPTIONS, kernel_source

UNWANTED = ["stack_bytes", "spilled_bytes", "fused", "flushing", "spinning"]
# In PTX: a fused multiply-add, or a product without a rounding mode, which the assembler may fuse.
_FUSED = r"\b(?:fma|mad)\.[\w.]*f(?:32|64)\b|\bmul(?:\.ftz)?\.f(?:32|64)\b"
# In PTX: a change of a float's sign that would also wipe a subnormal. We keep integers in some.
_FLUSHING = r"\b(?:abs|neg)\.ftz\b"
# In the machine code: an atomic that loops on compare-and-swap.
_SPINNING = r"\bATOM\w*\.CAST\.SPIN"


def all_kernels() -> list[Kernel]:
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return KERNELS


def all_variants() -> list[tuple[str, dict[str, int]]]:
    """Return each file with each set of macros that any of its kernels may be compiled with."""
    macros: dict[str, dict[str, Sequence[int]]] = {}
    for kernel in all_kernels():
        widths = dict.fromkeys(sorted(kernel.struct.width_macros()), (4, 8))
        macros.setdefault(kernel.file, {}).update(widths, **kernel.options)
    return [
        (file, dict(zip(choices, values, strict=True)))
        for file, choices in sorted(macros.items())
        for values in product(*choices.values())
    ]


class Usage(NamedTuple):
    """What one kernel needs, and how many instructions of each unwanted kind it has."""

    kernel: str
    stack_bytes: int
    spilled_bytes: int
    registers: int
    fused: int
    flushing: int
    spinning: int


def _compile(source: str, options: Sequence[str]) -> tuple[str, str, bytes]:
    """Return the compiler's log, the PTX and the cubin."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])

    def output(name: str) -> bytes:
        buffer = b" " * int(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer

    try:
        log = output("ProgramLog").decode()
        if status or "warning" in log:
            raise RuntimeError(log)
        return log, output("PTX").decode(), output("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _disassemble(cubin: bytes) -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        program = str(find_nvidia_binary_utility("nvdisasm"))
        return subprocess.check_output([program, "-c", file.name], text=True)


def _by_kernel(heading: str, text: str) -> dict[str, str]:
    _, *parts = re.split(heading, text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def inspect(source: str, architecture: str, options: Sequence[str] = OPTIONS) -> list[Usage]:
    # CuPy adds -ftz=true. A cached compilation would print no report.
    more = "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"
    log, ptx, cubin = _compile(source, [*options, *more])
    ptx_of = _by_kernel(r"\.entry (\w+)", ptx)
    machine_code_of = _by_kernel(r"\n\.text\.(\w+):", _disassemble(cubin))
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+)"
    return [
        Usage(
            kernel=name,
            stack_bytes=int(stack),
            spilled_bytes=int(spilled),
            registers=int(registers),
            fused=len(re.findall(_FUSED, ptx_of[name])),
            flushing=len(re.findall(_FLUSHING, ptx_of[name])),
            spinning=len(re.findall(_SPINNING, machine_code_of[name])),
        )
        for name, stack, spilled, registers in re.findall(pattern, log, re.S)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="sm_90")
    architecture = parser.parse_args().architecture
    sources = (kernel_source(file, **macros) for file, macros in all_variants())
    table = pd.DataFrame([usage for source in sources for usage in inspect(source, architecture)])
    print("The most of any variant:", table.groupby("kernel").max().to_string(), sep="\n")
    if table[UNWANTED].any(axis=None):
        raise SystemExit(f"Each of these must be 0: {', '.join(UNWANTED)}.")


if __name__ == "__main__":
    main()
