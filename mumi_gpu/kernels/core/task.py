"""What a forest predicts."""

import enum

import numpy as np

# The places in a regression leaf's counts.
WEIGHT = 0
MEAN = 1


class Task(enum.Enum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"

    def __init__(self, name: str) -> None:
        # Compiled kernels are told this flag, which Numba takes more quickly than an enum.
        self.is_regression = name == "regression"

    @classmethod
    def of(cls, regression: bool) -> "Task":
        return cls.REGRESSION if regression else cls.CLASSIFICATION

    @property
    def count_type(self) -> np.dtype:
        """The type of a leaf's counts, by which both compilers specialise a kernel to the task."""
        return np.dtype(np.float64 if self.is_regression else np.float32)

    def n_counts(self, n_classes: int) -> int:
        """Return the length of a leaf's counts, which for regression are a weight and a mean."""
        return 2 if self.is_regression else n_classes
