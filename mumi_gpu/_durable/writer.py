"""Keep a replica with its rows, carry out requests on it, and commit them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mumi_gpu._durable.database import Database
from mumi_gpu._durable.ledger import Entry, Ledger
from mumi_gpu._durable.replica import Options, Replica
from mumi_gpu._durable.writing import Recording
from mumi_gpu._model.receipt import Receipt


class Writer:
    """No prediction reads its replica, which it drops whenever that may differ from the file.

    Whatever reads the rows shuts out other writers. A commit that waited for so long a read would
    hold up every process's predictions.
    """

    def __init__(self, path: Path, options: Options) -> None:
        self._database = Database(path)
        self._ledger = Ledger(self._database)
        self._options = options
        self._replica: Replica | None = None
        self._is_attached = False  # whether the replica's engines are ready for requests

    def request(
        self, call: Callable[[Any], Receipt], request_id: str | int | None, request_hash: str | None
    ) -> Receipt:
        def work() -> tuple[Receipt, Replica | None]:
            if request_id is not None and (earlier := self._earlier(request_id, request_hash)):
                return earlier, self._replica
            replica = self._up_to_date(for_requests=True)
            recording = Recording(replica)
            self._replica = None
            try:
                receipt = call(replica.estimator)
            except (ValueError, TypeError):  # it was refused, and has changed nothing
                recording.stop()
                self._replica = replica
                raise
            changes = recording.write(self._database, receipt)
            recording.stop()
            replica.generation += 1
            self._ledger.append(replica.generation, Entry(request_hash, receipt), changes)
            replica.stamp = self._ledger.stamp(replica.generation)
            return receipt, replica

        with self._database.lock:
            receipt, self._replica = self._database.transact(work, exclusive=True)
        return receipt

    def use[Result](self, task: Callable[[Any], Result]) -> Result:
        """Return ``task(estimator)``, which may read the rows but must change nothing."""
        with self._database.lock:
            replica = self._database.transact(self._up_to_date, exclusive=True)
            return task(replica.estimator)

    def snapshot(self) -> tuple[Any, list[Receipt]]:
        """Return a new estimator with its rows, and the receipts that lead to it."""

        def read() -> tuple[Any, list[Receipt]]:
            with self._database.reading():
                replica = Replica.read(self._database, self._options, with_rows=True)
                return replica.estimator, self._ledger.receipts()

        with self._database.lock:
            return self._database.transact(read, exclusive=True)

    def receipts(self) -> list[Receipt]:
        def read() -> list[Receipt]:
            with self._database.reading():
                return self._ledger.receipts()

        with self._database.lock:
            return self._database.transact(read)

    def close(self) -> None:
        with self._database.lock:
            self._database.close()
            self._replica = None

    def _earlier(self, request_id: str | int, request_hash: str | None) -> Receipt | None:
        with self._database.reading():
            entry = self._ledger.find(request_id)
        if entry is not None and entry.request_hash != request_hash:
            raise ValueError(
                f"The request_id {request_id!r} was used for another request, at "
                f"{entry.receipt.time}. Nothing was changed; give this one an id of its own."
            )
        return None if entry is None else entry.receipt

    def _up_to_date(self, for_requests: bool = False) -> Replica:
        replica = self._replica
        self._replica = None
        with self._database.reading():
            if replica is None or not self._catch_up(replica):
                replica = None  # so that two are never held
                replica = Replica.read(self._database, self._options, with_rows=True)
                self._is_attached = False
            if for_requests and not self._is_attached:
                _attach(replica)
                self._is_attached = True
        self._replica = replica
        return replica

    def _catch_up(self, replica: Replica) -> bool:
        if replica.is_current(self._database):
            return True
        update = replica.read_update(self._database)
        if update is not None:
            replica.take(update)
        return update is not None


def _attach(replica: Replica) -> None:
    for forest in replica.forests:
        model = forest._model
        with model.forest.device.active():
            forest._model = model.engine.attached(model, sample_weight=None)
