"""Give a model the rows that a caller supplies, if they are all of its remaining rows."""

import numpy as np

from mumi_gpu._data.row_index import Overlap, RowIndex
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._engines import matching
from mumi_gpu._engines.supplied import Supplied
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError
from mumi_gpu._training.params import TreeParams
from mumi_gpu._training.target_check import find_target_mismatch
from mumi_gpu._training.verification import find_mismatch, may_misroute
from mumi_gpu.kernels import HostArray


def attached(model: Model, supplied: Supplied, outcomes: Outcomes) -> Model:
    model = matched(model, supplied, outcomes)
    return model.engine.attached(model, supplied.weights)


def attached_despite_rounding(model: Model, supplied: Supplied, outcomes: Outcomes) -> Model:
    """Check a loaded model's rows by their ids, their labels and the trees, and not by its hash."""
    assert model.row_set is not None
    store = supplied.stored(outcomes, len(model.classes), model.engine)
    matching.check_people(model, store, supplied.ids, supplied.name)
    sampling = model.tree_params.sampling._replace(lacks_weights=model.row_set.has_weights)
    model = model.with_sampling(sampling)._replace(row_set=None, has_unsure_rows=True)
    return attached(model, supplied, outcomes)


def matched(model: Model, supplied: Supplied, outcomes: Outcomes) -> Model:
    """Check the rows, and return a model that holds them but is not yet ready for requests."""
    refuse_empty(supplied)
    store = supplied.stored(outcomes, len(model.classes), model.engine)
    if model.is_unlisted:
        model = matching.with_listed_rows(model, store.index.digests, None, supplied.name)
    if isinstance(model.row_index, RowIndex):
        _match_index(model, model.row_index, store, supplied)
    else:
        model = _match_trees(model, store, supplied)
    model = model.without_rows()._replace(row_set=None, has_lost_ids=False)
    return model._replace(store=store, row_index=store.index)


def refuse_empty(supplied: Supplied) -> None:
    if not len(supplied.y):
        raise ValueError(f"{supplied.name} is empty; a forest needs at least one row.")


def _match_index(model: Model, index: RowIndex, store: RowStore, supplied: Supplied) -> None:
    """Also give the store the weights that the model has for its rows."""
    digests = store.index.digests
    matching.check_rows(index, digests, supplied.name)
    if supplied.ids is not None:
        matching.check_ids(model, digests, supplied.ids)
    if model.row_set is not None and model.row_set.has_weights:
        store.index.weights = matching.weights_by_set(model, store, supplied.weights)
    else:
        known = None if index.weights is None else index.weights[index.find(digests)]
        store.index.weights = model.engine.checked_weights(model, store, supplied.weights, known)


def _match_trees(model: Model, store: RowStore, supplied: Supplied) -> Model:
    """Check rows against a forest that never saw them, and learn from them how it drew its rows."""
    params = model.tree_params
    if params.sampling.lacks_weights and supplied.weights is None:
        raise CannotForgetError(
            "The forest was trained with sample_weight, and the model does not have the weights. "
            "Give it the rows with them: attach(X, y, sample_weight=...)."
        )
    digests = store.index.digests
    check_size(params, digests, model.row_index.digests, model.n_forgotten, supplied.name)
    forest = model.forest
    sampling = params.sampling.given_rows(store.class_rows + model.masked)
    cause = find_mismatch(forest, store, sampling, model.masked, inexact=may_misroute(store))
    if cause := cause or find_target_mismatch(forest, store, sampling):
        raise matching.OtherRowsError(
            f"{supplied.name} cannot be the forest's remaining training rows: {cause}."
        )
    return model._replace(tree_params=params._replace(sampling=sampling, n_rows=0))


def check_size(
    params: TreeParams, digests: HostArray, forgotten: HostArray, n_forgotten: int, name: str
) -> None:
    """Check what can be without the trees. `forgotten` are the digests that the model has kept."""
    n_expected = params.n_rows - n_forgotten
    too_many = params.n_rows > 0 and len(digests) > n_expected
    _refuse_forgotten(digests, forgotten, name, too_many)
    if params.n_rows and len(digests) != n_expected:
        raise matching.OtherRowsError(
            f"{name} has {len(digests):,} rows, but {n_expected:,} training rows remain."
        )


def _refuse_forgotten(digests: HostArray, forgotten: HostArray, name: str, too_many: bool) -> None:
    """Refuse copies of forgotten rows, unless duplicates are common enough to explain them."""
    strays = np.flatnonzero(np.isin(digests, forgotten))
    if len(strays) and (too_many or Overlap.of(forgotten, digests).beyond_duplicates()):
        raise matching.OtherRowsError(
            f"{name} holds {len(strays):,} rows that are forgotten, now or earlier, first at "
            f"positions {strays[:5].tolist()}. Regrowing would teach them to the model. If they "
            "are true duplicates, adopt the forest with all of its rows: from_forest(forest, X, y)."
        )
