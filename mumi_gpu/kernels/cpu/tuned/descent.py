"""Take a tile of walks from the roots to the leaves. A walk is one row in one tree.

All walks of a tile take each step together, sixteen at a time and without branches, so that their
loads overlap. They are listed row by row. Sixteen walks of one row pick its keys from registers.
Once most walks have arrived, the others are packed together and go on alone.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.cpu.tuned import steps
from mumi_gpu.kernels.cpu.tuned.paths import REGISTER_ROWS
from mumi_gpu.kernels.cpu.tuned.register_rows import LENGTHS, fits_registers
from mumi_gpu.kernels.cpu.tuned.vectors import LANES, copy_lanes, count_bits

WALKS = 1024
_ROOM = WALKS + LANES
_SHORTEST = LENGTHS[0]
_LINE_BYTES = 64
_OWN_CACHE_BYTES = 1 << 20
_SHARED_CACHE_BYTES = 8 << 20


class Walker(NamedTuple):
    """A block of rows, and the state of a tile's walks."""

    words: HostArray
    shift: int
    cells: HostArray  # the rows' keys, flat
    n_features: int
    length: int  # one of `LENGTHS` that holds a row, or 0
    leaves: HostArray  # where each walk is
    rows: HostArray  # where each moving walk's row begins in `cells`
    walks: HostArray  # the packed walks' numbers,
    places: HostArray  # and where those are
    moved: HostArray  # a bit for each walk
    tested: HostArray  # the cell that each walk's node tests,
    read: HostArray  # and that node
    staged: HostArray  # a tile's rows, each on a cache line's edge and padded to `length`


@compiled
def _aligned(size: int, dtype: Any) -> HostArray:
    array = np.empty(size + _LINE_BYTES, dtype)
    return array[-integer(array.ctypes.data) % _LINE_BYTES // array.itemsize :][:size]


@compiled
def new_walker(nodes: HostArray, shift: int, X_encoded: HostArray, paths: int) -> Walker:
    cells = X_encoded.reshape(-1)
    length = 0
    if paths & REGISTER_ROWS and fits_registers(cells):
        for size in LENGTHS[::-1]:
            length = size if X_encoded.shape[1] <= size else length
    state = _aligned(6 * _ROOM, np.uint32).reshape(6, _ROOM)  # six arrays share one allocation
    return Walker(
        words=nodes.reshape(-1),
        shift=shift,
        cells=cells,
        n_features=X_encoded.shape[1],
        length=length,
        leaves=state[0],
        rows=state[1],
        walks=state[2],
        places=state[3],
        moved=state[4],
        tested=state[5],
        read=_aligned(2 * _ROOM, nodes.dtype),
        staged=_aligned(_ROOM // LANES * length, cells.dtype),
    )


@inlined
def block_rows(X_encoded: HostArray) -> int:
    """Return how many rows pass some trees before the next trees are read."""
    return max(1, min(1 << 16, (1 << 21) // X_encoded.shape[1]))


@inlined
def count_together(walker: Walker, roots: HostArray, n_left: int, n_rows: int) -> int:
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
def _step(walker: Walker, cells: HostArray, places: HostArray, n_walks: int, length: int) -> int:
    """Take one step in every walk, and return how many moved."""
    words = walker.words
    shift = walker.shift
    rows = walker.rows
    n_moved = 0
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
def _advance(walker: Walker, cells: HostArray, places: HostArray, n_walks: int, length: int) -> int:
    """Step until few walks are moving, and return their number."""
    rows = walker.rows
    last = unsigned(n_walks - 1)
    for spare in range(n_walks, n_walks + -n_walks % LANES):
        places[unsigned(spare)] = places[last]
        rows[unsigned(spare)] = rows[last]
    n_moving = n_walks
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
def _pack(walker: Walker, places: HostArray, n_walks: int, is_first: bool) -> int:
    """List the walks that moved in the last step without gaps, and return their number."""
    n_packed = 0
    for vector in range(-(-n_walks // LANES)):
        moved = integer(walker.moved[vector]) & (1 << min(n_walks - vector * LANES, LANES)) - 1
        while moved:
            lowest_lane = count_bits(~moved & moved - 1)
            old = unsigned(vector * LANES + lowest_lane)
            new = unsigned(n_packed)
            walker.walks[new] = old if is_first else unsigned(walker.walks[old])
            walker.places[new] = places[old]
            walker.rows[new] = walker.rows[old]
            moved &= moved - 1
            n_packed += 1
    return n_packed


@inlined
def _stage(walker: Walker, start: int, place: int) -> None:
    """Copy the row that begins at `start` to a `place` in `walker.staged`."""
    if start + walker.n_features + LANES <= len(walker.cells):
        for column in range(0, walker.n_features, LANES):
            copy_lanes(walker.cells, start + column, walker.staged, place + column)
    else:
        for column in range(walker.n_features):
            walker.staged[unsigned(place + column)] = walker.cells[unsigned(start + column)]


@helper
def descend(walker: Walker, roots: HostArray, starts: HostArray) -> None:
    """Leave in `walker.leaves`, row after row, the leaves of the rows that begin at `starts`."""
    leaves = walker.leaves
    n_trees = len(roots)
    n_walks = n_trees * len(starts)
    length = walker.length * (n_trees % LANES == 0 or len(starts) == 1)
    for tree in range(n_trees):
        leaves[tree] = roots[tree]
    for row in range(len(starts)):
        first = row * n_trees
        start = integer(starts[row])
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
