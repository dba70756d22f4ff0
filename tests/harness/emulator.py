"""Compile a kernel with g++, and launch it after checking its arguments against its signature."""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# The sanitizer only reports accesses; `runtime.cpp` judges them.
INSTRUMENT = [
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]
DTYPES = {
    "bool": np.bool_,
    "int": np.int32,
    "Task": np.int32,
    "Extent": np.float64,
    "Split": np.uint64,
    "Subtree": np.int64,
    "unsigned int": np.uint32,
    "long long int": np.int64,
    "long long unsigned int": np.uint64,
    "float": np.float32,
    "double": np.float64,
}
_building = threading.Lock()


class KernelFault(RuntimeError):
    pass


def kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", source)


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    runtime = [HERE / "runtime.cpp", "-U_FORTIFY_SOURCE", "-O2", "-c"]
    subprocess.run([*COMPILE, *runtime, "-o", Path(folder.name, "runtime.o")], check=True)
    return folder


@functools.cache
def _build(source):
    folder = Path(_folder().name)
    library = folder / f"{_build.cache_info().misses}.so"
    exports = "".join(f"EXPORT({name})\n" for name in kernel_names(source))
    text = f'#include "{HERE / "prelude.h"}"\n{source}\n{exports}'
    link = ["-shared", "-Wl,-Bsymbolic", folder / "runtime.o", "-o", library]
    subprocess.run([*COMPILE, *INSTRUMENT, *link, "-xc++", "-"], input=text.encode(), check=True)
    built = ctypes.PyDLL(str(library))  # keeps the GIL, so launches never overlap
    built.launch.restype = ctypes.c_char_p
    return built


@functools.cache
def _load(source, name):
    built = _build(source)
    describe = built[f"parameters_{name}"]
    describe.restype = ctypes.c_char_p
    listed = re.search(r"\{(.*)\}", describe().decode())[1]
    return built, built[f"run_{name}"], listed.replace("const ", "").split(", ")


def launch(source, name, n_blocks, n_threads, shared_bytes, arguments):
    """Run a kernel. An argument is a NumPy array for a pointer, None, or a NumPy scalar."""
    with _building:
        built, run_thread, parameters = _load(source, name)
    if len(arguments) != len(parameters):
        raise TypeError(f"{name} takes {len(parameters)} arguments, got {len(arguments)}")
    dtypes = DTYPES | {"Node": np.uint64 if "#define WORD_BYTES 8" in source else np.uint32}
    values, spans = [], []
    for place, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        is_pointer, dtype = parameter.endswith("*"), dtypes[parameter.rstrip("*")]
        if is_pointer and argument is None:
            values.append(np.zeros(1, np.uintp))
        elif (
            not isinstance(argument, np.ndarray if is_pointer else np.generic)
            or argument.dtype != dtype
        ):
            got = getattr(argument, "dtype", type(argument))
            raise TypeError(f"argument {place} of {name} must be {parameter}, got {got}")
        elif not is_pointer:
            values.append(np.array([argument]))
        elif not argument.flags.c_contiguous:
            raise TypeError(f"argument {place} of {name} is strided")
        else:
            values.append(np.array([argument.ctypes.data], np.uintp))
            spans.append((argument.ctypes.data, argument.ctypes.data + argument.nbytes))
    pointers, spans = (
        np.array([value.ctypes.data for value in values], np.uintp),
        np.array(spans, np.uintp),
    )
    words = (n_blocks, n_threads, shared_bytes, pointers.ctypes.data, spans.ctypes.data, len(spans))
    if fault := built.launch(run_thread, *map(ctypes.c_size_t, words)):
        raise KernelFault(f"{name}: {fault.decode()}")
