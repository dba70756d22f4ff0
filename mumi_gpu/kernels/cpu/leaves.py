"""Edit a working copy of the leaves that a request reaches.

`slots` (n_trees, n_rows) points into the copy, where rows that share a leaf share a slot. Here a
tree's slots are used in order, so that the passes over them read memory nearly in sequence.
"""

import numpy as np

from mumi_gpu.kernels.cpu.common import (
    GOLDEN,
    Array,
    at,
    atomic_max,
    compiled,
    inlined,
    integer,
    prefetch,
    scramble,
    uniform,
)

_NO_RELABEL = np.iinfo(np.int64).max
TREE_BITS = 20
CLASS_BITS = 12


@inlined
def summarise(
    counts: Array, n_classes: int, leaf: int, label: int
) -> tuple[float, float, float, int]:
    """Return a leaf's count of `label`, its total, and its strongest other count and class."""
    total, rival, rival_label = 0.0, 0.0, -1
    for other in range(n_classes):
        count = np.float64(counts[at(leaf), at(other)])
        total += count
        stronger = (other != label) & (count > rival)
        rival_label += int(stronger) * (other - rival_label)  # a branch would be unpredictable
        rival = max(rival, count * (other != label))
    return np.float64(counts[at(leaf), at(label)]), total, rival, rival_label


@inlined
def wins(own: float, label: int, rival: float, rival_label: int) -> bool:
    return (own > rival) | ((own == rival) & (label < rival_label))


@compiled
def copy_leaves(
    start: int,
    stop: int,
    counts: Array,
    leaves: Array,
    labels: Array,
    slots: Array,
    places: Array,
    copies: Array,
    requested: Array,
) -> None:
    size = len(places) // len(leaves)
    table = np.empty((4 * size, 2), np.int32)  # leaves and their slots, with linear probing
    for tree in range(start, stop):
        table[:], n_used = -1, tree * size
        for row in range(leaves.shape[1]):
            leaf = leaves[tree, row]
            prefetch(counts, integer(leaf) * counts.shape[1])
            probe = ((at(leaf) * GOLDEN >> at(32)) * at(len(table))) >> at(32)
            while (table[probe, 0] >= 0) & (table[probe, 0] != leaf):
                probe = at(integer(probe) + 1 if probe + 1 < len(table) else 0)
            is_new = table[probe, 0] < 0
            slot = slots[tree, row] = table[probe, 1] + is_new * (n_used + 1)
            table[probe, 0], table[probe, 1], places[at(slot)] = leaf, slot, leaf
            requested[at(slot), at(labels[row])] += 1
            n_used += is_new
        for slot in range(tree * size, n_used):
            for label in range(counts.shape[1]):
                copies[at(slot), at(label)] = counts[at(places[at(slot)]), at(label)]


@compiled
def decrement_counts(
    start: int,
    stop: int,
    copies: Array,
    requested: Array,
    slots: Array,
    labels: Array,
    rates: Array,
    draw_weights: Array,
    least_draws: int,
    seed: int,
    decremented: Array,
    cleared: Array,
) -> None:
    n_classes = copies.shape[1]
    for tree in range(start, stop):
        dither, last = uniform(seed, tree), 0
        for row in range(slots.shape[1]):
            last = max(last, slots[tree, row])
        for index in range(slots[tree, 0], last + 1):
            slot, spare = at(index), -float(least_draws)
            for label in range(n_classes):
                spare += np.ceil(copies[slot, at(label)] / draw_weights[label] - 0.01)
            for label in range(n_classes):
                count = np.float64(copies[slot, at(label)])
                draws = np.ceil(count / draw_weights[label] - 0.01)
                wanted = np.floor(requested[slot, at(label)] * rates[label] + dither)
                taken = max(0.0, min(wanted, draws, spare))
                spare -= taken
                cleared[slot] |= (taken > 0) & (taken == draws)
                decremented[slot, at(label)] = count * (max(draws, 1.0) - taken) / max(draws, 1.0)


@compiled
def propose_relabels(
    start: int,
    stop: int,
    decremented: Array,
    requested: Array,
    slots: Array,
    labels: Array,
    targets: Array,
    soft: bool,
    reaches: Array,
    penalties: Array,
    seed: int,
    proposals: Array,
) -> None:
    n_trees, n_classes = len(slots), decremented.shape[1]
    order, rivals = np.empty(n_trees, np.int64), np.empty(n_trees, np.int64)
    gains, totals = np.empty(n_trees), np.empty(n_trees)
    for row in range(start, stop):
        label, excess = integer(labels[row]), -targets[row] * n_trees
        for tree in range(n_trees):
            slot = slots[tree, row]
            own, total, rival, rivals[tree] = (
                summarise(decremented, 2, slot, label)
                if n_classes == 2
                else summarise(decremented, n_classes, slot, label)
            )
            gains[tree] = own / total if soft else wins(own, label, rival, rivals[tree])
            excess += gains[tree]
            moved = own if soft else own - rival
            order[tree] = (gains[tree] > 0) & (moved <= reaches[label])
            totals[tree] = total
        n_open = 0
        for tree in range(n_trees):
            order[at(n_open)], n_open = tree, n_open + order[tree]
        for place in range(n_open if excess > 0 else 0):
            tree = order[place]
            n_opposed = -requested[at(slots[tree, row]), at(label)]
            for other in range(n_classes):
                n_opposed += requested[at(slots[tree, row]), at(other)]
            cost = integer(np.float32(totals[tree] + penalties[label] * n_opposed).view(np.int32))
            luck = integer(scramble(seed, row * n_trees + tree) >> at(32 + TREE_BITS))
            order[place] = cost << 32 | luck << TREE_BITS | tree
        rank = -1
        while excess > 0:
            previous, rank = rank, _NO_RELABEL
            for place in range(n_open):
                rank = min(rank, order[place] if order[place] > previous else _NO_RELABEL)
            chosen = rank & ((1 << TREE_BITS) - 1)
            if rank == _NO_RELABEL or 2 * excess <= gains[chosen]:
                break
            excess -= gains[chosen]
            new_label = 1 - label if n_classes == 2 else -1
            for step in range(n_trees if new_label < 0 else 0):
                new_label = rivals[(chosen + step) % n_trees]
                if new_label >= 0:
                    break
            if new_label < 0:
                break
            luck = rank >> TREE_BITS & 127
            proposal = (luck << CLASS_BITS | label) << CLASS_BITS | new_label
            atomic_max(proposals, np.intp(slots[chosen, row]), np.int32(proposal))


@compiled
def relabel_leaves(
    start: int, stop: int, counts: Array, proposals: Array, draw_weights: Array, soft: bool
) -> None:
    mask = (1 << CLASS_BITS) - 1
    for slot in range(start, stop):
        if proposals[slot] < 0:
            continue
        old, new = proposals[slot] >> CLASS_BITS & mask, proposals[slot] & mask
        given, kept = max(np.rint(counts[slot, old] / draw_weights[new]), 1.0), 0.0
        if soft:
            counts[slot, new] += given * draw_weights[new]
        else:
            kept = np.rint(counts[slot, new] / draw_weights[old]) * draw_weights[old]
            counts[slot, new] = (
                max(given, np.floor(kept / draw_weights[new] + 1.001)) * draw_weights[new]
            )
        counts[slot, old] = kept
