"""The file's record of requests. Each has a *generation*, counted from 1, and a receipt."""

import json
import zlib
from typing import Any, NamedTuple, Self

from mumi_gpu._durable.blobs import Kind, Shelf
from mumi_gpu._durable.database import Database
from mumi_gpu._durable.edits import Edits
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._model.saved import require

# A process that is further behind reads the whole model again. More would not be quicker, and the
# paths to regrown subtrees tell roughly where an erased row lay.
N_KEPT_CHANGES = 100
_COLUMNS = "generation, request_id, request_hash, receipt, checksum"


class Changes(NamedTuple):
    """What some requests have changed."""

    forests: list[Edits]
    has_new_shell: bool

    @classmethod
    def joined(cls, changes: list[Self]) -> Self:
        by_forest = zip(*(each.forests for each in changes), strict=True)
        return cls(list(map(Edits.joined, by_forest)), any(each.has_new_shell for each in changes))


class Entry(NamedTuple):
    request_hash: str | None
    receipt: Receipt


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._changes = Shelf(database, Kind.CHANGES)

    def generation(self) -> int:
        (last,) = self._database.execute("SELECT max(generation) FROM receipts").fetchone()
        return int(last or 0)

    def stamp(self, generation: int) -> object:
        """Return what tells this file's past, up to a generation, from that of any other file."""
        if not generation:
            return Shelf(self._database, Kind.CONTENTS).read_json()["stamp"]
        query = "SELECT receipt FROM receipts WHERE generation = ?"
        return self._database.execute(query, generation).fetchone()

    def append(self, generation: int, entry: Entry, changes: Changes | None) -> None:
        """Without `changes`, the whole model was written anew."""
        request_id = entry.receipt.request_id
        key = None if request_id is None else json.dumps(request_id)
        fields = generation, key, entry.request_hash, entry.receipt.to_json()
        self._database.execute(
            f"INSERT INTO receipts ({_COLUMNS}) VALUES (?, ?, ?, ?, ?)", *fields, _checksum(fields)
        )
        record = {
            "generation": generation,
            "forests": changes and [edits.to_json() for edits in changes.forests],
            "has_new_shell": changes and changes.has_new_shell,
        }
        self._changes.write_json(record, generation % N_KEPT_CHANGES)

    def changes_between(self, known: int, latest: int) -> Changes | None:
        """Return None if they are not all kept, or the whole model was written in between."""
        if not 0 < latest - known <= N_KEPT_CHANGES:
            return None
        changes = []
        # From the latest back, since writing the whole model deletes all earlier records.
        for generation in range(latest, known, -1):
            record = self._changes.read_json(generation % N_KEPT_CHANGES)
            require(record["generation"] == generation, "it is damaged: a request is missing")
            if record["forests"] is None:
                return None
            forests = list(map(Edits.from_json, record["forests"]))
            changes.append(Changes(forests, bool(record["has_new_shell"])))
        return Changes.joined(changes)

    def find(self, request_id: str | int) -> Entry | None:
        query = f"SELECT {_COLUMNS} FROM receipts WHERE request_id = ?"
        row = self._database.execute(query, json.dumps(request_id)).fetchone()
        return None if row is None else _entry_from(row)

    def receipts(self) -> list[Receipt]:
        query = f"SELECT {_COLUMNS} FROM receipts ORDER BY generation"
        rows = self._database.execute(query).fetchall()
        generations = [row[0] for row in rows]
        require(generations == list(range(1, len(rows) + 1)), "it is damaged: a receipt is missing")
        return [_entry_from(row).receipt for row in rows]


def _checksum(fields: tuple[object, ...]) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _entry_from(row: tuple[Any, ...]) -> Entry:
    *fields, checksum = row
    require(checksum == _checksum(tuple(fields)), "it is damaged: a receipt has been altered")
    _, _, request_hash, text = fields
    return Entry(request_hash, Receipt.from_json(text))
