"""Read what our own estimators know about their rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mumi_gpu._audit.rows import Rows
from mumi_gpu._data.row_index import Overlap, RowIndex
from mumi_gpu._engines import matching
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.picking import by_value
from mumi_gpu._estimator.whole.wrappers import arrivals, forests_in
from mumi_gpu._model.request import Request
from mumi_gpu.kernels import HostArray


def ours_in(model: Any, rows: Rows) -> list[tuple[MUMIForest, Rows]]:
    found = arrivals(model, rows.X, rows.y)
    return [
        (forest, rows._replace(X=X, y=y))
        for forest, X, y in found
        if isinstance(forest, MUMIForest)
    ]


def is_exact(model: Any) -> bool:
    return all(
        isinstance(forest, MUMIForest) and forest._model.engine.guarantee == "exact"
        for forest in forests_in(model)
    )


def has_steps(model: Any, rows: Rows) -> bool:
    """Say whether the model changes rows on their way to a forest."""
    return any(X is not rows.X or y is not rows.y for _, X, y in arrivals(model, rows.X, rows.y))


def look_up(forest: MUMIForest, rows: Rows) -> Request:
    table = forest._table(rows.X)
    return forest._read(lambda model: by_value(model, table, rows.y, lenient=True))


def overlap_with(forest: MUMIForest, rows: Rows) -> Overlap | None:
    """Compare rows with those that the forest lists as remaining, if it lists them."""
    index = forest._model.row_index
    if not isinstance(index, RowIndex):
        return None
    return Overlap.of(look_up(forest, rows).digests, index.digests[index.digests > 0])


def compare_listed(forest: MUMIForest, rows: Rows) -> tuple[HostArray, int]:
    """Return the digests that the forest lists beyond these rows, and how many rows it lacks."""
    digests = forest._model.row_index.digests.copy()
    numbers = look_up(forest, rows).numbers
    digests[numbers[numbers >= 0]] = 0
    return digests[digests > 0], int((numbers < 0).sum())


def lists_rows(forest: MUMIForest) -> bool:
    return isinstance(forest._model.row_index, RowIndex)


def unlisted_in(model: Any, rows: Rows) -> list[tuple[MUMIForest, Rows]]:
    """Return the forests that were loaded without rows, and have only a hash of them all."""
    return [(forest, own) for forest, own in ours_in(model, rows) if forest._model.is_unlisted]


def index_of_set(forest: MUMIForest, retained: Rows, others: Rows) -> RowIndex | None:
    """Return the index of a loaded forest's rows, if they are `retained` and some `others`."""
    digests = look_up(forest, retained).digests
    asked = look_up(forest, others)
    try:
        index = matching.with_listed_rows(forest._model, digests, asked, "retained").row_index
    except matching.OtherRowsError:
        return None
    assert isinstance(index, RowIndex)
    # `retained` may have rows that the forest has masked since.
    return index if (index.find(digests) >= 0).all() else None


def lacks_weights(forest: Any) -> bool:
    row_set = forest._model.row_set if isinstance(forest, MUMIForest) else None
    return row_set is not None and row_set.has_weights


def held_rows(forest: MUMIForest) -> Rows:
    """Return the remaining rows as a table that the forest would take."""
    model = forest._model
    names = getattr(forest, "feature_names_in_", None)
    order = model.rows.index.in_digest_order()
    with forest._lock.planning, model.forest.device.active():
        X = model.rows.source.export(order)
        labels, targets = model.rows.host_outcomes(order)
    X = X if names is None or sparse.issparse(X) else pd.DataFrame(X, columns=names)
    return Rows(X, model.classes[labels] if targets is None else targets)


def forgot_too_few(model: Any, forgotten: Rows) -> bool:
    """Say whether a model of ours has no record of forgetting so many rows.

    A calibrated classifier's forests share the rows out, so their counts are added up.
    """
    counts = [each.n_forgotten_ for each in forests_in(model) if isinstance(each, MUMIForest)]
    return bool(counts) and sum(counts) < len(forgotten.y)


def has_whole_record(model: Any) -> bool:
    """Say whether its count of forgotten rows is whole. An exact model's file does not keep it."""
    forests = [each for each in forests_in(model) if isinstance(each, MUMIForest)]
    return all(forest._model.knows_earlier_removals for forest in forests)


def has_masked(model: Any, forgotten: Rows) -> bool:
    """Say whether a forest has removed too few rows for none of these to be merely masked."""
    states = [forest._model for forest, _ in ours_in(model, forgotten)]
    return any(np.any(state.masked) and state.n_removed < len(forgotten.y) for state in states)
