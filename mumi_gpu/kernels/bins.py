"""Place rows on a grid of thresholds.

A grid is (n_features, n_edges) keys. Each feature's ascend, and end in one above every value.
"""

import numpy as np

from mumi_gpu.kernels.cpu import bins as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel

BIN_ROWS = Kernel(cpu.bin_rows, lambda args: args.grid.shape, {"KEY_BYTES": "grid"})
SURVEY_BINS = Kernel(cpu.survey_bins, lambda args: args.grid.shape, {"KEY_BYTES": "grid"})


def bin_rows(device: Device, grid: Array, X_encoded: Array, rows: Array) -> Array:
    """Return some rows with each value replaced by the number of edges below it, encoded."""
    binned = device.xp.empty((len(rows), len(grid)), np.uint32)
    device.run(BIN_ROWS, (*binned.shape, 10), grid, X_encoded, rows, binned)
    return binned


def survey_bins(
    device: Device, grid: Array, X_encoded: Array, labels: Array
) -> tuple[Array, Array]:
    """Look at the rows whose label is not -1.

    Returns each bin's greatest key or `MISSING`, and the last row that lies on its edge or -1.
    """
    greatest, on_edge = device.xp.zeros_like(grid), device.xp.full(grid.shape, -1, np.int32)
    device.run(SURVEY_BINS, (*X_encoded.shape, 10), grid, X_encoded, labels, greatest, on_edge)
    return greatest, on_edge
