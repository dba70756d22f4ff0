"""Read the training rows that a caller supplies, and match them with a model."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._data.row_index import Overlap, RowIndex, is_among
from mumi_gpu._data.sources import RowSource, open_table
from mumi_gpu._data.store import RowStore, digest_source
from mumi_gpu._data.tables import as_table, is_dask
from mumi_gpu._data.vectors import Outcomes, as_labels, as_weights, class_means, relative_weights
from mumi_gpu._engines import matching
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Request
from mumi_gpu._training.target_check import find_target_mismatch
from mumi_gpu._training.verification import find_mismatch, may_misroute
from mumi_gpu.kernels import Array, Device


class Supplied(NamedTuple):
    """Rows whose values have been checked. The vectors are on the host."""

    source: RowSource
    y: Array
    weights: Array | None
    ids: Array | None  # digests
    name: str
    given_ids: Array | None = None

    def stored(self, outcomes: Outcomes, n_classes: int, exact: bool = False) -> RowStore:
        """An `exact` model keeps weights as they are, since a mean depends on all rows."""
        if exact and self.weights is not None:
            with np.errstate(over="ignore"):
                weights = self.weights.astype(np.float32)
        else:
            weights = relative_weights(self.weights, outcomes.labels)
        index = RowIndex(digest_source(self.source, outcomes), weights, self.ids)
        return RowStore(self.source, outcomes, index, n_classes)


def example_of(X: Any, name: str = "X") -> Any:
    """Return a checked table with the columns of `X`, which is all of it unless it is on Dask."""
    if is_dask(X):
        from mumi_gpu._data.dask_rows import example

        X = example(X)
    return as_table(X, name)


def read_supplied(
    device: Device,
    X: Any,
    table: Any,
    y: Any,
    double: bool,
    sample_weight: Any = None,
    ids: Any = None,
    hold: bool = True,
) -> Supplied:
    """`table` is ``example_of(X)``. Rows that are not held are a request's ``retained``."""
    name, y_name = ("X", "y") if hold else ("retained", "retained y")
    source: RowSource | None = None
    if is_dask(X):
        from mumi_gpu._data.dask_rows import DaskRows

        source = DaskRows(device, X, double, name)
    n_rows = (table if source is None else source).shape[0]
    y, weights = as_labels(y, n_rows, y_name), as_weights(sample_weight, n_rows)
    ids = None if ids is None else as_ids(ids, n_rows)
    digests = None if ids is None else digest_ids(ids)
    source = source or open_table(device, table, double, hold, name)
    return Supplied(source, y, weights, digests, name, ids)


def with_listed_rows(model: Model, supplied: Supplied, outcomes: Outcomes, asked: Request) -> Model:
    """Let a loaded model tell which of the rows that are asked for it has, from the others."""
    _refuse_empty(supplied)
    digests = digest_source(supplied.source, outcomes)
    return matching.with_listed_rows(model, digests, asked, supplied.name)


def _refuse_empty(supplied: Supplied) -> None:
    if not len(supplied.y):
        raise ValueError(f"{supplied.name} is empty; a forest needs at least one row.")


def with_remaining_rows(
    model: Model, supplied: Supplied, outcomes: Outcomes, request: Request | None
) -> Model:
    """Return the model with these rows, if they are all that remain after `request`."""
    _refuse_empty(supplied)
    labels = outcomes.labels
    params = model.tree_params
    store = supplied.stored(outcomes, len(model.classes), params.is_exact)
    if model.is_unlisted:
        model = matching.with_listed_rows(model, store.index.digests, request, supplied.name)
    if isinstance(model.row_index, RowIndex):
        _match_known(model, store, supplied, request)
    else:
        model = _match_trees(model, store, supplied, request)
    if supplied.weights is not None and not params.is_exact:
        own = np.ones(len(labels)) if store.index.weights is None else store.index.weights
        given, own = (
            class_means(part, labels, len(model.classes)) for part in (supplied.weights, own)
        )
        scales = np.divide(given, own, np.zeros(len(own)), where=own > 0)
        sampling = model.tree_params.sampling._replace(weight_scales=scales)
        params = model.tree_params._replace(sampling=sampling)
        model = model._replace(tree_params=params, n_guessed_weights=0)
    return model._replace(store=store, row_index=store.index, row_set=None)


def _match_known(
    model: Model, store: RowStore, supplied: Supplied, request: Request | None
) -> None:
    """Also give the store the weights that the model has for its rows."""
    digests = store.index.digests
    leaving = digests[:0] if request is None else request.digests
    assert isinstance(model.row_index, RowIndex)
    matching.check_rows(model.row_index, digests, leaving, supplied.name)
    if supplied.given_ids is not None:
        matching.check_ids(model, digests, supplied.given_ids)
    if model.row_set is None:
        store.index.weights = matching.weights_by_index(model, store, supplied.weights, leaving)
    else:
        store.index.weights = matching.weights_by_set(model, store, supplied.weights)


def _match_trees(
    model: Model, store: RowStore, supplied: Supplied, request: Request | None
) -> Model:
    """Check rows against a forest that never saw them, and learn from them how it drew its rows."""
    params, digests, name = model.tree_params, store.index.digests, supplied.name
    if params.sampling.lacks_weights and supplied.weights is None:
        raise CannotForgetError(
            "The forest was trained with sample_weight, and the model does not have the weights. "
            "Give it the rows with them: attach(X, y, sample_weight=...)."
        )
    n_leaving = 0 if request is None else len(request.digests)
    forgotten = np.append(
        model.row_index.digests, digests[:0] if request is None else request.digests
    )
    n_expected = params.n_rows - model.n_forgotten - n_leaving
    _check_for_forgotten(digests, forgotten, name, params.n_rows > 0 and len(digests) > n_expected)
    if params.n_rows and len(digests) != n_expected:
        raise ValueError(
            f"{name} has {len(digests):,} rows, but {n_expected:,} training rows remain."
        )
    class_rows = store.class_rows + model.masked + (0 if request is None else request.class_rows)
    sampling = params.sampling.given_rows(class_rows)
    leaving = None if request is None else request.on_device(store.device)[0]
    more = None if request is None or leaving is None else (leaving, request.host_labels)
    cause = find_mismatch(
        model.forest,
        store,
        sampling,
        model.masked,
        more,
        inexact=may_misroute(store),
    )
    more = None if request is None or leaving is None else (leaving, request.targets)
    if cause := cause or find_target_mismatch(model.forest, store, sampling, more):
        raise ValueError(f"{name} cannot be the forest's remaining training rows: {cause}.")
    return model._replace(tree_params=params._replace(sampling=sampling, n_rows=0))


def _check_for_forgotten(digests: Array, forgotten: Array, name: str, too_many: bool) -> None:
    """Refuse copies of forgotten rows, unless duplicates are common enough to explain them."""
    strays = np.flatnonzero(is_among(digests, forgotten))
    if len(strays) and (too_many or Overlap.of(forgotten, digests).beyond_duplicates()):
        raise ValueError(
            f"{name} holds {len(strays):,} rows that are forgotten, now or earlier, first at "
            f"positions {strays[:5].tolist()}. Regrowing would teach them to the model. If they "
            "are true duplicates, adopt the forest with all of its rows: from_forest(forest, X, y)."
        )
