"""Hold a short row in AVX-512 registers, from which sixteen walks pick their keys at once."""

from typing import Any

from llvmlite import ir
from numba import types

from mumi_gpu.kernels.core.intrinsics import INT32, INT64
from mumi_gpu.kernels.core.jit import (
    intrinsic,
)
from mumi_gpu.kernels.core.numba_internals import cpu_has, declare, variable
from mumi_gpu.kernels.cpu.tuned.vectors import INDICES, LANES, load_vector, spread

# The lengths of a row that can be held. For a longer one, single loads are as quick.
LENGTHS = (32, 64, 128)


def _permute(builder: Any, data: Any, length: int, indices: Any) -> Any:
    """Load ``data[:length]`` into registers, and pick a vector of `indices` from them."""
    half = builder.gep(data, [INT64(length // 2)])
    if length > 2 * LANES:
        bit = builder.and_(indices, spread(builder, INT32(length // 2)))
        upper = _permute(builder, half, length // 2, indices)
        lower = _permute(builder, data, length // 2, indices)
        return builder.select(builder.icmp_unsigned("!=", bit, INDICES(None)), upper, lower)
    kind = ir.FunctionType(INDICES, [INDICES] * 3)
    function = declare(builder, "llvm.x86.avx512.vpermi2var.d.512", kind)
    return builder.call(function, [load_vector(builder, data), indices, load_vector(builder, half)])


def pick(builder: Any, data: Any, length: Any, indices: Any) -> Any:
    """Emit ``data[indices]``, for a row whose `length` at run time is one of `LENGTHS`."""
    found = variable(builder, INDICES(ir.Undefined))
    done = builder.append_basic_block()
    cases = builder.switch(length, done)
    for size in LENGTHS:
        cases.add_case(length.type(size), block := builder.append_basic_block())
        builder.position_at_end(block)
        builder.store(_permute(builder, data, size, indices), found)
        builder.branch(done)
    builder.position_at_end(done)
    return builder.load(found)


def can_pick(context: Any, keys: Any) -> bool:
    """Say at compile time whether this CPU can pick from an array of the type `keys`."""
    return keys.dtype.bitwidth == 32 and cpu_has(context, "avx512f")


@intrinsic
def fits_registers(_: Any, keys: Any) -> Any:
    """Return `can_pick` to compiled code."""
    return types.boolean(keys), lambda context, *_: ir.IntType(1)(can_pick(context, keys))
