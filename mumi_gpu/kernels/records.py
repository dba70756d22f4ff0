"""What the kernels that fill in records share. `cpu.records` describes a record."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.core.arrays import Array, DeviceArray
from mumi_gpu.kernels.cpu.records import EDGES, NO_RECORD, STRATA, TOTALS, Pool, Records
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct

__all__ = ["NO_RECORD", "Pool", "Records", "new_records", "record_bytes"]

_SPARE_BYTES = 1 << 30
EXTENT_WORDS = 3


class _Step(enum.IntEnum):
    """The steps of `filling.cuh`."""

    MEASURE = 0
    OPEN = enum.auto()
    ADD_TOTALS = enum.auto()
    FIND_STRATA = enum.auto()
    OPEN_COLUMNS = enum.auto()
    COUNT = enum.auto()
    FIND_VARYING = enum.auto()
    REOPEN_COLUMN = enum.auto()
    RECOUNT = enum.auto()


class _Surveys(NamedTuple):
    """What the steps pass on to each other, for each node."""

    extents: DeviceArray
    strata_rows: DeviceArray
    n_unvisited: DeviceArray


SPLIT_RULE = Struct(
    "SplitRule",
    max_features="int",
    min_split="i64",
    min_leaf="i64",
    min_gain="double",
    entropy="bool",
    random_splits="bool",
    most_sorted="int",
    min_weight="double",
)
RECORDS = Struct(
    "Records",
    head="double[_, head_size]",
    features="int[_, n_columns]",
    edges="u32[]",
    bins="double[]",
)
POOL = Struct(
    "Pool",
    links="int[]",
    n_trees="int",
    free="int[capacity]",
    n_free="int",
    balance="int[]",
    least_rows="i64",
)
FILLING_FIELDS: dict[str, Any] = {
    "spares": RECORDS,
    "bins_fit": "bool",
    "step": "int",
    "surveys": Struct("Surveys", extents="Extent[]", strata_rows="int[]", n_unvisited="int[]"),
}


def new_records(
    allocate: Callable[..., Array], n_records: int, n_columns: int, n_classes: int
) -> Records:
    """`allocate` is an array library's ``zeros`` or ``empty``."""
    return Records(
        allocate((n_records, TOTALS + n_classes + 1), np.float64),
        allocate((n_records, n_columns), np.int32),
        allocate((n_records, n_columns * EDGES), np.uint32),
        allocate((n_records, n_columns * EDGES * (n_classes + 1)), np.float64),
    )


def record_bytes(n_columns: int, n_classes: int) -> int:
    return sum(part.nbytes for part in new_records(np.empty, 1, n_columns, n_classes))


class Filler:
    """Sets up the launches of a call that fill in records."""

    def __init__(self, call: GpuCall) -> None:
        self._call = call
        self._n_columns = call.args.rule.max_features
        self._n_classes = call.args.counts.shape[1]
        n_bins = self._n_columns * EDGES * (self._n_classes + 1)
        bins_fit = n_bins <= tiling.most_room(call, self._n_classes)
        call.set(bins_fit=bins_fit)
        self.room = n_bins if bins_fit else EDGES
        self.most_spares = max(1, _SPARE_BYTES // record_bytes(self._n_columns, self._n_classes))

    def lend_spares(self, n_records: int) -> None:
        """Give the next launches a record for each block or node, in case it keeps none."""
        empty = self._call.gpu.xp.empty
        self._call.set(spares=new_records(empty, n_records, self._n_columns, self._n_classes))

    def fill_tiles(self, stage: str, n_nodes: int, n_tiles: int) -> None:
        """Fill in the records of large nodes, by launching `stage` for each step."""
        call = self._call
        gpu = self._call.gpu
        self.lend_spares(n_nodes)
        surveys = _Surveys(
            extents=gpu.counters(n_nodes * EXTENT_WORDS, np.uint64),
            strata_rows=gpu.xp.empty((n_nodes, STRATA), np.int32),
            n_unvisited=gpu.counters(n_nodes, np.int32),
        )
        call.set(surveys=surveys)
        for step in _Step:
            if call.args.regression or step != _Step.MEASURE:
                call.set(step=step)
                tiling.launch_blocks(
                    call, stage, n_tiles, tiling.THREADS, self._n_classes, self.room
                )
