"""How a forest drew its rows and grew its trees, so that new growth can follow suit."""

import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mumi_gpu._io.readers import Source, weakest_split
from mumi_gpu.kernels import SplitRule
from mumi_gpu.kernels.cpu.common import Array

NO_DEPTH_LIMIT = np.iinfo(np.int32).max


class Sampling(NamedTuple):
    """The link between training rows and leaf counts.

    A tree draws a row of class c ``rates[c]`` times on average, and each draw adds ``units[c]`` to
    a leaf. Depending on the trainer, weights act on one or the other, so both are measured.
    """

    bootstrap: bool
    has_counts: bool
    basis: Literal["known", "assumed", "unknown"]  # of the rates and of `class_rows`
    weights_draw: bool  # whether a row's own weight scales its rate, and not its unit
    rates: Array
    units: Array
    class_rows: Array  # the training rows of each class

    def for_rows(self, labels: Array, weights: Array | None, xp: Any) -> tuple[Array, Array]:
        """Return the rate and the unit of each row."""
        rates, units = xp.asarray(self.rates)[labels], xp.asarray(self.units)[labels]
        if weights is None:
            return rates, units
        weights = xp.asarray(weights)
        return (rates * weights, units) if self.weights_draw else (rates, units * weights)

    def levels(self) -> Array:
        """Return each class's weight, where the average row has 1."""
        weights = self.rates * self.units
        return weights * self.class_rows.sum() / (weights @ self.class_rows)

    def as_settings(self, classes: Array) -> dict[str, Any]:
        """Return the settings that would sample like this, for a forest that has lost its own."""
        settings: dict[str, Any] = {}
        rate = float(np.average(self.rates, weights=self.class_rows))
        if self.has_counts and self.bootstrap and rate < 0.98:
            settings["max_samples"] = rate
        if self.has_counts and not np.allclose(self.levels(), 1, rtol=0.05):
            settings["class_weight"] = dict(
                zip(classes.tolist(), self.levels().tolist(), strict=True)
            )
        return settings

    def given_rows(self, class_rows: Array) -> Self:
        """Replace guessed rates with those that follow from the true class sizes."""
        if self.basis == "known" or not (self.bootstrap and self.has_counts):
            return self
        return self._replace(rates=self.rates * self.class_rows / np.maximum(class_rows, 1))


class TreeParams(NamedTuple):
    rule: SplitRule
    max_depth: int
    sampling: Sampling


def relative_weights(weights: Array, labels: Array) -> Array:
    """Scale row weights to a mean of 1 in each class; `Sampling` holds each class's level."""
    means = np.bincount(labels, weights) / np.maximum(np.bincount(labels), 1)
    return weights / np.where(means > 0, means, 1)[labels]


def infer_params(source: Source, settings: dict[str, Any], class_rows: Array | None) -> TreeParams:
    totals = np.array([np.ones(len(tree.left)) @ tree.counts for tree in source.trees])
    sampling = _infer_sampling(source, settings["bootstrap"], totals, class_rows)
    n_rows, entropy = round(sampling.class_rows.sum()), settings["criterion"] != "gini"
    decrease = settings["min_impurity_decrease"]
    if settings["max_leaf_nodes"] is not None:
        # Growing the best splits first, up to a number, is growing all those above some gain.
        decrease = weakest_split(source.trees, entropy)
    rule = SplitRule(
        max_features=count_features(settings["max_features"], source.n_features),
        min_split=count_rows(settings["min_samples_split"], n_rows),
        min_leaf=count_rows(settings["min_samples_leaf"], n_rows),
        min_gain=float(decrease * totals.sum(axis=1).mean()),
        entropy=entropy,
        random_splits=settings["splitter"] == "random",
    )
    return TreeParams(
        rule, int(min(settings["max_depth"] or NO_DEPTH_LIMIT, NO_DEPTH_LIMIT)), sampling
    )


def count_features(setting: Any, n_features: int) -> int:
    if isinstance(setting, int | np.integer):
        return min(int(setting), n_features)
    named = {"sqrt": math.sqrt(n_features), "log2": math.log2(n_features), None: n_features}
    return max(1, int(named[setting] if setting in named else setting * n_features))


def count_rows(setting: float, n_rows: int) -> int:
    return int(setting) if isinstance(setting, int | np.integer) else math.ceil(setting * n_rows)


def _infer_sampling(
    source: Source, bootstrap: bool, totals: Array, class_rows: Array | None
) -> Sampling:
    """Work out rates and units from `totals`, the weight of each class in each tree."""
    mean, ones = totals.mean(axis=0), np.ones(totals.shape[1])
    if not source.has_counts:
        return Sampling(
            bootstrap,
            False,
            "unknown",
            True,
            ones,
            ones,
            mean if class_rows is None else class_rows,
        )
    counts_are_draws = np.ptp(totals.sum(axis=1)) == 0 and all(
        np.array_equal(tree.counts, np.rint(tree.counts)) for tree in source.trees[:3]
    )
    weights_draw = bool(bootstrap and counts_are_draws)
    rate = source.draw_rate if bootstrap else 1.0
    basis: Literal["known", "assumed", "unknown"] = "known"
    if class_rows is not None:
        per_row = mean / np.maximum(class_rows, 1)
    elif counts_are_draws and bootstrap and rate and source.weighted is False:
        per_row = rate * ones
    elif source.leaf_rows is not None:
        per_row = _weight_per_drawn_row(source)
        if weights_draw:
            per_row = _rate_for(per_row)
        elif bootstrap:
            per_row *= -math.expm1(-(rate or 1.0))
    else:
        per_row, basis = (rate or 1.0) * ones, "unknown" if source.weighted else "assumed"
    if class_rows is None:
        class_rows = mean / np.maximum(per_row, 1e-9)
        if source.row_weights is not None:
            basis = "unknown"

    if weights_draw:
        pooled = (rate if source.weighted is False else None) or mean.sum() / class_rows.sum()
        uniform = source.weighted is False or np.allclose(per_row, pooled, rtol=0.05)
        return Sampling(
            True, True, basis, True, pooled * ones if uniform else per_row, ones, class_rows
        )
    rate = rate or 1.0
    units = np.where(per_row > 0, per_row / rate, 1)
    # Some leaf nearly always holds a single draw of a class, which gives its unit exactly.
    single = np.min(
        [np.where(t.counts > 0, t.counts, np.inf).min(axis=0) for t in source.trees[:10]], axis=0
    )
    units = np.where(np.abs(single / units - 1) < 0.2, single, units)
    return Sampling(bootstrap, True, basis, False, rate * (per_row > 0), units, class_rows)


def _weight_per_drawn_row(source: Source) -> Array:
    """Solve ``rows in a leaf = sum over classes of count / weight``, exactly if leaves are pure."""
    n_classes = source.trees[0].counts.shape[1]
    moments, rows = np.zeros((n_classes, n_classes)), np.zeros(n_classes)
    for tree, leaf_rows in zip(source.trees[:32], source.leaf_rows or (), strict=False):
        counts = tree.counts[tree.left == 0].astype(np.float64)
        shares = (counts / counts.sum(axis=1, keepdims=True)).T ** 4  # trust purer leaves more
        moments += shares @ counts
        rows += shares @ leaf_rows[tree.left == 0]
    scale = np.maximum(moments.sum(axis=1), 1e-300)
    inverse = np.linalg.lstsq(moments / scale[:, None], rows / scale)[0]
    return np.divide(1, inverse, where=inverse > 0, out=np.zeros(n_classes))


def _rate_for(draws_per_drawn_row: Array) -> Array:
    """Invert ``rate / (1 - exp(-rate))``."""
    rates = np.geomspace(1e-3, 1e7, 4000)
    return np.interp(draws_per_drawn_row, rates / -np.expm1(-rates), rates) * (
        draws_per_drawn_row > 0
    )
