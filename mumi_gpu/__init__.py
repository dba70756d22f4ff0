"""Make a trained random forest forget training rows, and show that it did."""

from mumi_gpu._audit.audit import AuditReport, audit
from mumi_gpu._estimator.classifier import MUMIForestClassifier
from mumi_gpu._methods.guards import CannotForgetError
from mumi_gpu._methods.receipt import Receipt

__all__ = ["AuditReport", "CannotForgetError", "MUMIForestClassifier", "Receipt", "audit"]
__version__ = "0.1.0"
