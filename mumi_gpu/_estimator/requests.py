"""Read a user's rows into a request, and decide which of them can be forgotten."""

from typing import Any

import numpy as np
import pandas as pd

from mumi_gpu._data.tables import Rows, encode_rows, is_dask, is_on_gpu
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods.images import checksum
from mumi_gpu._model import Edit, Model, Request
from mumi_gpu.kernels.cpu.common import Array


def as_batch(X: Any, y: Any, columns: Array | None, n_features: int) -> tuple[Any, Any]:
    """Turn one row with its label, an empty list, or a Dask collection into a table in memory."""
    if type(X) is np.ndarray and X.ndim == 2 and type(y) is np.ndarray and y.ndim:
        return X, y
    X, y = (part.compute() if is_dask(part) else part for part in (X, y))
    if isinstance(X, pd.Series):
        X = pd.DataFrame([X.tolist()], columns=X.index)
    elif isinstance(X, list | tuple):
        X = np.array(X)
    if getattr(X, "shape", None) == (0,):
        X = pd.DataFrame(np.zeros((0, n_features)), columns=columns)
    elif getattr(X, "ndim", 2) == 1:
        X = X.reshape(1, -1)
    if np.isscalar(y) or getattr(y, "ndim", 1) == 0:
        y = y.reshape(1) if is_on_gpu(y) else np.reshape(y, 1)
    return X, y


def read_request(model: Model, table: Any, labels: Array) -> Request:
    device = model.forest.device
    rows = encode_rows(device, table, labels, slice(0, len(labels)), model.forest.double)
    digests = device.to_host(device.digest_rows(rows.single_keys, rows.labels))
    return _request(model, rows, digests)


def _request(model: Model, rows: Rows, digests: Array) -> Request:
    class_rows = np.bincount(
        model.forest.device.to_host(rows.labels), minlength=model.forest.n_classes
    )
    return Request(rows, digests, model.row_index.weights_of(digests), class_rows)


def select(model: Model, request: Request, positions: Array) -> Request:
    rows = request.rows.take(model.forest.device.to_device(positions))
    return _request(model, rows, request.digests[positions])


def admit(model: Model, request: Request, errors: str, positions: Array | None = None) -> Request:
    """Keep the rows that the model can forget. `positions` are theirs in the caller's table."""
    allowed = model.row_index.can_forget(request.digests)
    if allowed.all():
        return request
    if errors == "ignore":
        return select(model, request, np.flatnonzero(allowed))
    refused = np.flatnonzero(~allowed) if positions is None else positions[~allowed]
    where = f"position {refused[0]}" if len(refused) == 1 else f"positions {refused[:5].tolist()}"
    more = f" and {len(refused) - 5} more" if len(refused) > 5 else ""
    if model.row_index.knows_rows:
        cause = (
            "was already forgotten, is requested twice, or was never trained on with these values "
            "and this label"
        )
    else:
        cause = (
            "was already forgotten or is requested twice (only a model adopted with "
            "from_forest(forest, X, y) can tell true duplicates apart)"
        )
    raise ValueError(
        f"The row at {where}{more} {cause}. Nothing was changed; errors='ignore' skips such rows."
    )


def split_for_compaction(model: Model, request: Request) -> Request:
    """Check that the request has every row behind the image trees, and return its other rows."""
    # A row with a twin left in the training set may be either; the caller's order decides.
    order = np.argsort(model.row_index.can_forget(request.digests), kind="stable")
    earlier, new = order[: model.n_imaged], np.sort(order[model.n_imaged :])
    if len(earlier) < model.n_imaged or checksum(request.digests[earlier]) != model.image_check:
        raise ValueError(
            f"compact needs all {model.n_imaged:,} rows that method='global' has forgotten, "
            "followed by any new ones. A row left out would be remembered again."
        )
    if (
        not model.row_index.knows_rows
        and model.row_index.can_forget(request.digests[earlier]).any()
    ):
        raise ValueError("compact was given rows that this model has not forgotten.")
    return admit(model, select(model, request, new), "raise", new)


def carry_out(edit: Edit, request: Request, journal: Journal) -> Model:
    """Apply an edit, and strike the request's rows off."""
    model = edit.apply(journal)
    model.row_index.forget(request.digests, journal)
    model.forest.drop_numbers()
    return model._replace(forgotten=model.forgotten + request.class_rows)
