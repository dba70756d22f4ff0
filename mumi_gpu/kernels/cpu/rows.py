"""Encode, hash, resample and wipe rows."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.hashing import scramble, uniform
from mumi_gpu.kernels.core.jit import compiled, inlined, unsigned
from mumi_gpu.kernels.core.keys import double_key, single_key

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_TILE = 64
_USUAL_DRAWS = 4


class RowColumns(NamedTuple):
    """All that a device keeps for each stored row. Any but the labels may be empty."""

    labels: DeviceArray
    values: DeviceArray
    wide_values: DeviceArray  # the keys in float64, for a forest that compares those
    targets: DeviceArray
    draw_weights: DeviceArray
    row_keys: DeviceArray


@inlined
def _encode(value: float, X_encoded: HostArray, row: int, column: int) -> bool:
    """Store the key of a value, and say whether the value is beyond the range of float32."""
    if X_encoded.itemsize == 4:
        X_encoded[unsigned(row), unsigned(column)] = single_key(value)
    else:
        X_encoded[unsigned(row), unsigned(column)] = double_key(value)
    return abs(value) >= _FLOAT32_OVERFLOW


@compiled
def encode_rows(
    start: int,
    stop: int,
    values: HostArray,
    by_column: bool,
    X_encoded: HostArray,
    overflow: HostArray,
) -> None:
    n_features = X_encoded.shape[1]
    overflowed = False
    if by_column:
        for first in range(start, stop, _TILE):
            for column in range(n_features):
                for row in range(first, min(first + _TILE, stop)):
                    overflowed |= _encode(
                        values[unsigned(column), unsigned(row)], X_encoded, row, column
                    )
    else:
        # One long row vectorises better than many short ones.
        source = values[start:stop].reshape(1, -1)
        target = X_encoded[start:stop].reshape(1, -1)
        for cell in range(source.size):
            overflowed |= _encode(source[0, unsigned(cell)], target, 0, cell)
    if overflowed:
        overflow[0] = 1


@compiled
def hash_rows(start: int, stop: int, X_encoded: HostArray, hashes: HostArray) -> None:
    for row in range(start, stop):
        total = np.uint64(0)
        for column in range(X_encoded.shape[1]):
            total += scramble(X_encoded[unsigned(row), unsigned(column)], column)
        hashes[row] = total


@inlined
def _poisson(rate: float, chance: float, remaining: float) -> int:
    """Invert the distribution, given the chance of no draw."""
    if rate > 500:  # the series would underflow, and the spread no longer matters
        return int(min(rate, 2.0**30))
    remaining -= chance
    count = 0
    while remaining > 0 and chance > 0:
        count += 1
        chance *= rate * (1 / count)
        remaining -= chance
    return count


@compiled
def draw_rows(
    start: int,
    stop: int,
    seeds: HostArray,
    row_keys: HostArray,
    rates: HostArray,
    misses: HostArray,
    draws: HostArray,
) -> None:
    for tree in range(start, stop):
        for row in range(len(rates)):
            rate = rates[row]
            chance = misses[row]
            remaining = uniform(seeds[tree], row_keys[row]) - chance
            count = 0
            for step in range(1, _USUAL_DRAWS + 1):  # without a branch, so that it is vectorised
                count += remaining > 0
                chance *= rate * (1 / step)
                remaining -= chance
            draws[tree, row] = -1 if remaining > 0 else count
        for row in range(len(rates)):
            if draws[tree, row] < 0:
                chance = uniform(seeds[tree], row_keys[row])
                draws[tree, row] = _poisson(rates[row], misses[row], chance)


@inlined
def _move_out(column: HostArray, row: int, saved: HostArray, place: int, blank: int) -> None:
    if len(column):
        saved[place] = column[row]
        column[row] = blank


@compiled
def take_out_rows(
    start: int,
    stop: int,
    rows: HostArray,
    only_row: int,
    table: RowColumns,
    saved: RowColumns,
    is_done: HostArray,
) -> None:
    for place in range(start, stop):
        row = rows[place] if len(rows) else only_row
        _move_out(table.labels, row, saved.labels, place, -1)
        _move_out(table.targets, row, saved.targets, place, 0)
        _move_out(table.draw_weights, row, saved.draw_weights, place, 0)
        _move_out(table.row_keys, row, saved.row_keys, place, 0)
        for feature in range(table.values.shape[1]):
            _move_out(table.values[row], feature, saved.values[place], feature, 0)
        for feature in range(table.wide_values.shape[1]):
            _move_out(table.wide_values[row], feature, saved.wide_values[place], feature, 0)
    is_done[0] = 1
