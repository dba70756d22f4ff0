"""The *shell* of an estimator: its wrappers and steps, with an unfitted stand-in for each forest.

skops stores it, since it runs no code on load but that of the types which it is told to trust.
"""

import copy
import io
import pickle
from collections.abc import Collection
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.whole.adoption import keep_metadata_requests
from mumi_gpu._estimator.whole.steps import steps_in

# skops trusts scikit-learn's estimators by itself. These modules define their usual other parts.
_TRUSTED_MODULES = (
    "mumi_gpu._estimator.calibrated",
    "mumi_gpu._estimator.classifier",
    "mumi_gpu._estimator.regressor",
    "sklearn.calibration",
    "sklearn.compose._column_transformer",
    "sklearn.feature_selection._mutual_info",
    "sklearn.feature_selection._univariate_selection",
    "sklearn.metrics._classification",
    "sklearn.metrics._ranking",
    "sklearn.metrics._regression",
    "sklearn.metrics._scorer",
    "sklearn.model_selection._split",
    "sklearn.utils._metadata_requests",
)
_TRUSTED_TYPES = {
    "mumi_gpu._durable.shell.Distribution",
    "numpy.dtype",
    "numpy.number",
    "builtins.object",
    "datetime.date",
}


class Distribution:
    """Takes the place of one of SciPy's in a randomised search, which skops cannot store."""

    def __init__(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.name = name
        self.args = args
        self.keywords = keywords

    def rvs(self, random_state: Any = None) -> Any:
        family = vars(stats)[self.name]
        return family.rvs(*self.args, **self.keywords, random_state=random_state)


class _Simplifier(pickle.Pickler):
    """Pickles an estimator without its forests, and with plain parts for some that skops lacks."""

    def __init__(self, file: io.BytesIO, forests: list[FittedForest]) -> None:
        super().__init__(file)
        self._stand_ins = {id(forest): type(forest)() for forest in forests}
        for forest in forests:
            keep_metadata_requests(forest, self._stand_ins[id(forest)])

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return copy.copy, (self._stand_ins[id(value)],)
        if isinstance(value, pd.Index):
            return np.array, (value.to_numpy(),)
        if isinstance(value, range):
            return list, (list(value),)
        if isinstance(value, stats.distributions.rv_frozen):
            return Distribution, (value.dist.name, value.args, value.kwds)
        return NotImplemented


def dumps(estimator: Any, forests: list[FittedForest], trusted: Collection[str]) -> bytes:
    """Return only what can be loaded again, since the whole file would be lost otherwise."""
    import skops.io  # slow, and not needed for a bare forest

    try:
        file = io.BytesIO()
        _Simplifier(file, forests).dump(estimator)
        content = bytes(skops.io.dumps(pickle.loads(file.getvalue())))
        loads(content, trusted)
    except _UntrustedError as error:
        raise ValueError(f"Cannot store the estimator, since {error}.") from None
    except Exception as error:  # any object's own code may run here
        raise ValueError(
            "Cannot store the estimator's steps, since skops cannot write and read one of their "
            "parts. Use named functions in place of lambdas, and text or numbers as categories. "
            f"The cause was: {error!r}"
        ) from error
    return content


class _UntrustedError(ValueError):
    pass


def loads(content: bytes, trusted: Collection[str]) -> Any:
    import skops.io

    names = skops.io.get_untrusted_types(data=content)
    if unknown := [name for name in names if name not in trusted and not _is_usual(name)]:
        raise _UntrustedError(
            f"it has parts whose code would run when it is used: {unknown}. If you trust them, "
            "list these names in trusted="
        )
    return skops.io.loads(content, trusted=names)


def _is_usual(name: str) -> bool:
    """A trusted module's own definitions count, but not what it has imported."""
    module, _, own_name = name.rpartition(".")
    if module not in _TRUSTED_MODULES:
        return name in _TRUSTED_TYPES
    return getattr(vars(import_module(module)).get(own_name), "__module__", None) == module


def categories_in(estimator: Any) -> list[object]:
    """Return the objects that a request replaces if it changes the shell, short of a refit."""
    return [vars(step.fitted).get("categories_") for step in steps_in(estimator)]
