"""Read the training rows that a caller supplies."""

from typing import Any, NamedTuple

from sklearn.utils import _safe_indexing

from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.sources import RowSource, open_table
from mumi_gpu._data.store import RowStore, digest_source
from mumi_gpu._data.tables import as_table, is_dask
from mumi_gpu._data.vectors import Outcomes, as_labels, as_weights
from mumi_gpu._model.engine import Engine
from mumi_gpu.kernels import Device, HostArray


class UserRows(NamedTuple):
    """A call's arguments, as they were passed."""

    X: Any
    y: Any
    sample_weight: Any = None
    ids: Any = None

    def take(self, chosen: Any) -> "UserRows":
        return UserRows(*(None if part is None else _safe_indexing(part, chosen) for part in self))


class Supplied(NamedTuple):
    """Rows whose values have been checked. The vectors are on the host."""

    source: RowSource
    y: HostArray
    weights: HostArray | None
    ids: HostArray | None
    name: str  # what errors call them

    def stored(self, outcomes: Outcomes, n_classes: int, engine: Engine) -> RowStore:
        index = RowIndex(
            digests=digest_source(self.source, outcomes),
            weights=engine.own_weights(self.weights, outcomes.labels),
            ids=None if self.ids is None else digest_ids(self.ids),
        )
        return RowStore(self.source, outcomes, index, n_classes)


def example_of(X: Any, name: str = "X") -> Any:
    """Return a checked table with the columns of `X`, which is all of it unless it is on Dask."""
    if is_dask(X):
        from mumi_gpu._data.dask_rows import example

        X = example(X)
    return as_table(X, name)


def read_supplied(
    device: Device, rows: UserRows, table: Any, double: bool, hold: bool = True
) -> Supplied:
    """`table` is ``example_of(rows.X)``. Rows that are not held are a request's ``retained``."""
    name = "X" if hold else "retained"
    source: RowSource | None = None
    if is_dask(rows.X):
        from mumi_gpu._data.dask_rows import DaskRows

        source = DaskRows(device, rows.X, double, name)
    n_rows = (table if source is None else source).shape[0]
    y = as_labels(rows.y, n_rows, "y" if hold else "retained y")
    weights = as_weights(rows.sample_weight, n_rows)
    ids = None if rows.ids is None else as_ids(rows.ids, n_rows)
    source = source or open_table(device, table, double, hold, name)
    return Supplied(source, y, weights, ids, name)
