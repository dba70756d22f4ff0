"""Launch the kernels of `grow.cu`: tiled nodes level by level, and then the tiers."""

import math
from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.records import EXTENT_WORDS, FILLING_FIELDS, Filler

# Tiers trade launches against the nodes that one block grows in a row.
_MOST_TIERS = 4
_LEAST_TIER_RATIO = 4
_LAST_TIER_LIMIT = 32
_SPLIT_WORDS = 3
_PENDING_NODE_WORDS = 4
_COLUMN_BYTES = 1 << 30


class _Queue(NamedTuple):
    nodes: DeviceArray
    n_nodes: DeviceArray


class _Level(NamedTuple):
    nodes: DeviceArray
    first_tiles: DeviceArray
    counts: DeviceArray  # the nodes times 2**32 plus their tiles; and the size of the largest


class _Sorting(NamedTuple):
    totals: DeviceArray  # (n_nodes, n_classes)
    extents: DeviceArray  # for regression
    flags: DeviceArray  # (n_nodes, n_features)
    best: DeviceArray  # (n_nodes, 2)
    sorted: DeviceArray  # (2, most_columns, n_samples)
    tile_sums: DeviceArray  # (most_columns, most_tiles, n_classes)
    splits: DeviceArray  # (most_columns, most_tiles)


_QUEUE = Struct("Queue", nodes="PendingNode[]", n_nodes="int[]")
_LEVEL = Struct("Level", nodes="PendingNode[]", first_tiles="int[]", counts="u64[]")
FIELDS: dict[str, Any] = FILLING_FIELDS | {
    "old_order": "int[]",
    "block_limit": "int",
    "tile_size": "int",
    "queue": _QUEUE,
    "next_queue": _QUEUE,
    "next_limit": "int",
    "level": _LEVEL,
    "next_level": _LEVEL,
    "chosen": "Split[]",
    "cursors": "int[]",
    "first_column": "int",
    "n_columns": "int",
    "sorting": Struct(
        "Sorting",
        totals="double[]",
        extents="Extent[]",
        flags="int[]",
        best="u64[]",
        sorted="u64[]",
        tile_sums="double[]",
        splits="Split[most_columns, most_tiles, _]",
    ),
}


def tier_limits(largest: int) -> list[int]:
    """Return the size of the largest node in each tier. They fall by about equal ratios."""
    ratio = max(largest / _LAST_TIER_LIMIT, 1)
    n_steps = min(math.ceil(math.log(ratio, _LEAST_TIER_RATIO)), _MOST_TIERS - 1)
    return [
        largest,
        *(round(largest / ratio ** (step / n_steps)) for step in range(1, n_steps + 1)),
    ]


class GrowLaunches:
    def __init__(self, call: GpuCall) -> None:
        self.call = call
        self.gpu = call.gpu
        self.n_samples = len(call.args.rows)
        self.n_classes = call.args.counts.shape[1]
        self.filler = Filler(call) if call.args.rule.most_sorted else None
        self.block_limit = (
            tiling.binned_limit() if self.filler else tiling.most_room(call, self.n_classes)
        )
        call.choose(BINNED=int(self.filler is not None))
        call.set(
            old_order=self.gpu.xp.empty(self.n_samples, np.int32),
            block_limit=self.block_limit,
            tile_size=tiling.tile_size(),
        )

    def run(self) -> None:
        largest = self.call.args.largest
        if largest > self.block_limit:
            self._grow_tiled_nodes()
            self._next_queue()
        limits = tier_limits(min(largest, self.block_limit))
        for limit, next_limit in zip(limits, [*limits[1:], 0], strict=True):
            self._grow_tier(limit, next_limit)
            self._next_queue()

    def _new_queue(self) -> _Queue:
        nodes = self.gpu.xp.empty((self.n_samples, _PENDING_NODE_WORDS), np.uint64)
        return _Queue(nodes, self.gpu.counters(1, np.int32))

    def _next_queue(self) -> None:
        self.call.set(queue=self.call.args.next_queue, next_queue=None)

    def _grow_tier(self, limit: int, next_limit: int) -> None:
        call = self.call
        call.set(next_queue=self._new_queue() if next_limit else None, next_limit=next_limit)
        n_warps = 1 << ((limit - 1) // (tiling.RUN * tiling.WARP)).bit_length()
        block = min(n_warps * tiling.WARP, tiling.THREADS)
        n_items = self.n_samples if hasattr(call.args, "queue") else len(call.args.sizes)
        n_blocks = call.count_blocks(n_items, block)
        room = limit
        if self.filler and limit > call.args.rule.most_sorted:
            n_blocks = min(n_blocks, self.filler.most_spares)
            room = max(call.args.rule.most_sorted, self.filler.room)
            self.filler.lend_spares(n_blocks)
        tiling.launch_blocks(call, None, n_blocks, block, self.n_classes, room)

    def _new_level(self) -> _Level:
        most_nodes = self.n_samples // (self.block_limit + 1)
        return _Level(
            self.gpu.xp.empty((most_nodes, _PENDING_NODE_WORDS), np.uint64),
            self.gpu.xp.empty(most_nodes, np.int32),
            self.gpu.counters(2, np.uint64),
        )

    def _launch(self, stage: str, n_items: int, room: int = 0) -> None:
        tiling.launch_blocks(self.call, stage, n_items, tiling.THREADS, self.n_classes, room)

    def _grow_tiled_nodes(self) -> None:
        """A level takes about ten launches, beside which one wait to learn its size is little."""
        call = self.call
        xp = self.gpu.xp
        call.args.order[:] = xp.arange(self.n_samples, dtype=np.int32)
        call.set(next_queue=self._new_queue(), next_level=self._new_level())
        call.launch("queue_roots")
        while True:
            booked, largest = self.gpu.to_host(call.args.next_level.counts).tolist()
            n_nodes, n_tiles = divmod(booked, 1 << 32)
            if not n_nodes:
                return
            call.set(
                level=call.args.next_level,
                next_level=self._new_level(),
                chosen=xp.empty((n_nodes, _SPLIT_WORDS), np.uint64),
                cursors=self.gpu.counters(2 * n_nodes, np.int32),
            )
            if self.filler:
                self.filler.fill_tiles("fill_tiles", n_nodes, n_tiles)
                self._launch("choose_binned_splits", n_nodes)
            else:
                self._choose_sorted_splits(n_nodes, n_tiles, largest)
            self._launch("partition_tiles", n_tiles)

    def _choose_sorted_splits(self, n_nodes: int, n_tiles: int, largest: int) -> None:
        call = self.call
        gpu = self.gpu
        column_bytes = 16 * self.n_samples + 8 * n_tiles * (self.n_classes + _SPLIT_WORDS)
        n_wanted = 2 * call.args.rule.max_features
        most_columns = max(1, min(n_wanted, _COLUMN_BYTES // column_bytes))
        call.set(
            sorting=_Sorting(
                totals=gpu.counters(n_nodes * self.n_classes, np.float64),
                extents=gpu.counters(n_nodes * EXTENT_WORDS, np.uint64),
                flags=gpu.counters(n_nodes * call.args.X_encoded.shape[1], np.int32),
                best=gpu.xp.empty((n_nodes, 2), np.uint64),
                sorted=gpu.xp.empty((2, most_columns, self.n_samples), np.uint64),
                tile_sums=gpu.xp.empty((most_columns, n_tiles, self.n_classes)),
                splits=gpu.xp.empty((most_columns, n_tiles, _SPLIT_WORDS), np.uint64),
            )
        )
        if call.args.regression:
            self._launch("measure_tiles", n_tiles)
        self._launch("survey_tiles", n_tiles)
        n_merges = ((largest - 1) // tiling.tile_size()).bit_length()
        for first in range(0, n_wanted, most_columns):
            n_columns = min(most_columns, n_wanted - first)
            call.set(first_column=first, n_columns=n_columns)
            self._launch("sort_tiles", n_columns * n_tiles, room=tiling.tile_size())
            for step in range(n_merges):
                call.set(step=step)
                self._launch("merge_runs", n_columns * n_tiles)
            call.set(step=n_merges)
            self._launch("sum_tiles", n_columns * n_tiles)
            self._launch("score_tiles", n_columns * n_tiles)
            call.launch("mark_best_tiles", n_columns * n_tiles)
            self._launch("choose_sorted_splits", n_nodes)
        call.set(sorting=None)  # so that two levels' columns are never held at once
