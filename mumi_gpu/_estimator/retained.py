"""``retained=`` is an `attach` for one request, of those rows together with the request's own."""

from typing import Any

import numpy as np

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.store import digest_source
from mumi_gpu._data.vectors import Outcomes, as_pair, encode_outcomes
from mumi_gpu._engines import attaching, matching
from mumi_gpu._engines.supplied import Supplied, UserRows, example_of, read_supplied
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._model import Model
from mumi_gpu._model.request import Request


class Retained:
    def __init__(self, estimator: FittedForest, model: Model, pair: Any) -> None:
        rows = UserRows(*as_pair(pair, "retained"))
        forest = model.forest
        table = estimator._table(example_of(rows.X, "retained"), "retained")
        self._supplied = read_supplied(forest.device, rows, table, forest.double, hold=False)
        self._outcomes = encode_outcomes(
            self._supplied.y, model.classes, forest.regression, "retained y"
        )
        attaching.refuse_empty(self._supplied)
        self._digests = digest_source(self._supplied.source, self._outcomes)

    def list_rows(self, model: Model, asked: Request) -> tuple[Model, Request]:
        """Let a loaded model tell which of the rows that are asked for it has, from the others."""
        model = matching.with_listed_rows(model, self._digests, asked, "retained")
        return model, asked._replace(numbers=model.row_index.find(asked.digests))

    def attach(self, model: Model, request: Request) -> tuple[Model, Request]:
        """Return the model with its rows, and the request with its rows' numbers among those."""
        self._refuse_usual_mistakes(model, request)
        supplied, outcomes = self._with_requested(request, model)
        if model.store is not None:  # it goes on with its own rows, so these are only checked
            attaching.matched(model, supplied, outcomes)
            return model, request
        had_ids = model.has_lost_ids or (model.row_set is not None and bool(model.row_set.ids_hash))
        model = attaching.attached(model, supplied, outcomes)._replace(has_lost_ids=had_ids)
        numbers = model.row_index.find(request.digests)
        weights = model.row_index.weights
        return model, request._replace(
            numbers=numbers, weights=None if weights is None else weights[numbers]
        )

    def _refuse_usual_mistakes(self, model: Model, request: Request) -> None:
        """`attach` would refuse these too, but in terms of a table that the caller never made."""
        if isinstance(model.row_index, RowIndex):
            matching.check_rows(model.row_index.without(request.numbers), self._digests, "retained")
        else:
            forgotten = np.append(model.row_index.digests, request.digests)
            n_forgotten = model.n_forgotten + len(request.digests)
            attaching.check_size(
                model.tree_params, self._digests, forgotten, n_forgotten, "retained"
            )

    def _with_requested(self, request: Request, model: Model) -> tuple[Supplied, Outcomes]:
        n_retained = len(self._digests)
        n_requested = len(request.digests)
        source = self._supplied.source.extended(n_requested)
        rows, _ = request.on_device(model.forest.device)
        source.put(slice(n_retained, n_retained + n_requested), rows)
        outcomes = self._outcomes.joined(request.outcomes)
        name = "retained, with the rows to forget,"
        return Supplied(source, outcomes.labels, weights=None, ids=None, name=name), outcomes
