"""A trained forest, and what its library tells about its training."""

from dataclasses import dataclass, field
from typing import Any

from mumi_gpu._data.replay import Replay
from mumi_gpu._forest.trees import Trees
from mumi_gpu.kernels import HostArray

# These have the same names in scikit-learn, cuML and our estimator.
SHARED_SETTINGS = (
    "n_estimators",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "max_features",
    "min_impurity_decrease",
    "bootstrap",
    "max_samples",
    "class_weight",
)


@dataclass
class Source:
    library: str
    trees: list[Trees]
    n_features: int
    classes: HostArray | None
    settings: dict[str, Any] = field(default_factory=dict)  # in our estimator's names
    tells_sampling: bool = True  # otherwise `max_samples` and `class_weight` are measured
    # Those that stand in for the measured ones, while there are no rows to measure them by.
    likely_settings: dict[str, Any] = field(default_factory=dict)
    feature_names: HostArray | None = None
    has_counts: bool = True  # otherwise leaves hold only class fractions
    binned: bool = False  # whether it has cuML's conventions
    leaf_rows: list[HostArray] | None = None  # the distinct rows in each node of each tree
    n_rows: int | None = None
    draw_rate: float | None = None  # the draws of a tree for each training row
    weighted: bool | None = None  # whether rows or classes had weights; None if unknown
    has_row_weights: bool = False  # whether weights are known to have differed within a class
    row_weights: HostArray | None = None  # in the order of training, and times those of the classes
    class_chances: HostArray | None = None  # each class's mean weight, where the average row has 1
    weight_scales: HostArray | None = None  # each class's mean sample weight
    replay: Replay | None = None
    warm_start: bool = False

    @property
    def regression(self) -> bool:
        return self.trees[0].regression


def check_criterion(criterion: Any, regression: bool) -> None:
    if regression and criterion != "squared_error":
        raise ValueError(
            f"Cannot adopt a regressor with the criterion {criterion!r}: we regrow its trees only "
            "by squared error."
        )
