"""Make a trained random forest forget training rows, and show that it did."""

from mumi_gpu._audit.audit import audit
from mumi_gpu._audit.report import AuditReport
from mumi_gpu._estimator import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._estimator.composites import adopt
from mumi_gpu._methods.base import CannotForgetError
from mumi_gpu._methods.receipt import Receipt

__all__ = [
    "AuditReport",
    "CannotForgetError",
    "MUMIForestClassifier",
    "MUMIForestRegressor",
    "Receipt",
    "adopt",
    "audit",
]
__version__ = "0.2.0"
