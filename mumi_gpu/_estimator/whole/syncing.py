"""Adopt a whole estimator, and make it match a table that has changed."""

import contextlib
import copy
import dataclasses
from inspect import signature
from typing import Any

from sklearn.base import clone

from mumi_gpu._data.ids import rereadable
from mumi_gpu._engines.supplied import UserRows
from mumi_gpu._estimator import syncing
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.picking import Skipped
from mumi_gpu._estimator.plans import Call, Plan, Replacing
from mumi_gpu._estimator.settings import check
from mumi_gpu._estimator.whole import adoption, requests, steps
from mumi_gpu._estimator.whole.requests import WholeRequest
from mumi_gpu._estimator.whole.wrappers import forests_in, has_wrapper, weight_argument, wrappers_in
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._model.request import RequestSettings


def adopt(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    *,
    ids: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    sync: bool = False,
    **settings: Any,
) -> Any:
    """Return a copy of a fitted estimator that predicts the same, and whose forests can forget.

    Parameters
    ----------
    estimator : object
        A forest that either estimator's ``from_forest`` takes, or any nesting around one of
        ``Pipeline``, a search, ``CalibratedClassifierCV``, ``TunedThresholdClassifierCV``,
        ``FixedThresholdClassifier``, ``FrozenEstimator`` and ``TransformedTargetRegressor``. A
        model of ours in it, as after unpickling, is given its remaining rows.
    X, y : optional
        The table and targets as they were passed to ``fit``, before any step. For a calibrated
        classifier with several forests they must be in the same order. Without them the copy has
        no rows, and :func:`sync` can give it some.
    ids, sample_weight : array-like of shape (n_rows,), optional
    groups : array-like of shape (n_rows,), optional
        If a calibrated classifier's ``cv`` was given them.
    sync : bool, default=False
        The table may have changed since training. Unless it is certain not to have, the copy is
        made to match it as by :func:`sync`, and then predicts differently.
    **settings
        Passed on to ``from_forest``, such as `method` or `device`.

    Returns
    -------
    The copy, for :func:`unlearn`, :func:`learn` and :func:`sync`.
    """
    check("sync", sync)
    steps.refuse_steps_that_remember(estimator)
    rows = UserRows(X, y, sample_weight, rereadable(ids))
    if not sync:
        return adoption.adopted(estimator, rows, groups, settings)
    if X is None:
        raise ValueError("sync=True needs the table: pass X and y.")
    if (unchanged := adoption.adopted_if_certain(estimator, rows, groups, settings)) is not None:
        return unchanged
    result = adoption.adopted(estimator, UserRows(None, None), None, settings)
    requests.run(result, None, lambda request: _match(request, rows))
    return result


def sync(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    ids: Any = None,
    sample_weight: Any = None,
    refit: bool = False,
    request_id: Any = None,
) -> Receipt:
    """Make every forest of an estimator match a table, in place, or if this raises, none.

    Parameters
    ----------
    estimator : object
        As in :func:`unlearn`.
    X, y
        The whole raw table and its targets, as they are now.
    ids, sample_weight, request_id
        As in :meth:`MUMIForestClassifier.sync`.
    refit : bool, default=False
        Fit the whole estimator again on the table, so that no step holds a share of other rows,
        unless it is frozen. That costs as much as its first fit.
    """
    check("refit", refit)
    rows = UserRows(X, y, sample_weight, rereadable(ids))
    work = _refit if refit else _attach_or_match
    return requests.run(estimator, request_id, lambda request: work(request, rows))


def _attach_or_match(request: WholeRequest, rows: UserRows) -> Receipt:
    """Only adoption can work out which rows each of several loaded forests has."""
    forests = request.forests
    if len(forests) > 1 and all(forest._model.store is None for forest in forests):
        syncing.refuse_lacking_ids(forests[0]._model, rows)
        attached = adoption.adopted_if_certain(request.estimator, rows, None, {})
        if attached is not None:
            pairs = zip(forests, requests.our_forests(attached), strict=True)
            calls = {forest: [syncing.Attaching(other._model)] for forest, other in pairs}
            return request.finish(request.carry_out(calls), thorough=True)
    return _match(request, rows)


def _match(request: WholeRequest, rows: UserRows) -> Receipt:
    _refuse_cross_fitting(request.estimator)
    return request.finish(request.carry_out(_calls_to_match(request, rows)), thorough=True)


def _calls_to_match(request: WholeRequest, rows: UserRows) -> dict[FittedForest, list[Call]]:
    found = {each.forest: each for each in request.arrivals(rows.X, rows.y)}
    tables = [(forest, rows._replace(X=X, y=y)) for forest, X, y in found.values()]
    return syncing.calls_for(tables)


def _refuse_cross_fitting(estimator: Any) -> None:
    if step := steps.cross_fitted_step(estimator):
        raise ValueError(
            f"The step {step} gives a row other values in transform than it did in training, so "
            "every row would seem to have changed. Fit it first, wrap it in FrozenEstimator, and "
            "train the forest behind that."
        )


def _refit(request: WholeRequest, rows: UserRows) -> Receipt:
    """Fit a clone, and move its state into the estimator and its forests, which callers hold."""
    estimator = request.estimator
    forests = request.forests
    if isinstance(estimator, FittedForest):
        call = syncing.Rebuilding(rows, syncing.count_gone(estimator, rows))
        return request.finish(request.carry_out({estimator: [call]}))
    _refuse_cross_fitting(estimator)
    syncing.refuse_lacking_weights(forests[0]._model, rows)
    syncing.refuse_lacking_ids(forests[0]._model, rows)
    fresh = _fitted_clone(estimator, forests[0], rows)
    pairs = list(zip(forests, requests.our_forests(fresh), strict=False))
    n_gone = _count_gone(request, rows)
    calls = {forest: [_TakingOver(other._model, n_gone.get(forest))] for forest, other in pairs}
    receipts = request.transaction.carry_out_in_each(calls)

    journal = request.transaction.journal
    for forest, other in pairs:
        forest._take_attributes(other, journal)
    # deepcopy takes what is already in its memo as the copy, so the old forests stay in place.
    state = vars(copy.deepcopy(fresh, {id(other): forest for forest, other in pairs}))
    journal.assign(estimator, "__dict__", state)
    frozen = tuple(str(step) for step in steps.steps_in(estimator) if step.is_frozen)
    return request.receipt(receipts, frozen, Skipped())


def _count_gone(request: WholeRequest, rows: UserRows) -> dict[FittedForest, int | None]:
    with contextlib.suppress(
        ValueError
    ):  # the old steps may refuse the table, as for a new category
        return {
            forest: syncing.count_gone(forest, rows._replace(X=X, y=y))
            for forest, X, y in request.arrivals(rows.X, rows.y)
        }
    return {}


def _adoption_settings(forest: Any) -> dict[str, Any]:
    """Return the settings that a forest hands on to one that is adopted in its place."""
    names = signature(forest.from_forest).parameters.keys() - {"random_state"}
    return {name: value for name, value in forest.get_params().items() if name in names}


def _fitted_clone(estimator: Any, forest: Any, rows: UserRows) -> Any:
    """Return a clone that is fitted on the rows, and whose forests are like this one of ours."""
    if has_wrapper(estimator, "frozen") or getattr(estimator, "cv", None) == "prefit":
        raise ValueError(
            "refit=True cannot fit a frozen or prefit forest again, since what stands around it "
            "was fitted on other rows. Fit them yourself, and adopt the result."
        )
    for wrapper in wrappers_in(estimator):
        if isinstance(vars(wrapper.estimator).get("cv"), list | tuple):
            raise ValueError(
                f"The {type(wrapper.estimator).__name__} has a list of splits as its cv, which are "
                "positions in the old table. For refit=True, set its cv to a number or a splitter."
            )
    fresh = clone(estimator)
    if forest.seed_ is not None:  # an exact forest keeps the seed that an auditor may have
        for template in fresh.get_params().values():
            if isinstance(template, FittedForest):
                template.set_params(random_state=forest.seed_)
    weights = {} if rows.sample_weight is None else {weight_argument(fresh): rows.sample_weight}
    fresh.fit(rows.X, rows.y, **weights)
    if not isinstance(forests_in(fresh)[0], FittedForest):
        return adoption.adopted(fresh, rows, None, _adoption_settings(forest))
    fresh = adoption.adopted(fresh, UserRows(None, None), None, {})
    requests.run(fresh, None, lambda request: _match(request, rows))  # which gives it the ids
    return fresh


@dataclasses.dataclass
class _TakingOver:
    new: Model
    n_forgotten: int | None

    def plan(
        self, estimator: FittedForest, model: Model, settings: RequestSettings, journal: Journal
    ) -> Plan:
        return Replacing.of(model, self.new, self.n_forgotten)
