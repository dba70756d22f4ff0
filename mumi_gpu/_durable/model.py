"""The public handle on a durable file."""

import contextlib
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from mumi_gpu._data.ids import as_ids, rereadable
from mumi_gpu._data.tables import refuse_lazy
from mumi_gpu._durable import writing
from mumi_gpu._durable.database import Database
from mumi_gpu._durable.reader import Reader
from mumi_gpu._durable.replica import Options
from mumi_gpu._durable.request_hash import hash_request
from mumi_gpu._durable.writer import Writer
from mumi_gpu._estimator.settings import check
from mumi_gpu._estimator.transaction import Transaction, as_request_id
from mumi_gpu._estimator.whole import requests, syncing
from mumi_gpu._estimator.whole.chain import verify_receipts
from mumi_gpu._model.receipt import Receipt
from mumi_gpu.kernels import HostArray


def _as_names(trusted: Collection[str]) -> tuple[str, ...]:
    return (trusted,) if isinstance(trusted, str) else tuple(trusted)


class DurableModel:
    """An estimator in one file, which the processes of a machine share. Use `create` or `open`.

    When a request returns, its trees, rows and receipt are on disk, and every prediction that
    starts afterwards sees it. The file holds the remaining rows, and so is personal data.
    Threads may share a handle, and a forked child may go on using it.
    """

    def __init__(self, path: Path, options: Options) -> None:
        check("device", options.device)
        check("n_jobs", options.n_jobs)
        self.path = path
        self._options = options
        self._reader = Reader(path, options)
        self._writer = Writer(path, options)
        self._reader.use(lambda _: None)  # so that a bad file is refused now

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        estimator: Any,
        *,
        device: str = "auto",
        n_jobs: int | None = -1,
        trusted: Collection[str] = (),
    ) -> Self:
        """Write a copy of an estimator to a new file that only its owner can read, and open it.

        Parameters
        ----------
        path : path-like
            On a local disk. It must not exist.
        estimator : object
            One of our forests, or anything that :func:`unlearn` takes. It must hold its rows.
        device, n_jobs, trusted
            As in :meth:`open`.
        """
        forests = requests.checked_forests(estimator)
        writing.refuse_unfit(forests)
        target = Path(path).resolve()
        names = _as_names(trusted)
        database = Database.new_file(target)

        def write() -> None:
            database.make_tables()
            Transaction(forests).run(lambda _: writing.write_whole(database, estimator, names))

        try:
            with database.lock, contextlib.closing(database):
                database.transact(write, exclusive=True)
            return cls.open(target, device=device, n_jobs=n_jobs, trusted=names)
        except BaseException:
            target.unlink()
            raise

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str = "auto",
        n_jobs: int | None = -1,
        trusted: Collection[str] = (),
    ) -> Self:
        """Read the trees of a durable file. Its rows are read when a call first needs them.

        Parameters
        ----------
        path : path-like
        device : {"auto", "gpu", "cpu"}, default="auto"
        n_jobs : int or None, default=-1
            This process's threads on the CPU.
        trusted : list of str, optional
            The full names of any classes or functions in the pipeline that are not scikit-learn's
            own. The error for a missing one lists them.
        """
        return cls(Path(path).resolve(), Options(device, n_jobs, _as_names(trusted)))

    def predict(self, X: Any) -> Any:
        return self._reader.use(lambda estimator: estimator.predict(X))

    def predict_proba(self, X: Any) -> Any:
        return self._reader.use(lambda estimator: estimator.predict_proba(X))

    @property
    def classes_(self) -> Any:
        return self._reader.use(lambda estimator: estimator.classes_)

    @property
    def fingerprint_(self) -> str:
        """That at the end of the last receipt."""
        return self._reader.use(requests.fingerprint_of)

    def unlearn(
        self,
        X: Any = None,
        y: Any = None,
        *,
        ids: Any = None,
        errors: Literal["raise", "ignore"] = "raise",
        request_id: Any = None,
    ) -> Receipt:
        """Forget rows, as :func:`unlearn` does, and commit that.

        A request that is sent again with its `request_id` returns the first receipt, and changes
        nothing. Another request with that id is refused. So it is in `learn` and `sync`.
        """
        return self._request(requests.unlearn, request_id, X=X, y=y, ids=ids, errors=errors)

    def learn(
        self,
        X: Any,
        y: Any,
        *,
        ids: Any = None,
        sample_weight: Any = None,
        replace: bool = False,
        request_id: Any = None,
    ) -> Receipt:
        """Add rows, as :func:`learn` does, and commit that."""
        rows = {"X": X, "y": y, "ids": ids, "sample_weight": sample_weight}
        return self._request(requests.learn, request_id, **rows, replace=replace)

    def sync(
        self,
        X: Any,
        y: Any,
        *,
        ids: Any = None,
        sample_weight: Any = None,
        refit: bool = False,
        request_id: Any = None,
    ) -> Receipt:
        """Match a table, as :func:`sync` does, and commit that."""
        rows = {"X": X, "y": y, "ids": ids, "sample_weight": sample_weight}
        return self._request(syncing.sync, request_id, **rows, refit=refit)

    def contains(self, ids: Any) -> HostArray:
        """Say for each id whether some remaining row has it."""
        ids = as_ids(ids)

        def look_up(estimator: Any) -> HostArray:
            found = [forest.contains(ids) for forest in requests.our_forests(estimator)]
            return np.asarray(np.any(found, axis=0))

        return self._writer.use(look_up)

    def receipts(self) -> list[Receipt]:
        """Return the receipt of every request, oldest first."""
        return self._writer.receipts()

    def snapshot(self) -> Any:
        """Return the file's estimator with its rows, as an ordinary one to export or audit."""
        return self._writer.snapshot()[0]

    def verify(self) -> None:
        """Raise a ValueError unless all of the file is sound, and its receipts form one chain.

        An exact model is also fitted again, and must come out the same.
        """
        estimator, receipts = self._writer.snapshot()
        verify_receipts(receipts, estimator)
        for forest in requests.our_forests(estimator):
            if forest.seed_ is not None and not forest.verify():
                raise ValueError("A fit on the file's rows does not give its trees.")

    def close(self) -> None:
        """Let go of the file and the memory. A later call reads it again."""
        self._reader.close()
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or copy is another handle on the same file."""
        return type(self), (self.path, self._options)

    def __repr__(self) -> str:
        return f"DurableModel.open({str(self.path)!r})"

    def _request(self, call: Callable[..., Receipt], request_id: Any, **arguments: Any) -> Receipt:
        request_id = as_request_id(request_id)
        refuse_lazy(arguments["X"])
        arguments["ids"] = rereadable(arguments["ids"])
        request_hash = None
        if request_id is not None:
            request_hash = hash_request(call.__name__, request_id, arguments)
        request = partial(call, **arguments, request_id=request_id)
        return self._writer.request(request, request_id, request_hash)
