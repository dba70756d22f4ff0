"""Weigh and scan a node with two classes in loops that the compiler can vectorise."""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined, integer, summing, unsigned
from mumi_gpu.kernels.cpu.samples import (
    NodeScratch,
    first_at,
    key_of,
    sample_of,
    weight_at,
)
from mumi_gpu.kernels.cpu.scoring import Cut, SplitRule, is_heavy_enough, two_class_score
from mumi_gpu.kernels.cpu.sorted_scan import cut_after

FEW_SAMPLES = 32  # up to here, the plain loop weighs the classes as quickly


@summing
def weigh_classes(weights: HostArray, labels: HostArray, totals: HostArray) -> None:
    total = second = 0.0
    for sample in range(len(weights)):
        total += np.float64(weights[sample])
        second += np.float64(weights[sample]) * np.int32(labels[sample])
    totals[0] = total - second
    totals[1] = second


@inlined
def scan_sorted(
    node: NodeScratch, running_sums: HostArray, least_size: int, most_size: int, rule: SplitRule
) -> Cut:
    """Scan for Gini in separate passes, so that the costly one is vectorised and none branches."""
    ranked = node.ranked
    n_lefts = running_sums[0]
    firsts = running_sums[1]
    n_left = first = 0.0
    for place in range(most_size):
        sample = sample_of(ranked[place])
        n_lefts[place] = n_left = n_left + weight_at(node.weights, sample)
        firsts[place] = first = first + first_at(node.weights, sample)

    all_first = node.totals[0]
    all_second = node.totals[1]
    # Scores are kept as their bits, which have the order of positive floats. A barred cut has 0.
    scores = node.spare
    best = 0
    for place in range(most_size):
        score = two_class_score(all_first, all_second, n_lefts[place], firsts[place])
        allowed = (key_of(ranked[place] ^ ranked[place + 1]) != 0) & (place >= least_size - 1)
        allowed &= is_heavy_enough(n_lefts[place], all_first + all_second, rule.min_weight)
        scores[place] = bits = np.float64(score).view(np.int64) * allowed
        best = max(best, bits)

    size = 1
    while best and integer(scores[unsigned(size - 1)]) != best:
        size += 1
    return cut_after(ranked, size, np.int64(best).view(np.float64) if best else -np.inf)
