"""Find the rows that lie nearest to a split's threshold, among all the rows of a table."""

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.cpu import gaps as cpu
from mumi_gpu.kernels.cpu.gaps import Gap
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.structs import Struct

__all__ = ["Gap", "narrow_gap"]

_TILE_SIZE = 4096

NARROW_GAP = Kernel(
    cpu.narrow_gap,
    nodes="const Node[]",
    shift="int",
    X_encoded="const Key[n_rows, n_features]",
    labels="const int[n_rows]",
    gap=Struct(
        "Gap", slot="i64", depth="int", feature="int", threshold="i64", below="i64", above="i64"
    ),
    tile_size="i64",
    reaches="u64[]",
)


def narrow_gap(
    device: Device,
    nodes: DeviceArray,
    shift: int,
    X_encoded: DeviceArray,
    labels: DeviceArray,
    gap: Gap,
) -> HostArray:
    """Return how far the split's rows reach into the gap, from below and from above, on the host.

    `nodes` are one tree's. Rows with a negative label do not count.
    """
    n_tiles = -(-len(labels) // _TILE_SIZE)
    reaches = device.xp.zeros((n_tiles, 2), np.uint64)
    device.run(
        NARROW_GAP,
        (n_tiles, _TILE_SIZE, 3),
        nodes=nodes,
        shift=shift,
        X_encoded=X_encoded,
        labels=labels,
        gap=gap,
        tile_size=_TILE_SIZE,
        reaches=reaches,
    )
    return device.to_host(reaches).max(axis=0, initial=0)
