"""The kernels of `cpu.walk`, with the walks taken in tiles by `descent`.

A block of rows finishes a few trees before the next ones, which keeps those in the cache.
"""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, unsigned
from mumi_gpu.kernels.cpu.tuned import two_class_votes
from mumi_gpu.kernels.cpu.tuned.descent import (
    WALKS,
    block_rows,
    count_together,
    descend,
    new_walker,
)
from mumi_gpu.kernels.cpu.tuned.paths import TWO_CLASS_VOTES
from mumi_gpu.kernels.cpu.tuned.vectors import LANES
from mumi_gpu.kernels.cpu.votes import add_mean, add_vote, close_votes


@compiled
def _multiples(size: int, step: int) -> HostArray:
    multiples = np.empty(size, np.uint32)
    for index in range(size):
        multiples[index] = index * step
    return multiples


@compiled
def find_leaves(
    start: int,
    stop: int,
    nodes: HostArray,
    shift: int,
    roots: HostArray,
    X_encoded: HostArray,
    leaves: HostArray,
    paths: int,
) -> None:
    size = block_rows(X_encoded)
    for first in range(0, len(X_encoded), size):
        block = X_encoded[first : first + size]
        walker = new_walker(nodes, shift, block, paths)
        starts = _multiples(len(block), block.shape[1])
        tree = start
        while tree < stop:
            n_trees = count_together(walker, roots, stop - tree, len(starts))
            for begin in range(0, len(starts), WALKS // n_trees):
                some = starts[begin : begin + WALKS // n_trees]
                descend(walker, roots[tree : tree + n_trees], some)
                for extra in range(n_trees):
                    for row in range(len(some)):
                        leaf = walker.leaves[unsigned(row * n_trees + extra)]
                        leaves[unsigned(tree + extra), unsigned(first + begin + row)] = leaf
            tree += n_trees


@helper
def _add_votes(
    words: HostArray,
    counts: HostArray,
    regression: bool,
    leaves: HostArray,
    rows: HostArray,
    weights: HostArray,
    soft: bool,
    are_whole: bool,
    sums: HostArray,
    paths: int,
) -> None:
    """Add a tile's votes in the order of the trees. `leaves` is flat, row after row."""
    n_trees = len(weights)
    if regression:
        for tree in range(n_trees):
            for place in range(len(rows)):
                add_mean(
                    counts,
                    leaves[unsigned(place * n_trees + tree)],
                    weights[tree],
                    sums,
                    rows[place],
                )
        return
    n_done = 0
    if paths & TWO_CLASS_VOTES and counts.shape[1] == 2:
        n_done = two_class_votes.add_first_trees(
            words, counts, leaves, rows, weights, soft, are_whole, sums
        )
    for tree in range(n_done, n_trees):
        weight = weights[tree]
        for place in range(len(rows)):
            leaf = leaves[unsigned(place * n_trees + tree)]
            add_vote(words, counts, leaf, weight, soft, sums, rows[place])


@inlined
def _drop_decided(
    sums: HostArray, rows: HostArray, starts: HostArray, n_open: int, undecided: float
) -> int:
    """Keep in the two lists only the rows whose lead is within `undecided`, and count them."""
    n_kept = 0
    for place in range(n_open):
        best = second = 0.0
        for label in range(sums.shape[1]):
            second = max(second, min(best, sums[rows[place], label]))
            best = max(best, sums[rows[place], label])
        rows[unsigned(n_kept)] = rows[place]
        starts[unsigned(n_kept)] = starts[place]
        n_kept += best - second <= undecided
    return n_kept


@compiled
def tally_votes(
    start: int,
    stop: int,
    nodes: HostArray,
    shift: int,
    roots: HostArray,
    X_encoded: HostArray,
    counts: HostArray,
    regression: bool,
    weights: HostArray,
    cast_before: HostArray,
    soft: bool,
    early_exit: bool,
    shares: HostArray,
    winners: HostArray,
    paths: int,
) -> None:
    total = cast_before[len(roots)]
    size = block_rows(X_encoded)
    for first in range(start, stop, size):
        last = min(first + size, stop)
        walker = new_walker(nodes, shift, X_encoded[first:last], paths)
        sums = shares[first:last]
        # The first `n_open` of these two lists are the rows that are not decided yet.
        rows = _multiples(last - first, 1)
        starts = _multiples(last - first, X_encoded.shape[1])
        n_open = len(rows)
        tree = 0
        are_whole = True
        while n_open and tree < len(roots):
            n_trees = count_together(walker, roots, len(roots) - tree, n_open)
            if early_exit and n_open > LANES:  # no row is decided before half of the trees
                n_trees = min(n_trees, max(1, (len(roots) // 2 - tree) // LANES + 1) * LANES)
            some_roots = roots[tree : tree + n_trees]
            some_weights = weights[tree : tree + n_trees]
            for weight in some_weights:
                are_whole &= weight == 1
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
                    are_whole,
                    sums,
                    paths,
                )
            tree += n_trees
            cast = cast_before[tree]
            if early_exit and 2 * cast > total and tree < len(roots):
                n_open = _drop_decided(sums, rows, starts, n_open, total - cast + 1e-9 * total)
        close_votes(sums, total, winners[first:last])
