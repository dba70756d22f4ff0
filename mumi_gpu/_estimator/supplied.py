"""Read the training rows that a caller supplies, and match them with a model."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._data.row_index import Overlap, RowIndex, is_among
from mumi_gpu._data.sources import RowSource, open_table
from mumi_gpu._data.store import RowStore, digest_source
from mumi_gpu._data.tables import as_table, is_dask
from mumi_gpu._data.vectors import Outcomes, as_labels, as_weights, class_means, relative_weights
from mumi_gpu._methods.base import CannotForgetError, Request
from mumi_gpu._model import Model
from mumi_gpu._training.target_check import find_target_mismatch
from mumi_gpu._training.verification import find_mismatch, may_misroute
from mumi_gpu.kernels import Array, Device

_OTHER_WEIGHTS = (
    "sample_weight is not what the forest was trained with, or not in the order of the rows. The "
    "model knows its rows' weights, so you can leave it out."
)


class Supplied(NamedTuple):
    """Rows whose values have been checked. The vectors are on the host."""

    source: RowSource
    y: Array
    weights: Array | None
    ids: Array | None  # digests
    name: str

    def stored(self, outcomes: Outcomes, n_classes: int, exact: bool = False) -> RowStore:
        """An `exact` model keeps weights as they are, since a mean depends on all rows."""
        if exact and self.weights is not None:
            with np.errstate(over="ignore"):
                weights = np.abs(self.weights).astype(np.float32)  # one zero, not two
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
    ids = None if ids is None else digest_ids(as_ids(ids, n_rows))
    return Supplied(source or open_table(device, table, double, hold, name), y, weights, ids, name)


def with_remaining_rows(
    model: Model, supplied: Supplied, outcomes: Outcomes, request: Request | None
) -> Model:
    """Return the model with these rows, if they are all that remain after `request`."""
    if not len(labels := outcomes.labels):
        raise ValueError(f"{supplied.name} is empty; a forest needs at least one row.")
    params = model.tree_params
    store = supplied.stored(outcomes, len(model.classes), params.is_exact)
    if isinstance(model.row_index, RowIndex):
        _match_digests(model.row_index, store, supplied, request, params.is_exact)
    else:
        model = _match_trees(model, store, supplied, request)
    if supplied.weights is not None and not params.is_exact:
        own = np.ones(len(labels)) if store.index.weights is None else store.index.weights
        given, own = (
            class_means(part, labels, len(model.classes)) for part in (supplied.weights, own)
        )
        scales = np.divide(given, own, np.zeros(len(own)), where=own > 0)
        sampling = model.tree_params.sampling._replace(weight_scales=scales)
        model = model._replace(tree_params=model.tree_params._replace(sampling=sampling))
    return model._replace(store=store, row_index=store.index)


def _match_digests(
    known: RowIndex, store: RowStore, supplied: Supplied, request: Request | None, exact: bool
) -> None:
    """Also give the store the weights that the model has for its rows."""
    digests, name = store.index.digests, supplied.name
    leaving = digests[:0] if request is None else request.digests
    n_expected = known.n_remaining - len(leaving)
    both = np.concatenate([leaving, digests])
    if len(digests) != n_expected or both.sum() != known.digests.sum():
        strays = np.flatnonzero(known.find(both)[len(leaving) :] < 0)
        if len(strays):
            raise ValueError(
                f"{name} holds {len(strays):,} rows that are forgotten, now or earlier, or were "
                "never trained on with these values and this label, first at positions "
                f"{strays[:5].tolist()}. Regrowing would teach them to the model. If a step such "
                "as PCA rounds them differently than it did, save the model with its rows instead."
            )
        raise ValueError(
            f"{name} has {len(digests):,} of the {n_expected:,} remaining training rows. It needs "
            "them all, or the regrown subtrees would forget the others too."
        )
    weights = None if known.weights is None else known.weights[known.find(both)[len(leaving) :]]
    if supplied.weights is not None:
        weights = (_check_same_weights if exact else _check_weights)(store, weights)
    elif (
        exact
        and weights is not None
        and supplied.ids is not None
        and _copies_differ(digests, weights)
    ):
        raise ValueError(
            "Some equal rows have different weights, and the model cannot tell which id has which. "
            "Pass sample_weight too."
        )
    store.index.weights = weights


def _copies_differ(digests: Array, weights: Array) -> bool:
    order = digests.argsort()
    return bool(((np.diff(digests[order]) == 0) & (np.diff(weights[order]) != 0)).any())


def _check_same_weights(store: RowStore, known: Array | None) -> Array | None:
    digests, ones = store.index.digests, np.ones(len(store.labels), np.float32)
    both = (ones if part is None else part for part in (store.index.weights, known))
    given, expected = (part[np.lexsort([part, digests])] for part in both)
    if not np.array_equal(given, expected):
        raise ValueError(_OTHER_WEIGHTS)
    return store.index.weights


def _check_weights(store: RowStore, known: Array | None) -> Array | None:
    """Return the supplied weights on the scale of the known ones, with which they must agree."""
    labels, ones = store.host_labels(), np.ones(len(store.labels), np.float32)
    given, expected = (ones if part is None else part for part in (store.index.weights, known))
    given = given * class_means(expected, labels)[labels]
    # The model cannot tell which of some equal rows had which weight.
    groups = np.unique(store.index.digests, return_inverse=True)[1]
    if not np.allclose(
        np.bincount(groups, given), np.bincount(groups, expected), rtol=1e-3, atol=0
    ):
        raise ValueError(_OTHER_WEIGHTS)
    return None if known is None else given.astype(np.float32)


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
