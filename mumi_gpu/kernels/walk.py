"""Numba twins of `walk.cu`: send rows down trees.

Hundreds of walks advance in step, without branches, so that their loads overlap. A block of rows
finishes one tree before it starts the next, which keeps both in the core's cache.
"""

import numpy as np

from .common import (
    CLASS_MASK,
    MISSING,
    MIXED_LEAF,
    Array,
    at,
    compiled,
    helper,
    inlined,
    integer,
    signed,
)

_WALKS = 256
_TREES_BETWEEN_EXITS = 4


@inlined
def _step(
    words: Array, keys: Array, shift: int, gaps: bool, node: int, row: int
) -> tuple[int, int]:
    link = signed(words[at(2 * node + 1)])
    key = keys[at(row + (link & ((1 << (shift - 1)) - 1)))]
    right = integer(key > words[at(2 * node)])
    if gaps:
        right |= (key == MISSING) & (link >> (shift - 1))
    return node + (link >> shift) + right, link


@inlined
def _advance(words: Array, keys: Array, shift: int, gaps: bool, walks: Array, n_walks: int) -> None:
    nodes, rows, moving = walks[0], walks[1], walks[2]
    n_moving = n_walks
    # Tracking which walks still move pays only once some have ended.
    while 8 * n_moving > 7 * n_walks:
        n_moving = 0
        for walk in range(n_walks):
            row = integer(rows[walk])
            node, _ = _step(words, keys, shift, gaps, integer(nodes[walk]), row)
            nodes[walk], link = _step(words, keys, shift, gaps, node, row)
            n_moving += link != 0
    n_moving = 0
    for walk in range(n_walks):
        moving[at(n_moving)] = walk
        n_moving += words[at(2 * integer(nodes[walk]) + 1)] != 0
    while n_moving:
        n_left = 0
        for place in range(n_moving):
            walk = moving[place]
            row = integer(rows[walk])
            node, _ = _step(words, keys, shift, gaps, integer(nodes[walk]), row)
            node, _ = _step(words, keys, shift, gaps, node, row)
            nodes[walk] = node
            moving[at(n_left)] = walk
            n_left += words[at(2 * node + 1)] != 0
        n_moving = n_left


@helper
def _descend(
    words: Array, shift: int, roots: Array, keys: Array, gaps: bool, starts: Array, walks: Array
) -> None:
    """Leave in ``walks[0]``, tree after tree, the leaf of each row that begins at `starts`."""
    n_rows = len(starts)
    for tree in range(len(roots)):
        root = roots[tree]
        for row in range(n_rows):
            walks[0, at(tree * n_rows + row)] = root
            walks[1, at(tree * n_rows + row)] = starts[row]
    if gaps:
        _advance(words, keys, shift, True, walks, len(roots) * n_rows)
    else:
        _advance(words, keys, shift, False, walks, len(roots) * n_rows)


@inlined
def _block_rows(keys: Array) -> int:
    return max(1024, min(4096, (1 << 17) // keys.shape[1]))


@compiled
def _open_block(keys: Array, first: int, last: int) -> tuple[Array, bool, Array]:
    block = keys[first:last].reshape(-1)
    gaps = False
    for cell in range(len(block)):
        gaps |= block[cell] == MISSING
    starts = np.empty(last - first, np.uint32)
    for row in range(last - first):
        starts[row] = row * keys.shape[1]
    return block, gaps, starts


@compiled
def find_leaves(
    start: int, stop: int, nodes: Array, shift: int, roots: Array, keys: Array, leaves: Array
) -> None:
    words, walks = nodes.reshape(-1), np.empty((3, _WALKS), np.uint32)
    for first in range(0, len(keys), _block_rows(keys)):
        block, gaps, starts = _open_block(keys, first, min(first + _block_rows(keys), len(keys)))
        n_together = max(1, _WALKS // len(starts))
        for tree in range(start, stop, n_together):
            some_roots = roots[tree : min(tree + n_together, stop)]
            for begin in range(0, len(starts), _WALKS):
                some = starts[begin : begin + _WALKS]
                _descend(words, shift, some_roots, block, gaps, some, walks)
                for extra in range(len(some_roots)):
                    for row in range(len(some)):
                        leaf = walks[0, at(extra * len(some) + row)]
                        leaves[at(tree + extra), at(first + begin + row)] = leaf


@compiled
def collect_rows(
    start: int,
    stop: int,
    nodes: Array,
    shift: int,
    roots: Array,
    keys: Array,
    cell_of_leaf: Array,
    cursors: Array,
    rows: Array,
) -> None:
    words, walks = nodes.reshape(-1), np.empty((3, _WALKS), np.uint32)
    for first in range(0, len(keys), _block_rows(keys)):
        block, gaps, starts = _open_block(keys, first, min(first + _block_rows(keys), len(keys)))
        for tree in range(start, stop):
            for begin in range(0, len(starts), _WALKS):
                some = starts[begin : begin + _WALKS]
                _descend(words, shift, roots[tree : tree + 1], block, gaps, some, walks)
                for row in range(len(some)):
                    cell = cell_of_leaf[walks[0, row]]
                    if cell >= 0:
                        if len(rows):
                            rows[at(cursors[at(cell)])] = first + begin + row
                        cursors[at(cell)] += 1


@inlined
def _add_votes(
    words: Array, counts: Array, leaves: Array, rows: Array, weight: float, soft: bool, sums: Array
) -> None:
    if not soft:
        for walk in range(len(rows)):
            sums[rows[walk], at(words[at(2 * integer(leaves[walk]))]) & at(CLASS_MASK)] += weight
    elif counts.shape[1] == 2:
        for walk in range(len(rows)):
            first, second = np.float64(counts[leaves[walk], 0]), np.float64(counts[leaves[walk], 1])
            sums[rows[walk], 0] += weight * (first / (first + second))
            sums[rows[walk], 1] += weight * (second / (first + second))
    else:
        for walk in range(len(rows)):
            row, leaf = rows[walk], leaves[walk]
            vote = signed(words[at(2 * integer(leaf))])
            if not vote & MIXED_LEAF:
                sums[row, at(vote & CLASS_MASK)] += weight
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
    keys: Array,
    counts: Array,
    weights: Array,
    soft: bool,
    early_exit: bool,
    shares: Array,
    winners: Array,
) -> None:
    words, walks = nodes.reshape(-1), np.empty((3, _WALKS), np.uint32)
    total = 0.0
    for weight in weights:
        total += weight
    for first in range(start, stop, _block_rows(keys)):
        last = min(first + _block_rows(keys), stop)
        block, gaps, starts = _open_block(keys, first, last)
        sums, rows = shares[first:last], np.arange(last - first).astype(np.uint32)
        n_open, tree, cast, next_exit = len(rows), 0, 0.0, 0
        while n_open and tree < len(roots):
            some_roots = roots[tree : tree + max(1, _WALKS // n_open)]
            for begin in range(0, n_open, _WALKS):
                end = min(begin + _WALKS, n_open)
                _descend(words, shift, some_roots, block, gaps, starts[begin:end], walks)
                some = rows[begin:end]
                for extra in range(len(some_roots)):
                    leaves = walks[0, extra * len(some) :]
                    _add_votes(words, counts, leaves, some, weights[tree + extra], soft, sums)
            for _ in some_roots:
                cast += weights[tree]
                tree += 1
            if early_exit and 2 * cast > total and tree >= next_exit:
                n_open = _drop_decided(sums, rows, starts, n_open, total - cast + 1e-9 * total)
                next_exit = tree + _TREES_BETWEEN_EXITS
        for row in range(len(sums)):
            winner = 0
            for label in range(sums.shape[1]):
                sums[row, label] /= total
                winner = label if sums[row, label] > sums[row, at(winner)] else winner
            winners[first + row] = winner
