"""Check the ids that users give to rows, and turn each into a digest.

An id is first *spelled* as an integer or as text, and its digest is a hash of that. New rows get
the plain spelling. A model may know a person under another: the one in a file of format 4, or
that of a UUID which came as bytes. So a request tries each spelling in turn.
"""

import decimal
import enum
import numbers
import re
import uuid
from collections.abc import Callable, Iterator, KeysView, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from mumi_gpu._data.vectors import as_array, on_host
from mumi_gpu.kernels import HostArray

type Holds = Callable[[HostArray], HostArray]
"""Says which of some digests are ids of a model's rows."""

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_NUMBER = re.compile(r"[+-]?[0-9]{1,40}(\.[0-9]{0,40})?")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UUID_BYTES = 16
# NumPy drops the zeros at the end of bytes. From this length, ids are taken to have a fixed width,
# so that they stay apart without those zeros.
_FIXED_WIDTH = 8
_WIDEST_PADDING = 40
_LARGEST_EXPONENT = 100
_MANY = 32  # fewer ids are spelled more quickly one by one


def rereadable(ids: Any) -> Any:
    """Return ids that can be read more than once, which an iterator's cannot."""
    return list(ids) if isinstance(ids, Iterator) else ids


def as_ids(ids: Any, n_rows: int | None = None) -> HostArray:
    """Return ids as a vector on the host. With `n_rows`, there must be one for each row."""
    _check_container(ids, are_paired=n_rows is not None)
    ids = on_host(ids)
    # NumPy would take a buffer for a list of small numbers, and cut the others short.
    if _is_buffer(ids) or isinstance(ids, bytes | str | enum.Enum):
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


def digest_ids(ids: HostArray) -> HostArray:
    """Return a 64-bit digest of each id, never 0. 7, 7.0 and "7" are one id, as in a CSV file."""
    if len(ids) >= _MANY and (ids.dtype.kind == "U" or _holds_only_text(ids)):
        return _digest_text(ids.astype(object, copy=False))
    return _digest(_spell(ids, _plain))


def _holds_only_text(ids: HostArray) -> bool:
    return ids.dtype == object and set(map(type, ids)) == {str}


def _digest_text(texts: HostArray) -> HostArray:
    """Give the usual digests, without a Python step for each word or plainly written integer."""
    first = texts.astype("U1").view(np.uint32)
    is_word = (first < ord("-")) | (first > ord("9"))
    digests = np.empty(len(texts), np.uint64)
    digests[is_word] = _hash_texts(texts[is_word])
    others = texts[~is_word]
    integers = _plain_integers(others)
    digests[~is_word] = _digest(_spell(others, _plain) if integers is None else integers)
    return np.maximum(digests, 1)


def _plain_integers(texts: HostArray) -> HostArray | None:
    """Return None unless all are positive integers with no sign, space or leading zero."""
    try:
        integers = texts.astype(np.int64)
    except (ValueError, OverflowError):
        return None
    joined = "".join(texts)
    n_digits = 1 + (10 ** np.arange(1, 19)).searchsorted(integers, "right")
    return integers if joined.isascii() and len(joined) == n_digits.sum() else None


def _hash_texts(texts: HostArray) -> HostArray:
    return np.asarray(pd.util.hash_array(texts, categorize=False))


def digests_by_spelling(ids: HostArray) -> Iterator[HostArray]:
    """Yield the digests that a model may have for these ids, in the order in which to try them."""
    plain = _spell(ids, _plain)
    if _are_ordinary(ids):
        yield _digest(plain)
        return
    yield _digest(_spell(ids, _as_in_format_4), wraps=True)
    yield _digest(plain)
    if ids.dtype.kind in "OSU":
        yield _digest(_spell(ids, _uuid_as_text))
        yield _digest(_spell(ids, _uuid_as_bytes))


def digests_as_held(ids: HostArray, holds: Holds) -> HostArray:
    """Return the digest under which a model has each id, or the plain one if it has none."""
    digests = digest_ids(ids)
    if _are_ordinary(ids):
        return digests
    is_found = np.zeros(len(ids), bool)
    for spelled in digests_by_spelling(ids):
        is_new = ~is_found & holds(spelled)
        digests[is_new] = spelled[is_new]
        is_found |= is_new
        if is_found.all():
            break
    return digests


def likely_mistake(unknown: Any, holds: Holds) -> str | None:
    """Say how an id that the model has differs from an unknown one, if any is much like it."""
    for difference, texts in _lookalikes(unknown).items():
        if texts and holds(digest_ids(np.array(texts, object))).any():
            return difference
    return None


def _lookalikes(value: Any) -> dict[str, list[Any]]:
    text = str(_plain(value))
    bare = text.strip()
    widths = range(_WIDEST_PADDING + 1)
    lookalikes: dict[str, list[Any]] = {
        "the spaces around it": [pad(bare, n) for pad in (str.ljust, str.rjust) for n in widths],
        "upper and lower case": [bare.lower(), bare.upper(), bare.title()],
    }
    if _NUMBER.fullmatch(bare):
        whole, point, fraction = bare.partition(".")
        short = str(int(whole)) if int(whole) else whole.rstrip("0") + "0"
        lookalikes["leading zeros"] = [short.zfill(n) + point + fraction for n in widths]
        decimals = [f"{whole}.{fraction.rstrip('0').ljust(n, '0')}" for n in widths]
        lookalikes["zeros after the decimal point"] = [each.removesuffix(".") for each in decimals]
    if re.fullmatch("[0-9a-fA-F]{32}", digits := bare.strip("{}").replace("-", "")):
        key = uuid.UUID(digits)
        forms = [key, key.bytes, key.hex, key.hex.upper(), str(key).upper()]
        lookalikes["how the UUID is written"] = forms
    if isinstance(value, bytes):
        stripped = value.rstrip(b"\0")
        padded = [stripped.ljust(n, b"\0") for n in range(_FIXED_WIDTH + 1)]
        lookalikes["zero bytes at its end, which NumPy drops"] = padded
    return lookalikes


def _are_ordinary(ids: HostArray) -> bool:
    """Say whether the ids have one spelling for certain, which saves most requests the others."""
    if ids.dtype.kind in "iu":
        return not len(ids) or 0 <= int(ids.min()) <= int(ids.max()) < 2**63
    return all(map(_is_ordinary, ids))


def _is_ordinary(value: Any) -> bool:
    if type(value) in (str, np.str_):
        return not (_INTEGER.fullmatch(value) or _UUID.fullmatch(value))
    return type(value) is int and 0 <= value < 2**63


def _spell(ids: HostArray, spelling: Callable[[Any], int | str]) -> HostArray:
    """Return an array of integers, or one of objects that are integers or text."""
    if ids.dtype.kind == "f" and ((ids % 1 == 0) & (np.abs(ids) < _exact_below(ids.dtype))).all():
        return ids.astype(np.int64)
    if ids.dtype.kind in "iu":
        return ids
    spelled = np.empty(len(ids), object)
    for position, value in enumerate(ids):
        try:
            spelled[position] = spelling(value)
        except _BadIdError as error:
            raise ValueError(f"ids has {value!r} at position {position}, {error}") from None
    return spelled


def _digest(spelled: HostArray, wraps: bool = False) -> HostArray:
    """If integers `wrap`, as in format 4, then -5 and 2**64 - 5 have one digest."""
    is_text = np.zeros(len(spelled), bool)
    digests = np.empty(len(spelled), np.uint64)
    if spelled.dtype == object:
        is_text[:] = [isinstance(value, str) for value in spelled]
        digests[is_text] = _hash_texts(spelled[is_text])
    integers = spelled[~is_text]
    bits = (integers % 2**64 if integers.dtype == object else integers).astype(np.uint64)
    hashes = pd.util.hash_array(bits)
    is_shared = bits >= np.uint64(2**63)
    if not wraps and is_shared.any():
        # Neither sign keeps the shared digest, so a request for it finds only rows of format 4.
        signs = np.where(integers[is_shared] < 0, 1, 2).astype(np.uint64)
        hashes[is_shared] = pd.util.hash_array(hashes[is_shared] ^ signs)
    digests[~is_text] = hashes
    return np.maximum(digests, 1)


class _BadIdError(ValueError):
    """The end of a sentence about a value that names nobody."""


def _plain(value: Any) -> int | str:
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, decimal.Decimal):
        return _of_text(_without_final_zeros(value))
    if (raw := _bytes_of(value)) is not None:
        return _of_bytes(_without_padding(raw))
    if isinstance(value, str):
        return _of_text(value)
    if isinstance(value, uuid.UUID):
        return str(value)
    return _of_number(value)


def _as_in_format_4(value: Any) -> int | str:
    if isinstance(value, decimal.Decimal):
        return _of_text(str(value))
    if (raw := _bytes_of(value)) is not None:
        return _of_bytes(raw)
    if isinstance(value, str):  # that of an enum is the member's name
        return _of_text(value)
    return _plain(value)


def _uuid_as_text(value: Any) -> int | str:
    raw = _bytes_of(value)
    if isinstance(value, np.bytes_) and len(value) >= _FIXED_WIDTH:
        raw = value.ljust(_UUID_BYTES, b"\0")
    if raw is not None and len(raw) == _UUID_BYTES:
        return str(uuid.UUID(bytes=raw))
    return _plain(value)


def _uuid_as_bytes(value: Any) -> int | str:
    """An Arrow or Polars column gives its UUIDs as bytes."""
    plain = _plain(value)
    if isinstance(plain, str) and _UUID.fullmatch(plain):
        return _plain(uuid.UUID(plain).bytes)
    return plain


def _bytes_of(value: Any) -> bytes | None:
    return bytes(value) if isinstance(value, bytes) or _is_buffer(value) else None


def _without_padding(raw: bytes) -> bytes:
    if len(raw) < _FIXED_WIDTH:
        return raw
    stripped = raw.rstrip(b"\0")
    # The number 55 in little-endian bytes would otherwise become b"7", and so person 7.
    return stripped.ljust(_FIXED_WIDTH, b"\0") if isinstance(_of_bytes(stripped), int) else stripped


def _of_bytes(raw: bytes) -> int | str:
    return _of_text(raw.decode(errors="backslashreplace"))


def _of_text(text: str) -> int | str:
    return _of_integer(int(text)) if _INTEGER.fullmatch(text) else str(text)


def _of_integer(integer: int) -> int | str:
    return integer if -(2**63) <= integer < 2**64 else str(integer)


def _of_number(value: Any) -> int | str:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)
    if not is_number or pd.isna(value):
        raise _BadIdError("but ids must be numbers or text.")
    if not isinstance(value, numbers.Integral):
        if abs(float(value)) >= _exact_below(type(value)):
            raise _BadIdError(
                "a float too large to tell neighbouring ids apart. Read the ids as integers or "
                "text."
            )
        if value % 1:
            return str(float(value))
    return _of_integer(int(value))


def _without_final_zeros(value: decimal.Decimal) -> str:
    """Write a decimal as the equal int or float is written, however many places it was given."""
    if not value.is_finite() or (value and abs(value.adjusted()) > _LARGEST_EXPONENT):
        return str(value)
    if value == int(value):
        return str(int(value))
    as_float = str(float(value))
    return as_float if decimal.Decimal(as_float) == value else format(value, "f").rstrip("0")


def _exact_below(real: Any) -> float:
    return 2.0 ** (np.finfo(real).nmant + 1)
