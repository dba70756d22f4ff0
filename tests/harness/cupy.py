"""A stand-in for CuPy that offers only what is listed here, and refuses what CuPy lets slip.

Host arrays never mix with device arrays, not even as indices. New memory is poisoned.
"""

import contextlib
import operator
from types import SimpleNamespace

import numpy as np

from . import emulator

FUNCTIONS = [
    "arange",
    "bincount",
    "concatenate",
    "count_nonzero",
    "cumsum",
    "diff",
    "flatnonzero",
    "full",
    "maximum",
    "ones",
    "searchsorted",
    "sort",
    "sqrt",
    "stack",
    "tile",
    "where",
    "zeros",
    "zeros_like",
]
METHODS = [
    "all",
    "any",
    "argmax",
    "astype",
    "copy",
    "max",
    "mean",
    "min",
    "ravel",
    "reshape",
    "searchsorted",
    "sum",
    "take",
    "view",
]
PROPERTIES = ["dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"]

free_bytes = 1 << 30
cache_bytes = 50 << 20
downloads = []  # the size of every array copied to the host
launches = []


def _inside(value):
    if isinstance(value, ndarray):
        return value._data
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if isinstance(value, list | tuple):
        return type(value)(map(_inside, value))
    return value


def _on_device(function):
    def call(*args, **kwargs):
        result = function(*_inside(args), **{key: _inside(value) for key, value in kwargs.items()})
        return None if result is None else ndarray(np.asarray(result))

    return call


class ndarray:
    __array_ufunc__ = None

    def __init__(self, data):
        if data.dtype.kind not in "fiub":
            raise ValueError(f"Unsupported dtype {data.dtype}")
        self._data = data

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def get(self):
        downloads.append(self.nbytes)
        return self._data.copy(order="A")

    def tolist(self):
        return self.get().tolist()

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self._data)

    def __int__(self):
        return int(self._data)

    def __float__(self):
        return float(self._data)

    T = property(_on_device(np.transpose))


for _name in METHODS:
    setattr(ndarray, _name, _on_device(getattr(np.ndarray, _name)))
for _name in PROPERTIES:
    setattr(ndarray, _name, property(operator.attrgetter(f"_data.{_name}")))
for _name in ["getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"]:
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))
for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(ndarray, _form, _on_device(getattr(np.ndarray, _form)))
globals().update({name: _on_device(getattr(np, name)) for name in FUNCTIONS})


def asarray(array):
    return array if isinstance(array, ndarray) else ndarray(np.array(array))


def empty(shape, dtype=float):
    data = np.empty(shape, dtype)
    data.reshape(-1).view(np.uint8)[:] = 0xCD
    return ndarray(data)


def empty_like(array):
    return empty(array.shape, array.dtype)


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name, self.max_dynamic_shared_size_bytes = code, name, 48 << 10

    def __call__(self, grid, block, args, shared_mem=0):
        (n_blocks,), (n_threads,) = grid, block
        if not (0 < n_blocks < 2**31 and 0 < n_threads <= 1024):
            raise ValueError(f"bad launch of {n_blocks} blocks of {n_threads}")
        # 99 KB is the least that any card from sm_80 on allows.
        if shared_mem > min(self.max_dynamic_shared_size_bytes, 99 << 10):
            raise ValueError(f"too much shared memory: {shared_mem}")
        launches.append(self.name)
        emulator.launch(self.code, self.name, n_blocks, n_threads, shared_mem, _inside(args))


class _Device(contextlib.nullcontext):
    id = 0

    @property
    def attributes(self):
        return {"L2CacheSize": cache_bytes}


class _Event:
    def record(self):
        self.n_launches = len(launches)

    def synchronize(self):
        pass


cuda = SimpleNamespace(
    Device=_Device,
    Event=_Event,
    Stream=SimpleNamespace(ptds=contextlib.nullcontext()),
    # There is no device clock, so a launch counts as one tick.
    get_elapsed_time=lambda start, stop: 1.0 + stop.n_launches - start.n_launches,
    get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": b"CPU emulation (its times mean nothing)"},
        memGetInfo=lambda: (free_bytes, 2 * free_bytes),
    ),
)
