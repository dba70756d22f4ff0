"""Take a tile of walks from the roots to the leaves. A walk is one row in one tree.

All walks of a tile take each step together, sixteen at a time and without branches, so that their
loads overlap. They are listed row by row. Sixteen walks of one row pick its keys from registers.
Once most walks have arrived, the others are packed together and go on alone.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.cpu.tuned import steps
from mumi_gpu.kernels.cpu.tuned.lanes import (
    LANES,
    REGISTER_ROWS,
    copy_lanes,
    count_bits,
    fits_registers,
)

WALKS = 1024
_ROOM = WALKS + LANES
_SHORTEST = REGISTER_ROWS[0]
_LINE_BYTES = 64
_OWN_CACHE_BYTES = 1 << 20
_SHARED_CACHE_BYTES = 8 << 20


class Walker(NamedTuple):
    """A block of rows, and the state of a tile's walks."""

    words: Array
    shift: int
    cells: Array  # the rows' keys, flat
    n_features: int
    length: int  # one of `REGISTER_ROWS` that holds a row, or 0
    leaves: Array  # where each walk is
    rows: Array  # where each moving walk's row begins in `cells`
    walks: Array  # the packed walks' numbers,
    places: Array  # and where those are
    moved: Array  # a bit for each walk
    tested: Array  # the cell that each walk's node tests,
    read: Array  # and that node
    staged: Array  # a tile's rows, each on a cache line's edge and padded to `length`


@compiled
def _aligned(size: int, dtype: Any) -> Array:
    array = np.empty(size + _LINE_BYTES, dtype)
    return array[-integer(array.ctypes.data) % _LINE_BYTES // array.itemsize :][:size]


@compiled
def new_walker(nodes: Array, shift: int, X_encoded: Array) -> Walker:
    cells, length = X_encoded.reshape(-1), 0
    for size in REGISTER_ROWS[::-1]:
        length = size if X_encoded.shape[1] <= size and fits_registers(cells) else length
    state = _aligned(6 * _ROOM, np.uint32).reshape(6, _ROOM)
    read, staged = _aligned(2 * _ROOM, nodes.dtype), _aligned(_ROOM // LANES * length, cells.dtype)
    per_walk = state[0], state[1], state[2], state[3], state[4], state[5]
    return Walker(
        nodes.reshape(-1), shift, cells, X_encoded.shape[1], length, *per_walk, read, staged
    )


@helper
def fetch_trees(table: Array, roots: Array, first: int, stop: int, n_rows: int) -> None:
    """Read large trees in order, which is quicker than at random, if the rows need most of them."""
    begin, end = roots[first], roots[min(stop, len(roots) - 1)]  # the last tree's end is not known
    width = table.shape[1]
    if (
        _OWN_CACHE_BYTES // 4
        < (end - begin) * width * table.itemsize
        < 16 * n_rows * (stop - first)
    ):
        for item in range(begin * width, end * width, _LINE_BYTES // table.itemsize):
            prefetch(table, item)


@inlined
def block_rows(X_encoded: Array) -> int:
    """Return how many rows pass some trees before the next trees are read."""
    return max(1, min(1 << 16, (1 << 21) // X_encoded.shape[1]))


@inlined
def count_together(walker: Walker, roots: Array, n_left: int, n_rows: int) -> int:
    """Return how many of the `n_left` next trees a tile takes."""
    tree_bytes = (roots[-1] - roots[0]) * 2 * walker.words.itemsize // max(len(roots) - 1, 1)
    if n_rows * n_left <= WALKS and (n_rows == 1 or not walker.length):
        return n_left
    if tree_bytes * LANES > _SHARED_CACHE_BYTES and n_rows > 512:
        return min(n_left, max(1, _SHARED_CACHE_BYTES // 4 // tree_bytes))
    # More trees share the cost of reading a row. The odd ones go first, when no row is decided.
    most = min(_OWN_CACHE_BYTES // (tree_bytes + 1), walker.n_features, 128)
    most = max(LANES, most, WALKS // n_rows)
    return n_left % LANES or min(n_left, most // LANES * LANES)


@inlined
def _step(walker: Walker, cells: Array, places: Array, n_walks: int, length: int) -> int:
    words, shift, rows, n_moved = walker.words, walker.shift, walker.rows, 0
    # A node, then a key, is too long a chain for the CPU to overlap, so each has its own loop.
    for walk in range(0, 0 if length else n_walks, LANES):
        steps.read_nodes(walk, shift, words, places, rows, walker.tested, walker.read)
    for vector in range(-(-n_walks // LANES)):
        walk = vector * LANES
        if length:
            moved = steps.step_one_row(walk, shift, words, places, rows, cells, length)
        else:
            moved = steps.step_any_rows(walk, shift, walker.read, places, walker.tested, cells)
        walker.moved[unsigned(vector)] = moved
        n_moved += count_bits(moved)
    return n_moved


@helper
def _advance(walker: Walker, cells: Array, places: Array, n_walks: int, length: int) -> int:
    """Step until few walks are moving, and return their number."""
    rows, n_moving, last = walker.rows, n_walks, unsigned(n_walks - 1)
    for spare in range(n_walks, n_walks + -n_walks % LANES):
        places[unsigned(spare)], rows[unsigned(spare)] = places[last], rows[last]
    enough = n_walks // (4 if length else 2) if n_walks > 2 * LANES else 0
    while n_moving > enough:
        if length == _SHORTEST:  # a constant gives each case its own loop
            n_moving = _step(walker, cells, places, n_walks, _SHORTEST)
        elif length == 0:
            n_moving = _step(walker, cells, places, n_walks, 0)
        else:
            n_moving = _step(walker, cells, places, n_walks, length)
    return n_moving


@inlined
def _pack(walker: Walker, places: Array, n_walks: int, is_first: bool) -> int:
    n_packed = 0
    for vector in range(-(-n_walks // LANES)):
        moved = integer(walker.moved[vector]) & (1 << min(n_walks - vector * LANES, LANES)) - 1
        while moved:
            old, new = unsigned(vector * LANES + count_bits(~moved & moved - 1)), unsigned(n_packed)
            walker.walks[new] = old if is_first else unsigned(walker.walks[old])
            walker.places[new], walker.rows[new] = places[old], walker.rows[old]
            moved, n_packed = moved & moved - 1, n_packed + 1
    return n_packed


@inlined
def _stage(walker: Walker, start: int, place: int) -> None:
    if start + walker.n_features + LANES <= len(walker.cells):
        for column in range(0, walker.n_features, LANES):
            copy_lanes(walker.cells, start + column, walker.staged, place + column)
    else:
        for column in range(walker.n_features):
            walker.staged[unsigned(place + column)] = walker.cells[unsigned(start + column)]


@helper
def descend(walker: Walker, roots: Array, starts: Array) -> None:
    """Leave in `walker.leaves`, row after row, the leaves of the rows that begin at `starts`."""
    leaves, n_trees, n_walks = walker.leaves, len(roots), len(roots) * len(starts)
    length = walker.length * (n_trees % LANES == 0 or len(starts) == 1)
    for tree in range(n_trees):
        leaves[tree] = roots[tree]
    for row in range(len(starts)):
        first, start = row * n_trees, integer(starts[row])
        if length:
            _stage(walker, start, row * length)
        for tree in range(0, n_trees, LANES):
            copy_lanes(leaves, tree, leaves, first + tree)
            for lane in range(LANES):
                walker.rows[unsigned(first + tree + lane)] = row * length if length else start
    cells = walker.staged if length else walker.cells
    if not _advance(walker, cells, leaves, n_walks, length):
        return
    n_walks = _pack(walker, leaves, n_walks, True)
    while n_walks:
        _advance(walker, cells, walker.places, n_walks, 0)
        for place in range(n_walks):
            leaves[walker.walks[place]] = walker.places[place]
        n_walks = _pack(walker, walker.places, n_walks, False)
