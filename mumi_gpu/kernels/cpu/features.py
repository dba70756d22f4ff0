"""Estimate the vote that a training row would get from trees that never saw it."""

import math

import numpy as np

from mumi_gpu.kernels.cpu.common import Array, compiled, inlined, integer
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
_FEW_MISSED, _HEAVY = 0.02, 0.05
_ROWS = 256


@inlined
def _add_terms(
    counts: Array, n_classes: int, leaf: int, label: int, size: float, sums: Array
) -> None:
    own, total, rival, rival_label = summarise(counts, n_classes, leaf, label)
    next_own, next_total, _, _ = summarise(counts, n_classes, leaf ^ 1, label)
    paired = 1.0 * ((next_total > 0) & (own > 0))  # a split's counts are not positive
    share, next_share = own / total, next_own / (next_total * paired + (1 - paired))
    small, alone = size / (size + total), size / max(size, own)
    supports = math.sqrt(small) * share
    sums[0] += wins(own, label, rival, rival_label)
    sums[1] += share
    sums[2] += own == 0
    sums[3] += share * share
    sums[4] += supports
    sums[5] += paired * small * share * (1 - next_share)
    sums[6] += paired * alone * alone * (1 - next_share)
    sums[7] += (own == total) * small
    sums[8] += paired * small * (share - next_share)
    sums[9] += supports * (1 - share)


@inlined
def _combine(means: Array, missed: float, features: Array) -> None:
    drawn, heavy = 1 - missed, _HEAVY / (missed + _HEAVY)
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
    counts: Array,
    leaves: Array,
    labels: Array,
    sizes: Array,
    misses: Array,
    coefficients: Array,
    soft: bool,
    pooled: Array,
    estimates: Array,
) -> None:
    sums = np.empty((_ROWS, _N_TERMS))
    for first in range(start, stop, _ROWS):
        sums[:], last = 0, min(first + _ROWS, stop)
        for tree in range(len(leaves)):
            for row in range(first, last):
                facts = integer(leaves[tree, row]), integer(labels[row]), sizes[row]
                if counts.shape[1] == 2:
                    _add_terms(counts, 2, *facts, sums[row - first])
                else:
                    _add_terms(counts, counts.shape[1], *facts, sums[row - first])
        for row in range(first, last):
            means, features, drop = sums[row - first], pooled[row, 2:], 0.0
            for term in range(len(means)):
                means[term] /= len(leaves)
            pooled[row, 0], pooled[row, 1] = means[0], means[1]
            _combine(means, misses[row], features)
            for index in range(N_FEATURES):
                drop += coefficients[labels[row], index] * features[index]
            drop += min(coefficients[labels[row], N_FEATURES], drop / 2)
            estimates[row] = means[integer(soft)] - max(drop, 0.0)
