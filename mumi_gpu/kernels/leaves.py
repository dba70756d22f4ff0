"""Edit a working copy of the leaves that a request reaches."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.cpu import leaves as cpu
from mumi_gpu.kernels.cpu.leaves import PARTS
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import GpuCall

__all__ = [
    "PARTS",
    "LeafCopies",
    "copy_leaves",
    "decrement_counts",
    "propose_relabels",
    "relabel_leaves",
]


def _launch_copy(call: GpuCall) -> None:
    call.set(size=len(call.args.places) // len(call.args.leaves))
    call.launch()


def _launch_proposals(call: GpuCall) -> None:
    call.set(order=call.gpu.xp.empty(call.args.slots.shape, np.int64))
    call.launch()


COPY_LEAVES = Kernel(
    cpu.copy_leaves,
    launch=_launch_copy,
    counts="const float[_, n_classes]",
    leaves="const int[n_trees, n_rows]",
    labels="const int[n_rows]",
    amounts="const double[n_rows]",
    slots="int[n_trees, n_rows]",
    places="int[n_slots]",
    copies="float[n_slots, n_classes]",
    requested="i64[n_slots, n_classes]",
    beside="int[n_slots]",
    size="i64",
)
DECREMENT_COUNTS = Kernel(
    cpu.decrement_counts,
    copies="const float[n_slots, n_classes]",
    requested="const i64[n_slots, n_classes]",
    slots="const int[_, n_rows]",
    draw_weights="const double[n_classes]",
    least_draws="i64",
    seed="i64",
    decremented="float[n_slots, n_classes]",
    cleared="bool[n_slots]",
    beside="const int[n_slots]",
    labels="const int[n_rows]",
)
PROPOSE_RELABELS = Kernel(
    cpu.propose_relabels,
    launch=_launch_proposals,
    decremented="const float[n_slots, n_classes]",
    requested="const i64[n_slots, n_classes]",
    beside="const int[n_slots]",
    slots="const int[n_trees, n_rows]",
    labels="const int[n_rows]",
    targets="const double[n_rows]",
    soft="bool",
    margins="const double[n_rows]",
    reaches="const double[n_classes]",
    penalties="const double[n_classes]",
    seed="i64",
    proposals="int[n_slots]",
    order="i64[]",
)
RELABEL_LEAVES = Kernel(
    cpu.relabel_leaves,
    counts="float[n_slots, n_classes]",
    proposals="const int[n_slots]",
    draw_weights="const double[n_classes]",
    reaches="const double[n_classes]",
    soft="bool",
    tallies="i64[]",
)


class LeafCopies(NamedTuple):
    """A working copy of the leaves that some rows reach. Its order differs between devices."""

    counts: DeviceArray  # (n_slots, n_classes)
    requested: DeviceArray  # (n_slots, n_classes) the rows' expected draws, in `PARTS`
    # (n_slots,) the sibling's strongest class that the leaf lacks, or -1, as with two classes
    beside: DeviceArray
    slots: DeviceArray  # (n_trees, n_rows)
    labels: DeviceArray  # (n_rows,)


def copy_leaves(
    device: Device,
    counts: DeviceArray,
    leaves: DeviceArray,
    labels: DeviceArray,
    amounts: DeviceArray,
    most: int,
) -> tuple[LeafCopies, DeviceArray]:
    """Copy `leaves`, at `most` so many a tree, and give each slot's leaf or -1.

    `amounts` are the draws that a tree is expected to have of each row.
    """
    xp = device.xp
    n_trees, n_rows = leaves.shape
    n_classes = counts.shape[1]
    n_slots = n_trees * (min(n_rows, most) * 3 // 2)
    places = xp.full(n_slots, -1, np.int32)
    shape = (n_slots, n_classes)
    copy = LeafCopies(
        xp.zeros(shape, np.float32),
        xp.zeros(shape, np.int64),
        xp.empty(n_slots, np.int32),
        xp.empty_like(leaves),
        labels,
    )
    device.run(
        COPY_LEAVES,
        (n_trees, n_rows, 5 * n_classes),
        counts=counts,
        leaves=leaves,
        labels=labels,
        amounts=amounts,
        slots=copy.slots,
        places=places,
        copies=copy.counts,
        requested=copy.requested,
        beside=copy.beside,
    )
    return copy, places


def decrement_counts(
    device: Device, copy: LeafCopies, draw_weights: DeviceArray, least_draws: int, seed: int
) -> tuple[DeviceArray, DeviceArray]:
    """Take the rows' expected draws out, in whole draws and leaving at least `least_draws`.

    Returns the new counts, and for each slot whether a class has gone from it.
    """
    counts = device.xp.zeros_like(copy.counts)
    cleared = device.xp.zeros(len(copy.counts), bool)
    device.run(
        DECREMENT_COUNTS,
        (*copy.slots.shape, 4 * len(draw_weights)),
        copies=copy.counts,
        requested=copy.requested,
        beside=copy.beside,
        slots=copy.slots,
        labels=copy.labels,
        draw_weights=draw_weights,
        least_draws=least_draws,
        seed=seed,
        decremented=counts,
        cleared=cleared,
    )
    return counts, cleared


def propose_relabels(
    device: Device,
    copy: LeafCopies,
    targets: DeviceArray,
    soft: bool,
    margins: DeviceArray,
    reaches: DeviceArray,
    penalties: DeviceArray,
    seed: int,
) -> DeviceArray:
    """Pick each row's smallest supporting leaves, until its vote would be near its target.

    Returns, for each slot, -1 or a packed proposal for `relabel_leaves`.
    A leaf is picked whole only if no more than ``reaches[label] + margins[row]`` would have to
    move. In the soft vote, a larger one that is mixed can give up ``reaches[label]``. A leaf counts
    as ``penalties[label]`` larger for each requested draw of another class in it.
    """
    n_trees, n_rows = copy.slots.shape
    proposals = device.xp.full(len(copy.counts), -1, np.int32)
    device.run(
        PROPOSE_RELABELS,
        (n_rows, 1, 5 * n_trees * len(reaches)),
        decremented=copy.counts,
        requested=copy.requested,
        beside=copy.beside,
        slots=copy.slots,
        labels=copy.labels,
        targets=targets,
        soft=soft,
        margins=margins,
        reaches=reaches,
        penalties=penalties,
        seed=seed,
        proposals=proposals,
    )
    return proposals


def relabel_leaves(
    device: Device,
    counts: DeviceArray,
    proposals: DeviceArray,
    draw_weights: DeviceArray,
    reaches: DeviceArray,
    soft: bool,
) -> DeviceArray:
    """Hand the proposed leaves to their new classes, in whole draws like any other.

    Returns four sums for each class, in `PARTS`: the leaves' votes that it lost, those that it
    gained, and both again times its draws in those leaves, less one for the row that asked.
    """
    tallies = device.xp.zeros(cpu.N_TALLIES * len(reaches), np.int64)
    device.run(
        RELABEL_LEAVES,
        (len(proposals), 1, 2),
        counts=counts,
        proposals=proposals,
        draw_weights=draw_weights,
        reaches=reaches,
        soft=soft,
        tallies=tallies,
    )
    return tallies.reshape(-1, cpu.N_TALLIES)
