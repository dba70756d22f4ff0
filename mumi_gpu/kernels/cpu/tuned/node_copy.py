"""Grow a subtree from a copy of its rows that is small enough to stay in the processor's cache."""

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import inlined, unsigned
from mumi_gpu.kernels.cpu.samples import (
    TreeSamples,
    laid_out,
)

MOST_CELLS = 1 << 17
_ROWS_AHEAD = 12
_KEYS_PER_LINE = 16


@inlined
def _stride(n_rows: int) -> int:
    return n_rows | 1  # a power of two would crowd into a few sets of the processor's cache


@inlined
def fits(copy: HostArray, n_rows: int, n_features: int) -> bool:
    return _stride(n_rows) * n_features <= len(copy)


@inlined
def copy_rows(
    samples: TreeSamples, lo: int, hi: int, n_features: int, copy: HostArray
) -> TreeSamples:
    """Copy a node's rows column by column, and return the samples as they then are."""
    stride = _stride(hi - lo)
    for sample in range(lo, hi):
        ahead = samples.starts[unsigned(min(sample + _ROWS_AHEAD, hi - 1))]
        for feature in range(0, n_features + _KEYS_PER_LINE - 1, _KEYS_PER_LINE):
            prefetch(samples.cells, ahead + min(feature, n_features - 1))
        row = samples.cells[unsigned(samples.starts[unsigned(sample)]) :]
        for feature in range(n_features):
            copy[unsigned(feature * stride + sample - lo)] = row[feature]
        samples.starts[unsigned(sample)] = sample - lo
    return laid_out(samples, copy, stride, samples.offset)
