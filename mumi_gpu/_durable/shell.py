"""The *shell* of an estimator: its wrappers and steps, with an unfitted stand-in for each forest.

skops stores it, since it runs no code on load but that of the types which it is told to trust.
"""

import copy
from collections.abc import Collection
from importlib import import_module
from typing import Any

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
    "sklearn.feature_selection._univariate_selection",
    "sklearn.metrics._classification",
    "sklearn.metrics._ranking",
    "sklearn.metrics._regression",
    "sklearn.metrics._scorer",
    "sklearn.model_selection._split",
    "sklearn.utils._metadata_requests",
)
_TRUSTED_TYPES = {"numpy.dtype", "numpy.number", "builtins.object", "datetime.date"}


def dumps(estimator: Any, forests: list[FittedForest]) -> bytes:
    import skops.io  # slow, and not needed for a bare forest

    stand_ins = {id(forest): type(forest)() for forest in forests}
    for forest in forests:
        keep_metadata_requests(forest, stand_ins[id(forest)])
    # deepcopy takes what is already in its memo as the copy, so the forests are never copied.
    return bytes(skops.io.dumps(copy.deepcopy(estimator, stand_ins)))


def loads(content: bytes, trusted: Collection[str]) -> Any:
    import skops.io

    names = skops.io.get_untrusted_types(data=content)
    if unknown := [name for name in names if name not in trusted and not _is_usual(name)]:
        raise ValueError(
            f"its estimator has parts whose code would run when it is used: {unknown}. If you "
            "trust them, list these names in trusted="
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
