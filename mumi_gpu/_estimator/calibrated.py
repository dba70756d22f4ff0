"""One call for the several forests of a calibrated classifier."""

import time
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from mumi_gpu._data.ids import as_ids
from mumi_gpu._estimator import picking, requests
from mumi_gpu._estimator.settings import check
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._model.receipt import Receipt


class MUMICalibratedClassifierCV(CalibratedClassifierCV):
    """What :func:`adopt` makes of a ``CalibratedClassifierCV``."""

    @property
    def fingerprint_(self) -> str:
        """A hash of its forests' fingerprints."""
        return _joined(forest.fingerprint_ for forest in set(forests_in(self)))

    def unlearn(
        self, *, ids: Any, errors: Literal["raise", "ignore"] = "raise", request_id: Any = None
    ) -> Receipt:
        """Forget every row with these ids in every forest that has it, or if this raises, in none.

        The receipt adds up the forests', so a row counts once for each forest that had it. The
        calibrators stay as they are.
        """
        check("errors", errors)
        started, ids = time.perf_counter(), as_ids(ids)
        request_id = requests.as_request_id(request_id)
        # Once each, and in the order in which a fork locks them.
        forests = sorted(set(forests_in(self)), key=lambda forest: id(forest._lock))
        models = [forest._fitted() for forest in forests]
        unknown = np.all([picking.find_ids(model, ids)[1] for model in models], axis=0)
        skipped = picking.skip_unknown_ids(models, ids, unknown, errors)

        def forget_from(first: int, receipts: list[Receipt]) -> Receipt:
            if first == len(forests):
                return Receipt.total(
                    receipts,
                    n_skipped=skipped.n_skipped,
                    skipped=skipped.positions,
                    seconds=time.perf_counter() - started,
                    request_id=request_id,
                    fingerprint_before=_joined(each.fingerprint_before for each in receipts),
                    fingerprint_after=_joined(each.fingerprint_after for each in receipts),
                )
            forest, n_classes = forests[first], forests[first].n_classes_

            def then(receipt: Receipt) -> Receipt:
                if forest.n_classes_ < n_classes:
                    raise ValueError(
                        "These are the last rows of a class in one of the forests, and the "
                        "calibrators depend on its classes. Calibrate again without them."
                    )
                return forget_from(first + 1, [*receipts, receipt])

            # A failure in a later forest passes through this request, which then undoes itself.
            return requests.run(
                forest, requests.forgetting(forest, None, None, ids, None, "ignore"), None, then
            )

        return forget_from(0, [])


def _joined(fingerprints: Iterable[str]) -> str:
    return hashed(sorted(fingerprints))


def forests_in(estimator: Any) -> list[Any]:
    """Return what stands at the ends of nested pipelines, searches and calibrated classifiers."""
    if isinstance(estimator, FrozenEstimator):
        return forests_in(estimator.estimator)
    if hasattr(estimator, "steps"):
        return forests_in(estimator.steps[-1][1])
    if hasattr(estimator, "best_estimator_"):
        return forests_in(estimator.best_estimator_)
    members = getattr(estimator, "calibrated_classifiers_", ())
    return [forest for member in members for forest in forests_in(member.estimator)] or [estimator]
