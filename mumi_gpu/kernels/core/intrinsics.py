"""Single machine instructions for which Numba has no function."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from mumi_gpu.kernels.core.jit import intrinsic
from mumi_gpu.kernels.core.numba_internals import data_of, item_pointer

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


@intrinsic
def signed(_: Any, word: Any) -> Any:
    """Read an unsigned word of either width as a signed 64-bit integer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sext(args[0], INT64)

    return types.int64(word), generate


def emit_prefetch(builder: Any, data: Any, index: Any) -> None:
    place = builder.bitcast(builder.gep(data, [index]), ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [place.type, INT32, INT32, INT32])
    reading_data_into_l2 = map(INT32, (0, 2, 1))
    function = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
    builder.call(function, [place, *reading_data_into_l2])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch an item of a contiguous array into the cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, data_of(context, builder, array, args[0]), args[1])

    return types.void(array, types.intp), generate


def _atomic(operation: str) -> Callable[..., Any]:
    """Return a function that updates ``array[index]`` with a value, and returns the old item."""

    def atomic(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            place = item_pointer(context, builder, array, args[0], args[1])
            name = "umax" if operation == "max" and not array.dtype.signed else operation
            return builder.atomic_rmw(name, place, args[2], "monotonic")

        return array.dtype(array, types.intp, array.dtype), generate

    return intrinsic(atomic)


atomic_add = _atomic("add")
atomic_max = _atomic("max")
