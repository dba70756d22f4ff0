"""Edit a working copy of the leaves that a request reaches.

`slots` (n_trees, n_rows) points into the copy, where rows that share a leaf share a slot. Here a
tree's slots are used in order, so that the passes over them read memory nearly in sequence.
"""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.hashing import GOLDEN, scramble, uniform
from mumi_gpu.kernels.core.intrinsics import atomic_add, atomic_max, prefetch
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned

PARTS = 1 << 16  # whole parts of a draw or a vote add up alike in any order
_TREE_BITS = 20
_CLASS_BITS = 12
_NO_RANK = np.iinfo(np.int64).max
# `relabel_leaves` keeps these sums for each class.
_LOST, _GAINED, _LOST_TIMES_DRAWS, _GAINED_TIMES_DRAWS = range(N_TALLIES := 4)


class Summary(NamedTuple):
    """A leaf as a row of some class sees it."""

    own: float  # the count of the row's class
    total: float
    rival: float  # the largest count of another class
    rival_label: int  # that class, or -1 if the leaf has no other


class _Proposal(NamedTuple):
    """A row's wish that a leaf's weight should pass from one class to another."""

    old_label: int
    new_label: int
    is_whole: bool  # whether all of the old class's weight should pass


class _Options(NamedTuple):
    """What relabelling its leaf in each tree would do for the row in hand."""

    votes: HostArray  # the leaf's vote for the row's class
    totals: HostArray
    costs: HostArray
    rival_labels: HostArray
    are_whole: HostArray  # whether the leaf is small enough to be relabelled whole
    ranks: HostArray  # lists the trees whose leaves could help, and then those leaves' ranks


@inlined
def summarise(counts: HostArray, n_classes: int, leaf: int, label: int) -> Summary:
    total = rival = 0.0
    rival_label = -1
    for other in range(n_classes):
        count = np.float64(counts[unsigned(leaf), unsigned(other)])
        total += count
        stronger = (other != label) & (count > rival)
        rival_label += int(stronger) * (other - rival_label)  # a branch would be unpredictable
        rival = max(rival, count * (other != label))
    return Summary(np.float64(counts[unsigned(leaf), unsigned(label)]), total, rival, rival_label)


@inlined
def wins(leaf: Summary, label: int) -> bool:
    """Say whether the leaf's hard vote is for this class. The lower class wins a tie."""
    return (leaf.own > leaf.rival) | ((leaf.own == leaf.rival) & (label < leaf.rival_label))


@inlined
def _pack_rank(cost: float, random_bits: int, tree: int) -> int:
    """Return a word that orders leaves by their cost, and equal ones at random.

    From the top, it has the 32 bits of the cost as a float32, 12 random bits, and the tree.
    """
    luck = integer(random_bits >> unsigned(32 + _TREE_BITS))
    return integer(np.float32(cost).view(np.int32)) << 32 | luck << _TREE_BITS | tree


@inlined
def _tree_of(rank: int) -> int:
    return rank & ((1 << _TREE_BITS) - 1)


@inlined
def _pack_proposal(proposal: _Proposal, rank: int) -> int:
    """Return a positive word, of which the largest wins if several rows ask for one leaf.

    From the top, it has six of the rank's random bits, `is_whole`, and the old and new classes.
    """
    luck = (rank >> (_TREE_BITS + 1)) & 0b111111
    priority = luck << 1 | proposal.is_whole
    return (priority << _CLASS_BITS | proposal.old_label) << _CLASS_BITS | proposal.new_label


@inlined
def _unpack_proposal(word: int) -> _Proposal:
    mask = (1 << _CLASS_BITS) - 1
    return _Proposal(
        old_label=(word >> _CLASS_BITS) & mask,
        new_label=word & mask,
        is_whole=(word >> 2 * _CLASS_BITS) & 1 != 0,
    )


@inlined
def _class_beside(counts: HostArray, leaf: int) -> int:
    """Return the sibling's strongest class among those that the leaf lacks, or -1."""
    most = 0.0
    strongest = -1
    for label in range(counts.shape[1]):
        count = counts[unsigned(leaf ^ 1), unsigned(label)]
        if count > most and not counts[unsigned(leaf), unsigned(label)]:
            most = count
            strongest = label
    return strongest


@compiled
def copy_leaves(
    start: int,
    stop: int,
    counts: HostArray,
    leaves: HostArray,
    labels: HostArray,
    amounts: HostArray,
    slots: HostArray,
    places: HostArray,
    copies: HostArray,
    requested: HostArray,
    beside: HostArray,
) -> None:
    """Give each leaf that the rows reach a slot in the copy, and add up their draws there."""
    n_classes = counts.shape[1]
    slots_per_tree = len(places) // len(leaves)
    # This hash table has a leaf and its slot in each bucket, or -1 in both. It probes linearly.
    table = np.empty((4 * slots_per_tree, 2), np.int32)
    for tree in range(start, stop):
        table[:] = -1
        next_slot = tree * slots_per_tree
        for row in range(leaves.shape[1]):
            leaf = leaves[tree, row]
            prefetch(counts, integer(leaf) * n_classes)
            hashed = unsigned(leaf) * GOLDEN >> unsigned(32)
            bucket = (hashed * unsigned(len(table))) >> unsigned(32)
            while (table[bucket, 0] >= 0) & (table[bucket, 0] != leaf):
                bucket = unsigned(integer(bucket) + 1 if bucket + 1 < len(table) else 0)
            is_new = table[bucket, 0] < 0
            slot = table[bucket, 1] + is_new * (next_slot + 1)  # a branch would be unpredictable
            next_slot += is_new
            table[bucket, 0] = leaf
            table[bucket, 1] = slot
            slots[tree, row] = slot
            places[unsigned(slot)] = leaf
            requested[unsigned(slot), unsigned(labels[row])] += integer(amounts[row] * PARTS + 0.5)
        for slot in range(tree * slots_per_tree, next_slot):
            leaf = integer(places[unsigned(slot)])
            for label in range(n_classes):
                copies[unsigned(slot), unsigned(label)] = counts[unsigned(leaf), unsigned(label)]
            beside[unsigned(slot)] = _class_beside(counts, leaf) if n_classes > 2 else -1


@inlined
def _count_draws(count: float, draw_weight: float) -> float:
    """Return the whole draws in a count, allowing for its rounding to float32."""
    return np.ceil(count / draw_weight - 0.01)


@compiled
def decrement_counts(
    start: int,
    stop: int,
    copies: HostArray,
    requested: HostArray,
    beside: HostArray,
    slots: HostArray,
    labels: HostArray,
    draw_weights: HostArray,
    least_draws: int,
    seed: int,
    decremented: HostArray,
    cleared: HostArray,
) -> None:
    """Take the requested draws out of each leaf. Each tree rounds them to whole ones at random."""
    n_classes = copies.shape[1]
    for tree in range(start, stop):
        dither = uniform(seed, tree)
        last_slot = 0
        for row in range(slots.shape[1]):
            last_slot = max(last_slot, slots[tree, row])
        for signed_slot in range(slots[tree, 0], last_slot + 1):
            slot = unsigned(signed_slot)
            spare_draws = -float(least_draws)
            for label in range(n_classes):
                spare_draws += _count_draws(copies[slot, unsigned(label)], draw_weights[label])
            for label in range(n_classes):
                count = np.float64(copies[slot, unsigned(label)])
                draws = _count_draws(count, draw_weights[label])
                wanted = np.floor(requested[slot, unsigned(label)] / PARTS + dither)
                taken = max(0.0, min(wanted, draws, spare_draws))
                spare_draws -= taken
                cleared[slot] |= (taken > 0) & (taken == draws)
                draws = max(draws, 1.0)
                decremented[slot, unsigned(label)] = count * (draws - taken) / draws


@inlined
def _survey_leaves(
    counts: HostArray,
    slots: HostArray,
    row: int,
    label: int,
    soft: bool,
    most_moved: float,
    excess: float,
    options: _Options,
) -> tuple[float, int]:
    """Fill in a row's options. Return `excess` plus its votes, and how many leaves could help."""
    n_trees = len(slots)
    n_classes = counts.shape[1]
    for tree in range(n_trees):
        if n_classes == 2:  # a constant lets the compiler unroll the loop over classes
            leaf = summarise(counts, 2, slots[tree, row], label)
        else:
            leaf = summarise(counts, n_classes, slots[tree, row], label)
        vote = leaf.own / leaf.total if soft else wins(leaf, label)
        is_whole = (leaf.own if soft else leaf.own - leaf.rival) <= most_moved
        excess += vote
        options.votes[tree] = vote
        options.totals[tree] = leaf.total
        # A later request from the rival class might turn the leaf back, so that class counts twice.
        options.costs[tree] = leaf.total + leaf.rival
        options.rival_labels[tree] = leaf.rival_label
        options.are_whole[tree] = is_whole
        options.ranks[tree] = (vote > 0) & (is_whole | (soft & (leaf.rival > 0)))
    n_helpful = 0
    for tree in range(n_trees):  # this turns the flags into a list, without a branch
        could_help = options.ranks[tree]
        options.ranks[unsigned(n_helpful)] = tree
        n_helpful += could_help
    return excess, n_helpful


@inlined
def _count_opposed(requested: HostArray, slot: int, label: int) -> float:
    """Return the draws of other classes that the request takes out of a leaf."""
    parts = -requested[unsigned(slot), unsigned(label)]
    for other in range(requested.shape[1]):
        parts += requested[unsigned(slot), unsigned(other)]
    return parts / PARTS


@inlined
def _next_rank(ranks: HostArray, n_ranks: int, previous: int) -> int:
    """Return the least rank above `previous`, or `_NO_RANK`."""
    rank = _NO_RANK
    for place in range(n_ranks):
        rank = min(rank, ranks[place] if ranks[place] > previous else _NO_RANK)
    return rank


@inlined
def _nearest_rival(
    rival_labels: HostArray,
    beside: HostArray,
    slots: HostArray,
    row: int,
    label: int,
    first_tree: int,
) -> int:
    """Return another class in or beside one of the row's leaves, from some tree on, or -1."""
    for step in range(len(slots)):
        tree = (first_tree + step) % len(slots)
        if rival_labels[tree] >= 0:
            return rival_labels[tree]
        neighbour = integer(beside[slots[tree, row]])
        if neighbour >= 0 and neighbour != label:
            return neighbour
    return -1


@compiled
def propose_relabels(
    start: int,
    stop: int,
    decremented: HostArray,
    requested: HostArray,
    beside: HostArray,
    slots: HostArray,
    labels: HostArray,
    targets: HostArray,
    soft: bool,
    margins: HostArray,
    reaches: HostArray,
    penalties: HostArray,
    seed: int,
    proposals: HostArray,
) -> None:
    """For each row, ask for its cheapest leaves to be relabelled until its vote is near its target.

    A row's *excess* is the sum of the trees' votes for its class, less what that sum should be.
    """
    n_trees = len(slots)
    options = _Options(
        votes=np.empty(n_trees),
        totals=np.empty(n_trees),
        costs=np.empty(n_trees),
        rival_labels=np.empty(n_trees, np.int64),
        are_whole=np.empty(n_trees, np.bool_),
        ranks=np.empty(n_trees, np.int64),
    )
    for row in range(start, stop):
        label = integer(labels[row])
        most_moved = reaches[label] + margins[row]
        excess, n_helpful = _survey_leaves(
            decremented, slots, row, label, soft, most_moved, -targets[row] * n_trees, options
        )
        if not excess > 0:
            continue
        for place in range(n_helpful):
            tree = options.ranks[place]
            n_opposed = _count_opposed(requested, slots[tree, row], label)
            cost = options.costs[tree] + penalties[label] * n_opposed
            options.ranks[place] = _pack_rank(cost, scramble(seed, row * n_trees + tree), tree)

        rank = -1
        while excess > 0:
            rank = _next_rank(options.ranks, n_helpful, rank)
            if rank == _NO_RANK:
                break
            tree = _tree_of(rank)
            is_whole = options.are_whole[tree]
            gain = options.votes[tree] if is_whole else reaches[label] / options.totals[tree]
            if 2 * excess <= gain:  # the vote would end up no nearer to its target
                break
            excess -= gain
            if decremented.shape[1] == 2:
                new_label = 1 - label
            else:
                new_label = _nearest_rival(options.rival_labels, beside, slots, row, label, tree)
            if new_label < 0:
                break
            word = _pack_proposal(_Proposal(label, new_label, is_whole), rank)
            atomic_max(proposals, np.intp(slots[tree, row]), np.int32(word))


@compiled
def relabel_leaves(
    start: int,
    stop: int,
    counts: HostArray,
    proposals: HostArray,
    draw_weights: HostArray,
    reaches: HostArray,
    soft: bool,
    tallies: HostArray,
) -> None:
    """Carry out the proposals, in whole draws of each class."""
    for slot in range(start, stop):
        if proposals[slot] < 0:
            continue
        old, new, is_whole = _unpack_proposal(proposals[slot])
        leaf = summarise(counts, counts.shape[1], slot, old)
        new_count = np.float64(counts[slot, new])
        reach = np.rint(reaches[old] / draw_weights[old]) * draw_weights[old]
        kept = 0.0 if is_whole else max(leaf.own - reach, 0.0)
        given_draws = max(np.rint((leaf.own - kept) / draw_weights[new]), 1.0)
        if soft:
            vote = (leaf.own - kept) / leaf.total
            counts[slot, new] = new_count + given_draws * draw_weights[new]
        else:  # the two classes swap their weights, and the new one must then win
            vote = 1.0
            kept = np.rint(new_count / draw_weights[old]) * draw_weights[old]
            winning_draws = np.floor(kept / draw_weights[new] + 1.001)
            counts[slot, new] = max(given_draws, winning_draws) * draw_weights[new]
        counts[slot, old] = kept

        parts = vote * PARTS
        other_old_draws = max(leaf.own / draw_weights[old] - 1, 0.0)
        new_draws = new_count / draw_weights[new]
        atomic_add(tallies, N_TALLIES * old + _LOST, integer(parts))
        atomic_add(tallies, N_TALLIES * new + _GAINED, integer(parts))
        atomic_add(tallies, N_TALLIES * old + _LOST_TIMES_DRAWS, integer(parts * other_old_draws))
        atomic_add(tallies, N_TALLIES * new + _GAINED_TIMES_DRAWS, integer(parts * new_draws))
