"""Fit the out-of-bag estimate to one forest.

A few probe trees are grown on the forest's rows, by its rules, and then dropped. Since we know
which rows each one missed, they give true out-of-bag votes for a sample of the rows. Those are
regressed on the features that the rows have in the real forest.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mumi_gpu._data.sources import RowTask
from mumi_gpu._forest import editing
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._masking.local import out_of_bag
from mumi_gpu._masking.local.out_of_bag import DEFAULTS, Draws
from mumi_gpu._model.model import LocalState, Model
from mumi_gpu._training import bags, growth
from mumi_gpu.kernels import Array, DeviceArray, HostArray
from mumi_gpu.kernels.features import N_FEATURES

_ROWS_IN_ALL_TREES = 400_000
_LEAST_TREES = 2
_MOST_TREES = 96
_MOST_PROBES = 8192
_FIXED_POINT = 2.0**18
# Hardly any tree misses a heavy row, so one in this many is made to.
_LEFT_OUT_EVERY = 12
# How many out-of-bag votes it takes to outweigh the defaults, and then the forest's own for a
# class.
_FOREST_PRIOR = 20.0
_CLASS_PRIOR = 40.0


def with_calibration(model: Model) -> Model:
    """Calibrate the estimate, if the rows are here and no leaf has been relabelled yet."""
    state = out_of_bag.state_of(model)
    if state.n_votes or state.relabelled.any():
        return model
    if model.store is None or not model.tree_params.sampling.has_counts:
        return model
    return model._replace(local=calibrated(model, state))


def calibrated(model: Model, state: LocalState) -> LocalState:
    if (moments := measure(model, state)) is None or not (total := moments.sum(axis=0))[-1, -1]:
        return state
    scales = np.diag(np.diag(total)[:N_FEATURES] / total[-1, -1] + 1e-6)
    shared = _ridge(total, DEFAULTS, _FOREST_PRIOR * scales)
    weights = np.array([_ridge(own, shared, _CLASS_PRIOR * scales) for own in moments])
    # Rounding keeps the last bits of a machine's linear algebra out of the model.
    return state._replace(n_votes=round(total[-1, -1]), adjustments=(weights - DEFAULTS).round(4))


def _ridge(moments: HostArray, prior: HostArray, penalty: HostArray) -> HostArray:
    features = moments[:N_FEATURES, :N_FEATURES]
    drops = moments[:N_FEATURES, N_FEATURES:-1]
    return np.linalg.solve(features + penalty, drops + penalty @ prior.T).T


def measure(model: Model, state: LocalState) -> HostArray | None:
    """Return each class's sums of products, over the out-of-bag votes of a sample of its rows.

    The factors are a row's features, how far its hard and its soft vote lie above the probe trees',
    and 1. The result is None if the rows of a tree cannot be brought together.
    """
    forest = model.forest
    store = model.rows
    sampling = model.tree_params.sampling
    device = forest.device
    xp = forest.device.xp
    labels = store.host_labels()
    draws = out_of_bag.draws_of(sampling, labels, store.index.weights)
    n_drawn = np.sum(1 - draws.misses[labels >= 0])
    chosen = _choose(model, labels, draws)
    if n_drawn > store.source.most_fetched() or not len(chosen):
        return None
    n_trees = int(np.clip(_ROWS_IN_ALL_TREES / max(n_drawn, 1), _LEAST_TREES, _MOST_TREES))
    probe_forest, missed = _grow(model, n_trees, draws, chosen)
    rows = store.take(chosen)[0].compared
    own = device.to_device(labels[chosen])
    own_draws = Draws(*(device.to_device(part[chosen]) for part in draws))

    def pool(voters: Forest, leaves: DeviceArray) -> DeviceArray:
        return out_of_bag.estimate(
            model._replace(forest=voters), state, leaves, own, own_draws, True
        )[1]

    # Fixed point makes the sums the same in any order.
    factors = xp.ones((len(chosen), N_FEATURES + 3))
    pooled = pool(forest, forest.find_leaves(rows))
    votes = xp.zeros((len(chosen), 2))
    for leaves, unseen in zip(probe_forest.find_leaves(rows), missed, strict=True):
        votes += pool(probe_forest, leaves[None])[:, :2] * unseen[:, None]
    n_votes = missed.sum(axis=0)
    factors[:, :N_FEATURES] = pooled[:, 2:]
    factors[:, N_FEATURES:-1] = pooled[:, :2] - votes / xp.maximum(n_votes, 1)[:, None]
    whole = (factors * _FIXED_POINT).astype(np.int64)
    sums = xp.cumsum(whole[:, :, None] * (whole * n_votes[:, None])[:, None, :], axis=0)
    ends = labels[chosen].searchsorted(np.arange(forest.n_classes), "right")
    sums = device.to_host(sums.take(device.to_device(ends - 1), axis=0)) * (ends > 0)[:, None, None]
    return np.diff(sums, axis=0, prepend=0) / _FIXED_POINT**2


def _choose(model: Model, labels: HostArray, draws: Draws) -> HostArray:
    """Pick as many rows of each class, and as many heavy as light ones, and list them by class."""
    remaining = np.flatnonzero((labels >= 0) & (draws.amounts > 0))
    groups = 2 * labels[remaining] + _is_heavy(draws)[remaining]
    sizes = np.bincount(groups, minlength=1)
    most = min(_MOST_PROBES, (32 << 20) // model.forest.n_features) / max(1, int((sizes > 0).sum()))
    keys = model.rows.index.row_keys(remaining)  # so that the order of the rows is no matter
    chosen = keys * 2.0**-64 < most / sizes[groups]
    return remaining[chosen][np.lexsort((keys[chosen], groups[chosen]))]


def _is_heavy(draws: Draws) -> HostArray:
    return draws.misses * _LEFT_OUT_EVERY < 1


def _grow(
    model: Model, n_trees: int, draws: Draws, chosen: HostArray
) -> tuple[Forest, DeviceArray]:
    """Return probe trees, and for each which of the `chosen` rows it missed."""
    forest = model.forest
    store = model.rows
    params = model.tree_params
    params = params._replace(rule=params.rule._replace(most_sorted=0))  # as after masking
    device = forest.device
    seeds = growth.tree_seeds(~model.seed & (1 << 63) - 1, 0, n_trees)
    rates, unrounded = bags.rates_of_store(store, params.sampling)
    step = bags.step_for(bags.most_weight(unrounded, rates))
    draw_weights = device.to_device(bags.rounded(unrounded, step))
    keys = store.index.row_keys(np.arange(len(rates)))
    bag = bags.PoissonBags(device, keys, rates, params.sampling.bootstrap)
    heavy = (
        chosen[_is_heavy(draws)[chosen]]
        if np.count_nonzero(rates) > _LEFT_OUT_EVERY
        else chosen[:0]
    )
    most = min(growth.samples_per_batch(device, forest.n_classes), store.source.most_fetched())
    missed = list[Array]()
    n_together = max(1, most // len(rates))

    def tasks() -> Iterator[RowTask]:
        for first in range(0, n_trees, n_together):
            some = seeds[first : first + n_together]
            drawn = bag.independent_draws(some)
            for tree in range(len(some)):
                turn = np.random.default_rng([model.seed, (first + tree) // _LEFT_OUT_EVERY])
                left_out = turn.permutation(heavy)[
                    (first + tree) % _LEFT_OUT_EVERY :: _LEFT_OUT_EVERY
                ]
                drawn[tree, device.to_device(left_out)] = 0
            drawn = bag.without_empty(drawn)
            missed.append(drawn.take(device.to_device(chosen), axis=1) == 0)
            batch = growth.whole_trees(
                device, store.labels, drawn * draw_weights, some, forest.n_classes, params
            )
            yield batch.samples.rows, partial(growth.grow, batch)

    probe_forest = forest.emptied()
    for part in store.map_rows(tasks()):
        trees = part.trees.map_arrays(device.to_device)
        probe_forest = editing.add_trees(probe_forest, trees, 1.0, Journal())
    return replace(probe_forest, n_original=n_trees), device.xp.concatenate(missed)
