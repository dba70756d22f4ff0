"""Check the sample weights of a model that is not exact, without keeping any row's weight.

Such a model holds each weight divided by a scale for its class, and rounded. Weights that are given
again are rounded differently, so a hash would refuse them. Instead, each row adds a random factor
times a bounded function of its weight to a sum, which rounding hardly moves.
"""

import hashlib
import math
from typing import NamedTuple, Self

import numpy as np

from mumi_gpu._data.row_index import digests_of
from mumi_gpu._data.vectors import class_means, relative_weights
from mumi_gpu.kernels import HostArray

_N_SUMS = 2
# A sum may be off by these, times the root of the number of rows: all, and those of unknown weight.
_ROUNDING = 2e-5
_UNKNOWN_WEIGHT = 3.0


class WeightCheck(NamedTuple):
    seed: int  # of the factors; it differs between sets, so two files' sums cannot be subtracted
    sums: list[float]  # empty if the weights' scale cannot be restored, and any will pass
    levels: list[float] | None  # each class's geometric mean weight, if the labels were known

    @classmethod
    def of(
        cls, digests: HostArray, weights: HostArray, labels: HostArray | None, scales: HostArray
    ) -> Self:
        """`scales` has the sample weight of each class's held weight 1, or 0 if not known."""
        seed = int.from_bytes(hashlib.sha256(np.sort(digests).data).digest()[:6], "little")
        if labels is None:
            return cls(seed, _sums(digests, weights, seed) if scales.all() else [], None)
        levels = _geometric_means(weights, labels, len(scales))
        return cls(seed, _sums(digests, weights, seed), levels.tolist())

    def restored(
        self,
        digests: HostArray,
        given: HostArray,
        labels: HostArray,
        scales: HostArray,
        n_unknown: int,
    ) -> HostArray | None:
        """Return `given` weights as the model held them, or None if they are other weights.

        `n_unknown` rows are missing, or were held with a weight that the model had to guess.
        """
        relative = relative_weights(given, labels)
        relative = np.ones(len(given)) if relative is None else relative
        means = class_means(given, labels, len(scales))
        factors = np.divide(means, scales, np.ones(len(scales)), where=scales > 0)
        if self.levels is not None:
            own = _geometric_means(relative, labels, len(scales))
            by_level = np.divide(self.levels, own, np.ones(len(own)), where=own > 0)
            # Missing rows move a level, but only a level shows weights that come in other units.
            agree = (scales > 0) & (factors < 2 * by_level) & (by_level < 2 * factors)
            factors = np.where(agree & (n_unknown > 0), factors, by_level)
        with np.errstate(over="ignore"):
            weights = (relative * factors[labels]).astype(np.float32)
        if not np.isfinite(weights).all():
            return None
        tolerance = _ROUNDING * math.sqrt(len(given)) + _UNKNOWN_WEIGHT * math.sqrt(n_unknown)
        pairs = zip(self.sums, _sums(digests, weights, self.seed), strict=False)
        return weights if all(abs(kept - found) <= tolerance for kept, found in pairs) else None


def _sums(digests: HostArray, weights: HostArray, seed: int) -> list[float]:
    # On a scale of logarithms, a row that is far heavier does not make the others look alike.
    logs = np.log2(weights.astype(np.float64), np.zeros(len(weights)), where=weights > 0)
    bounded = np.where(weights > 0, logs / (np.abs(logs) + 4), -1)
    sums = []
    for number in range(_N_SUMS):
        bits = digests_of(digests, np.full(len(digests), seed + number, np.int64))
        factors = bits * 2.0**-63 - 1
        sums.append(math.fsum(factors * bounded))  # which does not depend on the order
    return sums


def _geometric_means(weights: HostArray, labels: HostArray, n_classes: int) -> HostArray:
    """Return that of each class's positive weights, or 0 if it has none."""
    is_positive = weights > 0
    logs = np.log2(weights[is_positive].astype(np.float64))
    means = class_means(logs, labels[is_positive], n_classes)
    return np.exp2(means) * (np.bincount(labels[is_positive], minlength=n_classes) > 0)
