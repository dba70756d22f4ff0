"""Grow trees on given samples, as the forest's trainer would."""

from typing import NamedTuple

import numpy as np

from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest.trees import Trees, offsets_of
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import Array, Device, DeviceArray, HostArray, Task
from mumi_gpu.kernels.bins import bin_rows
from mumi_gpu.kernels.core.hashing import GOLDEN
from mumi_gpu.kernels.grow import Recording, Samples, SplitRule, grow_trees


class TreeBatch(NamedTuple):
    """Trees to grow together. The samples' `rows` are given apart, with the table."""

    task: Task
    samples: Samples
    offsets: HostArray  # the samples', on the host
    seeds: Array
    max_depths: Array  # int32
    n_classes: int
    rule: SplitRule
    grid: DeviceArray | None = None  # the only thresholds allowed; see `kernels.bins`
    targets: DeviceArray | None = None  # the samples', for regression
    node_offsets: DeviceArray | None = (
        None  # twice the samples', if the trees are to stay where they grow
    )

    @property
    def is_packed(self) -> bool:
        """Whether the new trees are moved end to end, for which the host must wait."""
        return self.node_offsets is None


class Grown(NamedTuple):
    trees: Trees  # with a grid, the thresholds are numbers of its edges
    sizes: Array  # the nodes of each tree
    left_sizes: Array  # for each split, the entries of the leaf index that go left
    order: DeviceArray  # the samples, leaf by leaf within each tree


def tree_seeds(seed: int, first: int, n_trees: int) -> HostArray:
    # The kernels step by GOLDEN within a seed, so seeds must differ in another way.
    trees = np.arange(first, first + n_trees, dtype=np.uint64)
    return trees * (GOLDEN >> np.uint64(7)) ^ np.uint64(seed)


def grow(
    batch: TreeBatch,
    device: Device,
    table: Encoded,
    rows: DeviceArray,
    recording: Recording | None = None,
) -> Grown:
    X_encoded = table.single
    if batch.grid is not None:
        X_encoded, rows = bin_rows(device, device.to_device(batch.grid), table.compared, rows)
    nodes = grow_trees(
        device,
        batch.task,
        X_encoded,
        Samples(*map(device.to_device, batch.samples._replace(rows=rows))),
        int(np.diff(batch.offsets).max()),
        batch.n_classes,
        device.to_device(batch.seeds),
        device.to_device(batch.max_depths),
        batch.rule,
        recording,
        device.to_device(batch.targets) if batch.task.is_regression else None,
    )
    offsets = batch.node_offsets
    per_node = [
        nodes.left,
        nodes.feature,
        nodes.missing_right,
        nodes.threshold,
        nodes.counts,
        nodes.left_sizes,
    ]
    if offsets is None:
        sizes = device.to_host(nodes.n_nodes)
        starts = offsets_of(sizes, np)
        places = np.arange(starts[-1]) + np.repeat(2 * batch.offsets[:-1] - starts[:-1], sizes)
        offsets, used = device.upload(starts, places)
        per_node = [field.take(used, axis=0) for field in per_node]
    left, feature, missing_right, threshold, counts, left_sizes = per_node
    trees = Trees(offsets, left, feature, missing_right, threshold, counts, batch.task)
    return Grown(trees, nodes.n_nodes, left_sizes, nodes.order)


def whole_trees(
    device: Device,
    labels: DeviceArray,
    weights: DeviceArray,
    seeds: HostArray,
    n_classes: int,
    params: TreeParams,
) -> TreeBatch:
    """Describe a classifying tree for each row of `weights` (n_trees, n_rows); 0 is not drawn."""
    xp = device.xp
    drawn = xp.flatnonzero(weights != 0)
    rows = xp.tile(xp.arange(len(labels), dtype=np.int32), len(seeds)).take(drawn)
    offsets = xp.searchsorted(drawn, xp.arange(len(seeds) + 1) * len(labels))
    samples = Samples(
        rows,
        labels.take(rows),
        weights.take(drawn).astype(np.float32),
        offsets,
        xp.diff(offsets).astype(np.int32),
    )
    max_depths = np.full(len(seeds), params.max_depth, np.int32)
    return TreeBatch(
        task=Task.CLASSIFICATION,
        samples=samples,
        offsets=device.to_host(offsets),
        seeds=~seeds,
        max_depths=max_depths,
        n_classes=n_classes,
        rule=params.rule,
    )


def samples_per_batch(device: Device, n_classes: int, n_binned_features: int = 0) -> int:
    """Return how many samples can be grown at once."""
    return max(1, device.working_bytes() // (128 + 8 * n_classes + 4 * n_binned_features))
