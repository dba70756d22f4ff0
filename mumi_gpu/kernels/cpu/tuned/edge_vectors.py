"""Compare a key with all of a column's edges at once."""

from typing import Any

from numba import types

from mumi_gpu.kernels.core.jit import (
    intrinsic,
)
from mumi_gpu.kernels.cpu.records import EDGES
from mumi_gpu.kernels.cpu.tuned.vectors import arguments, load_vector, mask_bits, spread


@intrinsic
def count_below(_: Any, edges: Any, first: Any, key: Any) -> Any:
    """Count those below `key` among the `EDGES` from `first`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        edges, first, key = arguments(context, builder, signature, args)
        own = load_vector(builder, builder.gep(edges, [first]), EDGES)
        below = builder.icmp_unsigned("<", own, spread(builder, key, EDGES))
        return builder.ctpop(mask_bits(builder, below))

    return types.int64(edges, types.intp, types.uint32), generate
