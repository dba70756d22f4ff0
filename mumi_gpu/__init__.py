"""Make a trained random forest forget training rows, and show that it did."""

from ._audit import AuditReport, audit
from ._estimator import MUMIForestClassifier
from ._methods.guards import CannotForgetError
from ._receipt import Receipt

__all__ = ["AuditReport", "CannotForgetError", "MUMIForestClassifier", "Receipt", "audit"]
__version__ = "0.1.0"
