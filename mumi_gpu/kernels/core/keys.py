"""Turn floats into keys, and back. `common.cuh` mirrors this file.

Rows are *encoded*: each float becomes a *key*, an unsigned integer of the same order, so that
comparisons are exact for subnormals on a GPU too. Both zeros have one key, and NaN has `MISSING`.
"""

from typing import Any

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
MISSING = 0


@inlined
def single_key(value: float) -> Any:
    """Return the 32-bit key of a value: 2**31, plus or minus the float32 bits of its size."""
    bits = np.int64(np.float32(value).view(np.int32))
    size = bits & 0x7FFFFFFF
    return np.uint32(MISSING if size > 0x7F800000 else (1 << 31) + (-size if bits < 0 else size))


@inlined
def double_key(value: float) -> Any:
    """Return the 64-bit key of a value, in the same way."""
    bits = np.float64(value).view(np.int64)
    size = bits & 0x7FFFFFFFFFFFFFFF
    key = np.uint64(1 << 63) + np.uint64(-size if bits < 0 else size)
    return np.uint64(MISSING) if size > 0x7FF0000000000000 else key


@inlined
def single_value(key: int) -> float:
    """Return the value behind a 32-bit key."""
    size = np.int64(key) - (1 << 31)
    return np.float64(np.uint32(size if size >= 0 else (1 << 31) - size).view(np.float32))


def decode(X_encoded: HostArray) -> HostArray:
    """Return the floats behind keys on the host."""
    zero = X_encoded.dtype.type(1 << (8 * X_encoded.itemsize - 1))
    values = np.where(X_encoded >= zero, X_encoded - zero, -X_encoded).view(f"f{zero.itemsize}")
    values[X_encoded == MISSING] = np.nan
    return values
