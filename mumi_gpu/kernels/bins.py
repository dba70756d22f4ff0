"""Place rows on a grid of thresholds.

A grid is (n_features, n_edges) keys. Each feature's ascend, and end in one above every value.
"""

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.cpu import bins as cpu
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel

BIN_ROWS = Kernel(
    cpu.bin_rows,
    grid="const Key[n_features, n_edges]",
    X_encoded="const Key[_, n_features]",
    rows="const int[n_rows]",
    binned="u32[n_rows, n_features]",
    numbers="int[n_rows]",
)
SURVEY_BINS = Kernel(
    cpu.survey_bins,
    grid="const Key[n_features, n_edges]",
    X_encoded="const Key[n_rows, n_features]",
    labels="const int[n_rows]",
    greatest="Key[n_features, n_edges]",
    on_edge="int[n_features, n_edges]",
)


def bin_rows(
    device: Device, grid: DeviceArray, X_encoded: DeviceArray, rows: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Return some rows with each value replaced by the number of edges below it, encoded.

    Also returns their numbers in that new table.
    """
    binned = device.xp.empty((len(rows), len(grid)), np.uint32)
    numbers = device.xp.empty(len(rows), np.int32)
    work = *binned.shape, 10
    device.run(
        BIN_ROWS, work, grid=grid, X_encoded=X_encoded, rows=rows, binned=binned, numbers=numbers
    )
    return binned, numbers


def survey_bins(
    device: Device, grid: DeviceArray, X_encoded: DeviceArray, labels: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Look at the rows whose label is not -1.

    Returns each bin's greatest key or `MISSING`, and the last row that lies on its edge or -1.
    """
    greatest = device.xp.zeros_like(grid)
    on_edge = device.xp.full(grid.shape, -1, np.int32)
    device.run(
        SURVEY_BINS,
        (*X_encoded.shape, 10),
        grid=grid,
        X_encoded=X_encoded,
        labels=labels,
        greatest=greatest,
        on_edge=on_edge,
    )
    return greatest, on_edge
