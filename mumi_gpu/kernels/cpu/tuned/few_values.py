"""Add up a column that has few different values, such as small integers, instead of sorting it."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned
from mumi_gpu.kernels.cpu.samples import (
    NodeScratch,
    first_at,
    key_of,
    pack_ranked,
    sample_of,
    weight_at,
)
from mumi_gpu.kernels.cpu.scoring import Cut, SplitRule, is_heavy_enough, purity, term

_LEAST_SAMPLES = 12
_MOST_VALUES = 32
_FINE_BITS = 12  # the lowest of a key, which are zeros in a round number
_BUCKET_BITS = 7
_BUCKETS = 1 << _BUCKET_BITS


class Histogram(NamedTuple):
    """A hash table by key, with linear probing."""

    keys: HostArray  # 0 in a free bucket
    sizes: HostArray
    weights: HostArray  # (n_buckets, n_classes)
    used: HostArray  # each key with its bucket, packed by `pack_ranked` and in order


@compiled
def new_histogram(n_classes: int) -> Histogram:
    return Histogram(
        keys=np.zeros(_BUCKETS, np.uint32),
        sizes=np.empty(_BUCKETS, np.int64),
        weights=np.empty((_BUCKETS, n_classes)),
        used=np.empty(_MOST_VALUES, np.uint64),
    )


@inlined
def _insert_in_order(used: HostArray, n_used: int, new: int) -> None:
    place = n_used
    while place and used[unsigned(place - 1)] > new:
        used[unsigned(place)] = used[unsigned(place - 1)]
        place -= 1
    used[unsigned(place)] = new


@inlined
def fill_histogram(histogram: Histogram, node: NodeScratch, n: int, n_classes: int) -> int:
    """Return how many values `node.column` has, or 0 if it has or seems to have too many."""
    column = node.column
    if n < _LEAST_SAMPLES:
        return 0
    if (column[0] | column[unsigned(n // 2)] | column[unsigned(n - 1)]) & ((1 << _FINE_BITS) - 1):
        return 0
    keys = histogram.keys
    n_values = 0
    fits = True
    for sample in range(n):
        key = column[sample]
        bucket = unsigned(np.uint32((key >> _FINE_BITS) * 0x9E3779B1) >> (32 - _BUCKET_BITS))
        while keys[bucket] != key and keys[bucket]:
            bucket = (bucket + unsigned(1)) & unsigned(_BUCKETS - 1)
        if keys[bucket] != key:
            if n_values == _MOST_VALUES:
                fits = False
                break
            keys[bucket] = key
            histogram.sizes[bucket] = 0
            for label in range(n_classes):
                histogram.weights[bucket, label] = 0
            _insert_in_order(histogram.used, n_values, pack_ranked(key, bucket))
            n_values += 1
        histogram.sizes[bucket] += 1
        weight = weight_at(node.weights, sample)
        if n_classes == 2:  # a sample may then be partly in each
            first = first_at(node.weights, sample)
            histogram.weights[bucket, 0] += first
            histogram.weights[bucket, 1] += weight - first
        else:
            histogram.weights[bucket, node.labels[sample]] += weight
    for place in range(n_values):
        keys[sample_of(histogram.used[place])] = 0
    return integer(n_values * fits)


@inlined
def scan_histogram(
    histogram: Histogram,
    node: NodeScratch,
    n_values: int,
    n_classes: int,
    least_size: int,
    most_size: int,
    rule: SplitRule,
) -> Cut:
    """Do what `sorted_scan.scan_sorted` does, a value at a time and not a sample at a time."""
    used = histogram.used
    for label in range(n_classes):
        node.left[label] = 0
    best = -np.inf
    best_size = best_place = size = 0
    for place in range(n_values - 1):
        bucket = sample_of(used[place])
        size += histogram.sizes[bucket]
        left = right = n_left = total = 0.0
        for label in range(n_classes):
            weight = node.left[label] = node.left[label] + histogram.weights[bucket, label]
            left += term(weight, rule.entropy)
            right += term(node.totals[label] - weight, rule.entropy)
            n_left += weight
            total += node.totals[label]
        score = purity(left, right, n_left, total - n_left, rule.entropy)
        allowed = (least_size <= size) & (size <= most_size)
        if (score > best) & allowed & is_heavy_enough(n_left, total, rule.min_weight):
            best = score
            best_size = size
            best_place = place
    return Cut(best, best_size, key_of(used[best_place]), key_of(used[best_place + 1]))
