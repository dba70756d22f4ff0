"""Choose the subtree that must be regrown for a row to leave a tree."""

import math
from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.hashing import scramble, uniform
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.core.nodes import (
    feature_of,
    is_split,
    left_child,
    parent_of,
    threshold_of,
)
from mumi_gpu.kernels.core.task import MEAN, WEIGHT
from mumi_gpu.kernels.cpu.leaf_index import (
    Subtree,
    draws_of,
    remains,
    row_of,
    step_down,
    weight_of,
    write_about,
)

NOT_DRAWN, DRAWN = range(2)


class Stored(NamedTuple):
    """The rows that entries of the leaf index refer to."""

    labels: DeviceArray
    draw_weights: DeviceArray
    X_encoded: DeviceArray  # empty if the values are not on the device


class Closeness(NamedTuple):
    """Which of the splits that stay above a subtree are listed as *close* to the row.

    A split is passed over once other rows are found between the row and its threshold, or one with
    the row's own value. Passing over only saves work, so a device may give up early.
    """

    n_between: int  # the rows that must be found; with 0, no split is listed
    n_older: int  # only rows with a number below this count


class Reach(NamedTuple):
    """How far up a row's path to go. The subtree starts at the first node that meets a condition.

    The first condition looks only at a node's size, and not at its split. Regrowing just the nodes
    that cut off a small child would leave the row in deeper leaves than other rows, which shows.
    """

    size: float  # it has at most this many entries, times a random factor of at least 1
    # It loses a share of its gain with the row. That share, times this, is its chance.
    chance_per_gain: float
    most_leaves: int  # the gain is worked out only while the row's side has fewer leaves
    min_leaf: int  # it would leave fewer remaining rows than this on the row's side
    min_weight: float  # or less weight than this
    # A leaf that meets no condition is counted again, and tries for a split only this many times
    # while all its rows change. Otherwise its luck would be tried far more often than a split's.
    leaf_retries: float


@inlined
def _add_leaves(
    words: HostArray,
    counts: HostArray,
    parents: HostArray,
    shift: int,
    regression: bool,
    top: int,
    most: int,
    target: float,
    sums: HostArray,
) -> int:
    """Add up the first `most` leaves under a node, and return how many there were.

    For regression the sums are of weights and of errors about `target`.
    """
    slot = top
    n_leaves = 0
    while n_leaves < most:
        while is_split(words, slot):
            slot = left_child(words, shift, slot)
        if regression:
            sums[0] += counts[unsigned(slot), WEIGHT]
            sums[1] += counts[unsigned(slot), WEIGHT] * (counts[unsigned(slot), MEAN] - target)
        else:
            for label in range(len(sums)):
                sums[label] += counts[unsigned(slot), unsigned(label)]
        n_leaves += 1
        while slot != top and slot & 1:
            slot = parent_of(parents, slot)
        if slot == top:
            break
        slot += 1
    return n_leaves


@inlined
def _gain(
    inside: HostArray, outside: HostArray, own: int, removed: float, regression: bool
) -> float:
    """Return a split's gain from its sides' sums, less `removed` of class `own` on the inside."""
    if regression:
        n_inside = inside[0] - removed
        n_outside = outside[0]
        gap = inside[1] / n_inside - outside[1] / n_outside
        return gap * gap * (n_inside * n_outside / (n_inside + n_outside)) if n_inside > 0 else 0.0
    n_inside = -removed
    n_outside = 0.0
    gain = 0.0
    for label in range(len(inside)):
        n_inside += inside[label]
        n_outside += outside[label]
    if n_inside <= 0:
        return 0.0
    for label in range(len(inside)):
        gap = (inside[label] - removed * (label == own)) / n_inside - outside[label] / n_outside
        gain += gap * gap
    return gain * (n_inside * n_outside / (n_inside + n_outside))


@inlined
def _highest_rejected(
    words: HostArray,
    counts: HostArray,
    parents: HostArray,
    shift: int,
    regression: bool,
    leaf: Subtree,
    label: int,
    weight: float,
    target: float,
    reach: Reach,
    seed: int,
    sums: HostArray,
) -> int:
    """Climb from the leaf, and return the least depth at which a split is rejected."""
    inside = sums[0]  # the sums of the leaves on the row's side of a split
    outside = sums[1]
    for other in range(len(inside)):
        inside[other] = 0
    slot = leaf.slot
    depth = rejected = leaf.depth
    n_leaves = _add_leaves(words, counts, parents, shift, regression, slot, 1, target, inside)
    removed = min(weight, inside[label])
    dominates = False
    while depth and removed > 0 and (n_leaves < reach.most_leaves or dominates):
        for other in range(len(outside)):
            outside[other] = 0
        n_leaves += _add_leaves(
            words, counts, parents, shift, regression, slot ^ 1, reach.most_leaves, target, outside
        )
        slot = parent_of(parents, slot)
        depth -= 1
        gain = _gain(inside, outside, label, 0.0, regression)
        lost = gain - _gain(inside, outside, label, removed, regression)
        dominates = regression and 4 * lost > gain  # an outlier can decide a split of any size
        if uniform(seed, depth + 1) * gain < reach.chance_per_gain * lost:
            rejected = depth
        for other in range(len(inside)):
            inside[other] += outside[other]
    return rejected


@inlined
def _could_be_a_leaf(
    entries: HostArray, row_bits: int, stored: Stored, node: Subtree, reach: Reach
) -> bool:
    """Say whether enough rows, and enough weight, remain in a node."""
    n_remaining = 0
    weight = 0.0
    for place in range(node.lo, node.hi):
        entry = integer(entries[unsigned(place)])
        row = row_of(entry, row_bits)
        if not remains(row, stored.labels):
            continue
        n_remaining += 1
        if reach.min_weight:
            weight += weight_of(draws_of(entry, row_bits), stored.draw_weights[unsigned(row)])
        if n_remaining >= reach.min_leaf and weight >= reach.min_weight:
            return True
    return False


@inlined
def _is_close(
    entries: HostArray,
    row_bits: int,
    stored: Stored,
    side: Subtree,
    first: int,
    feature: int,
    key: int,
    threshold: int,
    closeness: Closeness,
) -> bool:
    """Search the row's `side` of a split, from the entry `first` on and then from its start."""
    if key == MISSING or not closeness.n_between:
        return False
    low = min(key, threshold)
    high = max(key, threshold)
    size = side.hi - side.lo
    n_found = 0
    for step in range(size if len(stored.X_encoded) else 0):
        place = first + step if first + step < side.hi else first + step - size
        row = row_of(entries[unsigned(place)], row_bits)
        if row >= closeness.n_older:
            continue
        other = stored.X_encoded[unsigned(row), unsigned(feature)]
        if low <= other <= high and remains(row, stored.labels):
            n_found += 1
            if other == key or n_found == closeness.n_between:
                return False
    return True


@inlined
def _nearest_keys(
    entries: HostArray,
    row_bits: int,
    stored: Stored,
    node: Subtree,
    feature: int,
    threshold: int,
) -> tuple[Any, Any]:
    """Return the remaining rows' nearest keys on both sides of a threshold, or else `MISSING`."""
    below = np.uint64(MISSING)
    above = np.uint64(MISSING)
    for place in range(node.lo, node.hi if len(stored.X_encoded) else 0):
        row = row_of(entries[unsigned(place)], row_bits)
        if not remains(row, stored.labels):
            continue
        key = np.uint64(stored.X_encoded[unsigned(row), unsigned(feature)])
        if key <= threshold:
            below = max(below, key)
        elif above == MISSING or key < above:
            above = key
    return below, above


@inlined
def _write_choice(
    cells: HostArray, node: Subtree, drawn: int, n_close: int, stays_leaf: bool
) -> None:
    """Store the fields of `kernels.subtrees._Choices`."""
    write_about(cells, node, (integer(drawn), integer(n_close), integer(stays_leaf)))


@inlined
def _has_entry(entries: HostArray, row_bits: int, leaf: Subtree, number: int) -> bool:
    n_found = 0
    for place in range(leaf.lo, leaf.hi):
        n_found += row_of(entries[unsigned(place)], row_bits) == number
    return n_found > 0


@compiled
def choose_subtrees(
    start: int,
    stop: int,
    nodes: HostArray,
    counts: HostArray,
    parents: HostArray,
    left_sizes: HostArray,
    regression: bool,
    shift: int,
    roots: HostArray,
    offsets: HostArray,
    entries: HostArray,
    row_bits: int,
    stored: Stored,
    X_encoded: HostArray,
    labels: HostArray,
    numbers: HostArray,
    weights: HostArray,
    targets: HostArray,
    reach: Reach,
    closeness: Closeness,
    seed: int,
    chosen: HostArray,
    close: HostArray,
) -> None:
    """Walk each row down each tree, to the first node that is within its `reach`.

    That node is `chosen` to be regrown. The splits above it stay, and those whose threshold the row
    may have defined go into `close`. Without `numbers`, every tree is taken to have drawn each row.
    """
    words = nodes.reshape(-1)
    sums = np.empty((2, counts.shape[1]))
    knows_draws = len(numbers) > 0
    for tree in range(start, stop):
        for row in range(len(labels)):
            leaf = node = Subtree(
                integer(roots[tree]), integer(0), offsets[tree], offsets[tree + 1]
            )
            while is_split(words, leaf.slot):
                leaf = step_down(words, shift, left_sizes, X_encoded[row], leaf)
            if knows_draws and not _has_entry(entries, row_bits, leaf, numbers[row]):
                _write_choice(chosen[tree, row], node, NOT_DRAWN, 0, False)
                continue
            own_seed = scramble(seed, tree * len(labels) + row)
            rejected = _highest_rejected(
                words,
                counts,
                parents,
                shift,
                regression,
                leaf,
                labels[row],
                weights[row],
                targets[row] if regression else 0.0,
                reach,
                own_seed,
                sums,
            )
            # This is in (0, 1], so one request in k² reaches k times the usual size. No split is
            # then too high ever to be made again.
            luck = 1 - uniform(own_seed, 0)
            size = reach.size / math.sqrt(luck)
            n_close = 0
            while node.depth < rejected and node.hi - node.lo > size:
                child = step_down(words, shift, left_sizes, X_encoded[row], node)
                if not _could_be_a_leaf(entries, row_bits, stored, child, reach):
                    break
                feature = feature_of(words, shift, node.slot)
                key = np.uint64(X_encoded[row, feature])
                threshold = np.uint64(threshold_of(words, node.slot))
                if _is_close(
                    entries, row_bits, stored, child, leaf.lo, feature, key, threshold, closeness
                ):
                    below, above = _nearest_keys(
                        entries, row_bits, stored, node, feature, threshold
                    )
                    # After the node's own, these are the fields of `CloseSplits`.
                    fields = (
                        leaf.lo,
                        feature,
                        integer(key),
                        integer(threshold),
                        integer(below),
                        integer(above),
                        integer(len(stored.X_encoded) > 0),
                    )
                    if n_close < close.shape[2]:
                        write_about(close[tree, row, n_close], node, fields)
                    n_close += 1
                node = child
            is_large = node.hi - node.lo > max(size, reach.leaf_retries / luck)
            stays_leaf = is_large and node.slot == leaf.slot
            _write_choice(chosen[tree, row], node, DRAWN, n_close, stays_leaf)
