"""Count two classes into a record's bins without looking up any sample's bin.

For all edges at once, a vector adds up the packed words of the samples at or below each edge. A
bin then gets the difference between two neighbouring sums.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.intrinsics import emit_prefetch
from mumi_gpu.kernels.core.jit import (
    compiled,
    inlined,
    integer,
    intrinsic,
    unsigned,
)
from mumi_gpu.kernels.core.numba_internals import loop, variable
from mumi_gpu.kernels.cpu.records import (
    EDGES,
    Records,
    count_classes,
)
from mumi_gpu.kernels.cpu.samples import (
    TreeSamples,
)
from mumi_gpu.kernels.cpu.tuned.packed_weights import (
    PADDING,
    first_in,
    pack_weights,
    size_in,
    weight_in,
)
from mumi_gpu.kernels.cpu.tuned.vectors import (
    add_where,
    arguments,
    load_vector,
    spread,
    store_vector,
)

CHUNK = 1000  # samples whose sums usually fit in a word


class PackedScratch(NamedTuple):
    words: HostArray  # each sample's, from `pack_weights`
    word_sums: HostArray  # up to each edge
    first_sums: HostArray  # for regression, the first class's weight up to each edge


@compiled
def new_packed_scratch() -> PackedScratch:
    return PackedScratch(
        np.empty(CHUNK + PADDING, np.uint32), np.empty(EDGES, np.uint32), np.empty(EDGES)
    )


@intrinsic
def _add_up_to_edges(
    _: Any,
    edges: Any,
    cells: Any,
    starts: Any,
    n: Any,
    ahead: Any,
    words: Any,
    word_sums: Any,
    firsts: Any,
    first_sums: Any,
) -> Any:
    """For each edge, add up those of `n` words whose key, ``cells[starts]``, is not above it.

    Do the same for `firsts`, unless they are None. Start to fetch the cells `ahead` of the keys.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        edges, cells, starts, n, ahead, words, word_sums, firsts, first_sums = arguments(
            context, builder, signature, args
        )
        own_edges = load_vector(builder, edges, EDGES)
        word_total = variable(builder, own_edges.type(None))
        first_total = variable(builder, ir.VectorType(ir.DoubleType(), EDGES)(None))
        with loop(builder, n) as sample:
            start = builder.load(builder.gep(starts, [sample]))
            emit_prefetch(builder, cells, builder.add(start, ahead))
            key = spread(builder, builder.load(builder.gep(cells, [start])), EDGES)
            is_counted = builder.icmp_unsigned("<=", key, own_edges)
            add_where(builder, is_counted, word_total, words, sample)
            if firsts is not None:
                add_where(builder, is_counted, first_total, firsts, sample)
        store_vector(builder, builder.load(word_total), word_sums)
        if firsts is not None:
            store_vector(builder, builder.load(first_total), first_sums)

    kinds = edges, cells, starts, types.intp, types.intp, words, word_sums, firsts, first_sums
    return types.void(*kinds), generate


@inlined
def _count_column(
    samples: TreeSamples, lo: int, n: int, record: Records, column: int, scratch: PackedScratch
) -> None:
    words, word_sums, first_sums = scratch
    cells = samples.cells[unsigned(record.features[column] * samples.stride) :]
    starts = samples.starts[unsigned(lo) :]
    edges = record.edges[unsigned(column * EDGES) :]
    next_feature = record.features[min(column + 1, len(record.features) - 1)]
    ahead = (next_feature - record.features[column]) * samples.stride
    if samples.regression:
        firsts = samples.firsts[unsigned(lo) :]
        _add_up_to_edges(edges, cells, starts, n, ahead, words, word_sums, firsts, first_sums)
    else:
        _add_up_to_edges(edges, cells, starts, n, ahead, words, word_sums, None, None)

    bins = record.bins[unsigned(column * EDGES * 3) :]
    sum_before = 0
    first_before = 0.0
    for edge in range(EDGES):
        own = integer(word_sums[edge]) - sum_before
        first = float(first_in(own))
        if samples.regression:
            first = first_sums[edge] - first_before
            first_before = first_sums[edge]
        bins[unsigned(3 * edge)] += first
        bins[unsigned(3 * edge + 1)] += weight_in(own) - first
        bins[unsigned(3 * edge + 2)] += size_in(own)
        sum_before = integer(word_sums[edge])
        if sum_before == word_sums[EDGES - 1]:
            break


@inlined
def count_samples(
    samples: TreeSamples, lo: int, n: int, record: Records, n_columns: int, scratch: PackedScratch
) -> bool:
    """Count up to `CHUNK` samples in the first columns, or return False if they do not pack."""
    if count_classes(record) != 2:
        return False
    fits, _, _ = pack_weights(samples, lo, n, 0, scratch.words)
    if fits:
        for column in range(n_columns):
            _count_column(samples, lo, n, record, column, scratch)
    return fits
