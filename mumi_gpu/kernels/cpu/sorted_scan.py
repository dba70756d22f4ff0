"""The plain way to find the best cut in one feature: sort the keys, and score every gap.

All the tuned searches must give what these two functions give together.
"""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import helper, inlined, unsigned
from mumi_gpu.kernels.cpu.samples import (
    NodeScratch,
    first_at,
    key_of,
    pack_ranked,
    sample_of,
    weight_at,
)
from mumi_gpu.kernels.cpu.scoring import Cut, SplitRule, is_heavy_enough, purity, term


@helper
def sort_column(column: HostArray, n: int, ranked: HostArray, spare: HostArray) -> None:
    """Fill `ranked` with the first `n` keys and their samples, in order.

    This is a merge sort, because Numba's own sort allocates memory.
    """
    for sample in range(n):
        ranked[sample] = pack_ranked(column[sample], sample)
    run = 1
    while run < n:
        for start in range(0, n, 2 * run):
            middle = min(start + run, n)
            stop = min(middle + run, n)
            left = start
            right = middle
            for place in range(start, stop):
                if right == stop or (left < middle and ranked[left] < ranked[right]):
                    spare[place] = ranked[left]
                    left += 1
                else:
                    spare[place] = ranked[right]
                    right += 1
        for place in range(n):
            ranked[place] = spare[place]
        run *= 2


@inlined
def cut_after(ranked: HostArray, size: int, score: float) -> Cut:
    lower = key_of(ranked[unsigned(max(size, 1) - 1)])
    return Cut(score, size, lower, key_of(ranked[unsigned(size)]))


@inlined
def scan_sorted(
    node: NodeScratch,
    n_classes: int,
    regression: bool,
    least_size: int,
    most_size: int,
    rule: SplitRule,
) -> Cut:
    """Return the first best cut of `node.ranked` that sends an allowed number of samples left."""
    total = 0.0
    for label in range(n_classes):
        node.left[label] = 0
        total += node.totals[label]
    best = -np.inf
    best_size = 0
    n_left = 0.0
    for size in range(1, most_size + 1):
        last = node.ranked[unsigned(size - 1)]
        sample = sample_of(last)
        weight = weight_at(node.weights, sample)
        n_left += weight
        if regression:  # each sample is then partly in both classes
            node.left[0] += first_at(node.weights, sample)
            node.left[1] += weight - first_at(node.weights, sample)
        else:
            node.left[node.labels[sample]] += weight
        if size < least_size or key_of(last) == key_of(node.ranked[unsigned(size)]):
            continue
        left = right = 0.0
        for label in range(n_classes):
            left += term(node.left[label], rule.entropy)
            right += term(node.totals[label] - node.left[label], rule.entropy)
        score = purity(left, right, n_left, total - n_left, rule.entropy)
        if score > best and is_heavy_enough(n_left, total, rule.min_weight):
            best = score
            best_size = size
    return cut_after(node.ranked, best_size, best)
