"""Write, list, blank and merge the nodes of a forest."""

import numpy as np

from mumi_gpu.kernels.cpu.common import Array, at, atomic_add, compiled, inlined, integer, prefetch
from mumi_gpu.kernels.cpu.nodes import (
    FREE,
    ROOT,
    is_pure_pair,
    is_split,
    left_child,
    parent_of,
    set_left_size,
    write_leaf,
    write_split,
)


@compiled
def store_leaves(
    start: int, stop: int, nodes: Array, counts: Array, slots: Array, new_counts: Array
) -> None:
    words = nodes.reshape(-1)
    for item in range(start, stop):
        if slots[item] >= 0:
            write_leaf(words, counts, integer(slots[item]), new_counts, item)


@compiled
def write_trees(
    start: int,
    stop: int,
    nodes: Array,
    counts: Array,
    parents: Array,
    shift: int,
    tops: Array,
    pairs: Array,
    offsets: Array,
    left: Array,
    feature: Array,
    missing_right: Array,
    thresholds: Array,
    new_counts: Array,
    left_sizes: Array,
) -> None:
    words = nodes.reshape(-1)
    for tree in range(start, stop):
        first = offsets[tree]
        own_pairs = pairs[(first - tree) // 2 :]
        for node in range(first, offsets[tree + 1]):
            within = node - first - 1
            slot = integer(tops[tree]) if within < 0 else 2 * own_pairs[within >> 1] + (within & 1)
            if not left[node]:
                write_leaf(words, counts, slot, new_counts, node)
                continue
            child = 2 * integer(own_pairs[left[node] >> 1])
            key = thresholds[node]
            write_split(words, shift, slot, child, feature[node], missing_right[node], key)
            parents[at(child >> 1)] = slot - child
            for label in range(counts.shape[1]):
                counts[at(slot), at(label)] = 0
            if len(left_sizes):
                set_left_size(counts, slot, left_sizes[node])


@compiled
def list_pairs(
    start: int, stop: int, nodes: Array, shift: int, tops: Array, pairs: Array, n_listed: Array
) -> None:
    words = nodes.reshape(-1)
    for top in tops[start:stop]:
        if not is_split(words, integer(top)):
            continue
        first = atomic_add(n_listed, 0, 1)
        last = first + 1
        if last <= len(pairs):
            pairs[first] = left_child(words, shift, integer(top)) >> 1
        while first < last <= len(pairs):
            level, n_splits = pairs[first:last], 0
            for pair in level:
                n_splits += is_split(words, 2 * pair) + integer(is_split(words, 2 * pair + 1))
            first = place = atomic_add(n_listed, 0, n_splits)
            last = first + n_splits
            for pair in level[: len(level) * (last <= len(pairs))]:
                for slot in range(2 * pair, 2 * pair + 2):
                    if is_split(words, slot):
                        pairs[place] = left_child(words, shift, slot) >> 1
                        place += 1


@inlined
def _blank(words: Array, counts: Array, parents: Array, pair: int) -> None:
    parents[at(pair)] = FREE
    for slot in range(2 * pair, 2 * pair + 2):
        words[at(2 * slot)] = words[at(2 * slot + 1)] = 0
        for label in range(counts.shape[1]):
            counts[at(slot), at(label)] = 0


@compiled
def blank_pairs(
    start: int, stop: int, nodes: Array, counts: Array, parents: Array, pairs: Array
) -> None:
    words = nodes.reshape(-1)
    for pair in pairs[start:stop]:
        _blank(words, counts, parents, integer(pair))


@compiled
def find_free_pairs(
    start: int,
    stop: int,
    parents: Array,
    tree_offsets: Array,
    cursors: Array,
    offsets: Array,
    pairs: Array,
    n_lacking: Array,
) -> None:
    for tree in range(start, stop):
        end, place = tree_offsets[tree + 1] // 2, offsets[tree]
        size, cursor = end - tree_offsets[tree] // 2, cursors[tree]
        for _ in range(size):
            if place == offsets[tree + 1]:
                break
            cursor = cursor + 1 if cursor < size else 1
            pairs[at(place)] = end - cursor
            place += parents[at(end - cursor)] == FREE
        cursors[tree], n_lacking[tree] = cursor, offsets[tree + 1] - place


@compiled
def merge_siblings(
    start: int,
    stop: int,
    nodes: Array,
    counts: Array,
    parents: Array,
    leaves: Array,
    old_slots: Array,
    old_nodes: Array,
    old_counts: Array,
    n_merges: Array,
) -> None:
    words, places = nodes.reshape(-1), np.empty(leaves.shape[1] + 1, np.int32)
    for tree in range(start, stop):
        n_places = 0
        for place in range(leaves.shape[1]):  # without a branch, which could not be predicted
            leaf = leaves[tree, place]
            mergeable = (leaf >= 0) & is_pure_pair(words, max(integer(leaf), 0) >> 1)
            prefetch(parents, (integer(leaf) >> 1) * mergeable)
            places[at(n_places)], leaves[tree, place] = place, leaf if mergeable else -1
            n_places += mergeable
        for place in places[:n_places]:
            leaf = integer(leaves[tree, place])
            while leaf >= 0 and is_pure_pair(words, leaf >> 1) and parents[leaf >> 1] != ROOT:
                merge, parent = atomic_add(n_merges, 0, 1), parent_of(parents, leaf)
                if merge >= len(old_slots):
                    leaves[tree, place] = leaf
                    return
                for side, slot in enumerate((leaf & ~1, leaf | 1, parent)):
                    old_slots[merge, side] = slot
                    for word in range(2):
                        old_nodes[merge, side, word] = nodes[slot, word]
                    for label in range(counts.shape[1]):
                        old_counts[merge, side, label] = counts[slot, label]
                for label in range(counts.shape[1]):
                    counts[parent, label] = counts[leaf, label] + counts[leaf ^ 1, label]
                write_leaf(words, counts, parent, counts, parent)
                _blank(words, counts, parents, leaf >> 1)
                leaf = parent
            leaves[tree, place] = -1
