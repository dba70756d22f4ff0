"""Numba twins of `evidence.cu`: what its leaves tell about a training row."""

import math

import numpy as np

from .common import Array, at, compiled, integer
from .leaves import summarise, wins

N_EVIDENCE = 26
HIDDEN = (64, 32)
# Columns of the evidence that are read by name.
ABSENT, MIXED = 2, 9


@compiled
def pool_evidence(
    start: int,
    stop: int,
    counts: Array,
    leaves: Array,
    labels: Array,
    rates: Array,
    units: Array,
    evidence: Array,
) -> None:
    n_trees = len(leaves)
    facts = np.empty((n_trees, 6))
    for row in range(start, stop):
        label, rate = integer(labels[row]), max(rates[row], 1e-3)
        missed = math.exp(-rate)
        size = units[row] * rate / (1 - missed)  # what a row adds to a tree that draws it
        # Fetching comes first and alone, so that many cache misses overlap.
        for tree in range(n_trees):
            leaf = integer(leaves[tree, row])
            own, total, rival, rival_label = summarise(counts, leaf, label)
            facts[tree, 0], facts[tree, 1], facts[tree, 2] = own, total, rival
            facts[tree, 3] = wins(own, label, rival, rival_label)
            facts[tree, 4], facts[tree, 5], _, _ = summarise(counts, leaf ^ 1, label)
        sums = evidence[row]
        for tree in range(n_trees):
            own, total, rival, vote = facts[tree, 0], facts[tree, 1], facts[tree, 2], facts[tree, 3]
            next_own, next_total = facts[tree, 4], facts[tree, 5]
            share, absent, pure = own / total, 1.0 * (own == 0), 1.0 * (own == total)
            alone = (1 - absent) * size / (size + own)
            close = size / (size + abs(own - rival))
            small = size / (size + total)
            paired = 1.0 * (next_total > 0)
            next_share = next_own / (next_total + (1 - paired))
            terms = (
                vote,
                share,
                absent,
                pure,
                alone,
                alone * pure,
                alone * alone * pure,
                alone * (1 - share),
                alone * alone * (1 - share),
                math.sqrt(alone) * (1 - share),
                alone * share * (1 - share),
                alone * (1 - vote),
                math.sqrt(alone) * (1 - vote),
                close * (1 - vote) * (1 - absent),
                close * vote * (1 - pure),
                math.sqrt(small),
                small * absent,
                paired,
                next_share,
                next_share * absent,
                next_share * alone,
                paired * pure * alone * (next_own == 0),
                (own + next_own) / (total + next_total),
            )
            for index in range(len(terms)):
                sums[index] += terms[index]
        for index in range(N_EVIDENCE - 3):
            sums[index] /= n_trees
        sums[N_EVIDENCE - 3] = sums[2] * (1 - missed) / (missed + 0.02)
        sums[N_EVIDENCE - 2] = missed
        sums[N_EVIDENCE - 1] = math.log(rate)


@compiled
def run_network(
    start: int,
    stop: int,
    evidence: Array,
    labels: Array,
    first: Array,
    class_offsets: Array,
    second: Array,
    last: Array,
    outputs: Array,
) -> None:
    inner, outer = np.empty(first.shape[1]), np.empty(second.shape[1])
    for row in range(start, stop):
        for unit in range(len(inner)):
            inner[unit] = class_offsets[at(labels[row]), unit]
        for index in range(len(first)):
            value = evidence[row, index]
            for unit in range(len(inner)):
                inner[unit] += value * first[index, unit]
        for unit in range(len(outer)):
            outer[unit] = second[len(inner), unit]
        for index in range(len(inner)):
            value = max(inner[index], 0.0)
            for unit in range(len(outer)):
                outer[unit] += value * second[index, unit]
        output = last[len(outer)]
        for index in range(len(outer)):
            output += max(outer[index], 0.0) * last[index]
        outputs[row] = output
