"""Add the votes for two classes of several trees at a time."""

from typing import Any

from llvmlite import ir
from numba import types

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined, integer, intrinsic, unsigned
from mumi_gpu.kernels.core.nodes import vote_of
from mumi_gpu.kernels.cpu.tuned.vectors import arguments, gather, load_vector, shuffle, store_vector

_AT_ONCE = 4


@intrinsic
def _add_shares(
    _: Any, counts: Any, leaves: Any, walk: Any, weights: Any, tree: Any, sums: Any, cell: Any
) -> Any:
    """Add the weighted class shares of `_AT_ONCE` leaves to two sums, one leaf after another."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        counts, leaves, walk, weights, tree, sums, cell = arguments(
            context, builder, signature, args
        )
        lanes = range(2 * _AT_ONCE)  # each leaf has two
        own = gather(builder, counts, builder.gep(leaves, [walk]), _AT_ONCE, 2)
        own = builder.fpext(own, ir.VectorType(ir.DoubleType(), len(lanes)))
        sizes = builder.fadd(own, shuffle(builder, own, [lane ^ 1 for lane in lanes]))
        scales = load_vector(builder, builder.gep(weights, [tree]), _AT_ONCE)
        scales = shuffle(builder, scales, [lane // 2 for lane in lanes])
        shares = builder.fmul(scales, builder.fdiv(own, sizes))
        own_sums = builder.gep(sums, [cell])
        total = load_vector(builder, own_sums, 2)
        for lane in lanes[::2]:
            total = builder.fadd(total, shuffle(builder, shares, [lane, lane + 1]))
        store_vector(builder, total, own_sums)

    return types.void(counts, leaves, types.intp, weights, types.intp, sums, types.intp), generate


@inlined
def add_first_trees(
    words: HostArray,
    counts: HostArray,
    leaves: HostArray,
    rows: HostArray,
    weights: HostArray,
    soft: bool,
    are_whole: bool,
    sums: HostArray,
) -> int:
    """Add the votes of as many trees as suit, and return their number.

    `leaves` is flat, row after row. Hard votes are counted only if all so far `are_whole`, so that
    their sums are exact in any order.
    """
    n_trees = len(weights)
    n_done = n_trees - n_trees % _AT_ONCE
    if soft:
        for place in range(len(rows)):
            cell = 2 * integer(rows[place])
            for tree in range(0, n_done, _AT_ONCE):
                _add_shares(counts, leaves, place * n_trees + tree, weights, tree, sums, cell)
        return n_done
    if not are_whole:
        return 0
    for place in range(len(rows)):
        n_second = 0
        for tree in range(0, n_done, _AT_ONCE):  # a plain loop would use the gather instruction
            for walk in range(place * n_trees + tree, place * n_trees + tree + _AT_ONCE):
                n_second += integer(vote_of(words, integer(leaves[unsigned(walk)])))
        sums[rows[place], 0] += n_done - n_second
        sums[rows[place], 1] += n_second
    return n_done
