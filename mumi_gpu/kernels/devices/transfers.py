"""Move several small arrays to or from a card at once. Each transfer costs more than its bytes."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray

_ALIGNMENT = 8
_BOARD_BYTES = 256 << 10


def _aligned(n_bytes: int) -> int:
    return -(-n_bytes // _ALIGNMENT) * _ALIGNMENT


def _part(buffer: Array, start: int, like: Array) -> Array:
    """Return the bytes of `buffer` from `start`, with the type and shape of another array."""
    return buffer[start : start + like.nbytes].view(like.dtype).reshape(like.shape)


def upload(cupy: Any, arrays: Sequence[Array]) -> list[Array]:
    """Return the arrays on the card, after one copy. Those that are there already stay as they are.

    An array that is given twice is sent once.
    """
    on_host = {id(array): array for array in arrays if isinstance(array, np.ndarray)}
    *starts, n_bytes = accumulate((_aligned(each.nbytes) for each in on_host.values()), initial=0)
    packet = np.zeros(n_bytes, np.uint8)
    for array, start in zip(on_host.values(), starts, strict=True):
        _part(packet, start, array)[...] = array
    sent = cupy.asarray(packet) if n_bytes else None
    on_card = {
        key: _part(sent, start, array) if array.size else cupy.empty(array.shape, array.dtype)
        for (key, array), start in zip(on_host.items(), starts, strict=True)
    }
    return [on_card.get(id(array), array) for array in arrays]


def download(cupy: Any, arrays: Sequence[Array]) -> list[HostArray]:
    """Return the arrays on the host, after one wait.

    Arrays that were cut from one flat buffer take no launch, and any others take one each.
    """
    buffer = arrays[0].base
    if buffer is not None and buffer.ndim == 1 and all(_is_cut(each, buffer) for each in arrays):
        starts = [array.data.ptr - buffer.data.ptr for array in arrays]
        first = min(starts)
        stop = max(start + array.nbytes for array, start in zip(arrays, starts, strict=True))
        copy = buffer.view(np.uint8)[first:stop].get()
        return [_part(copy, start - first, a) for a, start in zip(arrays, starts, strict=True)]
    parts = [cupy.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    joined = cupy.concatenate(parts).get()
    places = accumulate((array.nbytes for array in arrays), initial=0)
    return [
        _part(joined, place, array).copy() for array, place in zip(arrays, places, strict=False)
    ]


def _is_cut(array: Array, buffer: Array) -> bool:
    return array.base is buffer and array.flags.c_contiguous and array.size > 0


class CounterBoard(threading.local):
    """A buffer of zeros from which each thread cuts the small arrays that its kernels count in.

    One launch then clears the counters of many requests, and one copy reads those of a request. A
    part is never handed out twice, and a full buffer is freed when its last part is.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._buffer: Array = None
        self._n_used = _BOARD_BYTES

    def cut(self, n_items: int, dtype: Any) -> DeviceArray:
        n_bytes = n_items * np.dtype(dtype).itemsize
        if not 0 < n_bytes <= _BOARD_BYTES // 8:
            return self._cupy.zeros(n_items, dtype)
        if self._n_used + n_bytes > _BOARD_BYTES:
            self._buffer = self._cupy.zeros(_BOARD_BYTES, np.uint8)
            self._n_used = 0
        start = self._n_used
        self._n_used += _aligned(n_bytes)
        return self._buffer[start : start + n_bytes].view(dtype)
