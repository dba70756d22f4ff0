"""The vector operations that the tuned kernels share, which work on any CPU.

Most of these run at compile time: they take an LLVM `builder` and values, and emit code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types

from mumi_gpu.kernels.core.intrinsics import INT32, INT64
from mumi_gpu.kernels.core.jit import (
    intrinsic,
)
from mumi_gpu.kernels.core.numba_internals import data_of

LANES = 16
INDICES = ir.VectorType(INT32, LANES)
_REALS = {32: ir.FloatType(), 64: ir.DoubleType()}


@dataclass(frozen=True)
class Reals:
    """A vector of floats on which Python's arithmetic emits the same operations."""

    builder: Any
    vector: Any

    def __add__(self, other: "Reals") -> "Reals":
        return Reals(self.builder, self.builder.fadd(self.vector, other.vector))

    def __sub__(self, other: "Reals") -> "Reals":
        return Reals(self.builder, self.builder.fsub(self.vector, other.vector))

    def __mul__(self, other: "Reals") -> "Reals":
        return Reals(self.builder, self.builder.fmul(self.vector, other.vector))

    def __truediv__(self, other: "Reals") -> "Reals":
        return Reals(self.builder, self.builder.fdiv(self.vector, other.vector))


def load_vector(builder: Any, data: Any, n_lanes: int = LANES) -> Any:
    kind = ir.VectorType(data.type.pointee, n_lanes)
    return builder.load(builder.bitcast(data, kind.as_pointer()), align=1)


def store_vector(builder: Any, vector: Any, data: Any) -> None:
    builder.store(vector, builder.bitcast(data, vector.type.as_pointer()), align=1)


def shuffle(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    """Emit a vector that has these lanes of another."""
    order = ir.VectorType(INT32, len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector, order)


def spread(builder: Any, value: Any, n_lanes: int = LANES) -> Any:
    """Emit a vector with this value in every lane."""
    empty = ir.VectorType(value.type, n_lanes)(None)
    return shuffle(builder, builder.insert_element(empty, value, INT32(0)), [0] * n_lanes)


def add_where(builder: Any, mask: Any, total: Any, values: Any, index: Any) -> None:
    """Emit the addition of ``values[index]`` to the lanes in `mask` of the vector at `total`."""
    old = builder.load(total)
    value = builder.load(builder.gep(values, [index]))
    add = builder.fadd if value.type == ir.DoubleType() else builder.add
    new = add(old, spread(builder, value, old.type.count))
    builder.store(builder.select(mask, new, old), total)


def gather(builder: Any, data: Any, indices: Any, n_lanes: int = LANES, width: int = 1) -> Any:
    """Load the `width` items at ``data[width * index]``, for the unsigned `indices` at a pointer.

    Single loads take a third of the time of the gather instruction on AMD. The indices are read
    atomically only so that LLVM does not pick them out of a vector, which is slower too.
    """
    item = data.type.pointee
    n_bits = width * (item.width if isinstance(item, ir.IntType) else 32 << (item == _REALS[64]))
    # Only reals are loaded into a lane by one instruction.
    kind = _REALS.get(n_bits, ir.IntType(n_bits))
    vector = ir.VectorType(kind, n_lanes)(ir.Undefined)
    data = builder.bitcast(data, kind.as_pointer())
    for lane in map(INT32, range(n_lanes)):
        index = builder.load_atomic(builder.gep(indices, [lane]), "monotonic", 4)
        place = builder.gep(data, [builder.zext(index, INT64)])
        vector = builder.insert_element(vector, builder.load(place, align=1), lane)
    return builder.bitcast(vector, ir.VectorType(item, width * n_lanes))


def mask_bits(builder: Any, mask: Any) -> Any:
    """Emit a 64-bit integer that has a bit for each lane of a comparison."""
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), INT64)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def copy_lanes(_: Any, source: Any, begin: Any, target: Any, place: Any) -> Any:
    """Copy `LANES` items. Numba's loop would first test whether the arrays overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        old, begin, new, place = arguments(context, builder, signature, args)
        store_vector(
            builder, load_vector(builder, builder.gep(old, [begin])), builder.gep(new, [place])
        )

    return types.void(source, types.intp, target, types.intp), generate


def arguments(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return an intrinsic's arguments, with a pointer for each array and None for each None."""
    return [
        data_of(context, builder, kind, value)
        if isinstance(kind, types.Array | types.NoneType)
        else value
        for kind, value in zip(signature.args, args, strict=True)
    ]
