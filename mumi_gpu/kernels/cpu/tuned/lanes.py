"""Emit LLVM code that looks up sixteen values at once, on any CPU."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.core.jit import intrinsic
from mumi_gpu.kernels.core.numba_internals import data_of
from mumi_gpu.kernels.cpu.tuned.vectors import spread

LANES = 16
INDICES = ir.VectorType(cgutils.int32_t, LANES)
# The lengths of a row that can be held in registers. For a longer one, single loads are as quick.
REGISTER_ROWS = (32, 64, 128)
_REALS = {32: ir.FloatType(), 64: ir.DoubleType()}


def load_vector(builder: Any, data: Any, n_lanes: int = LANES) -> Any:
    kind = ir.VectorType(data.type.pointee, n_lanes)
    return builder.load(builder.bitcast(data, kind.as_pointer()), align=1)


def store_vector(builder: Any, vector: Any, data: Any) -> None:
    builder.store(vector, builder.bitcast(data, vector.type.as_pointer()), align=1)


def shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    order = ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector, order)


def gather(builder: Any, data: Any, indices: Any, n_lanes: int = LANES, width: int = 1) -> Any:
    """Load the `width` items at ``data[width * index]``, for the unsigned `indices` at a pointer.

    Single loads took a third of the time of the gather instruction on AMD. The indices are read
    atomically only so that LLVM does not pick them out of a vector, which is slower too.
    """
    item = data.type.pointee
    n_bits = width * (item.width if isinstance(item, ir.IntType) else 32 << (item == _REALS[64]))
    # Only reals are loaded into a lane by one instruction.
    kind = _REALS.get(n_bits, ir.IntType(n_bits))
    vector, data = (
        ir.VectorType(kind, n_lanes)(ir.Undefined),
        builder.bitcast(data, kind.as_pointer()),
    )
    for lane in map(cgutils.int32_t, range(n_lanes)):
        index = builder.load_atomic(builder.gep(indices, [lane]), "monotonic", 4)
        place = builder.gep(data, [builder.zext(index, cgutils.intp_t)])
        vector = builder.insert_element(vector, builder.load(place, align=1), lane)
    return builder.bitcast(vector, ir.VectorType(item, width * n_lanes))


def permute(builder: Any, data: Any, length: int, indices: Any) -> Any:
    """Load ``data[:length]`` into registers, and pick a vector of `indices` from them."""
    half = builder.gep(data, [cgutils.intp_t(length // 2)])
    if length > 2 * LANES:
        bit = builder.and_(indices, spread(builder, cgutils.int32_t(length // 2), LANES))
        upper, lower = (permute(builder, part, length // 2, indices) for part in (half, data))
        return builder.select(builder.icmp_unsigned("!=", bit, INDICES(None)), upper, lower)
    kind = ir.FunctionType(INDICES, [INDICES] * 3)
    name = "llvm.x86.avx512.vpermi2var.d.512"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, [load_vector(builder, data), indices, load_vector(builder, half)])


def pick(builder: Any, data: Any, length: Any, indices: Any) -> Any:
    """Like `permute`, for any of `REGISTER_ROWS` as the `length` at run time."""
    found, done = cgutils.alloca_once(builder, INDICES), builder.append_basic_block()
    cases = builder.switch(length, done)
    for size in REGISTER_ROWS:
        cases.add_case(length.type(size), block := builder.append_basic_block())
        builder.position_at_end(block)
        builder.store(permute(builder, data, size, indices), found)
        builder.branch(done)
    builder.position_at_end(done)
    return builder.load(found)


def can_permute(context: Any, keys: Any) -> bool:
    features = context.codegen().magic_tuple()[2].split(",")
    return bool(keys.dtype.bitwidth == 32 and "+avx512f" in features)


@intrinsic
def fits_registers(_: Any, keys: Any) -> Any:
    """Say whether this CPU can pick such keys from registers."""
    return types.boolean(keys), lambda context, *_: cgutils.bool_t(can_permute(context, keys))


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def copy_lanes(_: Any, source: Any, begin: Any, target: Any, place: Any) -> Any:
    """Copy `LANES` items. Numba's loop would first test whether the arrays overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        old, new = (
            builder.gep(data_of(context, builder, signature.args[k], args[k]), [args[k + 1]])
            for k in (0, 2)
        )
        store_vector(builder, load_vector(builder, old), new)

    return types.void(source, types.intp, target, types.intp), generate
