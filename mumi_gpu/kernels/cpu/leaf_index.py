"""Build, read and update the leaf index."""

import numpy as np

from mumi_gpu.kernels.cpu.common import Array, at, compiled, inlined, integer, prefetch
from mumi_gpu.kernels.cpu.nodes import (
    is_split,
    left_child,
    left_size,
    next_slot,
    parent_of,
    set_left_size,
)

VACANT = 0xFFFFFFFF  # its row number is beyond the last


@inlined
def row_of(entry: int, row_bits: int) -> int:
    return integer(entry) & ((1 << row_bits) - 1)


@inlined
def remains(row: int, labels: Array) -> bool:
    return row < len(labels) and labels[at(row)] >= 0


@inlined
def weight_of(draws: int, draw_weight: float) -> float:
    return np.float64(np.float32(draws * np.float64(draw_weight)))


@inlined
def step_down(
    words: Array, shift: int, counts: Array, cells: Array, node: tuple[int, ...]
) -> tuple[int, ...]:
    """Follow a row from a node, which is a slot, a depth and a range of entries."""
    slot, depth, lo, hi = node
    child, middle = next_slot(words, shift, slot, cells), lo + left_size(counts, slot)
    return (child, depth + 1, middle, hi) if child & 1 else (child, depth + 1, lo, middle)


@compiled
def sort_by_leaf(
    start: int,
    stop: int,
    nodes: Array,
    counts: Array,
    parents: Array,
    shift: int,
    roots: Array,
    leaves: Array,
    draws: Array,
    rows: Array,
    offsets: Array,
    entries: Array,
    row_bits: int,
    cursors: Array,
) -> None:
    words, draw_bits = nodes.reshape(-1), 32 - row_bits
    for tree in range(start, stop):
        for place in range(len(rows)):
            n_entries = ((integer(draws[tree, place]) - 1) >> draw_bits) + 1
            cursors[at(leaves[tree, place])] += n_entries
        # From left to right, turn each node's cursor into the start of its range.
        slot, n_before = integer(roots[tree]), 0
        while True:
            size, cursors[slot] = cursors[slot], n_before
            if is_split(words, slot):
                slot = left_child(words, shift, slot)
                continue
            n_before += size
            while slot & 1:
                slot = parent_of(parents, slot)
            if slot == roots[tree]:
                break
            parent = parent_of(parents, slot)
            set_left_size(counts, parent, n_before - cursors[parent])
            slot += 1
        own = entries[offsets[tree] :]
        for place in range(len(rows)):
            n_draws, leaf = integer(draws[tree, place]), at(leaves[tree, place])
            while n_draws > 0:
                own[at(cursors[leaf])] = (
                    rows[place] | (min(n_draws, 1 << draw_bits) - 1) << row_bits
                )
                cursors[leaf] += 1
                n_draws -= 1 << draw_bits


@compiled
def read_ranges(
    start: int,
    stop: int,
    entries: Array,
    row_bits: int,
    labels: Array,
    draw_weights: Array,
    starts: Array,
    rows: Array,
    sample_labels: Array,
    weights: Array,
    offsets: Array,
    sizes: Array,
    kept_entries: Array,
    old_entries: Array,
) -> None:
    for item in range(start, stop):
        sample, n = offsets[item], offsets[item + 1] - offsets[item]
        own = entries[starts[item] :]
        for place in range(n):
            ahead = row_of(own[at(min(place + 16, n - 1))], row_bits)
            prefetch(labels, ahead)
            prefetch(draw_weights, ahead)
            entry = old_entries[at(offsets[item] + place)] = own[place]
            row = row_of(entry, row_bits)
            if remains(row, labels):
                rows[at(sample)], sample_labels[at(sample)] = row, labels[at(row)]
                draws = (integer(entry) >> row_bits) + 1
                weights[at(sample)] = weight_of(draws, draw_weights[at(row)])
                kept_entries[at(sample)] = entry
                sample += 1
        sizes[item] = sample - offsets[item]


@compiled
def write_ranges(
    start: int,
    stop: int,
    entries: Array,
    starts: Array,
    offsets: Array,
    sizes: Array,
    new_entries: Array,
) -> None:
    for item in range(start, stop):
        own, new = entries[starts[item] :], new_entries[offsets[item] :]
        n_entries = offsets[item + 1] - offsets[item]
        for place in range(n_entries):
            own[place] = VACANT
        for sample in range(sizes[item]):
            own[at(sample * n_entries // sizes[item])] = new[sample]


@inlined
def _shrink_leaf(words: Array, counts: Array, shift: int, root: int, place: int) -> None:
    """Take the tree's entry at `place` out of the range of its leaf."""
    slot = root
    while is_split(words, slot):
        size, child = left_size(counts, slot), left_child(words, shift, slot)
        if place < size:
            set_left_size(counts, slot, size - 1)
        slot, place = (child, place) if place < size else (child + 1, place - size)


@compiled
def insert_entries(
    start: int,
    stop: int,
    nodes: Array,
    counts: Array,
    shift: int,
    roots: Array,
    offsets: Array,
    entries: Array,
    row_bits: int,
    X_encoded: Array,
    numbers: Array,
    draws: Array,
    is_full: Array,
) -> None:
    words, most = nodes.reshape(-1), 1 << (32 - row_bits)
    for tree in range(start, stop):
        own, root = entries[offsets[tree] : offsets[tree + 1]], integer(roots[tree])
        for row in range(len(numbers)):
            for n_draws in range(draws[tree, row], 0, -most):
                leaf = root, integer(0), integer(0), len(own)
                while is_split(words, leaf[0]):
                    leaf = step_down(words, shift, counts, X_encoded[row], leaf)
                place, vacant = leaf[2], -1
                for step in range(2 * len(own) + 1):  # outwards, on both sides in turn
                    other = place + (-(step + 1) // 2 if step & 1 else step // 2)
                    if 0 <= other < len(own) and own[at(other)] == VACANT:
                        vacant = other
                        break
                if vacant < 0:
                    is_full[0] = 1
                    return
                _shrink_leaf(words, counts, shift, root, vacant)
                place -= vacant < place
                way = 1 if vacant < place else -1
                for other in range(vacant, place, way):
                    own[at(other)] = own[at(other + way)]
                own[place], slot = numbers[row] | (min(n_draws, most) - 1) << row_bits, root
                while is_split(words, slot):
                    child = next_slot(words, shift, slot, X_encoded[row])
                    set_left_size(counts, slot, left_size(counts, slot) + 1 - (child & 1))
                    slot = child
