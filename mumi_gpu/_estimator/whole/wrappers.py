"""The one walk over scikit-learn's wrappers, down to the forests at their ends."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from sklearn.frozen import FrozenEstimator


class Wrapper(NamedTuple):
    kind: Literal["frozen", "pipeline", "search", "calibrated"]
    members: list[Any]  # the fitted estimators to which it passes rows
    steps: Sequence[tuple[str, Any]] = ()  # what the rows go through first, with their names

    def transform(self, X: Any) -> Any:
        """Return the table as it reaches the members. A resampler acts only in training."""
        for _, step in self.steps:
            if hasattr(step, "transform"):
                X = step.transform(X)
        return X


def unwrap(estimator: Any) -> Wrapper | None:
    """Say what a fitted estimator wraps, or return None if it is no wrapper that we know."""
    if isinstance(estimator, FrozenEstimator):  # first, since it forwards the attributes below
        return Wrapper("frozen", [estimator.estimator])
    if hasattr(estimator, "steps"):
        *steps, (_, last) = estimator.steps
        active = [step for step in steps if step[1] not in (None, "passthrough")]
        return Wrapper("pipeline", [last], active)
    if hasattr(estimator, "best_estimator_"):
        return Wrapper("search", [estimator.best_estimator_])
    if hasattr(estimator, "calibrated_classifiers_"):
        members = [each.estimator for each in estimator.calibrated_classifiers_]
        return Wrapper("calibrated", members)
    return None


def forests_in(estimator: Any) -> list[Any]:
    """Return what stands at the ends of nested wrappers."""
    return [forest for forest, _ in forests_with_input(estimator, X=None)]


def forests_with_input(estimator: Any, X: Any) -> list[tuple[Any, Any]]:
    """Return what stands at the ends, each with the table as it arrives there, if one is given."""
    wrapper = unwrap(estimator)
    if wrapper is None:
        return [(estimator, X)]
    X = None if X is None else wrapper.transform(X)
    return [end for member in wrapper.members for end in forests_with_input(member, X)]
