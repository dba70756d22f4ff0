"""Which rows each tree draws, and with what weight."""

import math

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex
from mumi_gpu._data.row_index import copy_numbers
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training.growth import tree_seeds
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import Array, Device
from mumi_gpu.kernels.rows import draw_rows


class PoissonBags:
    """Draws that follow from a tree's seed and a row's key, whatever the order of the rows."""

    def __init__(self, device: Device, row_keys: Array, rates: Array, bootstrap: bool) -> None:
        self.device, self.bootstrap = device, bootstrap
        self.rows = [device.to_device(part) for part in (row_keys, rates, np.exp(-rates))]

    def draws(self, seeds: Array) -> Array:
        xp, once = self.device.xp, (self.rows[1] > 0).astype(np.int32)
        if not self.bootstrap:
            return xp.tile(once, (len(seeds), 1))
        draws = draw_rows(self.device, self.device.to_device(seeds), *self.rows)
        draws[xp.flatnonzero(~draws.any(axis=1))] = once  # a tree needs some rows
        return draws


def index_rows(forest: Forest, store: RowStore, sampling: Sampling, seed: int) -> LeafIndex:
    """Index the rows that each tree drew if that is known, and otherwise a bootstrap of our own."""
    store.check_unchanged()
    device, labels, replay = forest.device, store.host_labels(), store.replay
    rates, draw_weights = sampling.for_rows(labels, store.index.weights)
    rates *= (labels >= 0) & (draw_weights > 0)
    if not rates.any():
        raise ValueError("No row with a positive weight would remain; a forest needs at least one.")
    draw_weights = exactly_summable(draw_weights * (rates > 0), rates)

    def replayed(trees: slice) -> Array:
        assert replay is not None
        draws = np.empty((trees.stop - trees.start, len(rates)), np.int32)

        def fill(place: int) -> None:
            np.multiply(
                replay.draws(trees.start + place), rates > 0, out=draws[place], casting="unsafe"
            )

        device.run_on_host(fill, range(len(draws)))
        return device.to_device(draws)

    if replay is not None:
        return LeafIndex(forest, store, replayed, draw_weights, draws_are_known=True)
    # Equal rows must not always be drawn together.
    row_keys = store.index.digests + 2 * copy_numbers(store.index.digests).astype(np.uint64)
    bags, seeds = (
        PoissonBags(device, row_keys, rates, sampling.bootstrap),
        tree_seeds(seed, 0, forest.n_original),
    )
    return LeafIndex(forest, store, lambda trees: bags.draws(seeds[trees]), draw_weights, False)


def exactly_summable(draw_weights: Array, rates: Array) -> Array:
    """Round weights so that no sum of a tree's draws is rounded in float64, whatever its order."""
    most = float((draw_weights * (2 * rates + 4)).sum() + 64 * draw_weights.max())
    step = 2.0 ** max(math.ceil(math.log2(most)) - 53, -126)
    steps = np.maximum(np.rint(draw_weights / step), draw_weights > 0)
    return (steps * step).astype(np.float32)
