"""Encode, hash, resample and wipe rows."""

from collections.abc import Callable

import numpy as np

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray
from mumi_gpu.kernels.cpu import rows as cpu
from mumi_gpu.kernels.cpu.rows import RowColumns
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.structs import Struct

__all__ = ["RowColumns", "draw_rows", "encode_rows", "hash_rows", "take_out_rows"]

ENCODE_ROWS = Kernel(
    cpu.encode_rows,
    values="const Value[]",
    by_column="bool",
    X_encoded="Key[n_rows, n_features]",
    overflow="int[]",
)
HASH_ROWS = Kernel(cpu.hash_rows, X_encoded="const u32[n_rows, n_features]", hashes="u64[n_rows]")
DRAW_ROWS = Kernel(
    cpu.draw_rows,
    seeds="const u64[n_trees]",
    row_keys="const u64[n_rows]",
    rates="const double[n_rows]",
    misses="const double[n_rows]",
    draws="int[n_trees, n_rows]",
)
_ROW_COLUMNS = Struct(
    "RowColumns",
    labels="int[]",
    values="u32[_, n_features]",
    wide_values="u64[]",
    targets="double[]",
    draw_weights="float[]",
    row_keys="u64[]",
)
TAKE_OUT_ROWS = Kernel(
    cpu.take_out_rows,
    rows="const int[]",
    only_row="i64",
    table=_ROW_COLUMNS,
    saved=_ROW_COLUMNS,
    is_done="int[]",
)


def encode_rows(
    device: Device, values: Array, double: bool, overflow: DeviceArray | None = None
) -> DeviceArray:
    """Return the keys of a float matrix on any device.

    ``overflow[0]`` is set if a value is beyond float32. The caller reads it when it next waits.
    """
    xp = device.xp
    n_rows, n_features = values.shape
    X_encoded = xp.empty(values.shape, np.uint64 if double else np.uint32)
    by_column = values.strides[0] < values.strides[1] and n_rows > 1 and n_features > 1
    values = values.T if by_column else values
    values = device.to_device(values if values.flags.c_contiguous else values.copy(order="C"))
    overflow = xp.empty(1, np.int32) if overflow is None else overflow
    device.run(
        ENCODE_ROWS,
        (n_rows, n_features, 1),
        values=values,
        by_column=by_column,
        X_encoded=X_encoded,
        overflow=overflow,
    )
    return X_encoded


def hash_rows(device: Device, X_encoded: DeviceArray) -> DeviceArray:
    """Return a 64-bit hash of each row of float32 keys."""
    hashes = device.xp.empty(len(X_encoded), np.uint64)
    device.run(HASH_ROWS, (len(hashes), 1, X_encoded.shape[1]), X_encoded=X_encoded, hashes=hashes)
    return hashes


def draw_rows(
    device: Device,
    seeds: DeviceArray,
    row_keys: DeviceArray,
    rates: DeviceArray,
    misses: DeviceArray,
) -> DeviceArray:
    """Return how often each tree draws each row: Poisson, from its seed and the row's key.

    `misses` is ``exp(-rates)``, from the host so that it is the same on both devices.
    """
    draws = device.xp.empty((len(seeds), len(rates)), np.int32)
    device.run(
        DRAW_ROWS,
        (*draws.shape, 3),
        seeds=seeds,
        row_keys=row_keys,
        rates=rates,
        misses=misses,
        draws=draws,
    )
    return draws


def take_out_rows(
    device: Device,
    rows: HostArray,
    columns: dict[str, DeviceArray],
    keep_undo: Callable[[Callable[[], None]], None],
) -> None:
    """Give `rows`, which are on the host, the label -1 and zeros in the other `columns`.

    Those are some of the fields of `RowColumns`. `keep_undo` is first given a function that
    undoes this, and does nothing if it never happened.
    """
    xp = device.xp
    absent = RowColumns(
        labels=columns["labels"],
        values=xp.empty((0, 0), np.uint32),
        wide_values=xp.empty((0, 0), np.uint64),
        targets=xp.empty(0),
        draw_weights=xp.empty(0, np.float32),
        row_keys=xp.empty(0, np.uint64),
    )
    saved = {
        name: xp.empty((len(rows), *column.shape[1:]), column.dtype)
        for name, column in columns.items()
    }
    is_done = device.counters(1, np.int32)

    def undo() -> None:
        if is_done[0]:
            for name, column in columns.items():
                column[device.to_device(rows)] = saved[name]

    keep_undo(undo)
    table = absent._replace(**columns)
    is_alone = len(rows) == 1
    device.run(
        TAKE_OUT_ROWS,
        (len(rows), max(table.values.shape[1], 1), 0),  # one thread, so that it is done whole
        # One row's number goes with the launch, which saves an upload.
        rows=xp.empty(0, np.int32) if is_alone else device.to_device(rows.astype(np.int32)),
        only_row=int(rows[0]) if is_alone else -1,
        table=table,
        saved=absent._replace(**saved),
        is_done=is_done,
    )
