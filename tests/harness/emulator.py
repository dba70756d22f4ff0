"""Compile a kernel with g++, check its arguments, launch it, and judge what it did."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import subprocess
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import races

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "harness"
COMPILE = ["g++", "-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
OPTIMISE = ["-O2", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
# The sanitizer only reports accesses; `runtime.cpp` judges them. It would miss those in a memset.
INSTRUMENT = [
    "-O1",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fno-tree-loop-distribute-patterns",
]
DTYPES = {
    "int": np.int32,
    "unsigned int": np.uint32,
    "long long int": np.int64,
    "float": np.float32,
    "double": np.float64,
}
_building = threading.Lock()

seeds = itertools.count(1)  # of the order of each launch's blocks and threads
busiest = Counter()  # for each kernel, the most memory accesses that one block has made


class KernelFault(RuntimeError):
    pass


class Arguments(NamedTuple):
    """The bytes of each argument of a launch, and by name the arrays that they point to."""

    values: list
    arrays: dict


class _Launch(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("run_thread", "arguments", "spans", "n_spans", "n_blocks", "n_threads"),
            *("shared_bytes", "seed", "shared_races", "busiest"),
        )
    )


def kernel_names(source):
    """Return the kernels that a source defines, given the macros at its top."""
    source = subprocess.check_output(["g++", "-E", "-xc++", "-"], input=source, text=True)
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", source)


def _compiled(suffix, options, text):
    """Return the file that g++ makes of `text`. It is kept, since several processes need it."""
    name = hashlib.sha256(repr((options, text)).encode()).hexdigest()[:24]
    target = CACHE / f"{name}{suffix}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*COMPILE, *options, "-o", draft], input=text, text=True, check=True)
        draft.replace(target)
    return target


@functools.cache
def _build(source):
    from_input = ["-c", "-xc++", "-"]
    runtime = _compiled(".o", [*OPTIMISE, *from_input], (HERE / "runtime.cpp").read_text())
    exports = "".join(f"EXPORT({name})\n" for name in kernel_names(source))
    text = "\n".join([(HERE / "prelude.h").read_text(), source, exports])
    kernels = _compiled(".o", [*INSTRUMENT, *from_input], text)
    # Linked apart, so that the sanitizer's own library stays out.
    library = _compiled(".so", ["-shared", "-Wl,-Bsymbolic", str(kernels), str(runtime)], "")
    built = ctypes.PyDLL(str(library))  # keeps the GIL, so launches never overlap
    built.launch.restype = ctypes.c_char_p
    return built


@functools.cache
def _load(source, name):
    built = _build(source)
    describe = built[f"parameters_{name}"]
    describe.restype = ctypes.c_char_p
    listed = re.search(r"\{(.*)\}", describe().decode())[1]
    run_thread = ctypes.cast(built[f"run_{name}"], ctypes.c_void_p).value
    return built, run_thread, listed.replace("const ", "").split(", ")


def _check_arguments(name, parameters, given):
    """An argument is an array or None for a pointer, a NumPy scalar, or a struct's `Arguments`."""
    if len(given) != len(parameters):
        raise TypeError(f"{name} takes {len(parameters)} arguments, got {len(given)}")
    values, arrays = [], {}
    for place, (argument, parameter) in enumerate(zip(given, parameters, strict=True)):
        dtype = DTYPES.get(parameter.rstrip("*"))
        if dtype is None and isinstance(argument, Arguments):
            values += argument.values
            arrays |= argument.arrays
        elif parameter.endswith("*") and argument is None:
            values.append(np.zeros(1, np.uintp))
        elif not isinstance(
            argument, np.ndarray if parameter.endswith("*") else np.generic
        ) or argument.dtype != (dtype or np.void):
            got = getattr(argument, "dtype", type(argument))
            raise TypeError(f"argument {place} of {name} must be {parameter}, got {got}")
        elif parameter.endswith("*"):
            values.append(np.array([argument.ctypes.data], np.uintp))
            arrays[f"argument {place}"] = argument
        else:
            values.append(np.array([argument]))
    for label, array in arrays.items():
        if not array.flags.c_contiguous:
            raise TypeError(f"{label} of {name} is strided")
    return Arguments(values, arrays)


def _spans(arrays):
    """Return each array's span. One that lies within another is left out, to share its history."""
    ends = {label: (a.ctypes.data, a.ctypes.data + a.nbytes) for label, a in arrays.items()}
    spans, covered = {}, 0
    for label in sorted(ends, key=lambda label: (ends[label][0], -ends[label][1])):
        start, stop = ends[label]
        if stop > covered:
            spans[label] = (start, stop, arrays[label].itemsize, 0)
            covered = stop
    return list(spans), np.array(list(spans.values()), np.uintp).reshape(-1, 4)


def _check_races(name, found):
    for label, bits in found.items():
        allowed = races.ALLOWED.get((name, label))
        if pairs := races.pairs_in(bits) - (allowed.pairs if allowed else set()):
            raise KernelFault(f"{name}: a race on {label} ({', '.join(sorted(pairs))})")


def launch(source, name, n_blocks, n_threads, shared_bytes, given):
    with _building:
        built, run_thread, parameters = _load(source, name)
    values, arrays = _check_arguments(name, parameters, given)
    pointers = np.array([value.ctypes.data for value in values], np.uintp)
    labels, spans = _spans(arrays)
    wanted = _Launch(
        run_thread=run_thread,
        arguments=pointers.ctypes.data,
        spans=spans.ctypes.data,
        n_spans=len(spans),
        n_blocks=n_blocks,
        n_threads=n_threads,
        shared_bytes=shared_bytes,
        seed=next(seeds),
    )
    if fault := built.launch(ctypes.byref(wanted)):
        raise KernelFault(f"{name}: {fault.decode()}")
    busiest[name] = max(busiest[name], wanted.busiest)
    found = dict(zip(labels, spans[:, 3].tolist(), strict=True))
    _check_races(name, found | {"shared memory": wanted.shared_races})
