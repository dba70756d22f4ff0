"""Build, read and update the leaf index."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned
from mumi_gpu.kernels.core.nodes import (
    is_split,
    left_child,
    next_slot,
    parent_of,
)

VACANT = 0xFFFFFFFF  # its row number is beyond the last


class Samples(NamedTuple):
    """The rows that each tree draws. Tree t has ``sizes[t]`` of them, at least 1, from its offset.

    The weights must be whole multiples of a power of two that is at least 2**-53 of their total.
    Their sums are then exact in any order, and both devices choose the same splits.
    """

    rows: DeviceArray
    labels: DeviceArray
    weights: DeviceArray
    offsets: DeviceArray  # (n_trees + 1,)
    sizes: DeviceArray


class Subtree(NamedTuple):
    """A node, and the range of the entries under it. `entries.cuh` has the same struct."""

    slot: int
    depth: int
    lo: int
    hi: int


@inlined
def write_fields(cells: HostArray, fields: tuple[int, ...]) -> None:
    """Store a result for the host, which gives each column of such results its name again."""
    for column in range(len(fields)):
        cells[column] = fields[column]


@inlined
def write_about(cells: HostArray, node: Subtree, fields: tuple[int, ...]) -> None:
    """Store a result that begins with the fields of a node, and goes on with these."""
    write_fields(cells, node)
    write_fields(cells[len(node) :], fields)


@inlined
def pack_entry(row: int, n_draws: int, row_bits: int) -> int:
    """An entry has a row's number in its low `row_bits`, and its draws less one above them."""
    return row | (n_draws - 1) << row_bits


@inlined
def draws_of(entry: int, row_bits: int) -> int:
    return (integer(entry) >> row_bits) + 1


@inlined
def row_of(entry: int, row_bits: int) -> int:
    return integer(entry) & ((1 << row_bits) - 1)


@inlined
def remains(row: int, labels: HostArray) -> bool:
    """Say whether an entry's row is still there: the entry is not vacant, nor the row removed."""
    return row < len(labels) and labels[unsigned(row)] >= 0


@inlined
def weight_of(draws: int, draw_weight: float) -> float:
    """Return the weight of a row's draws, rounded to float32 as a sample's is."""
    return np.float64(np.float32(draws * np.float64(draw_weight)))


@inlined
def step_down(
    words: HostArray, shift: int, left_sizes: HostArray, keys: HostArray, node: Subtree
) -> Subtree:
    """Return the child of a split to which the row with these `keys` goes."""
    child = next_slot(words, shift, node.slot, keys)
    middle = node.lo + left_sizes[unsigned(child >> 1)]
    if child & 1:
        return Subtree(child, node.depth + 1, middle, node.hi)
    return Subtree(child, node.depth + 1, node.lo, middle)


@inlined
def _entries_for(n_draws: int, row_bits: int) -> int:
    """A row with more draws than an entry can tell takes several."""
    return ((integer(n_draws) - 1) >> (32 - row_bits)) + 1


@compiled
def survey_draws(
    start: int,
    stop: int,
    draws: HostArray,
    row_bits: int,
    vacancy_step: int,
    n_entries: HostArray,
    most_draws: HostArray,
) -> None:
    for tree in range(start, stop):
        own = draws[tree]
        total = 0
        most = np.int32(0)
        for place in range(len(own)):
            total += _entries_for(own[place], row_bits)
            most = max(most, own[place])
        if vacancy_step:
            for place in range(0, len(own), vacancy_step):
                total += own[place] > 0
        n_entries[tree] = total
        most_draws[tree] = most


@compiled
def sort_by_leaf(
    start: int,
    stop: int,
    nodes: HostArray,
    parents: HostArray,
    left_sizes: HostArray,
    shift: int,
    roots: HostArray,
    leaves: HostArray,
    draws: HostArray,
    rows: HostArray,
    offsets: HostArray,
    entries: HostArray,
    row_bits: int,
    vacancy_step: int,
    cursors: HostArray,
) -> None:
    """Sort by counting: size each leaf, give each its range, and then deal the rows out."""
    words = nodes.reshape(-1)
    draw_bits = 32 - row_bits
    padded = range(0, len(rows), vacancy_step) if vacancy_step else range(0)
    for tree in range(start, stop):
        for place in range(len(rows)):
            cursors[unsigned(leaves[tree, place])] += _entries_for(draws[tree, place], row_bits)
        for place in padded:
            cursors[unsigned(leaves[tree, place])] += draws[tree, place] > 0
        # From left to right, turn each node's cursor into the start of its range.
        slot = integer(roots[tree])
        n_before = 0
        while True:
            size = cursors[slot]
            cursors[slot] = n_before
            if is_split(words, slot):
                slot = left_child(words, shift, slot)
                continue
            n_before += size
            while slot & 1:
                slot = parent_of(parents, slot)
            if slot == roots[tree]:
                break
            parent = parent_of(parents, slot)
            left_sizes[slot >> 1] = n_before - cursors[parent]
            slot += 1
        own = entries[offsets[tree] :]
        for place in range(len(rows)):
            n_draws = integer(draws[tree, place])
            leaf = unsigned(leaves[tree, place])
            while n_draws > 0:
                entry = pack_entry(rows[place], min(n_draws, 1 << draw_bits), row_bits)
                own[unsigned(cursors[leaf])] = entry
                cursors[leaf] += 1
                n_draws -= 1 << draw_bits
        for place in padded:
            if draws[tree, place]:
                own[unsigned(cursors[leaves[tree, place]])] = VACANT
                cursors[leaves[tree, place]] += 1


@compiled
def read_ranges(
    start: int,
    stop: int,
    entries: HostArray,
    row_bits: int,
    labels: HostArray,
    draw_weights: HostArray,
    regression: bool,
    targets: HostArray,
    starts: HostArray,
    samples: Samples,
    sample_targets: HostArray,
    kept_entries: HostArray,
    old_entries: HostArray,
) -> None:
    rows, sample_labels, weights, offsets, sizes = samples
    for item in range(start, stop):
        sample = offsets[item]
        n = offsets[item + 1] - offsets[item]
        own = entries[starts[item] :]
        for place in range(n):
            ahead = row_of(own[unsigned(min(place + 16, n - 1))], row_bits)
            prefetch(labels, ahead)
            prefetch(draw_weights, ahead)
            entry = own[place]
            if len(old_entries):
                old_entries[unsigned(offsets[item] + place)] = entry
            row = row_of(entry, row_bits)
            if remains(row, labels):
                rows[unsigned(sample)] = row
                sample_labels[unsigned(sample)] = labels[unsigned(row)]
                draws = draws_of(entry, row_bits)
                weights[unsigned(sample)] = weight_of(draws, draw_weights[unsigned(row)])
                kept_entries[unsigned(sample)] = entry
                sample += 1
        sizes[item] = sample - offsets[item]
        for place in range(sample, offsets[item + 1]):
            rows[place] = 0
            sample_labels[place] = -1
        if regression:
            for place in range(offsets[item], offsets[item + 1]):
                sample_targets[place] = targets[unsigned(rows[place])] if place < sample else 0


@compiled
def write_ranges(
    start: int,
    stop: int,
    entries: HostArray,
    starts: HostArray,
    offsets: HostArray,
    sizes: HostArray,
    new_entries: HostArray,
    order: HostArray,
) -> None:
    for item in range(start, stop):
        own = entries[starts[item] :]
        first = offsets[item]
        n_entries = offsets[item + 1] - first
        for place in range(n_entries):
            own[place] = VACANT
        for sample in range(sizes[item]):
            source = order[unsigned(first + sample)] if len(order) else first + sample
            own[unsigned(sample * n_entries // sizes[item])] = new_entries[unsigned(source)]


@inlined
def _shrink_leaf(
    words: HostArray, left_sizes: HostArray, shift: int, root: int, place: int
) -> None:
    """Take the tree's entry at `place` out of the range of its leaf."""
    slot = root
    while is_split(words, slot):
        slot = left_child(words, shift, slot)
        size = left_sizes[unsigned(slot >> 1)]
        if place < size:
            left_sizes[unsigned(slot >> 1)] = size - 1
        else:
            slot += 1
            place -= size


@inlined
def _widen_leaf(
    words: HostArray, left_sizes: HostArray, shift: int, root: int, keys: HostArray
) -> None:
    """Add an entry to the range of the leaf that the row with these `keys` reaches."""
    slot = root
    while is_split(words, slot):
        slot = next_slot(words, shift, slot, keys)
        left_sizes[unsigned(slot >> 1)] += 1 - (slot & 1)


@inlined
def _nearest_vacancy(entries: HostArray, place: int) -> int:
    """Search outwards from `place`, on both sides in turn. Return -1 if no entry is vacant."""
    for step in range(2 * len(entries) + 1):
        other = place + (-(step + 1) // 2 if step & 1 else step // 2)
        if 0 <= other < len(entries) and entries[unsigned(other)] == VACANT:
            return other
    return -1


@compiled
def insert_entries(
    start: int,
    stop: int,
    nodes: HostArray,
    left_sizes: HostArray,
    shift: int,
    roots: HostArray,
    offsets: HostArray,
    entries: HostArray,
    row_bits: int,
    X_encoded: HostArray,
    numbers: HostArray,
    draws: HostArray,
    is_full: HostArray,
) -> None:
    words = nodes.reshape(-1)
    most_draws = 1 << (32 - row_bits)
    for tree in range(start, stop):
        own = entries[offsets[tree] : offsets[tree + 1]]
        root = integer(roots[tree])
        for row in range(len(numbers)):
            for n_draws in range(draws[tree, row], 0, -most_draws):
                leaf = Subtree(root, integer(0), integer(0), len(own))
                while is_split(words, leaf.slot):
                    leaf = step_down(words, shift, left_sizes, X_encoded[row], leaf)
                vacant = _nearest_vacancy(own, leaf.lo)
                if vacant < 0:
                    is_full[0] = 1
                    return
                _shrink_leaf(words, left_sizes, shift, root, vacant)
                place = leaf.lo - (vacant < leaf.lo)
                way = 1 if vacant < place else -1
                for other in range(vacant, place, way):
                    own[unsigned(other)] = own[unsigned(other + way)]
                own[place] = pack_entry(numbers[row], min(n_draws, most_draws), row_bits)
                _widen_leaf(words, left_sizes, shift, root, X_encoded[row])
