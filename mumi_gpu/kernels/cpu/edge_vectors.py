"""Compare keys with all of a column's edges at once."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.cpu.common import intrinsic, spread

EDGES = 32
_VECTOR = ir.VectorType(ir.IntType(32), EDGES)


def _vector_at(builder: Any, data: Any, first: Any) -> Any:
    return builder.bitcast(builder.gep(data, [first]), _VECTOR.as_pointer())


@intrinsic
def edges_below(_: Any, edges: Any, first: Any, key: Any) -> Any:
    """Count those below `key` among the `EDGES` from `first`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(edges)(context, builder, args[0]).data
        own = builder.load(_vector_at(builder, data, args[1]), align=4)
        below = builder.icmp_unsigned("<", own, spread(builder, args[2], EDGES))
        return builder.ctpop(
            builder.zext(builder.bitcast(below, ir.IntType(EDGES)), ir.IntType(64))
        )

    return types.int64(edges, types.intp, types.uint32), generate


@intrinsic
def add_up_to_edges(
    _: Any, edges: Any, cells: Any, starts: Any, values: Any, n: Any, sums: Any
) -> Any:
    """For each edge, add up the first `n` values whose key, ``cells[starts]``, is not above it."""
    arrays = edges, cells, starts, values

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        edges, cells, starts, values, target = (
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip((*arrays, sums), (*args[:4], args[5]), strict=True)
        )
        zero = args[4].type(0)
        own = builder.load(_vector_at(builder, edges, zero), align=4)
        total = cgutils.alloca_once_value(builder, _VECTOR(None))
        with cgutils.for_range(builder, args[4]) as loop:
            start, value = (
                builder.load(builder.gep(data, [loop.index])) for data in (starts, values)
            )
            key = spread(builder, builder.load(builder.gep(cells, [start])), EDGES)
            old = builder.load(total)
            new = builder.add(old, spread(builder, value, EDGES))
            builder.store(builder.select(builder.icmp_unsigned("<=", key, own), new, old), total)
        builder.store(builder.load(total), _vector_at(builder, target, zero), align=4)

    return types.void(*arrays, types.intp, sums), generate
