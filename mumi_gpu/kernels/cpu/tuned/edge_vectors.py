"""Compare keys with all of a column's edges at once."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.core.intrinsics import emit_prefetch
from mumi_gpu.kernels.core.jit import intrinsic
from mumi_gpu.kernels.core.numba_internals import data_of
from mumi_gpu.kernels.cpu.tuned.vectors import add_where, spread

EDGES = 32


def _vector_at(builder: Any, data: Any, first: Any) -> Any:
    return builder.bitcast(
        builder.gep(data, [first]), ir.VectorType(data.type.pointee, EDGES).as_pointer()
    )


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
    _: Any,
    edges: Any,
    cells: Any,
    starts: Any,
    n: Any,
    ahead: Any,
    words: Any,
    word_sums: Any,
    reals: Any,
    real_sums: Any,
) -> Any:
    """For each edge, add up those of `n` words whose key, ``cells[starts]``, is not above it.

    Do the same for `reals`, unless they are None. Start to fetch the cells `ahead` of the keys.
    """
    kinds = edges, cells, starts, words, word_sums, reals, real_sums

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        edges, cells, starts, *summed = (
            data_of(context, builder, kind, value)
            for kind, value in zip(kinds, (*args[:3], *args[5:]), strict=True)
        )
        zero, channels = (
            args[3].type(0),
            [summed[:2]] if summed[2] is None else [summed[:2], summed[2:]],
        )
        own = builder.load(_vector_at(builder, edges, zero), align=4)
        targets = [_vector_at(builder, sums, zero) for _, sums in channels]
        totals = [
            cgutils.alloca_once_value(builder, target.type.pointee(None)) for target in targets
        ]
        with cgutils.for_range(builder, args[3]) as loop:
            start = builder.load(builder.gep(starts, [loop.index]))
            emit_prefetch(builder, cells, builder.add(start, args[4]))
            key = spread(builder, builder.load(builder.gep(cells, [start])), EDGES)
            counted = builder.icmp_unsigned("<=", key, own)
            for (values, _), total in zip(channels, totals, strict=True):
                add_where(builder, counted, total, values, loop.index)
        for total, target in zip(totals, targets, strict=True):
            builder.store(builder.load(total), target, align=4)

    return types.void(*kinds[:3], types.intp, types.intp, *kinds[3:]), generate
