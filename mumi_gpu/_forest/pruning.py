"""Cut trees back as scikit-learn does, by ``ccp_alpha`` and by ``max_leaf_nodes``.

Many trees are pruned at once as one *joined* `Trees`, whose links count from its first node. Its
`offsets` are not used, and the trees' `roots` are given apart. Parents come before their children.
"""

import heapq
from typing import NamedTuple

import numpy as np

from mumi_gpu._forest.trees import Trees, offsets_of, split_gains
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.jit import compiled


class Limits(NamedTuple):
    most_leaves: int  # in a tree, or 0 for any number
    leaf_price: float  # the gain that a subtree must bring for each leaf that it adds
    entropy: bool


def gains_by_node(joined: Trees, entropy: bool) -> HostArray:
    gains = np.zeros(len(joined.left))
    gains[joined.left > 0] = split_gains(joined, entropy)
    return gains


def kept_splits(joined: Trees, roots: HostArray, limits: Limits) -> HostArray:
    """Say which nodes are still splits after pruning. The limit on leaves comes first."""
    gains = gains_by_node(joined, limits.entropy)
    left = joined.left.astype(np.int64)
    if limits.most_leaves:
        left *= _best_first(left, gains, roots.astype(np.int64), limits.most_leaves)
    if limits.leaf_price:
        left *= _worth_their_price(left, gains, limits.leaf_price)
    return _reached(left, roots.astype(np.int64)) & (left > 0)


def pruned(trees: Trees, limits: Limits) -> tuple[Trees, HostArray]:
    """Return trees that lie end to end after pruning, and each of their nodes' old place."""
    roots = trees.offsets[:-1]
    sizes = np.diff(trees.offsets)
    joined = trees._replace(left=(trees.left + roots.repeat(sizes)) * (trees.left > 0))
    is_split = kept_splits(joined, roots, limits)
    lefts = joined.left[is_split]
    kept = np.sort(np.concatenate([roots, lefts, lefts + 1]))
    new_sizes = np.diff(kept.searchsorted(trees.offsets))
    offsets = offsets_of(new_sizes, np)
    is_split = is_split[kept]
    left = kept.searchsorted(joined.left[kept]) - offsets[:-1].repeat(new_sizes)
    counts = np.where(is_split[:, None], 0, joined.subtree_counts()[kept])
    cut = Trees(
        offsets,
        (left * is_split).astype(np.int32),
        trees.feature[kept] * is_split,
        trees.missing_right[kept] & is_split,
        np.where(is_split, trees.threshold[kept], 0),
        counts.astype(trees.task.count_type),
        trees.task,
    )
    return cut, kept


@compiled
def _best_first(left: HostArray, gains: HostArray, roots: HostArray, most_leaves: int) -> HostArray:
    """Say which splits a tree has if it always takes the best one next, up to so many leaves."""
    is_taken = np.zeros(len(left), np.bool_)
    for root in roots:
        waiting = [(0.0, root)]
        n_leaves = 1
        while left[root] and waiting and n_leaves < most_leaves:
            node = heapq.heappop(waiting)[1]
            is_taken[node] = True
            n_leaves += 1
            for child in (left[node], left[node] + 1):
                if left[child]:
                    heapq.heappush(waiting, (-gains[child], child))
    return is_taken


@compiled
def _worth_their_price(left: HostArray, gains: HostArray, price: float) -> HostArray:
    """Minimal cost-complexity pruning: a weak split stays if those below it make up for it."""
    profits = np.zeros(len(left))
    for node in range(len(left) - 1, -1, -1):
        if left[node]:
            below = profits[left[node]] + profits[left[node] + 1]
            profits[node] = max(gains[node] - price + below, 0.0)
    return profits > 0


@compiled
def _reached(left: HostArray, roots: HostArray) -> HostArray:
    is_reached = np.zeros(len(left), np.bool_)
    for root in roots:
        is_reached[root] = True
    for node in range(len(left)):
        if is_reached[node] and left[node]:
            is_reached[left[node]] = is_reached[left[node] + 1] = True
    return is_reached
