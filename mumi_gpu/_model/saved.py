"""A saved model is a header and some arrays. These check the parts as they are read."""

from typing import Any

import numpy as np

from mumi_gpu.kernels import HostArray

type Header = dict[str, Any]
type Arrays = dict[str, HostArray]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def as_count(value: Any) -> int:
    require(isinstance(value, int) and 0 <= value < 2**63, f"{value!r} stands where a count should")
    return int(value)


def check_array(
    arrays: Arrays, name: str, dtype: type, shape: tuple[int, ...], least: float = -np.inf
) -> None:
    array = arrays[name]
    require(array.dtype == dtype and array.shape == shape, f"{name} has the wrong type or shape")
    require((np.isfinite(array) & (array >= least)).all(), f"{name} has a value out of range")
