"""Numba twins of `rows.cu`: encode, digest and resample rows."""

import math

import numpy as np

from mumi_gpu.kernels.cpu.common import (
    Array,
    at,
    compiled,
    double_key,
    inlined,
    scramble,
    single_key,
    uniform,
)

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_TILE = 64


@inlined
def _encode(value: float, X_encoded: Array, row: int, column: int) -> bool:
    if X_encoded.itemsize == 4:
        X_encoded[at(row), at(column)] = single_key(value)
    else:
        X_encoded[at(row), at(column)] = double_key(value)
    return abs(value) >= _FLOAT32_OVERFLOW


@compiled
def encode_rows(
    start: int, stop: int, values: Array, by_column: bool, X_encoded: Array, overflow: Array
) -> None:
    n_features = X_encoded.shape[1]
    overflowed = False
    if by_column:
        for first in range(start, stop, _TILE):
            for column in range(n_features):
                for row in range(first, min(first + _TILE, stop)):
                    overflowed |= _encode(values[at(column), at(row)], X_encoded, row, column)
    else:
        # One long row vectorises better than many short ones.
        source, target = values[start:stop].reshape(1, -1), X_encoded[start:stop].reshape(1, -1)
        for cell in range(source.size):
            overflowed |= _encode(source[0, at(cell)], target, 0, cell)
    if overflowed:
        overflow[0] = 1


@compiled
def digest_rows(start: int, stop: int, X_encoded: Array, labels: Array, digests: Array) -> None:
    for row in range(start, stop):
        total = np.uint64(0)
        for column in range(X_encoded.shape[1]):
            total += scramble(X_encoded[at(row), at(column)], column)
        digests[row] = scramble(total, labels[row]) | np.uint64(1)


@compiled
def draw_rows(
    start: int,
    stop: int,
    seeds: Array,
    owners: Array,
    rows: Array,
    row_ids: Array,
    rates: Array,
    draws: Array,
) -> None:
    rate, chances = 0.0, (1.0, 0.0, 0.0, 0.0)
    for sample in range(start, stop):
        row = rows[sample]
        if rates[row] != rate:
            rate = rates[row]
            none = math.exp(-rate)
            two = none * rate * (rate / 2)
            chances = (none, none * rate, two, two * (rate / 3))
        if rate > 500:  # the series below would underflow, and the spread no longer matters
            draws[sample] = math.floor(rate)
            continue
        remaining, count = uniform(seeds[owners[sample]], row_ids[row]) - chances[0], 0
        for chance in chances[1:]:  # the usual counts, without a branch to mispredict
            count, remaining = count + (remaining > 0), remaining - chance
        while remaining > 0 and chance > 0:
            count += 1
            chance *= rate / count
            remaining -= chance
        draws[sample] = count
