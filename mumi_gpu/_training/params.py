"""How a forest drew its rows and grew its trees, so that new growth can follow suit."""

import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mumi_gpu.kernels import Array
from mumi_gpu.kernels.grow import SplitRule

NO_DEPTH_LIMIT = np.iinfo(np.int32).max


class Sampling(NamedTuple):
    """The link between training rows and leaf counts.

    A tree draws a row of class c ``rates[c]`` times on average, and each draw adds
    ``draw_weights[c]`` to a leaf. Depending on the trainer, weights act on one or the other, so
    both are measured.
    """

    bootstrap: bool
    has_counts: bool
    basis: Literal["known", "assumed", "unknown"]  # of the rates and of `class_rows`
    weights_draw: bool  # whether a row's own weight scales its rate, and not its draws' weight
    lacks_weights: bool  # whether rows had weights of their own that the model was not given
    rates: Array
    draw_weights: Array
    weight_scales: Array  # the sample weight of a row whose own weight is 1, or 0 if not known
    class_rows: Array  # the rows of each class that are behind the counts, masked ones included

    def for_rows(self, labels: Array, weights: Array | None) -> tuple[Array, Array]:
        """Return each row's rate and weight per draw, on the host."""
        rates, draw_weights = self.rates[labels], self.draw_weights[labels]
        if weights is None:
            return rates, draw_weights
        if self.weights_draw:
            return rates * weights, draw_weights
        return rates, draw_weights * weights

    def levels(self) -> Array:
        """Return each class's weight, where the average row has 1."""
        weights = self.rates * self.draw_weights
        return weights * self.class_rows.sum() / (weights @ self.class_rows)

    def mean_rate(self) -> float:
        return float(np.average(self.rates, weights=self.class_rows))

    def as_settings(self, classes: Array) -> dict[str, Any]:
        """Return the settings that would sample like this, for a forest that has no such own."""
        settings: dict[str, Any] = {}
        if self.has_counts and self.bootstrap and self.mean_rate() < 0.98:
            settings["max_samples"] = self.mean_rate()
        if self.has_counts and not np.allclose(self.levels(), 1, rtol=0.05):
            settings["class_weight"] = dict(
                zip(classes.tolist(), self.levels().tolist(), strict=True)
            )
        return settings

    def given_rows(self, class_rows: Array) -> Self:
        """Replace what was estimated from the trees alone, now that the class sizes are known."""
        known = self._replace(basis="known", lacks_weights=False, class_rows=class_rows * 1.0)
        scale = np.divide(
            self.class_rows, class_rows, np.ones(len(class_rows)), where=class_rows > 0
        )
        if not self.has_counts or (self.basis != "unknown" and np.allclose(scale, 1, rtol=0.05)):
            return known
        if self.weights_draw:
            return known._replace(rates=self.rates * scale)
        return known._replace(draw_weights=self.draw_weights * np.where(scale > 0, scale, 1))

    def with_classes(self, kept: Array) -> Self:
        return self._replace(
            rates=self.rates[kept],
            draw_weights=self.draw_weights[kept],
            weight_scales=self.weight_scales[kept],
            class_rows=self.class_rows[kept],
        )


class TreeParams(NamedTuple):
    rule: SplitRule
    max_depth: int
    sampling: Sampling
    binned: bool  # whether thresholds may be training values from one grid, as cuML's are
    n_rows: int  # the training rows, if the model knows their number but not them; else 0
    max_leaves: int = 0  # for our own trainer; 0 is no limit

    @property
    def is_exact(self) -> bool:
        """Whether the forest is the one that our own trainer grows on the remaining rows."""
        return self.rule.most_sorted > 0


def uses_entropy(settings: dict[str, Any]) -> bool:
    return settings["criterion"] in ("entropy", "log_loss")


def class_weights(setting: Any, classes: Array) -> Array:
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
