"""How a forest drew its rows and grew its trees, so that new growth can follow suit."""

import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.grow import SplitRule

NO_DEPTH_LIMIT = np.iinfo(np.int32).max
Basis = Literal["known", "assumed", "unknown"]


class Sampling(NamedTuple):
    """The link between training rows and leaf counts.

    A tree draws a row of class c ``rates[c]`` times on average, and each draw adds
    ``draw_weights[c]`` to a leaf. Depending on the trainer, weights act on one or the other, so
    both are measured.
    """

    bootstrap: bool
    has_counts: bool
    basis: Basis  # of the rates and of `class_rows`
    weights_draw: bool  # whether a row's own weight scales its rate, and not its draws' weight
    lacks_weights: bool  # whether rows had weights of their own that the model was not given
    rates: HostArray
    draw_weights: HostArray
    weight_scales: HostArray  # the sample weight of a row whose own weight is 1, or 0 if not known
    class_rows: HostArray  # the rows of each class that are behind the counts, masked ones included
    # With "balanced" class weights: the sum of each class's own weights when its level was last
    # set, and what a row then added to a tree on average.
    balanced_for: HostArray | None = None
    balanced_level: float = 0.0

    def for_rows(self, labels: HostArray, weights: HostArray | None) -> tuple[HostArray, HostArray]:
        """Return each row's rate and weight per draw, on the host."""
        rates = self.rates[labels]
        draw_weights = self.draw_weights[labels]
        if weights is None:
            return rates, draw_weights
        if self.weights_draw:
            return rates * weights, draw_weights
        return rates, draw_weights * weights

    def levels(self) -> HostArray:
        """Return each class's weight, where the average row has 1."""
        weights = self.rates * self.draw_weights
        return weights * self.class_rows.sum() / (weights @ self.class_rows)

    def as_balanced(self) -> Self:
        """Note that the levels are those that balance the classes at their present sizes."""
        level = np.average(self.rates * self.draw_weights, weights=self.class_rows)
        return self._replace(balanced_for=self.class_rows * 1.0, balanced_level=float(level))

    def mean_rate(self) -> float:
        return float(np.average(self.rates, weights=self.class_rows))

    def as_settings(self, classes: HostArray) -> dict[str, Any]:
        """Return the settings that would sample like this, for a forest that has no such own."""
        settings: dict[str, Any] = {}
        if self.has_counts and self.bootstrap and self.mean_rate() < 0.98:
            settings["max_samples"] = self.mean_rate()
        if self.has_counts and not np.allclose(self.levels(), 1, rtol=0.05):
            settings["class_weight"] = dict(
                zip(classes.tolist(), self.levels().tolist(), strict=True)
            )
        return settings

    def given_rows(self, class_rows: HostArray) -> Self:
        """Replace what was estimated from the trees alone, now that the class sizes are known."""
        known = self._replace(basis="known", lacks_weights=False, class_rows=class_rows * 1.0)
        scale = np.divide(
            self.class_rows, class_rows, np.ones(len(class_rows)), where=class_rows > 0
        )
        is_sure = self.basis != "unknown" and np.allclose(scale, 1, rtol=0.05)
        if self.has_counts and not is_sure:
            if self.weights_draw:
                known = known._replace(rates=self.rates * scale)
            else:
                draw_weights = self.draw_weights * np.where(scale > 0, scale, 1)
                known = known._replace(draw_weights=draw_weights)
        return known if self.balanced_for is None else known.as_balanced()

    def with_classes(self, kept: HostArray) -> Self:
        kept_arrays: dict[str, Any] = {name: array[kept] for name, array in self._per_class()}
        return self._replace(**kept_arrays)

    def with_classes_of(self, other: Self, places: HostArray) -> Self:
        """Return this sampling with the classes of another in some of its places."""
        arrays: dict[str, Any] = {name: array.copy() for name, array in self._per_class()}
        for name, array in other._per_class():
            arrays[name][places] = array
        return self._replace(**arrays)

    def _per_class(self) -> list[tuple[str, HostArray]]:
        return [pair for pair in self._asdict().items() if isinstance(pair[1], np.ndarray)]


class Shares(NamedTuple):
    """The settings that are fractions of the rows or of a tree's weight, or else 0.

    They have scikit-learn's names.
    """

    min_samples_split: float = 0.0
    min_samples_leaf: float = 0.0
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0

    @classmethod
    def of_settings(cls, settings: dict[str, Any]) -> Self:
        shares = {name: float(settings.get(name) or 0) for name in cls._fields}
        for name in ("min_samples_split", "min_samples_leaf"):
            if isinstance(settings[name], int | np.integer):
                shares[name] = 0.0
        return cls(**shares)

    def applied_to(self, rule: SplitRule, n_rows: int, tree_weight: float) -> SplitRule:
        """Return the rule for a table that has so many rows now."""
        return rule._replace(
            min_split=count_rows(self.min_samples_split, n_rows) or rule.min_split,
            min_leaf=count_rows(self.min_samples_leaf, n_rows) or rule.min_leaf,
            min_weight=self.min_weight_fraction_leaf * tree_weight,
            min_gain=self.min_impurity_decrease * tree_weight,
        )


class TreeParams(NamedTuple):
    rule: SplitRule  # as at training; `shares` say how it follows the size of the table
    max_depth: int
    sampling: Sampling
    binned: bool  # whether thresholds may be training values from one grid, as cuML's are
    n_rows: int  # the training rows, if the model knows their number but not them; else 0
    max_leaves: int = 0  # 0 is no limit
    shares: Shares = Shares()


def uses_entropy(settings: dict[str, Any]) -> bool:
    return settings["criterion"] in ("entropy", "log_loss")


def class_weights(setting: Any, classes: HostArray) -> HostArray:
    named = setting if isinstance(setting, dict) else {}
    return np.array([named.get(label, 1) for label in classes.tolist()], np.float64)


def count_features(setting: Any, n_features: int) -> int:
    if isinstance(setting, int | np.integer):
        return min(int(setting), n_features)
    named = {"sqrt": math.sqrt(n_features), "log2": math.log2(n_features), None: n_features}
    return max(1, int(named[setting] if setting in named else setting * n_features))


def count_rows(setting: float, n_rows: int) -> int:
    return int(setting) if isinstance(setting, int | np.integer) else math.ceil(setting * n_rows)


def rows_for_draws(n_draws: float, draw_rate: float) -> float:
    """Return how many distinct rows `n_draws` bootstrap draws are, on average."""
    return float(n_draws * -np.expm1(-draw_rate) / draw_rate)
