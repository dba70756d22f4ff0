"""Compile every kernel variant with NVRTC, which needs no GPU, and report its registers."""

import argparse
import re
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from mumi_gpu.kernels.devices.gpu import OPTIONS, kernel_source

_LAYOUTS = [("u32", "u32"), ("u64", "u32"), ("u64", "u64")]
VARIANTS: list[tuple[str, dict[str, Any]]] = [
    *(
        ("walk", {"WORD": word, "KEY": key, "TILED": tiled, "REGISTER_CLASSES": n_classes})
        for (word, key), tiled, n_classes in product(_LAYOUTS, (0, 1), (0, 2, 8))
    ),
    *(("rows", {"KEY": key, "VALUE_BYTES": size}) for key, size in product(("u32", "u64"), (4, 8))),
    *(("leaves", {"WORD": word}) for word in ("u32", "u64")),
    ("features", {}),
    ("grow", {}),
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
        [usage for variant in VARIANTS for usage in compile_variant(*variant, architecture)]
    )
    summary = table.groupby("kernel").agg(
        fewest_registers=("registers", "min"),
        most_registers=("registers", "max"),
        spilled_bytes=("spilled_bytes", "max"),
    )
    print(summary.to_string())


if __name__ == "__main__":
    main()
