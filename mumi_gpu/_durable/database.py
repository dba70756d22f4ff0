"""The SQLite file: its tables, its transactions, and its errors in our words."""

import contextlib
import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError

from mumi_gpu._io.storage import SIGNS_OF_DAMAGE
from mumi_gpu._model.saved import require

FORMAT_VERSION = 1
PAGE_BYTES = 4096
_APPLICATION_ID = int.from_bytes(b"MUMI")
_TABLES = (
    "CREATE TABLE chunks (id INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE receipts (generation INTEGER PRIMARY KEY, request_id TEXT UNIQUE, "
    "request_hash TEXT, receipt TEXT NOT NULL, checksum INTEGER NOT NULL)",
)
# The journal is left in its default mode, in which it is deleted by each commit. A write-ahead log
# would keep erased rows for as long as any reader needs them.
_SETTINGS = (
    "trusted_schema = OFF",
    "cell_size_check = ON",
    "secure_delete = ON",
    "synchronous = EXTRA",
    "fullfsync = ON",
)
_SHORTEST_WAIT = 1e-4
_LONGEST_WAIT = 0.02
_SYSTEM_ERRORS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
}


class Database:
    """One connection. Hold its `lock` to use it, and take that before any forest's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._seen_version: int | None = None
        self._inode = 0  # of the file that the connection has open
        with _registry_lock:
            _databases.add(self)

    @classmethod
    def new_file(cls, path: Path) -> Self:
        path.touch(0o600, exist_ok=False)
        return cls(path)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """It is opened again when it is next used."""
        connection = self._connection
        self._connection = self._seen_version = None
        if connection is not None:
            connection.close()

    def execute(self, statement: str, *parameters: Any) -> sqlite3.Cursor:
        assert self._connection is not None
        return self._connection.execute(statement, parameters)

    def make_tables(self) -> None:
        self.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        for table in _TABLES:
            self.execute(table)

    def check_format(self) -> None:
        """A view or trigger could run for ever, so the tables must be just ours."""
        require(
            self._setting("application_id") == _APPLICATION_ID,
            "it is not a durable model, or its creation was cut off",
        )
        version = self._setting("user_version")
        require(
            version <= FORMAT_VERSION,
            f"it has format version {version}, newer than this mumi-gpu's {FORMAT_VERSION}; "
            "upgrade mumi-gpu",
        )
        found = self.execute("SELECT sql FROM sqlite_schema WHERE sql NOT NULL").fetchall()
        require(sorted(found) == [(table,) for table in _TABLES], "its tables have been altered")
        require(
            (self._setting("journal_mode"), self._setting("page_size")) == ("delete", PAGE_BYTES),
            "its journal mode or page size has been altered, so erased rows could stay in it",
        )

    def _setting(self, name: str) -> Any:
        return self.execute(f"PRAGMA {name}").fetchone()[0]

    def has_changed(self) -> bool:
        """Say whether another connection may have committed since this one's last transaction."""
        try:
            return not self._is_connected() or self._setting("data_version") != self._seen_version
        except sqlite3.Error:  # a transaction will wait for the file, or say what is wrong with it
            return True

    def transact[Result](self, work: Callable[[], Result], exclusive: bool = False) -> Result:
        """Run `work` on one state of the file. If `exclusive`, other writers wait for it."""
        try:
            try:
                self._connect()
                self._patiently("BEGIN IMMEDIATE" if exclusive else "BEGIN")
                (version,) = self._patiently("PRAGMA data_version").fetchone()
                result = work()
                self._patiently("COMMIT")
            except BaseException:
                self.close()  # which rolls back, whatever state the connection is in
                raise
        except sqlite3.Error as error:
            raise self._translated(error) from error
        self._seen_version = version
        return result

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Blame the file for whatever goes wrong in making sense of it."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Cannot read {self.path}: {error}") from error
        except (*SIGNS_OF_DAMAGE, SafetensorError) as error:
            raise ValueError(f"Cannot read {self.path}: it is damaged ({error!r})") from error

    def _is_connected(self) -> bool:
        """Another file may have been moved to the path, as after retraining."""
        return self._connection is not None and os.stat(self.path).st_ino == self._inode

    def _connect(self) -> None:
        if self._is_connected():
            return
        self.close()
        self._inode = os.stat(self.path).st_ino  # SQLite would not say that the file is missing
        self._connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=0,
            autocommit=True,
            check_same_thread=False,
        )
        self._patiently(f"PRAGMA page_size = {PAGE_BYTES}")
        for setting in _SETTINGS:
            self._patiently(f"PRAGMA {setting}")

    def _patiently(self, statement: str) -> sqlite3.Cursor:
        """Wait for the file. SQLite's own waits are too coarse, and cannot be interrupted."""
        started = time.perf_counter()
        while True:
            try:
                return self.execute(statement)
            except sqlite3.OperationalError as error:
                if _code_of(error) != sqlite3.SQLITE_BUSY:
                    raise
            waited = time.perf_counter() - started
            time.sleep(min(_SHORTEST_WAIT + waited / 20, _LONGEST_WAIT))

    def _translated(self, error: sqlite3.Error) -> Exception:
        if number := _SYSTEM_ERRORS.get(_code_of(error)):
            return OSError(number, str(error), str(self.path))
        return ValueError(
            f"Cannot read {self.path}: it is damaged, or not a durable model ({error})"
        )


def _code_of(error: sqlite3.Error) -> int:
    """The higher bits only tell kinds of one error apart."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held_for_fork: list[Database] = []


def _before_fork() -> None:
    # A connection must not cross a fork, since the child would not have its locks on the file.
    _registry_lock.acquire()
    for database in list(_databases):
        database.lock.acquire()
        _held_for_fork.append(database)
        database.close()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
