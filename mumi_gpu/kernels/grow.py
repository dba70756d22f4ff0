"""Grow a batch of trees."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.cpu import grow as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.split import SplitRule
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.gpu import GpuCall
from mumi_gpu.kernels.devices.kernel import Kernel

__all__ = ["Nodes", "Samples", "SplitRule", "grow_trees"]

# Threads in a block for small nodes, and for the others. A thread takes `_RUN` samples.
BLOCKS = (32, 512)
_RUN = 4
_SPLIT_WORDS = 3
_TASK_WORDS = 8
_COLUMN_BYTES = 1 << 30
_TILED_STAGES = ("sum_tiles", "score_tiles")


class Samples(NamedTuple):
    """The rows that each tree draws. Tree t has ``sizes[t]`` of them, at least 1, from its offset.

    The weights must be whole multiples of a power of two that is at least 2**-53 of their total.
    Their sums are then exact in any order, and both devices choose the same splits.
    """

    rows: Array
    labels: Array
    weights: Array
    offsets: Array  # (n_trees + 1,)
    sizes: Array


class Nodes(NamedTuple):
    """Tree t starts at twice its offset, and `order` lists its samples leaf by leaf."""

    n_nodes: Array
    order: Array
    left: Array
    feature: Array
    missing_right: Array
    threshold: Array
    counts: Array
    left_sizes: Array  # the entries that go left, once samples are spread evenly over their range


class _Levels:
    """Launch level after level. The queues stay on the device, and are read only now and then."""

    def __init__(self, call: GpuCall) -> None:
        args, self.xp, self.call = call.args, call.gpu.xp, call
        self.n_samples, self.n_classes = len(args.rows), args.counts.shape[1]
        self.limits = [_RUN * block for block in BLOCKS]
        self.n_large = self.n_samples // (self.limits[1] + 1)
        self.capacities = [self.n_samples, self.n_samples // (self.limits[0] + 1), self.n_large]
        self.n_tiles = 2 * self.n_large + 1
        self.n_queued = self.xp.zeros((3, 5), np.int32)
        self.queues = (
            self.xp.empty((2, sum(self.capacities), _TASK_WORDS), np.int32),
            self.xp.empty((2, self.n_large + self.n_tiles), np.int32),
            self.n_queued,
            *self.limits,
        )
        self.columns: tuple[Array, ...] = ()

    def run(self) -> None:
        largest, depth, n_levels = self.call.args.largest, 0, 24
        self.call.launch(*self.queues, 0, stage="queue_roots")
        while largest:
            # Levels with large nodes take many launches, so their end is looked for sooner.
            for _ in range(8 if largest > self.limits[1] else n_levels):
                self._grow_level(depth, largest)
                depth += 1
            largest, n_levels = int(self.n_queued[depth % 3, 4]), max(n_levels, depth)

    def _launch(self, stage: str, n_blocks: int, block: int, *extra: Any) -> None:
        # Blocks loop over their queue, so this many fill the card whatever its length.
        most = self.call.gpu.card.attributes["MultiProcessorCount"] * min(32, 2048 // block)
        words = 2 * self.n_classes + (_RUN + 3) * block + 2
        self.call.launch(
            *self.queues,
            *extra,
            stage=stage,
            n_threads=block * min(n_blocks, most),
            block=block,
            shared_bytes=8 * words,
        )

    def _grow_level(self, depth: int, largest: int) -> None:
        n_nodes = len(self.call.args.sizes) << min(depth, 31)
        if largest > self.limits[1]:
            self._grow_large_nodes(depth, largest, min(n_nodes, self.n_large))
        for kind, block in enumerate(BLOCKS[: 1 + (largest > self.limits[0])]):
            self._launch("grow_nodes", min(n_nodes, self.capacities[kind]), block, depth, kind)

    def _grow_large_nodes(self, depth: int, largest: int, n_nodes: int) -> None:
        args, xp, block = self.call.args, self.xp, BLOCKS[1]
        column_bytes = 16 * self.n_samples + 8 * self.n_tiles * (self.n_classes + _SPLIT_WORDS)
        n_wanted = 2 * args.rule.max_features
        n_columns = max(1, min(n_wanted, _COLUMN_BYTES // column_bytes))
        self.columns = self.columns or (
            xp.empty((2, n_columns, self.n_samples), np.uint64),
            xp.empty((n_columns, self.n_tiles, self.n_classes)),
            xp.empty((n_columns * self.n_tiles + self.n_large, _SPLIT_WORDS), np.uint64),
            xp.empty(self.n_samples, np.int32),
        )
        totals = xp.zeros((n_nodes, self.n_classes))
        flags = xp.zeros((n_nodes, 2 + args.X_encoded.shape[1]), np.int32)
        runs = [run for power in range(31) if (run := self.limits[1] << power) < largest]

        def launch(stage: str, n_blocks: int, first: int = 0, step: int = len(runs)) -> None:
            some = first, min(n_columns, n_wanted - first), n_columns
            self._launch(stage, n_blocks, block, depth, totals, flags, *self.columns, *some, step)

        launch("survey_tiles", self.n_tiles)
        for first in range(0, n_wanted, n_columns):
            launch("sort_tiles", n_columns * self.n_tiles, first)
            for step in range(len(runs)):
                launch("merge_runs", n_columns * self.n_tiles, first, step)
            for stage in _TILED_STAGES:
                launch(stage, n_columns * self.n_tiles, first)
            launch("choose_splits", n_nodes, first)
        launch("partition_tiles", self.n_tiles)


GROW_TREES = Kernel(
    cpu.grow_trees,
    lambda args: (len(args.sizes), len(args.rows), args.X_encoded.shape[1], args.counts.shape[1]),
    launch=lambda call: _Levels(call).run(),
)


def grow_trees(
    device: Device,
    X_encoded: Array,
    samples: Samples,
    largest: int,
    n_classes: int,
    seeds: Array,
    max_depths: Array,
    rule: SplitRule,
) -> Nodes:
    """Grow a tree on each range of `samples`, none of which is longer than `largest`."""
    xp, n_trees, room = device.xp, len(seeds), 2 * len(samples.rows)
    nodes = Nodes(
        n_nodes=xp.zeros(n_trees, np.int32),
        order=xp.arange(len(samples.rows), dtype=np.int32),
        left=xp.empty(room, np.int32),
        feature=xp.empty(room, np.int32),
        missing_right=xp.empty(room, np.bool_),
        threshold=xp.empty(room, np.float32),
        counts=xp.empty((room, n_classes), np.float32),
        left_sizes=xp.empty(room, np.int32),
    )
    work = n_trees, 1, 30 * rule.max_features * room // n_trees
    device.run(GROW_TREES, work, X_encoded, *samples, largest, seeds, max_depths, rule, *nodes)
    return nodes
