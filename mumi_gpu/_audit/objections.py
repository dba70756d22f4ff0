"""Look for the forgotten rows among those of the model and of its references.

References that have the rows behave like a model that kept them, and a refit on such rows gives
its trees. So neither is evidence until the rows are known to be absent.
"""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu._audit import records
from mumi_gpu._audit.copies import Copies
from mumi_gpu._audit.finding import Finding
from mumi_gpu._audit.nearness import comparable_features
from mumi_gpu._audit.rows import Rows
from mumi_gpu._data.ids import digests_as_held
from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._engines.supplied import UserRows
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.whole.adoption import adopted_if_certain
from mumi_gpu._estimator.whole.wrappers import forests_in
from mumi_gpu.kernels import HostArray

_USE_IDS = "Give the model and the audit ids=, to tell them apart"
_NO_RECORD = Finding(
    "inconclusive",
    "the forest has no record of forgetting so many rows, and the steps before it may give them "
    "other values than in training. Pass retained=(X, y), or ids=",
)
_OTHER_SET = Finding(
    "inconclusive",
    "the model was loaded without rows, and retained does not match its hash of them, so it may "
    "still have these. Pass all the remaining rows and no others, with the values of training, or "
    "audit the model while it holds its rows",
)


class _Record(NamedTuple):
    """What a model's count of forgotten rows, and its ids, say of the audited rows."""

    is_too_short: bool
    disproves: bool  # it is too short, and no file has lost a part of it
    went_by_id: bool


def find_objection(
    model: Any, forgotten: Rows, retained: Rows | None, weights: HostArray | None
) -> Finding | None:
    """Return the gravest reason why the model cannot pass, if its rows or `retained` give one."""
    ours = [pair for pair in records.ours_in(model, forgotten) if records.lists_rows(pair[0])]
    forgot_too_few = records.forgot_too_few(model, forgotten)
    have_ids = bool(ours) and all(_have_ids(forest, rows) for forest, rows in ours)
    # Ids that name nobody would look like a removal, unless something else speaks for one.
    is_disproved = forgot_too_few and records.has_whole_record(model)
    went_by_id = have_ids and not is_disproved and (retained is not None or not forgot_too_few)
    should_remain = {} if retained is None else dict(records.ours_in(model, retained))
    found = []
    for forest, rows in ours:
        remaining = should_remain.get(forest)
        found.append(_among_listed(forest, rows, remaining))
        if forest.holds_rows_:  # any other can pass only with `retained`, which is searched instead
            record = _Record(forgot_too_few, is_disproved, went_by_id)
            found.append(_among_copies(forest, rows, remaining, record))
    if retained is not None:
        found.append(_among_retained(forgotten, retained, went_by_id))
        found.append(_in_sets(model, forgotten, retained, weights))
    elif ours and forgot_too_few and not have_ids and records.has_steps(model, forgotten):
        # A step can change a row beyond recognition, as TargetEncoder does.
        found.append(_NO_RECORD)
    return max(filter(None, found), key=lambda finding: finding.fails, default=None)


def _have_ids(forest: MUMIForest, forgotten: Rows) -> bool:
    return forest._model.row_index.ids is not None and forgotten.ids is not None


def _among_listed(forest: MUMIForest, forgotten: Rows, retained: Rows | None) -> Finding | None:
    """Look the rows up by their ids and digests. They are as they arrive at the forest."""
    index = forest._model.row_index
    overlap = records.overlap_with(forest, forgotten)
    assert isinstance(index, RowIndex) and overlap is not None
    if index.ids is not None and forgotten.ids is not None:
        ids = digests_as_held(forgotten.ids, index.holds_ids)
        if n_rows := len(index.find_ids(ids)[0]):
            return Finding("fail", f"the model still has {n_rows:,} rows with these ids")
    elif overlap.beyond_duplicates():
        return _still_among(overlap.n_shared)
    if retained is None:
        return None
    others, n_lacking = records.compare_listed(forest, retained)
    n_kept = int(np.isin(others, records.look_up(forest, forgotten).digests).sum())
    if n_kept and not n_lacking:
        return _still_among(n_kept)
    if len(others) > n_lacking:
        return Finding(
            "inconclusive",
            f"the model has {len(others) - n_lacking:,} more rows than retained, and they may be "
            "among these. Pass all the remaining rows",
        )
    return None


def _in_sets(
    model: Any, forgotten: Rows, retained: Rows, weights: HostArray | None
) -> Finding | None:
    """A model that was loaded without rows is known to lack these only if `retained` is its set."""
    loaded = records.unlisted_in(model, retained)
    if not loaded:
        return None
    if len(forests_in(model)) > 1:
        rows = UserRows(retained.X, retained.y, weights)
        return _OTHER_SET if adopted_if_certain(model, rows, None, {}) is None else None
    forest, remaining = loaded[0]
    index = records.index_of_set(forest, remaining, records.ours_in(model, forgotten)[0][1])
    if index is None:
        return _OTHER_SET
    n_kept = index.n_remaining - len(remaining.y)
    return _still_among(n_kept) if n_kept else None


def _among_copies(
    forest: MUMIForest, forgotten: Rows, retained: Rows | None, record: _Record
) -> Finding | None:
    """Look for copies among the rows that a forest holds."""
    held = records.held_rows(forest)
    copies = Copies.of(forgotten, held)
    if copies.are_certain and record.disproves:
        return Finding("fail", "the model still has these rows, or near copies of them")
    if copies.are_suspect:
        return _near_copies_in("the model")
    if copies.are_all_equal and record.is_too_short and not record.went_by_id:
        return Finding(
            "inconclusive",
            "the model has rows equal to all of these, and no record of forgetting so many. A "
            "loaded exact model has no record, and needs both ids= and retained=",
        )
    if copies.n_equal and not _tells_copies_apart(forest, forgotten, retained):
        return Finding(
            "inconclusive",
            f"the model has rows equal to {copies.n_equal:,} of these, which may be other "
            f"people's. {_USE_IDS}, or pass retained=(X, y)",
        )
    return None if record.went_by_id else _altered_copies(forgotten, held, "the model")


def _tells_copies_apart(forest: MUMIForest, forgotten: Rows, retained: Rows | None) -> bool:
    """Say whether anything shows that the forest's equal rows are those that should remain."""
    if _have_ids(forest, forgotten):
        return True
    return retained is not None and not len(records.compare_listed(forest, retained)[0])


def _among_retained(forgotten: Rows, retained: Rows, went_by_id: bool) -> Finding | None:
    copies = Copies.of(forgotten, retained)
    if copies.are_suspect:
        return _near_copies_in("retained")
    if copies.are_all_equal and not went_by_id:
        return Finding(
            "inconclusive",
            f"retained has rows equal to all of these, which may be other people's. {_USE_IDS}",
        )
    return None if went_by_id else _altered_copies(forgotten, retained, "retained")


def _altered_copies(forgotten: Rows, table: Rows, holder: str) -> Finding | None:
    if not Copies.of(*comparable_features(forgotten, table)).are_suspect:
        return None
    return Finding(
        "inconclusive",
        f"{holder} has near copies of these rows that differ in the label or in whole columns. "
        "Audit the rows with the labels and values of training. If those copies are corrections "
        "under new ids, pass ids=, and for a loaded exact model retained= too",
    )


def _still_among(n_rows: int) -> Finding:
    return Finding("fail", f"{n_rows:,} of these rows are still among the model's")


def _near_copies_in(holder: str) -> Finding:
    return Finding(
        "inconclusive",
        f"{holder} has more copies or near copies of these rows than chance explains, so a model "
        "trained on its rows would know them too. Remove the copies, or if they are other "
        "people's, leave those rows out of forgotten",
    )
