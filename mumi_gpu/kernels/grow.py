"""Grow a batch of trees."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.cpu import grow as cpu
from mumi_gpu.kernels.cpu.binned_split import TOTALS, Pool, Records
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.edge_vectors import EDGES
from mumi_gpu.kernels.cpu.grow import Recording
from mumi_gpu.kernels.cpu.split import SplitRule
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.gpu import GpuCall
from mumi_gpu.kernels.devices.kernel import Kernel

__all__ = ["Nodes", "Recording", "Samples", "SplitRule", "grow_trees"]

# Threads in a block for small nodes, and for the others. A thread takes `_RUN` samples.
BLOCKS = (32, 512)
_RUN = 4
MOST_SORTED = _RUN * BLOCKS[0]  # a limit on the rule's, so that a small node takes one warp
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


def new_records(xp: Any, n_records: int, n_columns: int, n_classes: int) -> Records:
    return Records(
        xp.zeros((n_records, TOTALS + n_classes + 1)),
        xp.zeros((n_records, n_columns), np.int32),
        xp.zeros((n_records, n_columns * EDGES), np.uint32),
        xp.zeros((n_records, n_columns * EDGES * (n_classes + 1))),
    )


def _block_shape(call: GpuCall, n_blocks: int, block: int) -> dict[str, Any]:
    # Blocks loop over their work, so this many fill the card however much there is.
    most = call.gpu.card.attributes["MultiProcessorCount"] * min(32, 2048 // block)
    words = 2 * call.args.counts.shape[1] + (_RUN + 3) * block + 2
    return {"n_threads": block * min(n_blocks, most), "block": block, "shared_bytes": 8 * words}


def binned_launch(call: GpuCall, n_blocks: int) -> tuple[Records, dict[str, Any]]:
    """Return a record for each block that works on large nodes, and the shape of their launch."""
    n_columns, n_classes = call.args.rule.max_features, call.args.counts.shape[1]
    most = max(1, _COLUMN_BYTES // (8 * n_columns * EDGES * (n_classes + 2)))
    shape = _block_shape(call, min(n_blocks, most), BLOCKS[1])
    return new_records(call.gpu.xp, shape["n_threads"] // BLOCKS[1], n_columns, n_classes), shape


class _Levels:
    """Launch level after level. The queues stay on the device, and are read only now and then."""

    def __init__(self, call: GpuCall) -> None:
        args, self.xp, self.call = call.args, call.gpu.xp, call
        self.n_samples, self.n_classes = len(args.rows), args.counts.shape[1]
        self.limits = [_RUN * block for block in BLOCKS]
        if args.rule.most_sorted:  # then no node is tiled
            self.limits = [args.rule.most_sorted, self.n_samples + args.rule.most_sorted]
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
        shape = _block_shape(self.call, n_blocks, block)
        self.call.launch(*self.queues, *extra, stage=stage, **shape)

    def _grow_level(self, depth: int, largest: int) -> None:
        n_nodes = len(self.call.args.sizes) << min(depth, 31)
        if largest > self.limits[1]:
            self._grow_large_nodes(depth, largest, min(n_nodes, self.n_large))
        for kind, block in enumerate(BLOCKS[: 1 + (largest > self.limits[0])]):
            if kind and self.call.args.rule.most_sorted:
                self._grow_binned_nodes(depth)
            else:
                self._launch("grow_nodes", min(n_nodes, self.capacities[kind]), block, depth, kind)

    @functools.cached_property
    def _binned(self) -> tuple[Array, Records, dict[str, Any]]:
        old_order = self.xp.empty(self.n_samples, np.int32)
        return old_order, *binned_launch(self.call, self.capacities[1])

    def _grow_binned_nodes(self, depth: int) -> None:
        *scratch, shape = self._binned
        self.call.launch(*self.queues, depth, *scratch, stage="grow_binned_nodes", **shape)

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
        totals, extents = (
            xp.zeros((n_nodes, self.n_classes)),
            xp.zeros((n_nodes * bool(len(args.targets)), 3)),
        )
        flags = xp.zeros((n_nodes, 2 + args.X_encoded.shape[1]), np.int32)
        runs = [run for power in range(31) if (run := self.limits[1] << power) < largest]

        def launch(stage: str, n_blocks: int, first: int = 0, step: int = len(runs)) -> None:
            some = first, min(n_columns, n_wanted - first), n_columns
            self._launch(
                stage, n_blocks, block, depth, totals, extents, flags, *self.columns, *some, step
            )

        if len(args.targets):
            launch("measure_tiles", self.n_tiles)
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
    {"COUNT_BYTES": "counts"},
    launch=lambda call: _Levels(call).run(),
    absent={"recording": Recording(None, None, Records(*[None] * 4), Pool(None, 0, None, None, 0))},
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
    recording: Recording | None = None,
    targets: Array = None,
) -> Nodes:
    """Grow a tree on each range of `samples`, none of which is longer than `largest`.

    With the samples' `targets`, they are regression trees.
    """
    xp, n_trees, room = device.xp, len(seeds), 2 * len(samples.rows)
    nodes = Nodes(
        n_nodes=xp.zeros(n_trees, np.int32),
        order=xp.arange(len(samples.rows), dtype=np.int32),
        left=xp.empty(room, np.int32),
        feature=xp.empty(room, np.int32),
        missing_right=xp.empty(room, np.bool_),
        threshold=xp.empty(room, np.float32),
        counts=xp.empty((room, n_classes), np.float32) if targets is None else xp.empty((room, 2)),
        left_sizes=xp.empty(room, np.int32),
    )
    work = n_trees, 1, 30 * rule.max_features * room // n_trees
    targets = xp.empty(0) if targets is None else targets
    args = *samples, targets, largest, seeds, max_depths, rule, recording, *nodes
    device.run(GROW_TREES, work, X_encoded, *args)
    return nodes
