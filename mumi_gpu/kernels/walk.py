"""Send rows down trees."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray
from mumi_gpu.kernels.core.task import Task
from mumi_gpu.kernels.cpu import walk as cpu
from mumi_gpu.kernels.cpu.rows import encode_rows
from mumi_gpu.kernels.cpu.tuned import paths
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import BLOCK, GpuCall

_WALK_NANOSECONDS = 12
_TILE_BYTES = 40 << 10


class Walkable(NamedTuple):
    """What it takes to send a row down trees. `core.nodes` describes the layout."""

    nodes: DeviceArray
    shift: int
    roots: DeviceArray


def _launch_votes(call: GpuCall) -> None:
    args = call.args
    xp = call.gpu.xp
    n_rows, n_features = args.X_encoded.shape
    n_trees = len(args.roots)
    row_bytes = n_features * args.X_encoded.itemsize
    tile_rows = next((size for size in (BLOCK, 128, 64) if size * row_bytes <= _TILE_BYTES), 0)
    call.choose(
        TILED=int(tile_rows > 0),
        REGISTER_CLASSES=next((size for size in (2, 8) if args.shares.shape[1] <= size), 0),
    )
    # Half of L2 is left to the rows. A small batch touches too few nodes to gain from several
    # launches. Trees go in fours, as a thread walks them.
    fitting = n_trees * call.gpu.card.attributes["L2CacheSize"] // (2 * args.nodes.nbytes)
    per_launch = max(4, -(-(fitting if n_rows > BLOCK else n_trees) // 4) * 4)
    firsts = range(0, n_trees, per_launch)
    drops_rows = len(firsts) > 1 and args.early_exit
    if drops_rows:
        lists = xp.empty((2, n_rows), np.int32)
        n_open = xp.zeros(len(firsts) + 1, np.int32)
    for step, first in enumerate(firsts):
        call.set(first_tree=first, last_tree=min(first + per_launch, n_trees))
        if drops_rows:
            open_rows = lists[step % 2] if step else None
            call.set(open_rows=open_rows, next_rows=lists[1 - step % 2], n_open=n_open[step:])
        call.launch(block=tile_rows or BLOCK, shared_bytes=tile_rows * row_bytes)


_WALK_FIELDS: dict[str, Any] = {
    "nodes": "const Node[]",
    "shift": "int",
    "roots": "const int[n_trees]",
    "X_encoded": "const Key[n_rows, n_features]",
}
FIND_LEAVES = Kernel(cpu.find_leaves, **_WALK_FIELDS, leaves="int[n_trees, n_rows]")
TALLY_VOTES = Kernel(
    cpu.tally_votes,
    launch=_launch_votes,
    options={"TILED": (0, 1), "REGISTER_CLASSES": (0, 2, 8)},
    **_WALK_FIELDS,
    counts="const Count[]",
    regression="bool",
    weights="const double[n_trees]",
    cast_before="const double[]",
    soft="bool",
    early_exit="bool",
    shares="double[n_rows, n_classes]",
    winners="int[n_rows]",
    first_tree="int",
    last_tree="int",
    open_rows="const int[]",
    next_rows="int[]",
    n_open="int[]",
)


def find_leaves(device: Device, trees: Walkable, X_encoded: DeviceArray) -> DeviceArray:
    """Return the leaf of each row in each tree, of shape (n_trees, n_rows)."""
    leaves = device.xp.empty((len(trees.roots), len(X_encoded)), np.int32)
    device.run(
        FIND_LEAVES,
        (*leaves.shape, 2 * _WALK_NANOSECONDS),
        **trees._asdict(),
        X_encoded=X_encoded,
        leaves=leaves,
    )
    return leaves


def tally_votes(
    device: Device,
    trees: Walkable,
    X_encoded: DeviceArray,
    counts: DeviceArray,
    task: Task,
    weights: DeviceArray,
    cast_before: DeviceArray,
    soft: bool,
    early_exit: bool,
) -> tuple[DeviceArray, DeviceArray]:
    """Return each class's share of the vote, and the first class with the largest.

    `cast_before` is the running sum of the trees' `weights`, from 0. With `early_exit` a row may
    stop once its winner is certain, and its shares are then partial. For regression, the one share
    is the mean of the leaves.
    """
    shares, winners = _blank_votes(device.xp, len(X_encoded), counts, task)
    device.run(
        TALLY_VOTES,
        (len(winners), 1, _WALK_NANOSECONDS * len(weights)),
        **trees._asdict(),
        X_encoded=X_encoded,
        counts=counts,
        regression=task.is_regression,
        weights=weights,
        cast_before=cast_before,
        soft=soft,
        early_exit=early_exit,
        shares=shares,
        winners=winners,
    )
    return shares, winners


def tally_few(
    trees: Walkable,
    values: HostArray,
    double: bool,
    counts: Array,
    task: Task,
    votes: tuple[Array, Array],
    soft: bool,
    early_exit: bool,
) -> tuple[Array, Array] | None:
    """Encode and tally contiguous floats on this thread, or return None if one overflows.

    Going through a `Device` would add half to the time for one row. `votes` are the `weights` and
    `cast_before` of `tally_votes`.
    """
    n_rows = len(values)
    X_encoded = np.empty(values.shape, np.uint64 if double else np.uint32)
    shares, winners = _blank_votes(np, n_rows, counts, task)
    winners[0] = 0  # until the votes are counted, this cell is the flag for overflow
    encode_rows(0, n_rows, values, False, X_encoded, winners)
    if winners[0]:
        return None
    cpu.tally_votes(
        0,
        n_rows,
        *trees,
        X_encoded,
        counts,
        task.is_regression,
        *votes,
        soft,
        early_exit,
        shares,
        winners,
        paths.enabled,
    )
    return shares, winners


def _blank_votes(
    xp: Any, n_rows: int, counts: DeviceArray, task: Task
) -> tuple[DeviceArray, DeviceArray]:
    n_shares = 1 if task.is_regression else counts.shape[1]
    return xp.zeros((n_rows, n_shares)), xp.empty(n_rows, np.int32)
