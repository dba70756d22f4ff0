"""Numba twins of `leaves.cu`: edit a working copy of the leaves that a request reaches.

`slots` (n_trees, n_rows) points into the copy, where rows that share a leaf share a slot.
"""

import math

import numpy as np

from .common import (
    LEAF,
    MIXED_LEAF,
    Array,
    at,
    atomic_max,
    compiled,
    inlined,
    integer,
    scramble,
    uniform,
)

_NO_TURN = np.iinfo(np.int64).max
TREE_BITS = 20
CLASS_BITS = 12


@inlined
def summarise(counts: Array, leaf: int, label: int) -> tuple[float, float, float, int]:
    """Return a leaf's count of `label`, its total, and its strongest other count and class."""
    total, rival, rival_label = 0.0, 0.0, -1
    for other in range(counts.shape[1]):
        count = np.float64(counts[at(leaf), at(other)])
        total += count
        stronger = (other != label) & (count > rival)
        rival, rival_label = (count, other) if stronger else (rival, rival_label)
    return np.float64(counts[at(leaf), at(label)]), total, rival, rival_label


@inlined
def wins(own: float, label: int, rival: float, rival_label: int) -> bool:
    return (own > rival) | ((own == rival) & (label < rival_label))


@compiled
def store_leaves(
    start: int, stop: int, nodes: Array, counts: Array, places: Array, new: Array
) -> None:
    for item in range(start, stop):
        if places[item] < 0:
            continue
        place, best, winner, n_present = at(places[item]), np.float32(0), 0, 0
        for label in range(counts.shape[1]):
            count = counts[place, at(label)] = new[at(item), at(label)]
            best, winner = (count, label) if count > best else (best, winner)
            n_present += count > 0
        nodes[place, 0], nodes[place, 1] = LEAF | winner | MIXED_LEAF * (n_present > 1), 0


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
    for tree in range(start, stop):
        for row in range(leaves.shape[1]):
            leaf = leaves[tree, row]
            probe = integer(((scramble(0, leaf) >> at(32)) * at(size)) >> at(32))
            while places[at(tree * size + probe)] >= 0 and places[at(tree * size + probe)] != leaf:
                probe = probe + 1 if probe + 1 < size else 0
            slot = slots[tree, row] = tree * size + probe
            places[at(slot)] = leaf
            requested[at(slot), at(labels[row])] += 1
        for row in range(leaves.shape[1]):
            for label in range(counts.shape[1]):
                copies[at(slots[tree, row]), at(label)] = counts[at(leaves[tree, row]), at(label)]


@compiled
def measure_cover(
    start: int,
    stop: int,
    copies: Array,
    requested: Array,
    slots: Array,
    labels: Array,
    row_sizes: Array,
    chances: Array,
    least_share: float,
    least_surprise: float,
    n_covered: Array,
) -> None:
    for tree in range(len(slots)):
        for row in range(start, stop):
            slot, label = at(slots[tree, row]), at(labels[row])
            company = requested[slot, label] - 1
            others = max(company, copies[slot, label] / row_sizes[label] - 1)
            expected = chances[label] * others
            if company > expected and company >= least_share * others:
                surprise = expected - company * math.log(expected) + math.lgamma(company + 1.0)
                n_covered[row] += surprise > least_surprise


@compiled
def thin_leaves(
    start: int,
    stop: int,
    copies: Array,
    requested: Array,
    slots: Array,
    labels: Array,
    rates: Array,
    units: Array,
    least_draws: int,
    seed: int,
    thinned: Array,
    cleared: Array,
) -> None:
    n_classes = copies.shape[1]
    for tree in range(start, stop):
        dither = uniform(seed, tree)
        for row in range(slots.shape[1]):
            slot, spare = at(slots[tree, row]), -float(least_draws)
            for label in range(n_classes):
                spare += np.ceil(copies[slot, at(label)] / units[label] - 0.01)
            for label in range(n_classes):
                count = np.float64(copies[slot, at(label)])
                draws = np.ceil(count / units[label] - 0.01)
                wanted = np.floor(requested[slot, at(label)] * rates[label] + dither)
                taken = max(0.0, min(wanted, draws, spare))
                spare -= taken
                cleared[slot] |= (taken > 0) & (taken == draws)
                thinned[slot, at(label)] = count * (draws - taken) / draws if taken else count


@compiled
def choose_turns(
    start: int,
    stop: int,
    thinned: Array,
    requested: Array,
    slots: Array,
    labels: Array,
    targets: Array,
    soft: bool,
    reaches: Array,
    penalties: Array,
    seed: int,
    claims: Array,
) -> None:
    n_trees = len(slots)
    order, gains, rivals = (
        np.empty(n_trees, np.int64),
        np.empty(n_trees),
        np.empty(n_trees, np.int64),
    )
    for row in range(start, stop):
        label, excess = integer(labels[row]), -targets[row] * n_trees
        for tree in range(n_trees):
            own, total, rival, rivals[tree] = summarise(thinned, slots[tree, row], label)
            gains[tree] = own / total if soft else wins(own, label, rival, rivals[tree])
            excess += gains[tree]
            moved = own if soft else own - rival
            n_opposed = -requested[at(slots[tree, row]), at(label)]
            for other in range(thinned.shape[1]):
                n_opposed += requested[at(slots[tree, row]), at(other)]
            cost = integer(np.float32(total + penalties[label] * n_opposed).view(np.int32))
            luck = integer(scramble(seed, row * n_trees + tree) >> at(32 + TREE_BITS))
            rank = cost << 32 | luck << TREE_BITS | tree
            order[tree] = rank if (gains[tree] > 0) & (moved <= reaches[label]) else _NO_TURN
        while excess > 0:
            rank = _NO_TURN
            for tree in range(n_trees):
                rank = min(rank, order[tree])
            chosen = rank & ((1 << TREE_BITS) - 1)
            if rank == _NO_TURN or 2 * excess <= gains[chosen]:
                break
            order[chosen], excess = _NO_TURN, excess - gains[chosen]
            new_label = 1 - label if thinned.shape[1] == 2 else -1
            for step in range(n_trees if new_label < 0 else 0):
                new_label = rivals[(chosen + step) % n_trees]
                if new_label >= 0:
                    break
            if new_label < 0:
                break
            luck = rank >> TREE_BITS & 127
            claim = (luck << CLASS_BITS | label) << CLASS_BITS | new_label
            atomic_max(claims, np.intp(slots[chosen, row]), np.int32(claim))
