"""One call for the several forests of a calibrated classifier."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from sklearn.calibration import CalibratedClassifierCV

from mumi_gpu._data.ids import as_ids
from mumi_gpu._estimator import picking
from mumi_gpu._estimator.forgetting import Forgetting
from mumi_gpu._estimator.plans import Removal
from mumi_gpu._estimator.settings import check
from mumi_gpu._estimator.transaction import Transaction
from mumi_gpu._estimator.whole.wrappers import forests_in
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._model.receipt import Receipt
from mumi_gpu.kernels import HostArray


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
        forests = forests_in(self)
        return Transaction(forests, request_id).run(_forget, forests, as_ids(ids), errors)


def _forget(transaction: Transaction, forests: list[Any], ids: HostArray, errors: str) -> Receipt:
    models = [forest._model for forest in forests]
    unknown = np.all([picking.find_ids(model, ids)[1] for model in models], axis=0)
    skipped = picking.skip_unknown_ids(models, ids, unknown, errors)
    plans = transaction.plan(Forgetting(ids=ids, errors="ignore"))
    if any(isinstance(plan, Removal) and plan.loses_a_class for plan in plans):
        raise ValueError(
            "These are the last rows of a class in one of the forests, and the calibrators depend "
            "on its classes. Calibrate again without them."
        )
    receipts = transaction.commit(plans)
    return Receipt.total(
        receipts,
        n_skipped=skipped.n_skipped,
        skipped=skipped.positions,
        seconds=transaction.seconds,
        request_id=transaction.request_id,
        fingerprint_before=_joined(each.fingerprint_before for each in receipts),
        fingerprint_after=_joined(each.fingerprint_after for each in receipts),
    )


def _joined(fingerprints: Iterable[str]) -> str:
    return hashed(sorted(fingerprints))
