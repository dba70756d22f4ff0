"""The one walk over scikit-learn's wrappers, down to the forests at their ends."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.utils import check_array

from mumi_gpu._data.tables import refuse_lazy
from mumi_gpu._data.vectors import on_host


class Wrapper(NamedTuple):
    estimator: Any
    kind: Literal["frozen", "pipeline", "search", "calibrated", "threshold", "target"]
    members: list[Any]  # the fitted estimators to which it passes rows
    steps: Sequence[tuple[str, Any]] = ()  # what the rows go through first, with their names

    def transform(self, X: Any) -> Any:
        """Return the table as it reaches the members. A resampler acts only in training."""
        refuse_lazy(X)
        for _, step in self.steps:
            if hasattr(step, "transform"):
                X = step.transform(X)
        return X

    def transform_targets(self, y: Any) -> Any:
        if self.kind != "target":
            return y
        column = check_array(np.reshape(on_host(y), (-1, 1)), input_name="y")
        return np.ravel(self.estimator.transformer_.transform(column))


class Arrival(NamedTuple):
    """What stands at one end of nested wrappers, with the rows as they arrive there."""

    forest: Any
    X: Any
    y: Any


def unwrap(estimator: Any) -> Wrapper | None:
    """Say what a fitted estimator wraps, or return None if it is no wrapper that we know."""
    if isinstance(estimator, FrozenEstimator):  # first, since it forwards the attributes below
        return Wrapper(estimator, "frozen", [estimator.estimator])
    if hasattr(estimator, "steps"):
        *steps, (_, last) = estimator.steps
        active = [step for step in steps if step[1] not in (None, "passthrough")]
        return Wrapper(estimator, "pipeline", [last], active)
    if hasattr(estimator, "best_estimator_"):
        return Wrapper(estimator, "search", [estimator.best_estimator_])
    if hasattr(estimator, "calibrated_classifiers_"):
        members = [each.estimator for each in estimator.calibrated_classifiers_]
        return Wrapper(estimator, "calibrated", members)
    if isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV):
        member = getattr(estimator, "estimator_", estimator.estimator)
        return Wrapper(estimator, "threshold", [member])
    if isinstance(estimator, TransformedTargetRegressor) and hasattr(estimator, "regressor_"):
        return Wrapper(estimator, "target", [estimator.regressor_])
    return None


def wrappers_in(estimator: Any) -> Iterator[Wrapper]:
    """Yield every wrapper, from the outside in."""
    if wrapper := unwrap(estimator):
        yield wrapper
        for member in wrapper.members:
            yield from wrappers_in(member)


def has_wrapper(estimator: Any, *kinds: str) -> bool:
    return any(wrapper.kind in kinds for wrapper in wrappers_in(estimator))


def forests_in(estimator: Any) -> list[Any]:
    """Return what stands at the ends of nested wrappers."""
    return [arrival.forest for arrival in arrivals(estimator, X=None, y=None)]


def arrivals(estimator: Any, X: Any, y: Any) -> list[Arrival]:
    """Pass a raw table and its targets, where they are given, through to every end."""
    wrapper = unwrap(estimator)
    if wrapper is None:
        return [Arrival(estimator, X, y)]
    X = None if X is None else wrapper.transform(X)
    y = None if y is None else wrapper.transform_targets(y)
    return [end for member in wrapper.members for end in arrivals(member, X, y)]


def templates_of(wrapper: Wrapper) -> Iterator[Any]:
    """Yield the estimators that a wrapper was given to clone. They may have been fitted too."""
    if wrapper.kind in ("pipeline", "frozen"):
        return
    yield from _estimators_among(wrapper.estimator.get_params(deep=False))
    if wrapper.kind == "search":
        yield from _estimators_among(wrapper.estimator.cv_results_["params"])


def _estimators_among(value: Any) -> Iterator[Any]:
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _estimators_among(item)


def weight_argument(estimator: Any) -> str:
    """Return the name by which an estimator's ``fit`` hands sample weights to its forest."""
    if get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        return f"{name}__{weight_argument(last)}"
    if isinstance(estimator, TransformedTargetRegressor):
        return weight_argument(estimator.regressor)
    if hasattr(estimator, "refit") or isinstance(estimator, FixedThresholdClassifier):
        return weight_argument(estimator.estimator)
    return "sample_weight"
