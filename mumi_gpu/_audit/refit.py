"""Settle the audit of an exact forest by fitting it again."""

import copy
from typing import Any

import numpy as np

from mumi_gpu._audit import records
from mumi_gpu._audit.finding import Finding
from mumi_gpu._audit.nearness import Neighbourhood
from mumi_gpu._audit.rows import Rows
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu.kernels import HostArray


def by_refit(
    model: Any, forgotten: Rows, retained: Rows | None, weights: HostArray | None
) -> Finding | None:
    """Return None if the model is not exact. It must be known not to have the forgotten rows."""
    if not records.is_exact(model):
        return None
    found = records.ours_in(model, retained or forgotten)
    for forest, rows in found:
        if forest._model.engine.why_no_refit():
            return Finding(
                "inconclusive",
                "another version of the exact trainer grew the forest, so a refit cannot check it. "
                "Audit it with the release that saved it, or after its next request",
            )
        # Each forest of a calibrated classifier has only a part of the rows.
        is_given_rows = retained is not None and len(found) == 1
        if is_given_rows and not _are_its_rows(forest, rows, records.has_steps(model, forgotten)):
            return Finding(
                "inconclusive",
                "retained is not the set of rows that the model has, so a refit on it would give "
                "other trees. Pass all the remaining rows, with the values of training",
            )
        if not forest.holds_rows_:
            if not is_given_rows:
                return Finding(
                    "inconclusive",
                    "a refit would settle it: attach the remaining rows, or pass retained=",
                )
            forest = copy.deepcopy(forest).attach(rows.X, rows.y, sample_weight=weights)
        if not forest.verify():
            return Finding("fail", "a refit on the remaining rows gives other trees")
    if isinstance(model, MUMIForest):
        return Finding("pass", "a refit without these rows gives the same trees")
    return Finding(
        "pass",
        "the forest is exactly that of its remaining rows. Only the forest was refitted, and other "
        "fitted steps keep what they learned from these rows",
    )


def _are_its_rows(forest: MUMIForest, rows: Rows, through_steps: bool) -> bool:
    """A forest that holds its rows is refitted on those, so these may be rounded."""
    if forest._model.is_unlisted:
        return True  # or its hash would have given an objection
    others, n_lacking = records.compare_listed(forest, rows)
    if len(others) != n_lacking:
        return False
    if not n_lacking:
        return True
    if not forest.holds_rows_:
        return False
    # Steps need not repeat their output in training. References are then trained on the raw rows.
    return through_steps or not np.any(Neighbourhood(rows, records.held_rows(forest)).gaps())
