"""Write, replace and merge the nodes of a forest."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.intrinsics import atomic_add, prefetch
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.core.keys import double_key, single_key
from mumi_gpu.kernels.core.nodes import (
    FREE,
    ROOT,
    is_pure_pair,
    is_split,
    left_child,
    parent_of,
    write_leaf,
    write_split,
)


class Slots(NamedTuple):
    """The arrays of a forest."""

    nodes: DeviceArray  # (n_slots, 2)
    counts: DeviceArray  # (n_slots, n_counts), as the `Task` says
    parents: DeviceArray  # (n_slots / 2,)
    left_sizes: DeviceArray  # (n_slots / 2,)


class NewTrees(NamedTuple):
    """The fields of `Trees` other than the thresholds."""

    offsets: DeviceArray
    left: DeviceArray
    feature: DeviceArray
    missing_right: DeviceArray
    counts: DeviceArray


class Places(NamedTuple):
    """Where new subtrees go, in the order of their trees."""

    tops: DeviceArray  # the slot of each one's root
    sizes: DeviceArray  # its number of nodes
    firsts: DeviceArray  # (n_trees + 1,) each tree's first subtree


class SlotLog(NamedTuple):
    """Slots that were taken out, as they were. A slot of -1 is none."""

    slots: DeviceArray
    nodes: DeviceArray
    counts: DeviceArray
    parents: (
        DeviceArray  # the pair's, beside the first slot of a pair that was freed; otherwise `FREE`
    )
    left_sizes: DeviceArray  # likewise the freed pair's, and otherwise not set
    n_slots: DeviceArray  # more than there is room for means that some were left in the forest


class Claims(NamedTuple):
    """The free pairs that each tree takes, from half the offset of its first new subtree."""

    pairs: DeviceArray
    n_wanted: DeviceArray
    n_found: DeviceArray


@compiled
def store_leaves(
    start: int,
    stop: int,
    nodes: HostArray,
    counts: HostArray,
    slots: HostArray,
    new_counts: HostArray,
) -> None:
    words = nodes.reshape(-1)
    for item in range(start, stop):
        if slots[item] >= 0:
            write_leaf(words, counts, integer(slots[item]), new_counts, item)


@inlined
def _write_node(
    words: HostArray,
    forest: Slots,
    shift: int,
    trees: NewTrees,
    node: int,
    within: int,
    top: int,
    pairs: HostArray,
    key: int,
) -> None:
    """Write the node that is `within` a tree, whose root goes to `top` and the rest to `pairs`."""
    slot = 2 * pairs[unsigned((within - 1) >> 1)] + ((within - 1) & 1) if within else top
    if not trees.left[node]:
        write_leaf(words, forest.counts, slot, trees.counts, node)
        return
    child = 2 * integer(pairs[unsigned(trees.left[node] >> 1)])
    write_split(words, shift, slot, child, trees.feature[node], trees.missing_right[node], key)
    forest.parents[unsigned(child >> 1)] = slot - child
    for label in range(forest.counts.shape[1]):
        forest.counts[unsigned(slot), unsigned(label)] = 0


@compiled
def write_trees(
    start: int,
    stop: int,
    forest: Slots,
    shift: int,
    tops: HostArray,
    pairs: HostArray,
    trees: NewTrees,
    keys: HostArray,
) -> None:
    words = forest.nodes.reshape(-1)
    for tree in range(start, stop):
        first = trees.offsets[tree]
        top = integer(tops[tree])
        own_pairs = pairs[(first - tree) // 2 :]
        for node in range(first, trees.offsets[tree + 1]):
            _write_node(words, forest, shift, trees, node, node - first, top, own_pairs, keys[node])


@inlined
def _blank(words: HostArray, counts: HostArray, slot: int) -> None:
    words[unsigned(2 * slot)] = words[unsigned(2 * slot + 1)] = 0
    for label in range(counts.shape[1]):
        counts[unsigned(slot), unsigned(label)] = 0


@inlined
def _reserve(log: SlotLog, n_slots: int) -> int:
    """Take so many places in the log, and return the first, which may be beyond its end."""
    return integer(atomic_add(log.n_slots, 0, unsigned(n_slots)))


@inlined
def _move_to_log(words: HostArray, forest: Slots, log: SlotLog, place: int, is_top: bool) -> None:
    """Copy the slot that is listed at `place` into the log, and blank it in the forest."""
    slot = integer(log.slots[place])
    for word in range(2):
        log.nodes[place, word] = words[unsigned(2 * slot + word)]
    for label in range(forest.counts.shape[1]):
        log.counts[place, label] = forest.counts[unsigned(slot), label]
    _blank(words, forest.counts, slot)
    log.parents[place] = FREE
    if not is_top and not slot & 1:  # a top shares its pair with a node that stays
        log.parents[place] = forest.parents[unsigned(slot >> 1)]
        log.left_sizes[place] = forest.left_sizes[unsigned(slot >> 1)]
        forest.parents[unsigned(slot >> 1)] = FREE
        forest.left_sizes[unsigned(slot >> 1)] = 0


@helper
def _take_out(words: HostArray, forest: Slots, shift: int, top: int, log: SlotLog) -> bool:
    """Move a subtree into the log, level by level, and say whether there was room for it all."""
    first = _reserve(log, 1)
    n_slots = 1
    capacity = len(log.slots)
    if first >= capacity:
        return False
    log.slots[first] = top
    while n_slots:
        n_children = 0
        for place in range(first, first + n_slots):
            n_children += 2 * is_split(words, integer(log.slots[place]))
        following = end = _reserve(log, n_children)
        fits = following + n_children <= capacity
        for place in range(first, first + n_slots):
            slot = integer(log.slots[place])
            if fits and is_split(words, slot):
                log.slots[end] = left_child(words, shift, slot)
                log.slots[end + 1] = log.slots[end] + 1
                end += 2
            _move_to_log(words, forest, log, place, slot == top)
        if not fits:
            for place in range(following, capacity):
                log.slots[place] = -1
            return False
        first = following
        n_slots = n_children
    return True


@inlined
def _claim_pairs(
    parents: HostArray,
    tree_offsets: HostArray,
    cursors: HostArray,
    tree: int,
    pairs: HostArray,
    n_wanted: int,
) -> int:
    """List free pairs of a tree, from its end backwards, and return how many were found."""
    end = tree_offsets[tree + 1] // 2
    n_found = 0
    size = end - tree_offsets[tree] // 2
    cursor = cursors[tree]
    for _ in range(size):
        if n_found == n_wanted:
            break
        cursor = cursor + 1 if cursor < size else 1
        pairs[unsigned(n_found)] = end - cursor
        n_found += parents[unsigned(end - cursor)] == FREE
    cursors[tree] = cursor
    return n_found


@inlined
def _key_of(threshold: float, feature: int, grid: HostArray, is_double: bool) -> Any:
    """Return the key of a threshold from the grower, which with a `grid` numbers an edge."""
    if len(grid):
        # Halfway between two bins is the middle one of the edges that part them, which cuML takes.
        return unsigned(grid[feature, integer(min(threshold, grid.shape[1] - 1))])
    return double_key(threshold) if is_double else unsigned(single_key(threshold))


@compiled
def replace_subtrees(
    start: int,
    stop: int,
    forest: Slots,
    shift: int,
    is_double: bool,
    tree_offsets: HostArray,
    most_pairs: int,
    cursors: HostArray,
    subtrees: Places,
    largest: int,
    trees: NewTrees,
    thresholds: HostArray,
    left_sizes: HostArray,
    grid: HostArray,
    log: SlotLog,
    claims: Claims,
    leaves: HostArray,
) -> None:
    """In each tree, take the old subtrees out, claim free pairs, and write the new ones.

    A tree is left unfinished if the log overflows or it lacks pairs. The caller then undoes all.
    """
    words = forest.nodes.reshape(-1)
    for tree in range(start, stop):
        own = range(subtrees.firsts[tree], subtrees.firsts[tree + 1])
        is_logged = True
        for subtree in own:
            is_logged &= _take_out(words, forest, shift, integer(subtrees.tops[subtree]), log)
            claims.n_wanted[tree] += subtrees.sizes[subtree] // 2
            leaves[subtree] = subtrees.tops[subtree] if subtrees.sizes[subtree] == 1 else -1
        if not is_logged:
            continue
        pairs = claims.pairs[trees.offsets[own.start] // 2 :]
        n_wanted = claims.n_wanted[tree]
        n_found = _claim_pairs(forest.parents, tree_offsets, cursors, tree, pairs, n_wanted)
        claims.n_found[tree] = n_found
        if n_found < n_wanted:
            continue
        for subtree in own:
            first = trees.offsets[subtree]
            top = integer(subtrees.tops[subtree])
            for node in range(first, first + subtrees.sizes[subtree]):
                key = _key_of(thresholds[node], trees.feature[node], grid, is_double)
                _write_node(words, forest, shift, trees, node, node - first, top, pairs, key)
                if trees.left[node]:
                    children = pairs[unsigned(trees.left[node] >> 1)]
                    forest.left_sizes[unsigned(children)] = left_sizes[node]
            pairs = pairs[subtrees.sizes[subtree] // 2 :]


@compiled
def merge_siblings(
    start: int,
    stop: int,
    nodes: HostArray,
    counts: HostArray,
    parents: HostArray,
    left_sizes: HostArray,
    leaves: HostArray,
    old_slots: HostArray,
    old_nodes: HostArray,
    old_counts: HostArray,
    old_left_sizes: HostArray,
    n_merges: HostArray,
) -> None:
    """Climb from each leaf while it can merge with its sibling, and log what each merge changes."""
    words = nodes.reshape(-1)
    places = np.empty(leaves.shape[1] + 1, np.int32)
    for tree in range(start, stop):
        n_places = 0
        for place in range(leaves.shape[1]):  # without a branch, which could not be predicted
            leaf = leaves[tree, place]
            mergeable = (leaf >= 0) & is_pure_pair(words, max(integer(leaf), 0) >> 1)
            prefetch(parents, (integer(leaf) >> 1) * mergeable)
            places[unsigned(n_places)] = place
            leaves[tree, place] = leaf if mergeable else -1
            n_places += mergeable
        for place in places[:n_places]:
            leaf = integer(leaves[tree, place])
            while leaf >= 0 and is_pure_pair(words, leaf >> 1) and parents[leaf >> 1] != ROOT:
                merge = atomic_add(n_merges, 0, 1)
                parent = parent_of(parents, leaf)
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
                _blank(words, counts, leaf)
                _blank(words, counts, leaf ^ 1)
                parents[leaf >> 1] = FREE
                old_left_sizes[merge] = left_sizes[leaf >> 1]
                left_sizes[leaf >> 1] = 0
                leaf = parent
            leaves[tree, place] = -1
