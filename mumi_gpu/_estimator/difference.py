"""Compare the rows that a model holds with a table."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mumi_gpu._data.ids import digest_ids, digests_as_held
from mumi_gpu._data.row_index import copy_numbers, digests_of
from mumi_gpu._data.store import digest_source
from mumi_gpu._data.vectors import encode_outcomes
from mumi_gpu._engines.supplied import Supplied
from mumi_gpu._model import Model
from mumi_gpu.kernels import HostArray


class Difference(NamedTuple):
    """A row whose values, label, weight or id have changed is both gone and new."""

    gone: HostArray  # the numbers of the model's rows that the table lacks
    numbers: HostArray  # for each row of the table, its number in the model, or -1 if it is new

    @property
    def is_new(self) -> HostArray:
        return self.numbers < 0


def compare(model: Model, table: Supplied, n_holders: HostArray | None = None) -> Difference:
    """Pair rows by their values and labels, and by ids and weights where both sides have those.

    Among equal rows of the table, it takes those that the fewest other forests hold.
    """
    index = model.rows.index
    held = np.flatnonzero(index.digests)
    outcomes = encode_outcomes(table.y, model.classes, model.forest.regression, lenient=True)
    digests = digest_source(table.source, outcomes)
    own_weights = None if index.weights is None else index.weights[held]

    def pair(ours: HostArray, theirs: HostArray) -> HostArray:
        if np.array_equal(ours, theirs):
            return np.arange(len(ours))
        return _pair(_told_apart(ours, own_weights), _told_apart(theirs, n_holders, table.weights))

    if table.ids is None or index.ids is None:
        places = pair(index.digests[held], digests)
    else:
        ours = _with_ids(index.digests[held], index.ids[held])
        ids = digest_ids(table.ids)
        places = pair(ours, _with_ids(digests, ids))
        # Trying an id's other spellings is slow, so it waits until the plain one has failed.
        unpaired = np.flatnonzero(places < 0)
        as_held = digests_as_held(table.ids[unpaired], index.holds_ids)
        if (as_held != ids[unpaired]).any():
            ids[unpaired] = as_held
            places = pair(ours, _with_ids(digests, ids))

    numbers = np.where(places < 0, -1, held[places]).astype(np.int32)
    if table.weights is not None:
        numbers[_have_other_weights(model, numbers, table.weights)] = -1
    is_gone = index.digests != 0
    is_gone[numbers[numbers >= 0]] = False
    return Difference(np.flatnonzero(is_gone).astype(np.int32), numbers)


def _with_ids(digests: HostArray, ids: HostArray) -> HostArray:
    return digests_of(digests, ids.view(np.int64))


def _told_apart(keys: HostArray, *columns: HostArray | None) -> HostArray:
    """Give equal rows different keys, by their rank in these columns, of which the last leads."""
    copies = copy_numbers(keys)
    ranked_by = [column for column in columns if column is not None]
    if ranked_by and copies.any():
        order = np.lexsort(ranked_by)
        copies[order] = copy_numbers(keys[order])
    return digests_of(keys, copies)


def _pair(ours: HostArray, theirs: HostArray) -> HostArray:
    """Return the place of each of their keys among ours, or -1."""
    return np.asarray(pd.Index(ours).get_indexer(theirs))


def _have_other_weights(model: Model, numbers: HostArray, given: HostArray) -> HostArray:
    """Say which of the table's rows the model has with another weight, or an unknown one."""
    store = model.rows
    own = 1.0 if store.index.weights is None else store.index.weights[numbers]
    scales = model.tree_params.sampling.weight_scales[store.host_labels()[numbers]]
    with np.errstate(over="ignore"):
        rounded = given.astype(np.float32)
    is_same = np.isclose(own * scales, rounded, rtol=model.engine.weight_tolerance, atol=0)
    return (numbers >= 0) & ~is_same
