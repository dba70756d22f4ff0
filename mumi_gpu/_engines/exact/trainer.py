"""Our own trainer, whose forest is a function of the rows, the settings and the seed alone."""

from functools import partial

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest import editing, pruning
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu._training import bags
from mumi_gpu._training.growth import tree_seeds
from mumi_gpu._training.params import TreeParams
from mumi_gpu._training.record_pool import RecordPool
from mumi_gpu._training.regrowth import Grower, Regrowth
from mumi_gpu.kernels import DeviceArray, HostArray, Task
from mumi_gpu.kernels.core.hashing import scramble
from mumi_gpu.kernels.replace import NewSubtrees

# Raise this with any change to the trees that the same rows, settings and seed give. Files record
# it, so that an older forest is not taken for a damaged one.
TRAINER_VERSION = 1
MAX_ROWS = 100_000_000  # so that an entry of the leaf index can tell any number of draws
_WEIGHT_RANGE = (1e-25, 1e25)  # so that a leaf's count fits float32
_EXPONENTS = 256


class WeightScale:
    """The step to which weights are rounded, which depends only on the rows that are there."""

    def __init__(self, draw_weights: HostArray) -> None:
        self._by_exponent = np.zeros(_EXPONENTS, np.int64)
        self.count(draw_weights, 1)

    def count(self, draw_weights: HostArray, sign: int) -> None:
        positive = draw_weights[draw_weights > 0]
        least, most = _WEIGHT_RANGE
        if len(positive) and not least <= positive.min() <= positive.max() <= most:
            raise ValueError(
                f"With method='exact', a row's weight must be 0 or from {least:g} to {most:g}."
            )
        exponents = np.frexp(positive)[1] + _EXPONENTS // 2
        self._by_exponent += sign * np.bincount(exponents, minlength=_EXPONENTS)
        self.n_rows = int(self._by_exponent.sum())
        heaviest = 2.0 ** (self._by_exponent.nonzero()[0].max(initial=0) - _EXPONENTS // 2)
        self.step = bags.step_for(heaviest * (2 * self.n_rows + 128))


class Trainer:
    """Grows a forest on a store's rows, and keeps what it takes to grow any part of it again."""

    def __init__(self, stumps: Forest, store: RowStore, params: TreeParams, seed: int) -> None:
        device = store.device
        n_trees = stumps.n_original
        n_classes = stumps.counts.shape[1]
        rates, draw_weights = bags.rates_of_store(store, params.sampling)
        self.scale = WeightScale(draw_weights)
        # The index still lists the rows of a removal that is under way.
        self.row_keys = device.to_device(store.index.row_keys() * (store.host_labels() >= 0))
        self.draw_seeds = tree_seeds(int(scramble(seed, 0)), 0, n_trees)
        self.root_seeds = np.array([scramble(own, 0) for own in self.draw_seeds], np.uint64)
        self.device_root_seeds = device.to_device(self.root_seeds)
        draws = bags.PoissonBags(device, self.row_keys, rates, params.sampling.bootstrap).draws
        weights = bags.rounded(draw_weights, self.scale.step)
        self.index = LeafIndex(
            stumps, store, lambda trees: draws(self.draw_seeds[trees]), weights, True
        )
        self.records = RecordPool(
            device, n_trees, int(self.index.offsets[-1]), n_classes, params.rule
        )

    def regrow(
        self, job: Regrowth, links: DeviceArray, progress: bool = False, packed: bool = False
    ) -> NewSubtrees:
        """Grow subtrees whose records hang at `links`, which are on the device.

        A request that fails drops the trainer, so nothing here is journalled. Unless the subtrees
        are `packed`, the caller must then settle the pool of records.
        """
        self.records.release(links, job.largest)

        def grower(some: slice) -> Grower:
            return partial(self.records.grow, self.row_keys, links[some])

        return job.grow(None, progress=progress, grower=grower, packed=packed)

    def row_columns(self) -> dict[str, DeviceArray]:
        return self.index.row_columns() | {"row_keys": self.row_keys}


def stumps_for(store: RowStore, n_trees: int) -> Forest:
    task = Task.of(regression=store.targets is not None)
    return _build(Trees.stumps(n_trees, len(store.class_rows), task), store)


def _build(trees: Trees, store: RowStore) -> Forest:
    n_trees = len(trees.offsets) - 1
    return Forest.build(trees, np.ones(n_trees), n_trees, store.source.shape[1], store.device)


def train(
    store: RowStore, params: TreeParams, n_trees: int, seed: int, progress: bool = False
) -> tuple[Forest, Trainer | None]:
    """Return the forest, and its trainer if that can update it."""
    if store.n_used > MAX_ROWS:
        raise ValueError(f"method='exact' takes at most {MAX_ROWS:,} rows, got {store.n_used:,}.")
    stumps = stumps_for(store, n_trees)
    trainer = Trainer(stumps, store, params, seed)
    roots = trainer.index.roots(stumps)
    links = np.arange(n_trees, dtype=np.int32)
    job = Regrowth(stumps, store, trainer.index, params, roots, trainer.root_seeds, [links])
    new = trainer.regrow(job, job.extras[0], progress, packed=True)
    trainer.records.trim()
    forest, _ = editing.replace_subtrees(stumps, new, Journal())
    if not params.max_leaves:
        return forest, trainer
    limits = pruning.Limits(params.max_leaves, leaf_price=0.0, entropy=params.rule.entropy)
    trees = [pruning.pruned(tree, limits)[0] for tree in forest.read_all()]
    return _build(Trees.join(trees), store), None
