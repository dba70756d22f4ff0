"""Plan the requests that make one forest, or several that share a table, match that table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mumi_gpu import _engines
from mumi_gpu._data.ids import digest_ids
from mumi_gpu._data.vectors import encode_outcomes
from mumi_gpu._engines import attaching
from mumi_gpu._engines.supplied import Supplied, UserRows, example_of, read_supplied
from mumi_gpu._estimator import difference
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.forgetting import Removing
from mumi_gpu._estimator.learning import Adding
from mumi_gpu._estimator.plans import Call, Plan, Replacing, for_removal
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, RequestSettings
from mumi_gpu.kernels import HostArray

# If one row in this many both leaves and arrives, each half would regrow most of the forest.
_REBUILD_SHARE = 64


def calls_for(tables: Sequence[tuple[FittedForest, UserRows]]) -> dict[FittedForest, list[Call]]:
    """Return each forest's calls. The tables have the same rows, as each forest is given them.

    Each forest of a calibrated classifier has a part of the rows, and keeps to it. A row that none
    of them has goes to them all.
    """
    calls: dict[FittedForest, list[Call]] = {}
    compared = {}
    n_holders = None  # for each row of the table, the forests that have it so far
    for forest, rows in tables:
        model = forest._model
        with model.forest.device.active():
            table = _read(forest, rows)
            if model.store is None:
                refuse_lacking_ids(model, rows)
                calls[forest] = [_attaching(model, table) or Rebuilding(rows)]
                continue
            found = difference.compare(model, table, n_holders)
        compared[forest] = rows, table, found
        n_holders = ~found.is_new + (0 if n_holders is None else n_holders)
    for forest, (rows, table, found) in compared.items():
        calls[forest] = _changes(forest._model, rows, table, found, np.flatnonzero(n_holders == 0))
    return calls


def count_gone(forest: FittedForest, rows: UserRows) -> int | None:
    """Count the forest's rows that the table lacks, if it holds them."""
    model = forest._model
    if model.store is None:
        return None
    with model.forest.device.active():
        return len(difference.compare(model, _read(forest, rows)).gone)


def _read(forest: FittedForest, rows: UserRows) -> Supplied:
    model = forest._model
    example = forest._table(example_of(rows.X))
    table = read_supplied(model.forest.device, rows, example, model.forest.double)
    attaching.refuse_empty(table)
    return table


def _attaching(model: Model, table: Supplied) -> Call | None:
    """A model that never saw its rows can check them only roughly, and might miss an erasure."""
    outcomes = encode_outcomes(table.y, model.classes, model.forest.regression, lenient=True)
    if model.may_show_other_rows or not model.can_tell_its_rows or (outcomes.labels < 0).any():
        return None
    try:
        return Attaching(attaching.attached(model, table, outcomes))
    except ValueError:
        return None  # a fault in the table itself is raised again by the rebuilding


def _changes(
    model: Model, rows: UserRows, table: Supplied, found: difference.Difference, new: HostArray
) -> list[Call]:
    index = model.rows.index
    gone = found.gone
    lacks_ids = table.ids is None and index.ids is not None
    if lacks_ids and (len(new) or index.differ_from_copies(gone, index.ids).any()):
        refuse_lacking_ids(model, rows)
    if len(new):
        refuse_lacking_weights(model, rows)
    is_large = _REBUILD_SHARE * min(len(gone), len(new)) > index.n_remaining
    if is_large or len(gone) == index.n_remaining or model.may_show_other_rows:
        is_own = ~found.is_new
        is_own[new] = True
        if is_own.any() and not is_own.all():
            rows = UserRows(rows.X, table.y, table.weights, table.ids).take(np.flatnonzero(is_own))
        return [Rebuilding(rows, n_forgotten=len(gone))]

    calls: list[Call] = []
    if table.ids is not None and index.ids is None:
        is_held = ~found.is_new
        calls.append(Naming(found.numbers[is_held], digest_ids(table.ids[is_held])))
    calls.append(Removing(gone))
    if len(new):
        ids = None if table.ids is None else table.ids[new]
        weights = None if table.weights is None else table.weights[new]
        with model.forest.device.active():
            calls.append(Adding(table.source.export(new), table.y[new], ids, weights))
    return calls


def refuse_lacking_ids(model: Model, rows: UserRows) -> None:
    had_ids = model.row_set is not None and model.row_set.ids_hash is not None
    if rows.ids is None and (had_ids or model.row_index.ids is not None):
        raise ValueError("The model's rows have ids, so it needs the table's too: pass ids=.")


def refuse_lacking_weights(model: Model, rows: UserRows) -> None:
    if rows.sample_weight is None and model.has_weights:
        raise CannotForgetError(
            "The forest was trained with sample_weight, so it needs the table's weights too. Pass "
            "sample_weight=, with ones if the rows are to weigh the same from now on."
        )


@dataclass
class Attaching:
    """Gives a forest its rows, which changes no tree."""

    attached: Model

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        return Plan(method=model.engine.name, edit=lambda _: (self.attached, {}), is_request=False)


@dataclass
class Naming:
    """Gives ids to rows that had none. Any other row is about to be removed."""

    numbers: HostArray
    ids: HostArray

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        model.rows.index.give_ids(self.numbers, self.ids, journal)
        return Plan(method=model.engine.name)


@dataclass
class Rebuilding:
    """Grows every tree again on a table. The count is None if the old rows are not known."""

    rows: UserRows
    n_forgotten: int | None = None

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        refuse_lacking_weights(model, self.rows)
        refuse_lacking_ids(model, self.rows)
        model = for_removal(model, settings, journal)
        job = estimator._fit_job(self.rows, model.forest.device)
        new = _engines.fit_again(model, job, settings)
        return Replacing.of(model, new, self.n_forgotten)
