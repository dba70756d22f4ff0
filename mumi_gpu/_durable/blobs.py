"""Numbered strings of bytes in the file, of which no copy stays when one is replaced.

SQLite wipes what is deleted, but when it moves cells between pages it can leave old copies in the
gaps. So each blob is cut into *chunks* that fill a page exactly, which leaves no gaps.
"""

import enum
import json
import struct
import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import safetensors.numpy

from mumi_gpu._durable.database import PAGE_BYTES, Database
from mumi_gpu._io.container import to_json
from mumi_gpu._model.saved import Arrays, Header, require

_CHUNK_BYTES = PAGE_BYTES - 40  # the most that SQLite keeps in one page, beside its own headers
_PREFIX = struct.Struct("<II")  # a blob's length and checksum
ONE_CHUNK = _CHUNK_BYTES - _PREFIX.size
MOST_FORESTS = 1 << 8
# A chunk's id is made of its shelf's kind and forest, its blob's number, and its place in the blob.
_NUMBER_BITS = 32
_PLACE_BITS = 20


class Kind(enum.IntEnum):
    CONTENTS = 0
    SHELL = 1
    CHANGES = 2
    HEADER = 3
    ROWS = 4
    PIECES = 5


class Shelf:
    """The blobs of one kind, for one forest."""

    def __init__(self, database: Database, kind: Kind, forest: int = 0) -> None:
        self._database = database
        self._kind = kind
        self._first_key = (kind * MOST_FORESTS + forest) << _NUMBER_BITS

    def read(self, number: int = 0) -> memoryview:
        first, stop = self._ids(number)
        found = self._database.execute("SELECT data FROM chunks WHERE id = ?", first).fetchone()
        whole = b"" if found is None else found[0]
        if _length_of(whole) > ONE_CHUNK:
            whole = b"".join([data for _, data in self._chunks(first, stop)])
        return self._checked(number, whole)

    def read_all(self) -> dict[int, memoryview]:
        """Return every blob by its number, which is much quicker than reading each."""
        chunks = self._chunks(*self._all_ids())
        blobs = {}
        for key, own in groupby(chunks, lambda chunk: chunk[0] >> _PLACE_BITS):
            number = key - self._first_key
            blobs[number] = self._checked(number, b"".join([data for _, data in own]))
        return blobs

    def write(self, content: bytes, number: int = 0, may_shrink: bool = True) -> None:
        """Unless it `may_shrink`, the caller knows that the old blob had no more chunks."""
        first, stop = self._ids(number)
        whole = _PREFIX.pack(len(content), self._checksum(number, content)) + content
        starts = range(0, len(whole), _CHUNK_BYTES)
        for place, start in enumerate(starts):
            self._database.execute(
                "INSERT INTO chunks VALUES (?, ?) ON CONFLICT DO UPDATE SET data = excluded.data",
                first + place,
                whole[start : start + _CHUNK_BYTES].ljust(_CHUNK_BYTES, b"\0"),
            )
        if may_shrink:
            self._delete(first + len(starts), stop)

    def read_arrays(self, number: int = 0) -> tuple[Header, Arrays]:
        arrays = safetensors.numpy.load(bytes(self.read(number)))
        return json.loads(arrays.pop("header").tobytes()), arrays

    def write_arrays(self, header: Header, arrays: Arrays, number: int = 0) -> None:
        text = np.frombuffer(to_json(header).encode(), np.uint8)
        self.write(safetensors.numpy.save(arrays | {"header": text}), number)

    def read_json(self, number: int = 0) -> Any:
        return json.loads(bytes(self.read(number)))

    def write_json(self, value: Any, number: int = 0) -> None:
        self.write(json.dumps(value, separators=(",", ":")).encode(), number)

    def delete(self, number: int) -> None:
        self._delete(*self._ids(number))

    def next_number(self) -> int:
        """Return one more than the highest number in use."""
        first, stop = self._all_ids()
        query = "SELECT max(id) FROM chunks WHERE id >= ? AND id < ?"
        (last,) = self._database.execute(query, first, stop).fetchone()
        return 0 if last is None else ((last - first) >> _PLACE_BITS) + 1

    def _chunks(self, first: int, stop: int) -> Iterator[tuple[int, bytes]]:
        query = "SELECT id, data FROM chunks WHERE id >= ? AND id < ? ORDER BY id"
        return self._database.execute(query, first, stop)

    def _checked(self, number: int, whole: bytes) -> memoryview:
        if len(whole) >= _PREFIX.size:
            length, checksum = _PREFIX.unpack_from(whole)
            content = memoryview(whole)[_PREFIX.size : _PREFIX.size + length]
            if checksum == self._checksum(number, content):
                return content
        raise ValueError(
            f"it is damaged: a part of its {self._kind.name.lower()} is lost or altered"
        )

    def _all_ids(self) -> tuple[int, int]:
        first = self._first_key << _PLACE_BITS
        return first, first + (1 << (_NUMBER_BITS + _PLACE_BITS))

    def _ids(self, number: int) -> tuple[int, int]:
        require(0 <= number < 1 << _NUMBER_BITS, "a number in it is out of range")
        first = (self._first_key + number) << _PLACE_BITS
        return first, first + (1 << _PLACE_BITS)

    def _delete(self, first: int, stop: int) -> None:
        self._database.execute("DELETE FROM chunks WHERE id >= ? AND id < ?", first, stop)

    def _checksum(self, number: int, content: bytes | memoryview) -> int:
        """It covers the key too, so that no blob can pass for another."""
        return zlib.crc32(content, zlib.crc32((self._first_key + number).to_bytes(8)))


def _length_of(chunk: bytes) -> int:
    return int.from_bytes(chunk[:4], "little")


def delete_all(database: Database) -> None:
    database.execute("DELETE FROM chunks")
