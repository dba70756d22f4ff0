"""Edit a working copy of the leaves that a request reaches.

`slots` (n_trees, n_rows) points into the copy, where rows that share a leaf share a slot. Here a
tree's slots are used in order, so that the passes over them read memory nearly in sequence.
"""

import numpy as np

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.hashing import GOLDEN, scramble, uniform
from mumi_gpu.kernels.core.intrinsics import atomic_add, atomic_max, prefetch
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned

_NO_RELABEL = np.iinfo(np.int64).max
TREE_BITS = 20
CLASS_BITS = 12
PARTS = 1 << 16  # whole parts of a draw or a vote add up alike in any order
_WHOLE = 1 << 2 * CLASS_BITS  # the bit of a proposal that asks for all of a leaf


@inlined
def summarise(
    counts: Array, n_classes: int, leaf: int, label: int
) -> tuple[float, float, float, int]:
    """Return a leaf's count of `label`, its total, and its strongest other count and class."""
    total, rival, rival_label = 0.0, 0.0, -1
    for other in range(n_classes):
        count = np.float64(counts[unsigned(leaf), unsigned(other)])
        total += count
        stronger = (other != label) & (count > rival)
        rival_label += int(stronger) * (other - rival_label)  # a branch would be unpredictable
        rival = max(rival, count * (other != label))
    return np.float64(counts[unsigned(leaf), unsigned(label)]), total, rival, rival_label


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
    amounts: Array,
    slots: Array,
    places: Array,
    copies: Array,
    requested: Array,
    beside: Array,
) -> None:
    size = len(places) // len(leaves)
    table = np.empty((4 * size, 2), np.int32)  # leaves and their slots, with linear probing
    for tree in range(start, stop):
        table[:], n_used = -1, tree * size
        for row in range(leaves.shape[1]):
            leaf = leaves[tree, row]
            prefetch(counts, integer(leaf) * counts.shape[1])
            probe = ((unsigned(leaf) * GOLDEN >> unsigned(32)) * unsigned(len(table))) >> unsigned(
                32
            )
            while (table[probe, 0] >= 0) & (table[probe, 0] != leaf):
                probe = unsigned(integer(probe) + 1 if probe + 1 < len(table) else 0)
            is_new = table[probe, 0] < 0
            slot = slots[tree, row] = table[probe, 1] + is_new * (n_used + 1)
            table[probe, 0], table[probe, 1], places[unsigned(slot)] = leaf, slot, leaf
            requested[unsigned(slot), unsigned(labels[row])] += integer(amounts[row] * PARTS + 0.5)
            n_used += is_new
        for slot in range(tree * size, n_used):
            leaf, most, beside[unsigned(slot)] = integer(places[unsigned(slot)]), 0.0, -1
            for label in range(counts.shape[1]):
                copies[unsigned(slot), unsigned(label)] = counts[unsigned(leaf), unsigned(label)]
            for label in range(counts.shape[1] if counts.shape[1] > 2 else 0):
                if (
                    counts[unsigned(leaf ^ 1), unsigned(label)] > most
                    and not counts[unsigned(leaf), unsigned(label)]
                ):
                    most, beside[unsigned(slot)] = (
                        counts[unsigned(leaf ^ 1), unsigned(label)],
                        label,
                    )


@compiled
def decrement_counts(
    start: int,
    stop: int,
    copies: Array,
    requested: Array,
    beside: Array,
    slots: Array,
    labels: Array,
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
            slot, spare = unsigned(index), -float(least_draws)
            for label in range(n_classes):
                spare += np.ceil(copies[slot, unsigned(label)] / draw_weights[label] - 0.01)
            for label in range(n_classes):
                count = np.float64(copies[slot, unsigned(label)])
                draws = np.ceil(count / draw_weights[label] - 0.01)
                wanted = np.floor(requested[slot, unsigned(label)] / PARTS + dither)
                taken = max(0.0, min(wanted, draws, spare))
                spare -= taken
                cleared[slot] |= (taken > 0) & (taken == draws)
                decremented[slot, unsigned(label)] = (
                    count * (max(draws, 1.0) - taken) / max(draws, 1.0)
                )


@compiled
def propose_relabels(
    start: int,
    stop: int,
    decremented: Array,
    requested: Array,
    beside: Array,
    slots: Array,
    labels: Array,
    targets: Array,
    soft: bool,
    margins: Array,
    reaches: Array,
    penalties: Array,
    seed: int,
    proposals: Array,
) -> None:
    n_trees, n_classes = len(slots), decremented.shape[1]
    order, rivals = np.empty(n_trees, np.int64), np.empty(n_trees, np.int64)
    gains, costs, totals = np.empty(n_trees), np.empty(n_trees), np.empty(n_trees)
    whole = np.empty(n_trees, np.bool_)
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
            whole[tree] = moved <= reaches[label] + margins[row]
            order[tree] = (gains[tree] > 0) & (whole[tree] | (soft & (rival > 0)))
            costs[tree] = total + rival  # a later request of the rival class might turn it back
            totals[tree] = total
        n_open = 0
        for tree in range(n_trees):
            order[unsigned(n_open)], n_open = tree, n_open + order[tree]
        for place in range(n_open if excess > 0 else 0):
            tree = order[place]
            n_opposed = -requested[unsigned(slots[tree, row]), unsigned(label)]
            for other in range(n_classes):
                n_opposed += requested[unsigned(slots[tree, row]), unsigned(other)]
            cost = integer(
                np.float32(costs[tree] + penalties[label] * (n_opposed / PARTS)).view(np.int32)
            )
            luck = integer(scramble(seed, row * n_trees + tree) >> unsigned(32 + TREE_BITS))
            order[place] = cost << 32 | luck << TREE_BITS | tree
        rank = -1
        while excess > 0:
            previous, rank = rank, _NO_RELABEL
            for place in range(n_open):
                rank = min(rank, order[place] if order[place] > previous else _NO_RELABEL)
            chosen = rank & ((1 << TREE_BITS) - 1)
            if rank == _NO_RELABEL:
                break
            gain = gains[chosen] if whole[chosen] else reaches[label] / totals[chosen]
            if 2 * excess <= gain:
                break
            excess -= gain
            new_label = 1 - label if n_classes == 2 else -1
            for step in range(n_trees if new_label < 0 else 0):
                other = (chosen + step) % n_trees
                new_label = rivals[other]
                if new_label < 0 and beside[slots[other, row]] != label:
                    new_label = beside[slots[other, row]]
                if new_label >= 0:
                    break
            if new_label < 0:
                break
            luck = rank >> TREE_BITS & 126 | whole[chosen]
            proposal = (luck << CLASS_BITS | label) << CLASS_BITS | new_label
            atomic_max(proposals, np.intp(slots[chosen, row]), np.int32(proposal))


@compiled
def relabel_leaves(
    start: int,
    stop: int,
    counts: Array,
    proposals: Array,
    draw_weights: Array,
    reaches: Array,
    soft: bool,
    tallies: Array,
) -> None:
    mask = (1 << CLASS_BITS) - 1
    for slot in range(start, stop):
        if proposals[slot] < 0:
            continue
        old, new = proposals[slot] >> CLASS_BITS & mask, proposals[slot] & mask
        own, total, _, _ = summarise(counts, counts.shape[1], slot, old)
        rival, step = np.float64(counts[slot, new]), np.rint(reaches[old] / draw_weights[old])
        kept = 0.0 if proposals[slot] & _WHOLE else max(own - step * draw_weights[old], 0.0)
        given, vote = max(np.rint((own - kept) / draw_weights[new]), 1.0), (own - kept) / total
        if soft:
            counts[slot, new] = rival + given * draw_weights[new]
        else:
            kept, vote = np.rint(rival / draw_weights[old]) * draw_weights[old], 1.0
            enough = np.floor(kept / draw_weights[new] + 1.001)
            counts[slot, new] = max(given, enough) * draw_weights[new]
        counts[slot, old], parts = kept, vote * PARTS
        atomic_add(tallies, 4 * old, integer(parts))
        atomic_add(tallies, 4 * new + 1, integer(parts))
        atomic_add(tallies, 4 * old + 2, integer(parts * max(own / draw_weights[old] - 1, 0.0)))
        atomic_add(tallies, 4 * new + 3, integer(parts * (rival / draw_weights[new])))
