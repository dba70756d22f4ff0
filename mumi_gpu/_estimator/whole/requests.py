"""Forget and learn in every forest of an estimator, as one request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from mumi_gpu._data.ids import as_ids
from mumi_gpu._estimator import picking
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.forgetting import Forgetting
from mumi_gpu._estimator.learning import Learning
from mumi_gpu._estimator.picking import Skipped
from mumi_gpu._estimator.plans import Call, Masking, Removal
from mumi_gpu._estimator.transaction import Transaction
from mumi_gpu._estimator.whole import steps
from mumi_gpu._estimator.whole.categories import Categories
from mumi_gpu._estimator.whole.wrappers import (
    Arrival,
    arrivals,
    forests_in,
    has_wrapper,
    templates_of,
    wrappers_in,
)
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._model.receipt import Receipt
from mumi_gpu.kernels import Device, HostArray
from mumi_gpu.kernels.core.keys import decode


def unlearn(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    *,
    ids: Any = None,
    errors: Literal["raise", "ignore"] = "raise",
    request_id: Any = None,
) -> Receipt:
    """Forget rows in every forest of an estimator, in place, or if this raises, in none.

    A category that no remaining row has also leaves its encoder. The receipt's `unchanged_steps`
    names the fitted steps that still hold a share of the rows.

    Parameters
    ----------
    estimator : object
        One of our forests, or anything that :func:`adopt` takes with our forests in it.
    X, y
        The raw rows and targets, as they were passed to ``fit``.
    ids, errors, request_id
        As in :meth:`MUMIForestClassifier.unlearn`.

    Returns
    -------
    One receipt. It counts a row once for each forest that had it.
    """
    Forgetting(X=X, y=y, ids=ids, errors=errors)  # checks the arguments

    def work(request: WholeRequest) -> Receipt:
        if ids is None:
            return _unlearn_rows(request, X, y, errors)
        return _unlearn_ids(request, as_ids(ids), errors)

    return run(estimator, request_id, work)


def _unlearn_ids(request: "WholeRequest", ids: HostArray, errors: str) -> Receipt:
    models = [forest._model for forest in request.forests]
    unknown = np.all([picking.find_ids(model, ids)[1] for model in models], axis=0)
    skipped = picking.skip_unknown_ids(models, ids, unknown, errors)
    call = Forgetting(ids=ids, errors="ignore")
    return request.finish(request.carry_out(dict.fromkeys(request.forests, (call,))), skipped)


def _unlearn_rows(request: "WholeRequest", X: Any, y: Any, errors: str) -> Receipt:
    """Where several forests share the rows out, a row is unknown only if none of them has it."""
    is_shared = len(request.forests) > 1
    calls = {
        arrival.forest: [
            Forgetting(
                X=arrival.X,
                y=arrival.y,
                errors="ignore" if is_shared else errors,
                rounding=steps.rounding_in(request.estimator),
            )
        ]
        for arrival in request.arrivals(X, y)
    }
    receipts = request.carry_out(calls)
    unknown = sorted(set.intersection(*(set(receipt.skipped) for receipt in receipts)))
    if unknown and errors == "raise":
        picking.refuse_rows(request.forests[0]._model, np.array(unknown))
    return request.finish(receipts, Skipped(tuple(unknown), len(unknown)))


def learn(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    ids: Any = None,
    sample_weight: Any = None,
    replace: bool = False,
    request_id: Any = None,
) -> Receipt:
    """Add rows to every forest of an estimator, in place, or if this raises, to none.

    Parameters
    ----------
    estimator : object
        As in :func:`unlearn`. Its other steps are not fitted again.
    X, y
        The raw rows and targets.
    ids, sample_weight, replace, request_id
        As in :meth:`MUMIForestClassifier.learn`.
    """
    given = Learning(X=X, y=y, ids=ids, sample_weight=sample_weight)

    def work(request: WholeRequest) -> Receipt:
        calls = {
            arrival.forest: Learning(
                X=arrival.X, y=arrival.y, ids=given.ids, sample_weight=sample_weight
            ).as_calls(replace)
            for arrival in request.arrivals(X, y)
        }
        return request.finish(request.carry_out(calls))

    return run(estimator, request_id, work)


def run(estimator: Any, request_id: Any, work: Callable[["WholeRequest"], Receipt]) -> Receipt:
    forests = checked_forests(estimator)
    transaction = Transaction(forests, request_id)
    return transaction.run(lambda _: work(WholeRequest(estimator, forests, transaction)))


def checked_forests(estimator: Any) -> list[FittedForest]:
    """Return our forests, unless something around them would keep a forgotten person."""
    forests = our_forests(estimator)
    steps.refuse_steps_that_remember(estimator)
    _refuse_fitted_templates(estimator, forests)
    return forests


def our_forests(estimator: Any) -> list[FittedForest]:
    forests = list(dict.fromkeys(forests_in(estimator)))
    for forest in forests:
        if not isinstance(forest, FittedForest):
            raise TypeError(
                f"A {type(forest).__name__} cannot forget or learn by this call. If it is a "
                "random forest, or a wrapper that mumi_gpu.adopt takes, first adopt the fitted "
                "estimator. A DurableModel has its own methods."
            )
        forest._fitted()
    return forests


def _refuse_fitted_templates(estimator: Any, forests: list[FittedForest]) -> None:
    for wrapper in wrappers_in(estimator):
        for template in templates_of(wrapper):
            end = forests_in(template)[0]
            if hasattr(end, "n_features_in_") and hasattr(end, "apply") and end not in forests:
                raise ValueError(
                    f"The {type(wrapper.estimator).__name__} was given a fitted "
                    f"{type(end).__name__} to clone, which would keep the rows. mumi_gpu.adopt "
                    "returns a copy without it."
                )


def fingerprint_of(estimator: Any) -> str:
    return _joined(estimator, [forest._model.fingerprint for forest in our_forests(estimator)])


def _joined(estimator: Any, fingerprints: list[str]) -> str:
    return hashed(sorted(fingerprints)) if has_wrapper(estimator, "calibrated") else fingerprints[0]


class WholeRequest:
    """What one request does around the forests, within their transaction."""

    def __init__(
        self, estimator: Any, forests: list[FittedForest], transaction: Transaction
    ) -> None:
        self.estimator = estimator
        self.forests = forests
        self.transaction = transaction

    def arrivals(self, X: Any, y: Any) -> list[Arrival]:
        """Also take one raw row as a vector, as a forest does."""
        if not has_wrapper(self.estimator, "pipeline", "target"):
            return arrivals(self.estimator, X, y)
        if np.isscalar(y) and not isinstance(X, str):
            if isinstance(X, pd.Series):
                X = pd.DataFrame([X.tolist()], columns=X.index)
            elif np.ndim(X) == 1:
                X = [X]
            y = [y]
        if np.shape(y) == (0,):  # most steps refuse an empty table
            return [Arrival(forest, [], y) for forest in self.forests]
        return arrivals(self.estimator, X, y)

    def carry_out(self, calls: Mapping[FittedForest, Sequence[Call]]) -> list[Receipt]:
        classes = [forest._model.classes for forest in self.forests]
        receipts = self.transaction.carry_out_in_each(calls)
        for forest, old in zip(self.forests, classes, strict=True):
            is_same = forest._model.classes is old or np.array_equal(forest._model.classes, old)
            if not is_same and has_wrapper(self.estimator, "calibrated", "threshold"):
                raise ValueError(
                    "This request has the first or the last rows of a class in one of the forests, "
                    "and a calibrator or threshold depends on its classes. Use "
                    "mumi_gpu.sync(..., refit=True), which fits those again."
                )
        return receipts

    def finish(
        self, receipts: list[Receipt], skipped: Skipped | None = None, thorough: bool = False
    ) -> Receipt:
        """Erase the categories that went with the rows, and return the one receipt.

        If `thorough`, also erase any whose rows went before, as in a call on the forest alone.
        """
        categories = Categories(self.estimator)
        if categories.can_erase:
            left = dict.fromkeys(self.forests) if thorough else self._rows_that_left()
            with self.forests[0]._model.forest.device.active():
                categories.erase_unused(left, self.transaction.journal)
        unchanged = steps.holding_shares(self.estimator, categories.cleaned_encoders())
        return self.receipt(receipts, unchanged, skipped or Skipped())

    def receipt(
        self, receipts: list[Receipt], unchanged: tuple[str, ...], skipped: Skipped
    ) -> Receipt:
        befores = [receipt.fingerprint_before for receipt in receipts]
        afters = [receipt.fingerprint_after for receipt in receipts]
        return Receipt.total(
            receipts,
            n_skipped=skipped.n_skipped,
            skipped=skipped.positions,
            unchanged_steps=unchanged,
            seconds=self.transaction.seconds,
            request_id=self.transaction.request_id,
            fingerprint_before=_joined(self.estimator, befores),
            fingerprint_after=_joined(self.estimator, afters),
        )

    def _rows_that_left(self) -> dict[Any, HostArray | None]:
        left: dict[Any, HostArray | None] = {}
        for forest, plan in self.transaction.applied:
            if plan.rebuilt:
                left[forest] = None
            elif isinstance(plan, Removal | Masking):
                left[forest] = decode(Device.to_host(plan.request.rows.single))
        return left
