"""The public estimator: its settings, its locks, and the way of a request."""

# Pickles name the class as a member of this package.
from mumi_gpu._estimator.classifier import MUMIForestClassifier
from mumi_gpu._estimator.regressor import MUMIForestRegressor

__all__ = ["MUMIForestClassifier", "MUMIForestRegressor"]
