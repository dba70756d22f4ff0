"""Check the estimator's settings, each just before it is used."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mumi_gpu import _masking
from mumi_gpu._engines import KINDS

MAX_TREES = 100_000
Rule = tuple[str, Callable[[Any], bool]]
_INT = (int, np.integer)
_REAL = (*_INT, float, np.floating)


def _is_number(value: Any, kind: Any = _REAL) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and math.isfinite(value)


def _one_of(*options: str | None) -> Rule:
    return " or ".join(map(repr, options)), lambda v: isinstance(v, str | None) and v in options


def _int_from(least: int) -> Rule:
    return f"an int of at least {least}", lambda v: _is_number(v, _INT) and v >= least


def _either(*rules: Rule) -> Rule:
    return " or ".join(text for text, _ in rules), lambda v: any(test(v) for _, test in rules)


_NONE = _one_of(None)
_FRACTION: Rule = (
    "a float in (0, 1]",
    lambda v: _is_number(v) and not _is_number(v, _INT) and 0 < v <= 1,
)
_POSITIVE: Rule = ("a positive number", lambda v: _is_number(v) and v > 0)
_NOT_NEGATIVE: Rule = ("a number of at least 0", lambda v: _is_number(v) and v >= 0)
_BOOL: Rule = ("a bool", lambda v: isinstance(v, bool | np.bool_))
_WEIGHTS: Rule = (
    "a dict of non-negative weights",
    lambda v: isinstance(v, dict) and all(_is_number(w) and w >= 0 for w in v.values()),
)

RULES: dict[str, Rule] = {
    "n_estimators": (
        f"an int from 1 to {MAX_TREES:,}",
        lambda v: _is_number(v, _INT) and 0 < v <= MAX_TREES,
    ),
    "criterion": _one_of("gini", "entropy", "log_loss"),
    "splitter": _one_of("best", "random"),
    "max_depth": _either(_int_from(1), _NONE),
    "min_samples_split": _either(_int_from(2), _FRACTION),
    "min_samples_leaf": _either(_int_from(1), _FRACTION),
    "max_features": _either(_int_from(1), _FRACTION, _one_of("sqrt", "log2", None)),
    "max_leaf_nodes": _either(_int_from(2), _NONE),
    "min_weight_fraction_leaf": (
        "a number from 0 to 0.5",
        lambda v: _is_number(v) and 0 <= v <= 0.5,
    ),
    "min_impurity_decrease": _NOT_NEGATIVE,
    "ccp_alpha": _NOT_NEGATIVE,
    "bootstrap": _BOOL,
    "max_samples": _either(_POSITIVE, _NONE),
    "class_weight": _either(_WEIGHTS, _one_of("balanced", "balanced_subsample", None)),
    "n_jobs": _either(("an int other than 0", lambda v: _is_number(v, _INT) and v != 0), _NONE),
    "random_state": _either(
        _int_from(0), ("a RandomState", lambda v: isinstance(v, np.random.RandomState)), _NONE
    ),
    "verbose": _either(_BOOL, _int_from(0)),
    "method": _one_of("auto", *KINDS, *_masking.METHODS),
    "n_image_trees": _either(_int_from(1), _one_of("auto")),
    "image_weight": _POSITIVE,
    "cell_size": _int_from(1),
    "voting": _one_of("hard", "soft"),
    "device": _one_of("auto", "gpu", "cpu"),
    "oob_score": _either(_BOOL, ("a function", callable)),
    "with_rows": _BOOL,
    "replace": _BOOL,
    "refit": _BOOL,
    "sync": _BOOL,
    "errors": _one_of("raise", "ignore"),
}


_FOR_REGRESSION: dict[str, Rule] = {
    "criterion": _one_of("squared_error"),
    "method": (
        "'auto', 'exact' or 'regrow' ('local' and 'global' are defined on class votes)",
        _one_of("auto", *KINDS)[1],
    ),
}


def check(name: str, value: Any, regression: bool = False) -> None:
    expected, test = (regression and _FOR_REGRESSION.get(name)) or RULES[name]
    if not test(value):
        raise ValueError(f"The {name!r} parameter must be {expected}, got {value!r}.")


def check_settings(estimator: Any, names: Iterable[str]) -> None:
    for name in names:
        if hasattr(estimator, name):  # the regressor has fewer
            check(name, getattr(estimator, name), estimator._regression)
