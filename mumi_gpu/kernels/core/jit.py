"""The decorators that compile a function with Numba, and the casts that such functions use."""

from collections.abc import Callable
from typing import Any, cast

import numba.extending
import numpy as np

from mumi_gpu.kernels.core.numba_internals import compiler

compiled = compiler(allocates=True)
# These allocate nothing, so they can skip reference counting, which costs an atomic for each array.
# One that returns arrays must not be called from a `compiled` function, which would free them.
helper = compiler(allocates=False)
inlined = compiler(allocates=False, forceinline=True)
# This is for sums that are exact in any order, which may then be vectorised.
summing = compiler(allocates=False, fastmath={"reassoc"})
intrinsic: Callable[[Any], Callable[..., Any]] = numba.extending.intrinsic

# An unsigned index spares Numba's test for negative ones, which would double a hot loop.
unsigned: Callable[[Any], Any] = np.uint64
integer: Callable[[Any], int] = cast(Any, np.int64)
