"""Send rows down trees.

Eight walks advance in step, in registers and without branches, so that their loads overlap. A block
of rows finishes one tree while the next is fetched, which keeps the trees in the core's cache.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.cpu.common import (
    MISSING,
    Array,
    at,
    compiled,
    helper,
    inlined,
    integer,
    prefetch,
)
from mumi_gpu.kernels.cpu.nodes import is_mixed, is_regression, is_split, next_slot, vote_of

_LANES = 8
_WALKS = 256
_LATER_STEPS = 4
_TREES_BETWEEN_EXITS = 4
_LINE_BYTES = 64
_MOST_LINES = 100


class _Walker(NamedTuple):
    """A block of rows, and the state of its walks."""

    words: Array
    shift: int
    X_encoded: Array  # flat
    gaps: bool  # whether any key is missing
    nodes: Array  # where each walk is
    rows: Array  # where each moving walk's row begins in `X_encoded`
    moving: Array  # (2, n): the walks that have not arrived, and their nodes
    first_steps: Array  # [the steps after which most walks have arrived], learnt on the way
    ahead: Array  # [first, stop] of the words to fetch, and how many lines for each `_LANES` walks


@inlined
def _step(walker: _Walker, gaps: bool, node: int, row: Any) -> int:
    return next_slot(walker.words, walker.shift, node, walker.X_encoded, integer(row), gaps)


@inlined
def _stride(walker: _Walker, gaps: bool, nodes: Array, n_walks: int, n_steps: int) -> None:
    for first in range(0, n_walks, _LANES):
        word, stop = walker.ahead[0], walker.ahead[1]
        for _ in range(walker.ahead[2] if word < stop else 0):
            prefetch(walker.words, word)
            word += _LINE_BYTES // walker.words.itemsize
        walker.ahead[0] = word
        lanes, rows = nodes[at(first) :], walker.rows[at(first) :]
        a, b, c, d = integer(lanes[0]), integer(lanes[1]), integer(lanes[2]), integer(lanes[3])
        e, f, g, h = integer(lanes[4]), integer(lanes[5]), integer(lanes[6]), integer(lanes[7])
        for _ in range(n_steps):
            a, b = _step(walker, gaps, a, rows[0]), _step(walker, gaps, b, rows[1])
            c, d = _step(walker, gaps, c, rows[2]), _step(walker, gaps, d, rows[3])
            e, f = _step(walker, gaps, e, rows[4]), _step(walker, gaps, f, rows[5])
            g, h = _step(walker, gaps, g, rows[6]), _step(walker, gaps, h, rows[7])
        lanes[0], lanes[1], lanes[2], lanes[3] = a, b, c, d
        lanes[4], lanes[5], lanes[6], lanes[7] = e, f, g, h


@helper
def _advance(walker: _Walker, nodes: Array, n_walks: int, n_steps: int) -> None:
    for spare in range(n_walks, n_walks + -n_walks % _LANES):
        nodes[spare], walker.rows[spare] = nodes[0], walker.rows[0]
    if walker.ahead[2] >= _MOST_LINES:
        # With few rows nearly every step misses the cache, so all walks take it together.
        for _ in range(n_steps):
            for walk in range(n_walks):
                node = _step(walker, walker.gaps, integer(nodes[walk]), walker.rows[walk])
                nodes[walk] = node
                prefetch(walker.words, 2 * node)
    elif walker.gaps:
        _stride(walker, True, nodes, n_walks, n_steps)
    else:
        _stride(walker, False, nodes, n_walks, n_steps)


@helper
def _descend(walker: _Walker, roots: Array, starts: Array) -> None:
    """Leave in `walker.nodes`, tree after tree, the leaf of each row that begins at `starts`."""
    nodes, rows, walks, places = walker.nodes, walker.rows, walker.moving[0], walker.moving[1]
    n_walks, n_moving = len(roots) * len(starts), 0
    for tree in range(len(roots)):
        root, first = roots[tree], tree * len(starts)
        for row in range(len(starts)):
            nodes[at(first + row)], rows[at(first + row)] = root, starts[row]
    _advance(walker, nodes, n_walks, int(walker.first_steps[0]))
    for walk in range(n_walks):
        walks[at(n_moving)] = walk
        n_moving += is_split(walker.words, integer(nodes[walk]))
    for place in range(n_moving):
        places[place], rows[place] = nodes[walks[place]], rows[walks[place]]
    walker.first_steps[0] = max(1, walker.first_steps[0] - 1 / 32)
    while n_moving:
        walker.first_steps[0] += 3 * n_moving > n_walks
        _advance(walker, places, n_moving, _LATER_STEPS)
        n_left = 0
        for place in range(n_moving):
            node = nodes[walks[place]] = places[place]
            walks[at(n_left)], rows[at(n_left)], places[at(n_left)] = (
                walks[place],
                rows[place],
                node,
            )
            n_left += is_split(walker.words, integer(node))
        n_moving = n_left


@inlined
def _look_ahead(walker: _Walker, roots: Array, tree: int, n_rows: int) -> None:
    """Have the walks of `n_rows` rows fetch this tree, unless they would need little of it."""
    known = max(0, min(tree, len(roots) - 2))  # the last tree's end is not known
    first, stop = 2 * integer(roots[known]), 2 * integer(roots[min(known + 1, len(roots) - 1)])
    n_lines = (stop - first) * walker.words.itemsize // _LINE_BYTES * _LANES // n_rows + 1
    fetching = tree == known and n_lines < _MOST_LINES
    walker.ahead[0], walker.ahead[1], walker.ahead[2] = first, stop * fetching, n_lines


@inlined
def _block_rows(roots: Array, X_encoded: Array) -> int:
    """Return enough rows to pay for fetching a tree, or else as many as stay in the cache."""
    tree_nodes, n_features = (roots[-1] - roots[0]) // len(roots), X_encoded.shape[1]
    most = min(1 << 15, (1 << 31) // n_features)  # offsets within a block have 32 bits
    return max(_WALKS, (1 << 15) // n_features, min(tree_nodes // 2, most))


@compiled
def _open_block(nodes: Array, shift: int, X_encoded: Array) -> tuple[_Walker, Array]:
    block, gaps, walks = X_encoded.reshape(-1), False, np.empty((4, _WALKS), np.uint32)
    for cell in range(len(block)):
        gaps |= block[cell] == MISSING
    starts = np.empty(len(X_encoded), np.uint32)
    for row in range(len(X_encoded)):
        starts[row] = row * X_encoded.shape[1]
    state = walks[0], walks[1], walks[2:], np.full(1, 4.5), np.zeros(3, np.int64)
    return _Walker(nodes.reshape(-1), shift, block, gaps, *state), starts


@compiled
def find_leaves(
    start: int, stop: int, nodes: Array, shift: int, roots: Array, X_encoded: Array, leaves: Array
) -> None:
    size = _block_rows(roots, X_encoded)
    for first in range(0, len(X_encoded), size):
        walker, starts = _open_block(nodes, shift, X_encoded[first : first + size])
        n_together = max(1, _WALKS // len(starts))
        for tree in range(start, stop, n_together):
            some_roots = roots[tree : min(tree + n_together, stop)]
            _look_ahead(walker, roots, tree + len(some_roots), len(starts))
            for begin in range(0, len(starts), _WALKS):
                some = starts[begin : begin + _WALKS]
                _descend(walker, some_roots, some)
                for extra in range(len(some_roots)):
                    for row in range(len(some)):
                        leaf = walker.nodes[at(extra * len(some) + row)]
                        leaves[at(tree + extra), at(first + begin + row)] = leaf


@inlined
def _add_votes(
    words: Array, counts: Array, leaves: Array, rows: Array, weight: float, soft: bool, sums: Array
) -> None:
    if is_regression(counts):
        for walk in range(len(rows)):
            sums[rows[walk], 0] += weight * counts[leaves[walk], 1]
    elif not soft:
        for walk in range(len(rows)):
            sums[rows[walk], vote_of(words, integer(leaves[walk]))] += weight
    elif counts.shape[1] == 2:
        for walk in range(len(rows)):
            first, second = np.float64(counts[leaves[walk], 0]), np.float64(counts[leaves[walk], 1])
            sums[rows[walk], 0] += weight * (first / (first + second))
            sums[rows[walk], 1] += weight * (second / (first + second))
    else:
        for walk in range(len(rows)):
            row, leaf = rows[walk], leaves[walk]
            if not is_mixed(words, integer(leaf)):
                sums[row, vote_of(words, integer(leaf))] += weight
                continue
            total = 0.0
            for label in range(counts.shape[1]):
                total += counts[leaf, label]
            for label in range(counts.shape[1]):
                sums[row, label] += weight * (counts[leaf, label] / total)


@inlined
def _drop_decided(sums: Array, rows: Array, starts: Array, n_open: int, undecided: float) -> int:
    n_left = 0
    for place in range(n_open):
        best = second = 0.0
        for label in range(sums.shape[1]):
            second = max(second, min(best, sums[rows[place], label]))
            best = max(best, sums[rows[place], label])
        rows[at(n_left)], starts[at(n_left)] = rows[place], starts[place]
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
    weights: Array,
    cast_before: Array,
    soft: bool,
    early_exit: bool,
    shares: Array,
    winners: Array,
) -> None:
    total, size = cast_before[len(roots)], _block_rows(roots, X_encoded)
    for first in range(start, stop, size):
        last = min(first + size, stop)
        walker, starts = _open_block(nodes, shift, X_encoded[first:last])
        sums, rows = shares[first:last], np.arange(last - first).astype(np.uint32)
        n_open, tree, next_exit = len(rows), 0, 0
        while n_open and tree < len(roots):
            some_roots = roots[tree : tree + max(1, _WALKS // n_open)]
            _look_ahead(walker, roots, tree + len(some_roots), n_open)
            for begin in range(0, n_open, _WALKS):
                end = min(begin + _WALKS, n_open)
                _descend(walker, some_roots, starts[begin:end])
                some = rows[begin:end]
                for extra in range(len(some_roots)):
                    leaves, weight = walker.nodes[extra * len(some) :], weights[tree + extra]
                    _add_votes(walker.words, counts, leaves, some, weight, soft, sums)
            tree += len(some_roots)
            cast = cast_before[tree]
            if early_exit and 2 * cast > total and tree >= next_exit:
                n_open = _drop_decided(sums, rows, starts, n_open, total - cast + 1e-9 * total)
                next_exit = tree + _TREES_BETWEEN_EXITS
        for row in range(len(sums)):
            winner = 0
            for label in range(sums.shape[1]):
                sums[row, label] /= total
                winner = label if sums[row, label] > sums[row, at(winner)] else winner
            winners[first + row] = winner
