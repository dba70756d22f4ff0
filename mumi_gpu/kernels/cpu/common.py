"""What all Numba kernels share. `common.cuh` mirrors this file.

Rows are *encoded*: each float becomes a *key*, an unsigned integer of the same order, so that
comparisons are exact for subnormals on a GPU too. Both zeros have one key, and NaN has `MISSING`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numba.extending
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.cpu.cache import KernelCache

Array: TypeAlias = Any
"""A NumPy or CuPy array, on the device of the forest."""

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
MISSING = 0
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
        dispatcher._cache = KernelCache(function)
        return cast(Callable[..., Any], dispatcher)

    return decorate


compiled = _compiler()
# These allocate nothing, so they can skip reference counting, which costs an atomic for each array.
helper = _compiler(_nrt=False)
inlined = _compiler(_nrt=False, forceinline=True)
# For sums that are exact in any order, which may then be vectorised.
summing = _compiler(_nrt=False, fastmath={"reassoc"})
# An unsigned index spares Numba's test for negative ones, which would double a hot loop.
at: Callable[[Any], Any] = np.uint64
integer: Callable[[Any], int] = cast(Any, np.int64)
intrinsic: Callable[[Any], Callable[..., Any]] = numba.extending.intrinsic


@inlined
def scramble(seed: Any, counter: Any) -> Any:
    """Return 64 random bits that depend only on the arguments (the SplitMix64 finaliser)."""
    bits = np.uint64(seed) + (np.uint64(counter) + np.uint64(1)) * GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def uniform(seed: Any, counter: Any) -> float:
    return float(scramble(seed, counter) >> np.uint64(11)) * 2.0**-53


@inlined
def single_key(value: Any) -> Any:
    bits = np.int64(np.float32(value).view(np.int32))
    size = bits & 0x7FFFFFFF
    return np.uint32(MISSING if size > 0x7F800000 else (1 << 31) + (-size if bits < 0 else size))


@inlined
def double_key(value: Any) -> Any:
    bits = np.float64(value).view(np.int64)
    size = bits & 0x7FFFFFFFFFFFFFFF
    key = np.uint64(1 << 63) + np.uint64(-size if bits < 0 else size)
    return np.uint64(MISSING) if size > 0x7FF0000000000000 else key


@inlined
def single_value(key: Any) -> float:
    size = np.int64(key) - (1 << 31)
    return np.float64(np.uint32(size if size >= 0 else (1 << 31) - size).view(np.float32))


def decode(X_encoded: Array) -> Array:
    """Return the floats behind keys on the host."""
    zero = X_encoded.dtype.type(1 << (8 * X_encoded.itemsize - 1))
    values = np.where(X_encoded >= zero, X_encoded - zero, -X_encoded).view(f"f{zero.itemsize}")
    values[X_encoded == MISSING] = np.nan
    return values


@inlined
def portable_log2(value: float) -> float:
    """Use only operations that every device rounds alike, which a library's ``log2`` is not."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa within a root of 2 of 1
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for power in range(19, 0, -2):
        series = series * (ratio * ratio) + 1 / power
    return exponent + ratio * series * 2.8853900817779268


@intrinsic
def signed(_: Any, word: Any) -> Any:
    """Read an unsigned word of either width as a signed 64-bit integer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[0], types.Integer(f"int{word.bitwidth}"), types.int64)

    return types.int64(word), generate


def emit_prefetch(builder: Any, data: Any, index: Any) -> None:
    place = builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [place.type, *[cgutils.int32_t] * 3])
    reading_data_into_l2 = map(cgutils.int32_t, (0, 2, 1))
    function = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
    builder.call(function, [place, *reading_data_into_l2])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch an item of a contiguous array into the cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, context.make_array(array)(context, builder, args[0]).data, args[1])

    return types.void(array, types.intp), generate


def spread(builder: Any, value: Any, n_lanes: int) -> Any:
    """Emit a vector with this value in every lane."""
    empty, lanes = ir.VectorType(value.type, n_lanes)(None), ir.VectorType(cgutils.int32_t, n_lanes)
    return builder.shuffle_vector(
        builder.insert_element(empty, value, lanes.element(0)), empty, lanes(None)
    )


def add_where(builder: Any, mask: Any, total: Any, values: Any, index: Any) -> None:
    """Emit the addition of ``values[index]`` to the lanes in `mask` of the vector at `total`."""
    old, value = builder.load(total), builder.load(builder.gep(values, [index]))
    add = builder.fadd if value.type == ir.DoubleType() else builder.add
    builder.store(
        builder.select(mask, add(old, spread(builder, value, old.type.count)), old), total
    )


def data_of(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """Return the pointer of an intrinsic's argument that is an array or None."""
    return None if kind == types.none else context.make_array(kind)(context, builder, array).data


def _atomic(operation: str) -> Callable[..., Any]:
    """Return a function that updates ``array[index]`` with a value, and returns the old item."""

    def atomic(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            view = context.make_array(array)(context, builder, args[0])
            place = cgutils.get_item_pointer(context, builder, array, view, [args[1]])
            name = "umax" if operation == "max" and not array.dtype.signed else operation
            return builder.atomic_rmw(name, place, args[2], "monotonic")

        return array.dtype(array, types.intp, array.dtype), generate

    return intrinsic(atomic)


atomic_add, atomic_max = _atomic("add"), _atomic("max")
