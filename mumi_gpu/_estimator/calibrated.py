"""One call for the several forests of a calibrated classifier."""

from typing import Any, Literal

from sklearn.calibration import CalibratedClassifierCV

from mumi_gpu._estimator.whole import requests
from mumi_gpu._model.receipt import Receipt


# Released pickles name this class by this module.
class MUMICalibratedClassifierCV(CalibratedClassifierCV):
    """What :func:`adopt` makes of a ``CalibratedClassifierCV``."""

    @property
    def fingerprint_(self) -> str:
        """A hash of its forests' fingerprints."""
        return requests.fingerprint_of(self)

    def unlearn(
        self, *, ids: Any, errors: Literal["raise", "ignore"] = "raise", request_id: Any = None
    ) -> Receipt:
        """The same as ``mumi_gpu.unlearn(self, ids=ids)``."""
        return requests.unlearn(self, ids=ids, errors=errors, request_id=request_id)
