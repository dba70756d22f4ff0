"""Carry a change of an encoder's feature names through the pipeline that it is in."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator

from mumi_gpu._estimator.whole import steps
from mumi_gpu._estimator.whole.wrappers import forests_in, wrappers_in
from mumi_gpu._forest.journal import Journal

# Where a ``ColumnTransformer`` keeps the names of the columns that each of its parts takes.
_COLUMN_LISTS = ("transformers", "transformers_", "_columns", "_remainder")


class FeatureNames:
    """The names that each part of a pipeline gives its output, before an encoder is changed."""

    def __init__(self, pipeline: Any) -> None:
        self._old = [(part, _names_out(part)) for part in _parts_of(pipeline)]

    def update(self, journal: Journal) -> None:
        """Ask each part in turn for its names, since it may derive them in any way."""
        renamed: dict[str, str] = {}
        for part, old_names in self._old:
            if isinstance(part, ColumnTransformer):
                _unfit_templates(part, journal)
            for attribute, value in list(vars(part).items()):
                if renamed and ("feature_names" in attribute or attribute in _COLUMN_LISTS):
                    journal.assign(part, attribute, _with_new_names(value, renamed))
            pairs = zip(old_names, _names_out(part), strict=True)
            renamed |= {old: new for old, new in pairs if new != old}


def _parts_of(pipeline: Any) -> Iterator[Any]:
    """Yield every estimator in a pipeline, after all those from which it takes names."""

    def with_children(step: Any) -> Iterator[Any]:
        step = step.estimator if isinstance(step, FrozenEstimator) else step
        for _, child in steps.children_of(step) or ():
            yield from with_children(child)
        yield step

    wrappers = list(wrappers_in(pipeline))
    for wrapper in wrappers:
        for _, step in wrapper.steps:
            yield from with_children(step)
    yield from (wrapper.estimator for wrapper in wrappers)
    yield from forests_in(pipeline)


def _names_out(part: Any) -> list[str]:
    try:
        return list(part.get_feature_names_out())
    except AttributeError:  # it, or a step in it, does not name its output
        return []


def _unfit_templates(columns: ColumnTransformer, journal: Journal) -> None:
    """An encoder that it was given to clone may have been fitted too."""
    unfitted = [
        (name, clone(part, safe=False), *rest) for name, part, *rest in columns.transformers
    ]
    journal.assign(columns, "transformers", unfitted)


def _with_new_names(value: Any, renamed: dict[str, str]) -> Any:
    if isinstance(value, str):
        return renamed.get(value, value)
    if isinstance(value, list | tuple):
        return type(value)(_with_new_names(item, renamed) for item in value)
    if isinstance(value, np.ndarray | pd.Index) and value.dtype.kind in "OU":
        return np.array([renamed.get(name, name) for name in value], object)
    return value
