"""Make a trained random forest forget training rows, and show that it did."""

from mumi_gpu._audit.audit import audit
from mumi_gpu._audit.report import AuditReport
from mumi_gpu._durable.model import DurableModel
from mumi_gpu._estimator import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._estimator.whole.chain import verify_receipts
from mumi_gpu._estimator.whole.requests import learn, unlearn
from mumi_gpu._estimator.whole.syncing import adopt, sync
from mumi_gpu._io.container import SaveConflictError
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._model.request import CannotForgetError
from mumi_gpu._version import __version__ as __version__

__all__ = [
    "AuditReport",
    "CannotForgetError",
    "DurableModel",
    "MUMIForestClassifier",
    "MUMIForestRegressor",
    "Receipt",
    "SaveConflictError",
    "adopt",
    "audit",
    "learn",
    "sync",
    "unlearn",
    "verify_receipts",
]
