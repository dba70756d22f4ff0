"""Check that targets are the ones that a regression forest was trained on."""

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training.params import Sampling
from mumi_gpu._training.verification import WORST_DEVIATION, may_misroute, route, spread_trees
from mumi_gpu.kernels.core.task import MEAN

_LEAST_DRAWS = 30  # in a leaf whose mean is about normal


def find_target_mismatch(
    forest: Forest, store: RowStore, sampling: Sampling, every_tree: bool = False
) -> str | None:
    """Describe a leaf whose mean the rows in it cannot have given."""
    if not forest.regression or may_misroute(store):
        return None
    labels, targets = store.host_outcomes()
    assert targets is not None
    rates, draw_weights = sampling.for_rows(labels, store.index.weights)
    trees = np.arange(forest.n_original) if every_tree else spread_trees(forest, len(labels), 8)
    for routed in route(forest, store, trees):
        start, stop = forest.offsets[routed.tree : routed.tree + 2]
        means = forest.device.to_host(forest.counts[start:stop])[:, MEAN]
        leaves = routed.cells
        errors = targets - means[leaves]
        weights = rates * draw_weights
        lowest = np.full(len(means), np.inf)
        highest = np.full(len(means), -np.inf)
        np.minimum.at(lowest, leaves, errors)
        np.maximum.at(highest, leaves, errors)
        if store.replay is not None:
            weights = store.replay.draws(routed.tree) * draw_weights
        total, squares, error, spread, size = (
            routed.sums(weights * part)[:, 0]
            for part in (1, weights, errors, errors**2, abs(targets))
        )
        with np.errstate(all="ignore"):  # slots without rows give NaN, which is never wrong
            is_single = (means.astype(np.float32) == means).all()
            rounding = (1e-6 if is_single else 1e-10) * size / total
            error = error / total
            n_draws = total**2 / squares * min(sampling.mean_rate(), 1)
            allowed = WORST_DEVIATION * np.sqrt(np.maximum(spread / total - error**2, 0) / n_draws)
            allowed[n_draws < _LEAST_DRAWS] = np.inf
            if store.replay is not None or (sampling.has_counts and not sampling.bootstrap):
                allowed = 1e-5 * np.sqrt(spread / total)  # our weights are float32
            wrong = (np.maximum(lowest, -highest) > rounding) | (abs(error) > allowed + rounding)
        if wrong.any():
            return (
                f"{np.count_nonzero(wrong):,} leaves of tree {routed.tree} have a mean that their "
                "rows' targets would not give. y may be in another order than X, or on another "
                "scale than at training"
            )
    return None
