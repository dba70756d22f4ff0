"""Which rows each tree draws, and with what weight."""

import math

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex, draws_per_entry
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training.growth import tree_seeds
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray
from mumi_gpu.kernels.leaf_index import survey_draws
from mumi_gpu.kernels.rows import draw_rows


class PoissonBags:
    """Draws that follow from a tree's seed and a row's key, whatever the order of the rows."""

    def __init__(self, device: Device, row_keys: Array, rates: HostArray, bootstrap: bool) -> None:
        self.device = device
        self.bootstrap = bootstrap
        self.rows = [device.to_device(part) for part in (row_keys, rates, np.exp(-rates))]

    def draws(self, seeds: HostArray) -> DeviceArray:
        """Return (n_trees, n_rows) for all of a forest's rows, of which every tree needs some."""
        return self.without_empty(self.independent_draws(seeds))

    def without_empty(self, draws: DeviceArray) -> DeviceArray:
        n_drawn, _ = survey_draws(self.device, draws)
        for tree in np.flatnonzero(n_drawn == 0).tolist():
            draws[tree] = self._once()
        return draws

    def independent_draws(self, seeds: HostArray) -> Array:
        if not self.bootstrap:
            return self.device.xp.tile(self._once(), (len(seeds), 1))
        return draw_rows(self.device, self.device.to_device(seeds), *self.rows)

    def _once(self) -> Array:
        return (self.rows[1] > 0).astype(np.int32)


def rates_and_weights(
    sampling: Sampling, labels: HostArray, weights: HostArray | None
) -> tuple[HostArray, HostArray]:
    """Return each row's rate and weight per draw, both 0 if it is gone or has no weight."""
    rates, draw_weights = sampling.for_rows(labels, weights)
    rates *= (labels >= 0) & (draw_weights > 0)
    return rates, draw_weights * (rates > 0)


def rates_of_store(store: RowStore, sampling: Sampling) -> tuple[HostArray, HostArray]:
    rates, draw_weights = rates_and_weights(sampling, store.host_labels(), store.index.weights)
    if not rates.any():
        raise ValueError("No row with a positive weight would remain; a forest needs at least one.")
    return rates, draw_weights


def _folds(rates: HostArray, store: RowStore) -> HostArray:
    """Return how many of a heavy row's draws are taken as one draw of that many times the weight.

    The row then has one entry in the leaf index, and so counts as one row.
    """
    most_rate = max(draws_per_entry(store.source.shape[0]) // 4, 4)
    return np.maximum(rates / most_rate, 1)


def index_rows(forest: Forest, store: RowStore, sampling: Sampling, seed: int) -> LeafIndex:
    """Index the rows that each tree drew if that is known, and otherwise a bootstrap of our own."""
    store.check_unchanged()
    device = forest.device
    replay = store.replay
    rates, draw_weights = rates_of_store(store, sampling)
    folds = _folds(rates, store)
    rates = rates / folds
    draw_weights = draw_weights * folds
    most = most_weight(draw_weights, rates)
    draw_weights = rounded(draw_weights, step_for(most))
    n_replayed = 0 if replay is None else replay.n_rows
    seeds = tree_seeds(seed, 0, forest.n_original)
    folded = np.flatnonzero(folds[:n_replayed] > 1)
    others = np.arange(n_replayed, len(rates))
    bags = PoissonBags(device, store.index.row_keys(others), rates[others], sampling.bootstrap)

    def draws_of(trees: slice) -> DeviceArray:
        if replay is None:
            return bags.draws(seeds[trees])
        draws = np.empty((trees.stop - trees.start, len(rates)), np.int32)
        draws[:, n_replayed:] = device.to_host(bags.independent_draws(seeds[trees]))

        def fill(place: int) -> None:
            own = draws[place, :n_replayed]
            remaining = rates[:n_replayed] > 0
            np.multiply(replay.draws(trees.start + place), remaining, out=own, casting="unsafe")
            own[folded] = np.ceil(own[folded] / folds[folded])

        device.run_on_host(fill, range(len(draws)))
        return device.to_device(draws)

    return LeafIndex(forest, store, draws_of, draw_weights, replay is not None, most)


def index_new_rows(
    index: LeafIndex,
    forest: Forest,
    store: RowStore,
    sampling: Sampling,
    seed: int,
    values: Encoded,
    rows: HostArray,
    rates: HostArray,
    draw_weights: HostArray,
) -> bool:
    """Enter rows as `index_rows` would, or say that it must be called instead."""
    device = forest.device
    step = step_for(index.most_weight)
    folds = _folds(rates, store)
    rates = rates / folds
    draw_weights = draw_weights * folds
    index.most_weight += float(draw_weights @ (2 * rates + 4))
    if step_for(index.most_weight + 64 * draw_weights.max()) > step:
        return False
    bags = PoissonBags(device, store.index.row_keys(rows), rates, sampling.bootstrap)
    draws = bags.independent_draws(tree_seeds(seed, 0, forest.n_original))
    X_encoded, numbers = device.upload(values.compared, rows)
    return index.insert(forest, X_encoded, numbers, draws, rounded(draw_weights, step))


def step_for(most: float) -> float:
    """Return the power of two whose multiples add up to `most` without rounding, in any order."""
    return 2.0 ** max(math.frexp(most)[1] - 53, -126)


def rounded(draw_weights: HostArray, step: float) -> HostArray:
    steps = np.maximum(np.rint(draw_weights / step), draw_weights > 0)
    return (steps * step).astype(np.float32)


def most_weight(draw_weights: HostArray, rates: HostArray) -> float:
    """Return a bound on what a tree draws of these rows."""
    return float((draw_weights * (2 * rates + 4)).sum() + 64 * draw_weights.max())
