"""A stand-in for CuPy that offers only what is listed here, and refuses what CuPy lets slip.

Host arrays never mix with device arrays, not even as indices. New memory is poisoned. `counts` has
the launches, allocations and waits that CuPy would make, `memory` has the bytes that it would hold,
and a stream may not touch what another has not finished.
"""

import contextlib
import operator
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np

from . import emulator

FUNCTIONS = [
    "arange",
    "ascontiguousarray",
    "bincount",
    "concatenate",
    "count_nonzero",
    "cumsum",
    "diff",
    "flatnonzero",
    "full",
    "maximum",
    "minimum",
    "ones",
    "searchsorted",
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
    "min",
    "ravel",
    "reshape",
    "sum",
    "take",
    "view",
]
PROPERTIES = ["dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"]

# These read a size or a check back from the device.
HIDDEN_WAITS = {"bincount": 2, "flatnonzero": 1}
# Along an axis, CuPy gives each result to one block.
REDUCTIONS = {"all", "any", "argmax", "count_nonzero", "max", "min", "sum"}

MOST_SHARED_BYTES = 99 << 10  # the least that any card from sm_80 on allows

n_multiprocessors = 1
free_bytes = 1 << 30
cache_bytes = 50 << 20
downloads = []  # the size of every array copied to the host
launches = []  # the names of our own kernels
counts = Counter()


class Memory:
    """The bytes of all live device arrays. A view keeps the whole of its base alive."""

    def __init__(self):
        self.used = self.peak = 0

    def hold(self, data):
        owner = data.base if isinstance(data.base, np.ndarray) else data
        self._add(data.nbytes)
        weakref.finalize(owner, self._add, -data.nbytes)

    def _add(self, n_bytes):
        self.used += n_bytes
        self.peak = max(self.peak, self.used)


memory = Memory()


class StreamRace(RuntimeError):
    pass


class Stream:
    def __init__(self):
        self.n_finished, self.is_busy = 0, False

    def __enter__(self):
        _thread.streams = [*_thread.streams, self]

    def __exit__(self, *_):
        _thread.streams = _thread.streams[:-1]

    def synchronize(self):
        counts["waits"] += self.is_busy
        self.n_finished, self.is_busy = self.n_finished + 1, False


class MemoryPool:
    def __init__(self):
        self.idle_bytes, self.arenas = 0, set()

    def malloc(self, size):
        self.arenas.add(_thread.streams[-1])

    def free_bytes(self):
        return self.idle_bytes

    def used_bytes(self):
        return memory.used

    def total_bytes(self):
        return memory.used + self.idle_bytes

    def free_all_blocks(self):
        self.idle_bytes = 0


def unpooled_malloc(size):
    """What cuML and cuDF install."""
    counts["cudaMalloc"] += 1


class _ThreadState(threading.local):
    streams = (Stream(),)
    allocator = None


_thread, allocator = _ThreadState(), MemoryPool().malloc
_DEFAULT_STREAM = _thread.streams[0]


def _get_allocator():
    return _thread.allocator or allocator


def _set_allocator(function):
    global allocator
    if _thread.allocator:
        raise ValueError("Can't change the global allocator inside `using_allocator`")
    allocator = function


@contextlib.contextmanager
def _using_allocator(function):
    previous, _thread.allocator = _thread.allocator, function
    try:
        yield
    finally:
        _thread.allocator = previous


def _enqueue(kind):
    counts[kind] += 1
    _thread.streams[-1].is_busy = True


def _wait():
    _thread.streams[-1].is_busy = True
    _thread.streams[-1].synchronize()


def _allocate(data):
    counts["allocations"] += 1
    _get_allocator()(data.nbytes)
    memory.hold(data)
    return ndarray(data, (_thread.streams[-1], _thread.streams[-1].n_finished))


def _inside(value):
    if isinstance(value, ndarray):
        (maker, n_finished), user = value._origin, _thread.streams[-1]
        # Two side streams run together, so it is luck if one has finished when the other looks.
        if user is not maker and (
            _DEFAULT_STREAM not in (maker, user)
            or (maker.is_busy and maker.n_finished == n_finished)
        ):
            raise StreamRace("a stream used an array that another may not have finished")
        return value._data
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if isinstance(value, list | tuple):
        return tuple(map(_inside, value)) if isinstance(value, tuple) else list(map(_inside, value))
    return value


def _has_mask(index):
    return any(
        getattr(part, "dtype", None) == np.bool_
        for part in (index if isinstance(index, tuple) else [index])
    )


def _on_device(function):
    name = function.__name__

    def call(*args, **kwargs):
        unwrapped = _inside(args)
        if name == "__getitem__" and isinstance(args[1], int | tuple) and unwrapped[0].ndim:
            index = unwrapped[1] if isinstance(args[1], tuple) else (args[1],)
            unwrapped = unwrapped[0], (*index, ...)  # a view, where NumPy would give a scalar
        result = function(*unwrapped, **{key: _inside(value) for key, value in kwargs.items()})
        if name in REDUCTIONS and "axis" in kwargs:
            n_reduced = args[0].shape[kwargs["axis"]]
            emulator.busiest["reduction"] = max(emulator.busiest["reduction"], n_reduced)
        masked = name in ("__getitem__", "__setitem__") and _has_mask(args[1])
        for _ in range(HIDDEN_WAITS.get(name, masked)):
            _wait()
        if result is None:
            return _enqueue("launches")
        result, first = np.asarray(result), args[0]
        if isinstance(first, ndarray) and np.may_share_memory(result, first._data):
            if result is first._data and name.startswith("__i"):
                _enqueue("launches")
            return ndarray(result, first._origin, first if first.base is None else first.base)
        n_launches = len(first) if name == "concatenate" else 1  # CuPy copies each of a few parts
        for _ in range(n_launches if result.size else 0):
            _enqueue("launches")
        return _allocate(result)

    return call


# The live arrays whose addresses have been asked for, by address and size.
_exposed = weakref.WeakValueDictionary()
_by_key = operator.itemgetter(0)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, data, origin, base=None):
        if data.dtype.kind not in "fiub":
            raise ValueError(f"Unsupported dtype {data.dtype}")
        self._data = data
        self._origin = origin
        self.base = base

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        return asarray, (self.get(),)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def get(self):
        downloads.append(self.nbytes)
        _wait()
        return _inside(self).copy(order="A")

    def tolist(self):
        return self.get().tolist()

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        _wait()
        return bool(_inside(self))

    def __int__(self):
        _wait()
        return int(_inside(self))

    def __float__(self):
        _wait()
        return float(_inside(self))

    @property
    def data(self):
        address = _inside(self).ctypes.data
        _exposed[address, self.nbytes] = self._data
        return SimpleNamespace(ptr=address)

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
    if isinstance(array, ndarray):
        return array
    _enqueue("uploads")
    counts["uploaded bytes"] += np.asarray(array).nbytes
    return _allocate(np.array(array))


def empty(shape, dtype=float):
    data = np.empty(shape, dtype)
    data.reshape(-1).view(np.uint8)[:] = 0xCD
    return _allocate(data)


def empty_like(array):
    return empty(array.shape, array.dtype)


def _pointers(record, prefix=""):
    """Yield the name and value of each pointer in a struct, which are its unsigned fields."""
    for name in record.dtype.names:
        if record.dtype[name].names:
            yield from _pointers(record[name], f"{prefix}{name}.")
        elif record.dtype[name] == np.uintp and record[name]:
            yield prefix + name, int(record[name])


def _argument(value):
    """CuPy passes a host array of one struct by value."""
    if not (isinstance(value, np.ndarray) and value.dtype.names and value.size == 1):
        return _inside(value)
    # Of several live arrays at one address, the longest counts.
    live = {address: array for (address, _), array in sorted(_exposed.items(), key=_by_key)}
    pointers = dict(_pointers(value[0]))
    if freed := [name for name, address in pointers.items() if address not in live]:
        raise emulator.KernelFault(f"{freed[0]} points to an array that has been freed")
    return emulator.Arguments([value], {name: live[address] for name, address in pointers.items()})


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name, self.max_dynamic_shared_size_bytes = code, name, 48 << 10

    def __call__(self, grid, block, args, shared_mem=0):
        (n_blocks,), (n_threads,) = grid, block
        if not (0 < n_blocks < 2**31 and 0 < n_threads <= 1024):
            raise ValueError(f"bad launch of {n_blocks} blocks of {n_threads}")
        if shared_mem > min(self.max_dynamic_shared_size_bytes, MOST_SHARED_BYTES):
            raise ValueError(f"too much shared memory: {shared_mem}")
        launches.append(self.name)
        _enqueue("launches")
        given = [_argument(value) for value in args]
        emulator.launch(self.code, self.name, n_blocks, n_threads, shared_mem, given)


class _Device(contextlib.nullcontext):
    id = 0

    @property
    def attributes(self):
        return {
            "L2CacheSize": cache_bytes,
            "MaxSharedMemoryPerBlockOptin": MOST_SHARED_BYTES,
            "MultiProcessorCount": n_multiprocessors,
        }


cuda = SimpleNamespace(
    Device=_Device,
    MemoryPool=MemoryPool,
    Stream=Stream,
    get_allocator=_get_allocator,
    set_allocator=_set_allocator,
    using_allocator=_using_allocator,
    get_current_stream=lambda: _thread.streams[-1],
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": b"CPU emulation (its times mean nothing)"},
        memGetInfo=lambda: (free_bytes, 2 * free_bytes),
    ),
)
