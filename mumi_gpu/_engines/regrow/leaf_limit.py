"""Keep trees within ``max_leaf_nodes``, for which new splits compete with the old ones."""

import numpy as np

from mumi_gpu._forest import editing, pruning
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu.kernels.replace import NewSubtrees, Places

# Best-first growth seldom gets to a split that is this much weaker than any that trees now have.
_WEAKEST_SHARE = 0.25


def least_useful_gain(forest: Forest, limits: pruning.Limits) -> float:
    """Return a gain below which growth may stop, since the limit would cut such splits anyway."""
    joined, slots = forest.read_joined()
    splits = np.flatnonzero(joined.left)
    trees = forest.offsets.searchsorted(slots[splits], "right") - 1
    weakest = np.full(forest.n_original, np.inf)
    np.minimum.at(weakest, trees, pruning.gains_by_node(joined, limits.entropy)[splits])
    is_full = np.bincount(trees, minlength=forest.n_original) + 1 >= limits.most_leaves
    return _WEAKEST_SHARE * max(float(np.median(np.where(is_full, weakest, 0))), 0)


def within_limit(forest: Forest, limits: pruning.Limits, journal: Journal) -> Forest:
    """Turn into leaves the splits that best-first growth of each tree would not get to."""
    joined, slots = forest.read_joined()
    roots = np.arange(forest.n_original)
    is_kept = pruning.kept_splits(joined, roots, limits._replace(leaf_price=0.0))
    lefts = joined.left[is_kept]
    reached = np.concatenate([roots, lefts, lefts + 1])
    cut = reached[(joined.left[reached] > 0) & ~is_kept[reached]]
    if not len(cut):
        return forest
    cut = cut[slots[cut].argsort()]
    leaves = Trees.stumps(len(cut), forest.counts.shape[1], forest.task)
    leaves.counts[:] = joined.subtree_counts()[cut]
    tops = slots[cut].astype(np.int32)
    sizes = np.ones(len(cut), np.int32)
    firsts = tops.searchsorted(forest.offsets[: forest.n_original + 1])
    leaves = leaves.with_arrays(forest.device.upload(*leaves.arrays().values()))
    new = NewSubtrees(
        Places(*forest.device.upload(tops, sizes, firsts)),
        leaves.without_thresholds(),
        leaves.threshold,
        left_sizes=forest.device.xp.zeros(len(cut), np.int32),
        grid=None,
        largest=forest.most_leaves,
    )
    return editing.replace_subtrees(forest, new, journal)[0]
