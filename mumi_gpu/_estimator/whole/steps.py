"""What the fitted steps around a forest keep of the rows."""

from collections.abc import Collection, Iterator
from inspect import getclosurevars, isfunction, ismethod
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, TargetEncoder
from sklearn.random_projection import BaseRandomProjection
from sklearn.utils import get_tags

from mumi_gpu._estimator import rounding
from mumi_gpu._estimator.whole.wrappers import Wrapper, wrappers_in

# An estimator that has one of these attributes keeps training rows, or trees that show them.
_KEEPS_ROWS = (
    "_fit_X",
    "X_fit_",
    "X_train_",
    "X_",
    "support_vectors_",
    "embedding_",
    "cluster_centers_indices_",
    "subcluster_centers_",
)
_KEEPS_TREES = ("tree_", "_predictors", "_Booster")
# One that has one of these multiplies rows by a matrix, whose rounding depends on the batch.
_MIXES_COLUMNS = ("components_", "random_weights_", "scalings_", "cluster_centers_", "x_rotations_")
_WRAPPERS_SHARES = {"search": "scores", "calibrated": "calibrators"}


class Step(NamedTuple):
    path: str  # its names from the outside in, joined as in ``get_params``
    fitted: Any
    is_frozen: bool = False

    def __str__(self) -> str:
        return f"{self.path} ({type(self.fitted).__name__})"


def children_of(step: Any) -> list[tuple[str, Any]] | None:
    """Return the named parts of a step that only holds others, or None for any other step."""
    if isinstance(step, ColumnTransformer):
        used = step.output_indices_
        parts = [each[:2] for each in step.transformers_ if used[each[0]] != slice(0, 0)]
    elif isinstance(step, FeatureUnion):
        parts = step.transformer_list
    elif hasattr(step, "steps"):
        parts = step.steps
    else:
        return None
    return [(name, part) for name, part in parts if not isinstance(part, str | None)]


def _flattened(step: Step) -> Iterator[Step]:
    if isinstance(step.fitted, FrozenEstimator):
        yield from _flattened(Step(step.path, step.fitted.estimator, is_frozen=True))
        return
    children = children_of(step.fitted)
    if children is None:
        yield step
    for name, child in children or ():
        yield from _flattened(Step(f"{step.path}__{name}", child, step.is_frozen))


def _steps_of(wrapper: Wrapper) -> Iterator[Step]:
    named = wrapper.steps
    if wrapper.kind == "target":
        named = [("transformer", wrapper.estimator.transformer_)]
    for name, step in named:
        yield from _flattened(Step(name, step))


def steps_in(estimator: Any) -> list[Step]:
    return [step for wrapper in wrappers_in(estimator) for step in _steps_of(wrapper)]


def refuse_steps_that_remember(estimator: Any) -> None:
    for step in steps_in(estimator):
        if hasattr(step.fitted, "fit_resample"):
            raise ValueError(
                f"Cannot take a pipeline with the resampling step {step.path!r} "
                f"({type(step.fitted).__name__}): the forest was trained on other rows than X, and "
                "copies made from a forgotten row would stay. Train with class_weight instead."
            )
        if kept := _what_is_kept(step.fitted):
            raise ValueError(
                f"The step {step} keeps {kept} of its own, so a forgotten person would stay in it. "
                "Train with a step that keeps none, such as SimpleImputer, PCA, RBFSampler or a "
                "fixed choice of columns. Or take it out of the pipeline, and fit it again "
                "yourself after each erasure."
            )


def _what_is_kept(value: Any) -> str | None:
    """Look through an estimator and all those that it holds."""
    if isinstance(value, list | tuple):
        # A long list of numbers or words has no estimator further on.
        is_plain = not value or isinstance(value[0], str | int | float)
        parts = value[:3] if is_plain else value
    elif isinstance(value, FunctionTransformer):
        parts = _held_by(value)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        attributes = vars(value)
        if isinstance(value, Nystroem) or not attributes.keys().isdisjoint(_KEEPS_ROWS):
            return "whole rows"
        if not attributes.keys().isdisjoint(_KEEPS_TREES) or "estimators_" in attributes:
            return "trees"
        parts = list(attributes.values())
    else:
        return None
    return next(filter(None, map(_what_is_kept, parts)), None)


def _held_by(step: FunctionTransformer) -> list[Any]:
    """Return the estimators that its function is a method of, or is given or closes over."""
    held = list((step.kw_args or {}).values())
    if ismethod(step.func):
        held.append(step.func.__self__)
    elif isfunction(step.func):
        variables = getclosurevars(step.func)
        held += [*variables.nonlocals.values(), *variables.globals.values()]
    return [each for each in held if isinstance(each, BaseEstimator)]


def rounding_in(estimator: Any) -> rounding.Rounding | None:
    """Say how far from its values in training a row can reach the forest, if at all."""
    matrices = [
        vars(step.fitted)[name]
        for step in steps_in(estimator)
        for name in vars(step.fitted).keys() & _MIXES_COLUMNS
    ]
    if not matrices:
        return None
    is_single = any(getattr(matrix, "dtype", None) == np.float32 for matrix in matrices)
    return rounding.SINGLE if is_single else rounding.DOUBLE


def cross_fitted_step(estimator: Any) -> Step | None:
    """Return a step that gives rows other values in ``transform`` than it did in training."""
    found = (step for step in steps_in(estimator) if isinstance(step.fitted, TargetEncoder))
    return next((step for step in found if not step.is_frozen), None)


def holding_shares(estimator: Any, cleaned: Collection[Any]) -> tuple[str, ...]:
    """Name all but the forests and the `cleaned` encoders that were fitted on rows."""
    names = []
    for wrapper in wrappers_in(estimator):
        kind = type(wrapper.estimator).__name__.removeprefix("MUMI")
        if share := _WRAPPERS_SHARES.get(wrapper.kind):
            names.append(f"{share} ({kind})")
        elif wrapper.kind == "threshold" and hasattr(wrapper.estimator, "best_threshold_"):
            names.append(f"threshold ({kind})")
        for step in _steps_of(wrapper):
            if _learns_from_rows(step.fitted) and not any(step.fitted is each for each in cleaned):
                names.append(str(step))
    return tuple(dict.fromkeys(names))


def _learns_from_rows(step: Any) -> bool:
    """A step that we do not know is taken to."""
    if isinstance(step, PolynomialFeatures | BaseRandomProjection):
        return False
    if isinstance(step, FunctionTransformer):
        return any(map(_learns_from_rows, _held_by(step)))
    return not hasattr(step, "__sklearn_tags__") or bool(get_tags(step).requires_fit)
