"""Check the ids that users give to rows, and turn each into a digest."""

import decimal
import numbers
import re
import uuid
from collections.abc import KeysView, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from mumi_gpu._data.vectors import as_array, on_host
from mumi_gpu.kernels import Array

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")


def as_ids(ids: Any, n_rows: int | None = None) -> Array:
    """Return ids as a vector on the host. With `n_rows`, there must be one for each row."""
    _check_container(ids, are_paired=n_rows is not None)
    ids = on_host(ids)
    if _is_buffer(ids):  # it is one id, and not a list of small numbers
        ids = [ids]
    if pd.api.types.is_list_like(ids) and not hasattr(ids, "__array__"):
        values = [bytes(value) if _is_buffer(value) else value for value in ids]
        ids = np.array(values, object)  # NumPy would round large integers among floats
    ids = np.atleast_1d(as_array(ids, "ids"))
    ids = ids[:, 0] if ids.shape[1:] == (1,) else ids
    if ids.ndim != 1 or n_rows not in (None, len(ids)):
        wanted = (
            "be a list of ids" if n_rows is None else f"have one id for each of {n_rows:,} rows"
        )
        raise ValueError(f"ids must {wanted}, got shape {ids.shape}.")
    return ids


def _check_container(ids: Any, are_paired: bool) -> None:
    if isinstance(ids, Mapping):
        raise ValueError(
            f"ids is a {type(ids).__name__}, whose keys or values could be the ids. Pass a list."
        )
    has_no_order = isinstance(ids, Set) and not isinstance(ids, KeysView) and len(ids) > 1
    if are_paired and has_no_order:
        raise ValueError(
            f"ids is a {type(ids).__name__}, which has no order to pair it with the rows by. Pass "
            "a list, with the id of each row in turn."
        )


def _is_buffer(value: Any) -> bool:
    return isinstance(value, bytearray) or (isinstance(value, memoryview) and value.itemsize == 1)


def digest_ids(ids: Array) -> Array:
    """Return a 64-bit digest of each id, never 0. 7, 7.0 and "7" are one id, as in a CSV file."""
    if ids.dtype.kind == "f" and ((ids % 1 == 0) & (np.abs(ids) < _exact_below(ids.dtype))).all():
        ids = ids.astype(np.int64)
    if ids.dtype.kind in "iu":
        digests = pd.util.hash_array(ids.astype(np.uint64))
    else:
        plain = [_plain_id(value, position) for position, value in enumerate(ids)]
        is_text = np.array([isinstance(value, str) for value in plain], bool)
        values, digests = np.array(plain, object), np.empty(len(ids), np.uint64)
        digests[is_text] = pd.util.hash_array(values[is_text], categorize=False)
        digests[~is_text] = pd.util.hash_array(values[~is_text].astype(np.uint64))
    return np.maximum(digests, 1)


def _exact_below(real: Any) -> float:
    return 2.0 ** (np.finfo(real).nmant + 1)


def _plain_id(value: Any, position: int) -> int | str:
    if isinstance(value, bytes) or _is_buffer(value):
        value = bytes(value).decode(errors="backslashreplace")
    if isinstance(value, str):
        if not _INTEGER.fullmatch(value):
            return str(value)
    elif isinstance(value, uuid.UUID | decimal.Decimal):
        return _plain_id(str(value), position)
    elif (
        isinstance(value, bool | np.timedelta64)
        or not isinstance(value, numbers.Real)
        or pd.isna(value)
    ):
        raise ValueError(f"ids must be numbers or text, got {value!r} at position {position}.")
    elif not isinstance(value, numbers.Integral):
        if abs(float(value)) >= _exact_below(type(value)):
            raise ValueError(
                f"ids has {value!r} at position {position}, a float too large to tell neighbouring "
                "ids apart. Read the ids as integers or text."
            )
        if value % 1:
            return str(float(value))
    return int(value) % 2**64 if -(2**63) <= int(value) < 2**64 else str(value)
