"""Read large trees into the cache in order, which is quicker than meeting their nodes at random."""

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import helper
from mumi_gpu.kernels.cpu.tuned.descent import LINE_BYTES, OWN_CACHE_BYTES


@helper
def fetch_trees(table: HostArray, roots: HostArray, first: int, stop: int, n_rows: int) -> None:
    """Fetch some trees' part of the nodes or of the counts, if so many rows need most of it."""
    begin = roots[first]
    end = roots[min(stop, len(roots) - 1)]  # the last tree's end is not known
    width = table.shape[1]
    n_bytes = (end - begin) * width * table.itemsize
    if OWN_CACHE_BYTES // 4 < n_bytes < 16 * n_rows * (stop - first):
        for item in range(begin * width, end * width, LINE_BYTES // table.itemsize):
            prefetch(table, item)
