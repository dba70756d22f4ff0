"""Grow large trees from a copy of the table in which each feature's keys lie together."""

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, inlined, unsigned

_MOST_BYTES = 64 << 20  # for each thread, or four times that if rows are wide
_ROWS_AT_ONCE = 64


@inlined
def is_worthwhile(X_encoded: HostArray, n_samples: int, n_trees: int, is_wide: bool) -> bool:
    """Trees that take much of the table find its columns in the cache, and others its rows."""
    takes_much = 4 * n_samples > n_trees * len(X_encoded)
    return takes_much and X_encoded.nbytes < _MOST_BYTES * (4 if is_wide else 1)


@compiled
def transposed(X_encoded: HostArray) -> HostArray:
    n_rows = len(X_encoded)
    cells = np.empty(X_encoded.size, X_encoded.dtype)
    for first in range(0, n_rows, _ROWS_AT_ONCE):
        for feature in range(X_encoded.shape[1]):
            for row in range(first, min(first + _ROWS_AT_ONCE, n_rows)):
                cells[unsigned(feature * n_rows + row)] = X_encoded[unsigned(row), feature]
    return cells
