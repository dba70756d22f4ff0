"""Sort a few keys by counting, for each, those below it. That is quadratic, but has no branch."""

from typing import Any

from numba import types

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined, intrinsic
from mumi_gpu.kernels.core.numba_internals import loop, variable
from mumi_gpu.kernels.cpu.samples import pack_ranked
from mumi_gpu.kernels.cpu.tuned.vectors import (
    INDICES,
    LANES,
    arguments,
    load_vector,
    spread,
    store_vector,
)

MOST_KEYS = 192
SCRATCH_SHAPE = (2, MOST_KEYS + LANES)


@intrinsic
def _count_below(_: Any, keys: Any, n: Any, first: Any, ranks: Any) -> Any:
    """For `LANES` keys from `first`, count the smaller ones among the first `n`, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keys, n, first, ranks = arguments(context, builder, signature, args)
        own = load_vector(builder, builder.gep(keys, [first]))
        counts = variable(builder, INDICES(None))
        with loop(builder, n) as sample:
            other = spread(builder, builder.load(builder.gep(keys, [sample])))
            below = builder.zext(builder.icmp_unsigned("<", other, own), INDICES)
            builder.store(builder.add(builder.load(counts), below), counts)
        store_vector(builder, builder.load(counts), builder.gep(ranks, [first]))

    return types.void(keys, types.intp, types.intp, ranks), generate


@inlined
def sort_column(column: HostArray, n: int, ranked: HostArray, scratch: HostArray) -> None:
    """Do what `sorted_scan.sort_column` does. `column` must have `LANES` spare places."""
    ranks = scratch[0]
    for first in range(0, n, LANES):
        _count_below(column, n, first, ranks)
    # Equal keys have one rank, and take the places from there on.
    next_places = scratch[1]
    for rank in range(n):
        next_places[rank] = rank
    for sample in range(n):
        rank = ranks[sample]
        ranked[next_places[rank]] = pack_ranked(column[sample], sample)
        next_places[rank] += 1
