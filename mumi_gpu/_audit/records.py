"""What our own estimators know about their rows, which can settle an audit without statistics."""

import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mumi_gpu._audit.rows import Rows
from mumi_gpu._audit.views import forests_with_input
from mumi_gpu._data.row_index import Overlap, RowIndex
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.picking import by_value
from mumi_gpu._methods.base import Request


class Finding(NamedTuple):
    verdict: str
    reason: str


def ours_in(model: Any, rows: Rows) -> list[tuple[MUMIForest, Rows]]:
    found = forests_with_input(model, rows.X)
    return [(forest, rows._replace(X=X)) for forest, X in found if isinstance(forest, MUMIForest)]


def look_up(forest: MUMIForest, rows: Rows) -> Request:
    table = forest._table(rows.X)
    return forest._read(lambda model: by_value(model, table, rows.y, lenient=True))


def overlap_with(forest: MUMIForest, rows: Rows) -> Overlap | None:
    """Compare rows with those that the forest lists as remaining, if it lists them."""
    index = forest._model.row_index
    if not isinstance(index, RowIndex):
        return None
    return Overlap.of(look_up(forest, rows).digests, index.digests[index.digests > 0])


def held_rows(forest: MUMIForest) -> Rows:
    """Return the remaining rows as a table that the forest would take."""
    model, names = forest._model, getattr(forest, "feature_names_in_", None)
    order = model.rows.index.in_digest_order()
    with forest._lock.planning, model.forest.device.active():
        X, (labels, targets) = model.rows.source.export(order), model.rows.host_outcomes(order)
    X = X if names is None or sparse.issparse(X) else pd.DataFrame(X, columns=names)
    return Rows(X, model.classes[labels] if targets is None else targets)


def still_listed(model: Any, forgotten: Rows) -> Finding | None:
    """Find the rows among those that a forest has as remaining."""
    for forest, rows in ours_in(model, forgotten):
        index, overlap = forest._model.row_index, overlap_with(forest, rows)
        if isinstance(index, RowIndex) and index.ids is not None and rows.ids is not None:
            if n_rows := len(index.find_ids(rows.ids)[0]):
                return Finding("fail", f"the model still has {n_rows:,} rows with these ids")
            if overlap is not None and overlap.duplicated:
                continue  # any equal rows are other people's
        if overlap is not None and overlap.beyond_duplicates():
            return Finding(
                "fail", f"{overlap.n_shared:,} of these rows are still among the model's"
            )
        if overlap is not None and overlap.n_shared == overlap.n_rows:
            return Finding(
                "inconclusive",
                "the model has rows equal to these, which may be other people's. Give the model "
                "and the audit ids=, to tell them apart",
            )
    return None


def by_refit(model: Any, retained: Rows | None, forgotten: Rows) -> Finding | None:
    """Settle the audit of an exact forest that does not list the rows."""
    found = forests_with_input(model, (retained or forgotten).X)
    if not all(
        isinstance(each, MUMIForest) and each._model.tree_params.is_exact for each, _ in found
    ):
        return None
    for forest, X in found:
        if not forest.holds_rows_:
            if retained is None or len(found) > 1:
                return Finding(
                    "inconclusive",
                    "a refit would settle it: attach the remaining rows, or pass retained=",
                )
            forest = copy.deepcopy(forest).attach(X, retained.y)
        if not forest.verify():
            return Finding("fail", "a refit on the remaining rows gives other trees")
    return Finding("pass", "a refit without these rows gives the same trees")


def has_masked(model: Any, forgotten: Rows) -> bool:
    """Say whether a forest has removed too few rows for none of these to be merely masked."""
    states = [forest._model for forest, _ in ours_in(model, forgotten)]
    return any(np.any(state.masked) and state.n_removed < len(forgotten.y) for state in states)
