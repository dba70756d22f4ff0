"""Choose the subtree that must be regrown for a row to leave a tree."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.cpu import subtrees as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.subtrees import Reach
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.gpu import GpuCall
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.leaf_index import Entries
from mumi_gpu.kernels.walk import Walkable

__all__ = ["Leaving", "Reach", "choose_subtrees"]


class Leaving(NamedTuple):
    X_encoded: Array
    labels: Array
    numbers: Array  # if not empty, a tree without an entry for the row is passed over
    weights: Array  # what each row is expected to have added to its leaf
    targets: Array  # empty unless for regression


def _launch(call: GpuCall) -> None:
    # Each thread has long chains of loads, so small blocks spread them over the card.
    call.launch(call.gpu.xp.empty((call.n_threads, 2, call.args.counts.shape[1])), block=32)


CHOOSE_SUBTREES = Kernel(
    cpu.choose_subtrees,
    lambda args: (len(args.stored_labels), *args.X_encoded.shape, args.counts.shape[1]),
    {"WORD_BYTES": "nodes", "KEY_BYTES": "X_encoded", "COUNT_BYTES": "counts"},
    launch=_launch,
)


def choose_subtrees(
    device: Device,
    forest: Slots,
    trees: Walkable,
    offsets: Array,
    entries: Entries,
    stored_labels: Array,
    rows: Leaving,
    reach: Reach,
    seed: int,
) -> Array:
    """Return (n_trees, n_rows, 4): each subtree's slot or -1, depth, and range of entries."""
    chosen = device.xp.empty((len(trees.roots), len(rows.labels), 4), np.int64)
    args = trees.shift, trees.roots, offsets, *entries, stored_labels, *rows, reach, seed, chosen
    device.run(CHOOSE_SUBTREES, (*chosen.shape[:2], 6000), *forest, *args)
    return chosen
