"""The way of a request: check the input, pick the rows, plan, commit, and write the receipt."""

import time
import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mumi_gpu._data.vectors import Outcomes, as_pair, encode_outcomes, narrowed
from mumi_gpu._engines import supplied
from mumi_gpu._estimator import commit, picking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.classes import with_classes
from mumi_gpu._estimator.settings import check, check_settings
from mumi_gpu._forest.journal import Journal
from mumi_gpu._masking.images import Images
from mumi_gpu._methods import METHODS, REMOVING_METHODS
from mumi_gpu._model import Model
from mumi_gpu._model import fingerprint as _fingerprint
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._model.request import CannotForgetError, Changes, Edit, RemovingMethod, Request

Result = TypeVar("Result")
_SETTINGS = ("method", "n_image_trees", "image_weight", "cell_size")


class Plan(NamedTuple):
    method: str
    edit: Edit | None
    counts: Changes
    skipped: picking.Skipped = picking.Skipped()


Planner = Callable[[Model, Journal], Plan]
Retained = tuple[supplied.Supplied, Outcomes]


def run(
    estimator: FittedForest, plan: Planner, request_id: Any, then: Callable[[Receipt], Result]
) -> Result:
    """Carry out a request, and pass its receipt on. If anything raises, the model is as it was."""
    started, request_id = time.perf_counter(), as_request_id(request_id)
    estimator._apply_settings()
    check_settings(estimator, _SETTINGS)
    lock, journal, device = estimator._lock, Journal(), estimator._model.forest.device
    committed: list[Model] = []

    def undo() -> None:
        with device.active():
            journal.roll_back()

    def apply(planned: Plan) -> dict[str, int]:
        assert planned.edit is not None
        try:
            with device.active():
                model, changes = planned.edit(journal)
            settings = [str(getattr(estimator, name, None)) for name in (*_SETTINGS[1:], "voting")]
            done = planned.method, sorted(changes.items())
            model = model._replace(fingerprint=_fingerprint.after_request(model, done, settings))
            committed.append(model)
            estimator._replace_model(model, journal)
        except BaseException:
            undo()  # before any reader is let in
            raise
        return changes

    try:
        with lock.planning:
            try:
                before = estimator._model.fingerprint
                with device.active():
                    planned = plan(estimator._model, journal)
                    changes = {} if planned.edit is None else lock.write(lambda: apply(planned))
                fields: dict[str, Any] = {"n_forgotten": 0} | planned.counts | changes
                has_rows = any(planned.counts.values())
                receipt = Receipt(
                    planned.method,
                    seconds=time.perf_counter() - started,
                    n_skipped=planned.skipped.n_skipped,
                    skipped=planned.skipped.positions,
                    guarantee=METHODS[planned.method].guarantee if has_rows else None,
                    request_id=request_id,
                    fingerprint_before=before,
                    fingerprint_after=estimator._model.fingerprint,
                    **fields,
                )
                return then(receipt)
            except BaseException:
                if journal:
                    lock.write(undo)
                raise
    except BaseException:
        # An interrupt can still arrive as the lock is released, or during the undoing.
        with lock.planning:
            if journal and (not committed or estimator._model is committed[0]):
                lock.write(undo)
        raise


def as_request_id(request_id: Any) -> str | int | None:
    if isinstance(request_id, uuid.UUID):
        return str(request_id)
    if not isinstance(request_id, str | int | np.integer | None):
        raise ValueError(f"request_id must be text, an int or a UUID, got {request_id!r}.")
    return int(request_id) if isinstance(request_id, np.integer) else request_id


def method_for(model: Model, setting: str, journal: Journal) -> tuple[str, Model]:
    """Resolve the ``method`` setting. Under any other method, a model stops being exact."""
    params = model.tree_params
    if setting == "auto":
        return "exact" if params.is_exact else "regrow", model
    if setting == "exact" and not params.is_exact:
        raise CannotForgetError(
            "This forest cannot be exact: it was adopted, fitted with another method, or changed "
            "by one since. Only fit with method='exact' gives one; method='regrow' removes rows "
            "from any forest."
        )
    if setting != "exact" and params.is_exact:
        model = model._replace(
            tree_params=params._replace(rule=params.rule._replace(most_sorted=0))
        )
        if model.store is not None:
            journal.record(model.store.derived.clear)
            model.store.derived.clear()
    return setting, model


def forgetting(
    estimator: FittedForest,
    X: Any,
    y: Any,
    ids: Any,
    retained: Any,
    errors: str,
    sample_weight: Any = None,
) -> Planner:
    check("errors", errors)
    if (X is None) == (ids is None) or (ids is not None and y is not None):
        raise ValueError("Say what to forget with either X and y, or ids=.")
    if sample_weight is not None and X is None:
        raise ValueError("sample_weight is that of the rows in X, which is missing.")

    def plan(model: Model, journal: Journal) -> Plan:
        name, model = method_for(model, estimator.method, journal)
        if name in REMOVING_METHODS and model.store is None and retained is None and ids is None:
            raise CannotForgetError(
                "Removing rows needs the other training rows, and this model does not hold them. "
                "Give it them with attach(X, y), or pass retained=(X, y). If they are gone, "
                "method='local' can mask the rows, which the trees will still show."
            )
        read_retained = (
            None if retained is None else cache(partial(_read_retained, estimator, model, retained))
        )
        if ids is None:
            asked = picking.by_value(model, *picking.as_table_and_labels(estimator, X, y), errors)
            if name in REMOVING_METHODS and model.is_unlisted and read_retained is not None:
                model = supplied.with_listed_rows(model, *read_retained(), asked)
                asked = asked._replace(numbers=model.row_index.find(asked.digests))
            request = picking.admit(model, asked, errors)
            skipped = picking.Skipped.rows_of(asked)
            if sample_weight is not None and len(request.digests):
                request = picking.with_weights(model, request, asked, sample_weight)
            if n_guessed := picking.count_guessed_weights(model, request):
                model = model._replace(n_guessed_weights=model.n_guessed_weights + n_guessed)
        else:
            request, skipped = picking.by_id(model, ids, errors)
        counts = {"n_forgotten": len(request.digests)}
        if not len(request.digests):
            return Plan(name, None, counts, skipped)
        if name in REMOVING_METHODS:
            rows = None if read_retained is None else read_retained()
            edit = _plan_removal(estimator, REMOVING_METHODS[name], model, request, rows, journal)
            return Plan(name, edit, counts, skipped)
        model = METHODS[name].prepare(model, request)
        if model.store is not None:
            _take_out(model, request, journal)
        edit = METHODS[name].plan(model, request, estimator, journal)
        return Plan(name, partial(commit.masked, model, edit, request), counts, skipped)

    return plan


def _plan_removal(
    estimator: FittedForest,
    method: RemovingMethod,
    old: Model,
    request: Request,
    retained: Retained | None,
    journal: Journal,
) -> Edit:
    checked = old if retained is None else supplied.with_remaining_rows(old, *retained, request)
    request = method.choose_copies(old, request, journal)
    model = method.prepare(checked if old.store is None else old, request)
    if old.store is not None:
        _take_out(model, request, journal)
    sampling = model.tree_params.sampling
    sampling = sampling._replace(class_rows=np.maximum(sampling.class_rows - request.class_rows, 0))
    model = model._replace(
        tree_params=model.tree_params._replace(sampling=sampling),
        n_removed=model.n_removed + len(request.digests),
    )
    kept = (model.rows.class_rows > 0) | (request.class_rows + model.masked == 0)
    if kept.all():
        edit = method.plan(model, request, estimator, journal)
    else:  # no leaf may keep a count of the class
        model = with_classes(model, narrowed(model.classes[kept]), sampling.with_classes(kept))
        edit = method.plan_all(model, estimator, journal)
    return partial(commit.removed, old, edit, request)


def compacting(estimator: FittedForest, X: Any, y: Any) -> Planner:
    def plan(model: Model, journal: Journal) -> Plan:
        images, model = Images(), method_for(model, Images.name, journal)[1]
        request = picking.by_value(model, *picking.as_table_and_labels(estimator, X, y), "raise")
        positions = images.new_rows_among(model, request)
        new = picking.admit(model, picking.select(model, request, positions), "raise", positions)
        if not len(request.digests):
            return Plan(images.name, None, {})
        if model.store is not None:
            _take_out(model, new, journal)
        if request.weights is not None:  # those of rows that were forgotten earlier are gone
            request.weights[request.numbers < 0] = 1
        edit = images.plan_images(model, request, estimator, replacing=True)
        return Plan(
            images.name, partial(commit.masked, model, edit, new), {"n_forgotten": len(new.digests)}
        )

    return plan


def _take_out(model: Model, request: Request, journal: Journal) -> None:
    if len(request.digests) >= model.rows.index.n_remaining:
        raise ValueError("These are all the remaining rows; a forest needs at least one.")
    model.rows.take_out(request.numbers, request.class_rows, journal)


def _read_retained(estimator: FittedForest, model: Model, retained: Any) -> Retained:
    X, y = as_pair(retained, "retained")
    forest = model.forest
    table = estimator._table(supplied.example_of(X, "retained"), "retained")
    rows = supplied.read_supplied(forest.device, X, table, y, forest.double, hold=False)
    return rows, encode_outcomes(rows.y, model.classes, forest.regression, "retained y")


def itself(receipt: Receipt) -> Receipt:
    return receipt
