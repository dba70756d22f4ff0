"""Grow a batch of trees."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import grow_launches
from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.core.task import Task
from mumi_gpu.kernels.cpu import grow as cpu
from mumi_gpu.kernels.cpu.grow import Recording
from mumi_gpu.kernels.cpu.leaf_index import Samples
from mumi_gpu.kernels.cpu.scoring import SplitRule
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.records import POOL, RECORDS, SPLIT_RULE

__all__ = ["Nodes", "Recording", "Samples", "SplitRule", "grow_trees"]

MOST_SORTED = 128  # a limit on the rule's, so that a warp can take a sorted node of an exact forest


class Nodes(NamedTuple):
    """Tree t starts at twice its offset, and `order` lists its samples leaf by leaf."""

    n_nodes: DeviceArray
    order: DeviceArray
    left: DeviceArray
    feature: DeviceArray
    missing_right: DeviceArray
    threshold: DeviceArray
    counts: DeviceArray
    left_sizes: (
        DeviceArray  # the entries that go left, once samples are spread evenly over their range
    )


GROW_TREES = Kernel(
    cpu.grow_trees,
    launch=lambda call: grow_launches.GrowLaunches(call).run(),
    options={"BINNED": (0, 1)},
    X_encoded="const u32[_, n_features]",
    rows="const int[n_samples]",
    labels="const int[n_samples]",
    weights="const float[n_samples]",
    offsets="const i64[]",
    sizes="const int[n_trees]",
    regression="bool",
    targets="const double[]",
    largest="i64",
    seeds="const u64[n_trees]",
    max_depths="const int[n_trees]",
    rule=SPLIT_RULE,
    recording=Struct(
        "Recording", row_keys="const u64[]", root_links="const int[]", records=RECORDS, pool=POOL
    ),
    n_nodes="int[n_trees]",
    order="int[n_samples]",
    left="int[room]",
    feature="int[room]",
    missing_right="bool[room]",
    threshold="float[room]",
    counts="Count[room, n_classes]",
    left_sizes="int[room]",
    **grow_launches.FIELDS,
)


def grow_trees(
    device: Device,
    task: Task,
    X_encoded: DeviceArray,
    samples: Samples,
    largest: int,
    n_classes: int,
    seeds: DeviceArray,
    max_depths: DeviceArray,
    rule: SplitRule,
    recording: Recording | None = None,
    targets: DeviceArray | None = None,
) -> Nodes:
    """Grow a tree on each range of `samples`, none of which is longer than `largest`.

    Regression needs the samples' `targets`.
    """
    xp = device.xp
    n_trees = len(seeds)
    room = 2 * len(samples.rows)
    nodes = Nodes(
        n_nodes=device.counters(n_trees, np.int32),
        order=xp.empty(len(samples.rows), np.int32),
        left=xp.empty(room, np.int32),
        feature=xp.empty(room, np.int32),
        missing_right=xp.empty(room, np.bool_),
        threshold=xp.empty(room, np.float32),
        counts=xp.empty((room, task.n_counts(n_classes)), task.count_type),
        left_sizes=xp.empty(room, np.int32),
    )
    device.run(
        GROW_TREES,
        (n_trees, 1, 30 * rule.max_features * room // n_trees),
        X_encoded=X_encoded,
        **samples._asdict(),
        regression=task.is_regression,
        targets=targets if task.is_regression else xp.empty(0),
        largest=largest,
        seeds=seeds,
        max_depths=max_depths,
        rule=rule,
        recording=recording,
        **nodes._asdict(),
    )
    return nodes
