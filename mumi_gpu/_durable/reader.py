"""Keep a replica without rows up to date, for predictions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mumi_gpu._durable.database import Database
from mumi_gpu._durable.replica import Options, Replica, Update
from mumi_gpu._forest.lock import ReadWriteLock


class Reader:
    """It has only what the file has, so no prediction sees a request before its commit."""

    def __init__(self, path: Path, options: Options) -> None:
        self._database = Database(path)
        self._options = options
        self._predictions = ReadWriteLock()
        self._replica: Replica | None = None

    def use[Result](self, task: Callable[[Any], Result]) -> Result:
        """Return ``task(estimator)``, for an estimator with every request that has returned."""
        while True:
            with self._database.lock:
                if self._replica is None or self._database.has_changed():
                    self._catch_up()
            results = self._predictions.read(lambda: self._try(task))
            if results:
                return results[0]

    def _try[Result](self, task: Callable[[Any], Result]) -> list[Result]:
        """Another thread may have dropped the replica since it was up to date."""
        replica = self._replica
        return [] if replica is None else [task(replica.estimator)]

    def close(self) -> None:
        with self._database.lock:
            self._database.close()
            self._replica = None

    def _catch_up(self) -> None:
        try:
            found = self._database.transact(self._read)
            if isinstance(found, Replica):
                self._replica = found
            elif found is not None:
                self._take(found)
        except BaseException:
            self._database.close()  # so that the next call looks again
            raise
        finally:
            self._predictions.end_request()

    def _read(self) -> Replica | Update | None:
        database = self._database
        replica = self._replica
        with database.reading():
            if replica is not None:
                if replica.is_current(database):
                    return None
                if update := replica.read_update(database):
                    return update
            return Replica.read(database, self._options, with_rows=False)

    def _take(self, update: Update) -> None:
        self._predictions.shut_out_readers()
        replica = self._replica
        assert replica is not None
        self._replica = None  # for good, if the edit fails halfway
        with self._database.reading():
            replica.take(update)
        self._replica = replica
