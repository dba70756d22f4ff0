"""Encode, hash and resample rows."""

import numpy as np

from mumi_gpu.kernels.cpu import rows as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel

ENCODE_ROWS = Kernel(
    cpu.encode_rows,
    lambda args: args.X_encoded.shape,
    {"KEY_BYTES": "X_encoded", "VALUE_BYTES": "values"},
)
HASH_ROWS = Kernel(cpu.hash_rows, lambda args: args.X_encoded.shape[1:])
DRAW_ROWS = Kernel(cpu.draw_rows, lambda args: args.rates.shape)


def encode_rows(device: Device, values: Array, double: bool, overflow: Array = None) -> Array:
    """Return the keys of a float matrix on any device.

    ``overflow[0]`` is set if a value is beyond float32. The caller reads it when it next waits.
    """
    xp, (n_rows, n_features) = device.xp, values.shape
    X_encoded = xp.empty(values.shape, np.uint64 if double else np.uint32)
    by_column = values.strides[0] < values.strides[1] and n_rows > 1 and n_features > 1
    values = values.T if by_column else values
    values = device.to_device(values if values.flags.c_contiguous else values.copy(order="C"))
    overflow = xp.empty(1, np.int32) if overflow is None else overflow
    device.run(ENCODE_ROWS, (n_rows, n_features, 1), values, by_column, X_encoded, overflow)
    return X_encoded


def hash_rows(device: Device, X_encoded: Array) -> Array:
    """Return a 64-bit hash of each row of float32 keys."""
    hashes = device.xp.empty(len(X_encoded), np.uint64)
    device.run(HASH_ROWS, (len(hashes), 1, X_encoded.shape[1]), X_encoded, hashes)
    return hashes


def draw_rows(device: Device, seeds: Array, row_keys: Array, rates: Array, misses: Array) -> Array:
    """Return how often each tree draws each row: Poisson, from its seed and the row's key.

    `misses` is ``exp(-rates)``, from the host so that it is the same on both devices.
    """
    draws = device.xp.empty((len(seeds), len(rates)), np.int32)
    device.run(DRAW_ROWS, (*draws.shape, 3), seeds, row_keys, rates, misses, draws)
    return draws
