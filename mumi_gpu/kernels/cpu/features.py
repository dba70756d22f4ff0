"""Estimate the vote that a training row would get from trees that never saw it."""

import math

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer
from mumi_gpu.kernels.cpu.leaves import summarise, wins

# The signs, in a row's leaves, of how much of its vote it owes to itself. Each is a mean over the
# trees, times the chance that a tree drew the row. A leaf is *small* as far as the row would fill
# it, and a row is *heavy* as far as no tree misses it.
FEATURES = (
    "absent",  # leaves with none of its class, scaled up from the trees that missed it to all
    "spread",  # the variance of the trees' votes, if it is light
    "disputed",  # small leaves of its class where other trees disagree, if it is light
    "cut off",  # small leaves of its class, beside a leaf of others
    "alone",  # leaves with no more of its class than it brings, beside a leaf of others
    "pure",  # its part of pure leaves, if it is light
    "heavy, cut off",  # small leaves with more of its class than their siblings
    "heavy, mixed",  # small leaves with other classes too
)
N_FEATURES = len(FEATURES)
_N_TERMS = 10
_FEW_MISSED = 0.02
_HEAVY = 0.05
_ROWS = 248  # not a power of two, whose multiples would crowd into a few sets of the cache
# Where the facts about each row's leaf lie in the scratch array, after the sums of the terms.
_SIZE, _OWN, _TOTAL, _VOTE, _NEXT_OWN, _NEXT_TOTAL, _END = (
    _ROWS * (_N_TERMS + k) for k in range(7)
)


@inlined
def _read_facts(
    counts: HostArray, n_classes: int, leaves: HostArray, labels: HostArray, scratch: HostArray
) -> None:
    """Copy what one tree says of each row's leaf, and of its sibling, into the scratch array."""
    for row in range(len(labels)):
        leaf = integer(leaves[row])
        label = integer(labels[row])
        summary = summarise(counts, n_classes, leaf, label)
        scratch[_OWN + row] = summary.own
        scratch[_TOTAL + row] = summary.total
        scratch[_VOTE + row] = wins(summary, label)
        sibling = summarise(counts, n_classes, leaf ^ 1, label)
        scratch[_NEXT_OWN + row] = sibling.own
        scratch[_NEXT_TOTAL + row] = sibling.total


@helper
def _add_terms(scratch: HostArray, n_rows: int) -> None:
    """One array with a fixed stride shows the compiler that it may work on several rows at once."""
    for row in range(n_rows):
        size = scratch[_SIZE + row]
        own = scratch[_OWN + row]
        total = scratch[_TOTAL + row]
        next_total = scratch[_NEXT_TOTAL + row]
        paired = 1.0 * ((next_total > 0) & (own > 0))  # a split's counts are zeros
        next_share = scratch[_NEXT_OWN + row] / (next_total * paired + (1 - paired))
        share = own / total
        small = size / (size + total)
        alone = size / max(size, own)
        supports = math.sqrt(small) * share
        scratch[row] += scratch[_VOTE + row]
        scratch[_ROWS + row] += share
        scratch[2 * _ROWS + row] += own == 0
        scratch[3 * _ROWS + row] += share * share
        scratch[4 * _ROWS + row] += supports
        scratch[5 * _ROWS + row] += paired * small * share * (1 - next_share)
        scratch[6 * _ROWS + row] += paired * alone * alone * (1 - next_share)
        scratch[7 * _ROWS + row] += (own == total) * small
        scratch[8 * _ROWS + row] += paired * small * (share - next_share)
        scratch[9 * _ROWS + row] += supports * (1 - share)


@inlined
def _combine(means: HostArray, missed: float, features: HostArray) -> None:
    """Turn a row's mean terms, in the order of `_add_terms`, into its `FEATURES`."""
    drawn = 1 - missed
    heavy = _HEAVY / (missed + _HEAVY)
    features[0] = drawn * (means[2] * missed / (missed * missed + _FEW_MISSED))
    features[1] = drawn * (1 - heavy) * (means[3] - means[1] * means[1])
    features[2] = drawn * (1 - heavy) * (means[4] * (1 - means[1]))
    features[3] = drawn * means[5]
    features[4] = drawn * means[6]
    features[5] = drawn * (means[7] * missed)
    features[6] = drawn * (means[8] * heavy)
    features[7] = drawn * (means[9] * heavy)


@compiled
def estimate_votes(
    start: int,
    stop: int,
    counts: HostArray,
    leaves: HostArray,
    labels: HostArray,
    sizes: HostArray,
    misses: HostArray,
    coefficients: HostArray,
    soft: bool,
    pooled: HostArray,
    estimates: HostArray,
) -> None:
    scratch = np.empty(_END)
    means = np.empty(_N_TERMS)
    for first in range(start, stop, _ROWS):
        some = labels[first : min(first + _ROWS, stop)]
        for row in range(len(some)):
            scratch[row:_SIZE:_ROWS] = 0
            scratch[_SIZE + row] = sizes[first + row]
        for tree in range(len(leaves)):
            if counts.shape[1] == 2:
                _read_facts(counts, 2, leaves[tree, first:], some, scratch)
            else:
                _read_facts(counts, counts.shape[1], leaves[tree, first:], some, scratch)
            _add_terms(scratch, len(some))
        for row in range(first, first + len(some)):
            features = pooled[row, 2:]
            drop = 0.0
            for term in range(_N_TERMS):
                means[term] = scratch[term * _ROWS + row - first] / len(leaves)
            pooled[row, 0] = means[0]
            pooled[row, 1] = means[1]
            _combine(means, misses[row], features)
            for index in range(N_FEATURES):
                drop += coefficients[labels[row], index] * features[index]
            drop += min(coefficients[labels[row], N_FEATURES], drop / 2)
            estimates[row] = means[integer(soft)] - max(drop, 0.0)
