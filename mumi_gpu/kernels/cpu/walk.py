"""Send rows down trees, and count their votes.

A block of rows finishes a few trees before the next ones, which keeps those in the cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, intrinsic, unsigned
from mumi_gpu.kernels.core.nodes import is_mixed, vote_of
from mumi_gpu.kernels.cpu.tuned import lanes
from mumi_gpu.kernels.cpu.tuned.descent import (
    WALKS,
    block_rows,
    count_together,
    descend,
    fetch_trees,
    new_walker,
)
from mumi_gpu.kernels.cpu.tuned.lanes import LANES

_AT_ONCE = 4


@compiled
def _multiples(size: int, step: int) -> Array:
    multiples = np.empty(size, np.uint32)
    for index in range(size):
        multiples[index] = index * step
    return multiples


@compiled
def find_leaves(
    start: int, stop: int, nodes: Array, shift: int, roots: Array, X_encoded: Array, leaves: Array
) -> None:
    size = block_rows(X_encoded)
    for first in range(0, len(X_encoded), size):
        block, tree = X_encoded[first : first + size], start
        walker, starts = new_walker(nodes, shift, block), _multiples(*block.shape)
        while tree < stop:
            n_trees = count_together(walker, roots, stop - tree, len(starts))
            # Requests come now and then, and find the trees out of the cache.
            fetch_trees(nodes, roots, tree, tree + n_trees, 8 * len(starts))
            for begin in range(0, len(starts), WALKS // n_trees):
                some = starts[begin : begin + WALKS // n_trees]
                descend(walker, roots[tree : tree + n_trees], some)
                for extra in range(n_trees):
                    for row in range(len(some)):
                        leaf = walker.leaves[unsigned(row * n_trees + extra)]
                        leaves[unsigned(tree + extra), unsigned(first + begin + row)] = leaf
            tree += n_trees


@intrinsic
def _add_two_shares(
    _: Any, counts: Any, leaves: Any, leaf: Any, weights: Any, tree: Any, sums: Any, cell: Any
) -> Any:
    """Add the weighted class shares of `_AT_ONCE` leaves to two sums, one leaf after another."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        table, *starts = (
            context.make_array(signature.args[k])(context, builder, args[k]).data
            for k in (0, 1, 3, 5)
        )
        slots, scales, totals = map(builder.gep, starts, ([index] for index in args[2::2]))
        cells, own = range(2 * _AT_ONCE), lanes.gather(builder, table, slots, _AT_ONCE, 2)
        own = builder.fpext(own, ir.VectorType(ir.DoubleType(), len(cells)))
        sizes = builder.fadd(own, lanes.shuffle(builder, own, [cell ^ 1 for cell in cells]))
        scale = lanes.load_vector(builder, scales, _AT_ONCE)
        scale = lanes.shuffle(builder, scale, [cell // 2 for cell in cells])
        shares, total = (
            builder.fmul(scale, builder.fdiv(own, sizes)),
            lanes.load_vector(builder, totals, 2),
        )
        for cell in cells[::2]:
            total = builder.fadd(total, lanes.shuffle(builder, shares, [cell, cell + 1]))
        lanes.store_vector(builder, total, totals)

    return types.void(counts, leaves, types.intp, weights, types.intp, sums, types.intp), generate


@helper
def _add_votes(
    words: Array,
    counts: Array,
    regression: bool,
    leaves: Array,
    rows: Array,
    weights: Array,
    soft: bool,
    whole: bool,
    sums: Array,
) -> None:
    """Add votes in the order of the trees, unless they are `whole`, whose sums are exact."""
    n_trees, n_done = len(weights), 0
    if regression:
        for tree in range(n_trees):
            for place in range(len(rows)):
                sums[rows[place], 0] += (
                    weights[tree] * counts[leaves[unsigned(place * n_trees + tree)], 1]
                )
        return
    if counts.shape[1] == 2 and soft:
        n_done = n_trees - n_trees % _AT_ONCE
        for place in range(len(rows)):
            first, cell = place * n_trees, 2 * integer(rows[place])
            for tree in range(0, n_done, _AT_ONCE):
                _add_two_shares(counts, leaves, first + tree, weights, tree, sums, cell)
    elif counts.shape[1] == 2 and whole:
        n_done = n_trees - n_trees % _AT_ONCE
        for place in range(len(rows)):
            n_second = 0
            for tree in range(0, n_done, _AT_ONCE):  # a plain loop would use the gather instruction
                for walk in range(place * n_trees + tree, place * n_trees + tree + _AT_ONCE):
                    n_second += integer(vote_of(words, integer(leaves[unsigned(walk)])))
            sums[rows[place], 0] += n_done - n_second
            sums[rows[place], 1] += n_second
    for tree in range(n_done, n_trees):
        weight = weights[tree]
        for place in range(len(rows)):
            row, leaf = rows[place], leaves[unsigned(place * n_trees + tree)]
            if not (soft and is_mixed(words, integer(leaf))):
                sums[row, vote_of(words, integer(leaf))] += weight
                continue
            size = 0.0
            for label in range(counts.shape[1]):
                size += counts[leaf, label]
            for label in range(counts.shape[1]):
                sums[row, label] += weight * (counts[leaf, label] / size)


@inlined
def _drop_decided(sums: Array, rows: Array, starts: Array, n_open: int, undecided: float) -> int:
    n_left = 0
    for place in range(n_open):
        best = second = 0.0
        for label in range(sums.shape[1]):
            second = max(second, min(best, sums[rows[place], label]))
            best = max(best, sums[rows[place], label])
        rows[unsigned(n_left)], starts[unsigned(n_left)] = rows[place], starts[place]
        n_left += best - second <= undecided
    return n_left


@compiled
def tally_votes(
    start: int,
    stop: int,
    nodes: Array,
    shift: int,
    roots: Array,
    X_encoded: Array,
    counts: Array,
    regression: bool,
    weights: Array,
    cast_before: Array,
    soft: bool,
    early_exit: bool,
    shares: Array,
    winners: Array,
) -> None:
    total, size = cast_before[len(roots)], block_rows(X_encoded)
    for first in range(start, stop, size):
        last = min(first + size, stop)
        walker, starts = (
            new_walker(nodes, shift, X_encoded[first:last]),
            _multiples(last - first, X_encoded.shape[1]),
        )
        sums, rows = shares[first:last], _multiples(last - first, 1)
        n_open, tree, whole = len(rows), 0, True
        while n_open and tree < len(roots):
            n_trees = count_together(walker, roots, len(roots) - tree, n_open)
            if early_exit and n_open > LANES:  # no row is decided before half of the trees
                n_trees = min(n_trees, max(1, (len(roots) // 2 - tree) // LANES + 1) * LANES)
            some_roots, some_weights = roots[tree : tree + n_trees], weights[tree : tree + n_trees]
            fetch_trees(nodes, roots, tree, tree + n_trees, n_open)
            if soft and counts.shape[1] == 2:
                fetch_trees(counts, roots, tree, tree + n_trees, n_open)
            for weight in some_weights:
                whole &= weight == 1
            for begin in range(0, n_open, WALKS // n_trees):
                end = min(begin + WALKS // n_trees, n_open)
                descend(walker, some_roots, starts[begin:end])
                _add_votes(
                    walker.words,
                    counts,
                    regression,
                    walker.leaves,
                    rows[begin:end],
                    some_weights,
                    soft,
                    whole,
                    sums,
                )
            tree += n_trees
            cast = cast_before[tree]
            if early_exit and 2 * cast > total and tree < len(roots):
                n_open = _drop_decided(sums, rows, starts, n_open, total - cast + 1e-9 * total)
        for row in range(len(sums)):
            winner = 0
            for label in range(sums.shape[1]):
                sums[row, label] /= total
                winner = label if sums[row, label] > sums[row, unsigned(winner)] else winner
            winners[first + row] = winner
