"""Check supplied rows, weights and ids against those that a model has seen."""

import numpy as np

from mumi_gpu._data.ids import digests_as_held, digests_by_spelling
from mumi_gpu._data.row_index import Overlap, RowIndex, digests_of
from mumi_gpu._data.row_set import hash_pairs
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.weight_check import WeightCheck
from mumi_gpu._forest.forest import Forest
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Request
from mumi_gpu.kernels import HostArray

_OTHER_WEIGHTS = (
    "sample_weight is not what the forest was trained with, or not in the order of the rows."
)
KNOWS_WEIGHTS = f"{_OTHER_WEIGHTS} The model knows its rows' weights, so you can leave it out."
_CHANGE_IDS = "To give the rows other ids on purpose, attach them once without ids, and then with."
_UNCHECKED_IDS = (
    "The model has forgotten rows while it did not have their ids, so it cannot check that these "
    "ids are paired with the rows as before. If you are sure of them, attach the rows once without "
    "ids, and then with."
)
_ROUNDED = (
    "A step such as PCA may round them differently than it did. mumi_gpu.adopt on the whole "
    "pipeline allows for that, unless the forest is exact."
)


class OtherRowsError(ValueError):
    """Supplied rows are not those that remain in the model. Its one argument is the cause."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} If the table has changed, make the model match it with sync(X, y), or "
            "with mumi_gpu.adopt(..., sync=True)."
        )


def with_listed_rows(model: Model, digests: HostArray, asked: Request | None, name: str) -> Model:
    """Give a loaded model an index of its rows, which must be these and those that are `asked`.

    It could not refuse to mask a row that it never had, so the rows masked since it was loaded
    need not all be in its set. Nor need all that are asked for.
    """
    assert model.row_set is not None
    masked = model.row_index.digests
    leaving = digests[:0] if asked is None else asked.digests[asked.numbers >= 0]
    whole = model.row_set.completed(digests, np.append(masked, leaving))
    if whole is None and asked is not None and len(leaving) < len(asked.digests):
        # A row that is asked for twice may be a true duplicate.
        whole = model.row_set.completed(digests, np.append(masked, asked.digests))
    if whole is None:
        raise OtherRowsError(_why_not_the_set(model, digests, np.append(masked, leaving), name))
    index = RowIndex(whole)
    numbers = index.find(masked)
    return model._replace(row_index=index.without(numbers[numbers >= 0]))


def _why_not_the_set(model: Model, digests: HostArray, forgotten: HostArray, name: str) -> str:
    assert model.row_set is not None
    n_expected = model.row_set.n_rows - len(forgotten)
    n_strangers = len(digests) - n_expected
    if len(digests) < n_expected:
        return _too_few(name, len(digests), n_expected)
    strays = np.flatnonzero(np.isin(digests, forgotten))
    if len(strays) and Overlap.of(forgotten, digests).beyond_duplicates():
        return (
            f"{name} holds {len(strays):,} rows that are forgotten, now or earlier, first at "
            f"positions {strays[:5].tolist()}. Regrowing would teach them to the model."
        )
    if 0 < n_strangers < len(forgotten) and not model.row_set.can_try(len(forgotten), n_strangers):
        return (
            f"If {name} is right, then {n_strangers:,} of the {len(forgotten):,} rows that were "
            "asked for since the model was loaded were not among its rows. It has only a hash of "
            "them all, and there are too many ways to try. Load the model again, attach the rows "
            "that it had then, and repeat the requests."
        )
    if len(digests) > n_expected:
        cause = (
            f"{name} has {len(digests):,} rows, but {max(n_expected, 0):,} training rows remain. "
            "The others are forgotten or were never trained on, and regrowing would teach them to "
            "the model."
        )
    else:
        cause = (
            f"{name} has as many rows as remain, but other rows: some are forgotten, or were never "
            f"trained on with these values and this label. {_ROUNDED}"
        )
    if len(forgotten):
        cause += (
            " Or rows that were asked for since the model was loaded were not among its rows, "
            "which it cannot tell without them. Then attach the rows to the model as it was "
            "loaded, and repeat the requests."
        )
    return cause


def _too_few(name: str, n_rows: int, n_expected: int) -> str:
    return (
        f"{name} has {n_rows:,} of the {n_expected:,} remaining training rows. It needs them all, "
        "or the regrown subtrees would forget the others too."
    )


def check_rows(known: RowIndex, digests: HostArray, name: str) -> None:
    if len(digests) == known.n_remaining and digests.sum() == known.digests.sum():
        return
    strays = np.flatnonzero(known.find(digests) < 0)
    if len(strays):
        raise OtherRowsError(
            f"{name} holds {len(strays):,} rows that are forgotten, now or earlier, or were "
            "never trained on with these values and this label, first at positions "
            f"{strays[:5].tolist()}. Regrowing would teach them to the model. {_ROUNDED}"
        )
    raise OtherRowsError(_too_few(name, len(digests), known.n_remaining))


def check_ids(model: Model, digests: HostArray, ids: HostArray) -> None:
    """Refuse ids that would make a request take another person's rows than before."""
    known = model.row_index
    row_set = model.row_set
    if isinstance(known, RowIndex) and known.ids is not None:
        rows = np.flatnonzero(known.digests)
        expected = hash_pairs(known.digests[rows], known.ids[rows])
        spellings = iter([digests_as_held(ids, known.holds_ids)])
    elif model.has_lost_ids:
        raise ValueError(_UNCHECKED_IDS)
    elif row_set is not None and row_set.ids_hash is not None:
        if len(digests) < row_set.n_rows:
            raise ValueError(_UNCHECKED_IDS)
        expected = row_set.ids_hash
        spellings = digests_by_spelling(ids)
    else:
        return
    if not any(hash_pairs(digests, spelled) == expected for spelled in spellings):
        raise ValueError(
            "ids are not paired with the rows as they were before, so a request would forget "
            "another person. Give each row the id that it had; row numbers shift when a row is "
            f"deleted. {_CHANGE_IDS}"
        )


def rough_marks(forest: Forest, store: RowStore) -> HostArray | None:
    """Return a hash of each row's label and its leaf in the first tree, unless that is one leaf.

    Ids and labels alone would be so few unknowns that their hash could be searched for who has a
    rare label. With the leaves, that takes the values of all the other rows.
    """
    with forest.device.active():
        _, slots = forest.read(0)
        leaves = forest.device.to_host(store.find_leaves(forest.some_trees(slice(0, 1))))[0]
    if len(slots) == 1:
        return None
    numbers = np.zeros(slots.max() + 1, np.uint64)  # in level order, as after a load
    numbers[slots] = np.arange(len(slots))
    return digests_of(numbers[leaves], store.host_outcomes().codes)


def check_people(model: Model, store: RowStore, ids: HostArray | None, name: str) -> None:
    """Check what a loaded model can of rows whose values may be rounded in another way."""
    row_set = model.row_set
    assert row_set is not None
    class_rows = model.tree_params.sampling.class_rows - model.masked
    is_same = np.allclose(store.class_rows, class_rows, rtol=0, atol=0.5)
    if ids is not None and (row_set.ids_hash or model.has_lost_ids):
        marks = rough_marks(model.forest, store)
        is_same = is_same and any(
            marks is not None and hash_pairs(spelled, marks) == row_set.people_hash
            for spelled in digests_by_spelling(ids)
        )
    if not is_same:
        raise OtherRowsError(
            f"{name} does not have the remaining rows, each with its label and id."
        )


def weights_by_set(model: Model, store: RowStore, given: HostArray | None) -> HostArray | None:
    """Return the weights that a loaded model is to hold, if `given` are those that it had."""
    row_set = model.row_set
    digests = store.index.digests
    assert row_set is not None
    if given is None:
        raise CannotForgetError(
            "The forest was trained with sample_weight, which a file or pickle without rows does "
            "not keep. Give it the rows with their weights: attach(X, y, sample_weight=...)."
        )
    n_masked = row_set.n_rows - len(digests)
    if row_set.weight_check is not None:
        held = restored_weights(row_set.weight_check, model, store, given, n_masked)
    else:
        with np.errstate(over="ignore"):
            held = given.astype(np.float32)
        # Without the weights of masked rows, the hash cannot be made again.
        if not n_masked and hash_pairs(digests, held) != row_set.weights_hash:
            held = None
    if held is None or not np.isfinite(held).all():
        raise ValueError(_OTHER_WEIGHTS)
    return held


def restored_weights(
    check: WeightCheck, model: Model, store: RowStore, given: HostArray, n_masked: int
) -> HostArray | None:
    scales = model.tree_params.sampling.weight_scales
    n_unknown = n_masked + model.n_guessed_weights
    return check.restored(store.index.digests, given, store.host_labels(), scales, n_unknown)
