"""The way of a request: check the input, pick the rows, plan, commit, and write the receipt."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mumi_gpu._data.vectors import as_pair, encode_labels
from mumi_gpu._estimator import picking, supplied
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.commit import commit
from mumi_gpu._estimator.settings import check, check_settings
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods import DEFAULT_METHOD, METHODS
from mumi_gpu._methods.base import CannotForgetError, Edit, Method, Request
from mumi_gpu._methods.images import Images
from mumi_gpu._methods.receipt import Receipt
from mumi_gpu._model import Model

Result = TypeVar("Result")
_SETTINGS = ("method", "n_image_trees", "image_weight", "cell_size")


class Plan(NamedTuple):
    method: Method
    edit: Edit | None
    request: Request
    n_skipped: int
    borrowed: bool = False


Planner = Callable[[Model, Journal], Plan]


def run(estimator: FittedForest, plan: Planner, then: Callable[[Receipt], Result]) -> Result:
    """Carry out a request, and pass its receipt on. If anything raises, the model is as it was."""
    started = time.perf_counter()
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
                model, changes = commit(
                    estimator._model,
                    planned.method,
                    planned.edit,
                    planned.request,
                    planned.borrowed,
                    journal,
                )
            committed.append(model)
            estimator._replace_model(model, journal)
        except BaseException:
            undo()  # before any reader is let in
            raise
        return changes

    try:
        with lock.planning:
            try:
                with device.active():
                    planned = plan(estimator._model, journal)
                    changes = {} if planned.edit is None else lock.write(lambda: apply(planned))
                n_rows, seconds = len(planned.request.digests), time.perf_counter() - started
                return then(
                    Receipt(planned.method.name, n_rows, planned.n_skipped, seconds, **changes)
                )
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


def forgetting(
    estimator: FittedForest, X: Any, y: Any, ids: Any, retained: Any, errors: str
) -> Planner:
    check("errors", errors)
    if (X is None) == (ids is None) or (ids is not None and y is not None):
        raise ValueError("Say what to forget with either X and y, or ids=.")

    def plan(model: Model, journal: Journal) -> Plan:
        method = METHODS[DEFAULT_METHOD if estimator.method == "auto" else estimator.method]
        if method.removes and model.store is None and retained is None and ids is None:
            raise CannotForgetError(
                "Removing rows needs the other training rows, and this model does not hold them. "
                "Give it them with attach(X, y), or pass retained=(X, y). If they are gone, "
                "method='local' can mask the rows, which the trees will still show."
            )
        if ids is None:
            asked = _read_rows(estimator, model, X, y, errors)
            request = picking.admit(model, asked, errors)
            n_skipped = len(asked.digests) - len(request.digests)
        else:
            request, n_skipped = picking.by_id(model, ids, errors)
        if not len(request.digests):
            return Plan(method, None, request, n_skipped)
        borrowed = method.removes and model.store is None
        if method.removes and retained is not None:
            checked = _with_retained(estimator, model, retained, request)
            model = checked if borrowed else model
        model = method.prepare(model, request)
        if model.store is not None and not borrowed:
            _exclude(model, request, journal)
        return Plan(
            method, method.plan(model, request, estimator, journal), request, n_skipped, borrowed
        )

    return plan


def compacting(estimator: FittedForest, X: Any, y: Any) -> Planner:
    def plan(model: Model, journal: Journal) -> Plan:
        images, request = Images(), _read_rows(estimator, model, X, y, "raise")
        positions = images.new_rows_among(model, request)
        new = picking.admit(model, picking.select(model, request, positions), "raise", positions)
        if not len(request.digests):
            return Plan(images, None, new, 0)
        model = images.prepare(model, new)
        if model.store is not None:
            _exclude(model, new, journal)
        if request.weights is not None:  # those of rows that were forgotten earlier are gone
            request.weights[request.numbers < 0] = 1
        return Plan(images, images.plan_images(model, request, estimator, replacing=True), new, 0)

    return plan


def _read_rows(estimator: FittedForest, model: Model, X: Any, y: Any, errors: str) -> Request:
    X, y = picking.as_batch(
        X, y, vars(estimator).get("feature_names_in_"), estimator.n_features_in_
    )
    return picking.by_value(model, estimator._table(X), y, errors)


def _exclude(model: Model, request: Request, journal: Journal) -> None:
    assert model.store is not None
    if len(request.digests) >= model.store.index.n_remaining:
        raise ValueError("These are all the remaining rows; a forest needs at least one.")
    model.store.exclude(request.numbers, request.class_rows, journal)


def _with_retained(estimator: FittedForest, model: Model, retained: Any, request: Request) -> Model:
    (X, y), forest = as_pair(retained, "retained"), model.forest
    table = estimator._table(supplied.example_of(X, "retained"), "retained")
    rows = supplied.read_supplied(forest.device, X, table, y, forest.double, hold=False)
    return supplied.with_remaining_rows(
        model, rows, encode_labels(rows.y, model.classes, "retained y"), request
    )
