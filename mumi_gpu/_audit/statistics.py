"""The measures of forgetting, with their intervals. Rows of one group count as one observation."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from mumi_gpu._data.vectors import class_means
from mumi_gpu.kernels import HostArray

# A measure fails when its whole interval is further than its tolerance from the ideal.
AUC_TOLERANCE = 0.01
BIAS_TOLERANCE = 0.02
DISTANCE_TOLERANCE = 1.0
# The leaves' tolerance is the larger of this number, and this share of the control's value.
LEAF_TOLERANCE = 0.002
LEAF_SHARE = 0.25
_LEVEL = 0.995  # two-sided 99%
_PLAIN = 2.0  # margins from its ideal at which a control is beyond doubt


@dataclass(frozen=True)
class Measure:
    """An estimate, the half-width of its 99% interval, and its value after retraining.

    `control` is its value in reference models that kept the rows, if there are any. `sensitivity`
    is how many of its own margins that lies from the ideal, so above 1 the rows could be seen.
    `unlike_control` says that the model is significantly nearer to the ideal.
    """

    value: float
    margin: float
    ideal: float
    tolerance: float
    limits: tuple[float, float] = (-math.inf, math.inf)
    control: float | None = None
    sensitivity: float = 0.0
    unlike_control: bool = False

    @property
    def low(self) -> float:
        return max(self.value - self.margin, self.limits[0])

    @property
    def high(self) -> float:
        return min(self.value + self.margin, self.limits[1])

    @property
    def fails(self) -> bool:
        return abs(self.value - self.ideal) > self.tolerance + self.margin

    @property
    def clears(self) -> bool:
        """It had the power to see the rows, and did not."""
        return self.sensitivity > 1 and self.unlike_control

    @property
    def doubts(self) -> bool:
        """It sees kept rows plainly, and cannot tell the model from one that kept them."""
        return self.sensitivity > _PLAIN and not self.unlike_control


class Sample(NamedTuple):
    """A value for each row, with the row's class and group."""

    values: HostArray
    labels: HostArray
    groups: HostArray


def _variance_of_mean(values: HostArray, groups: HostArray) -> float:
    sums = np.bincount(groups, values - values.mean())
    return (
        float(sums @ sums * len(sums) / (len(sums) - 1) / len(values) ** 2)
        if len(sums) > 1
        else math.inf
    )


def _margin(variance: float, *groups: HostArray) -> float:
    freedom = min(int(each.max()) for each in groups)
    return float(stdtrit(freedom, _LEVEL)) * math.sqrt(variance) if freedom else math.inf


def _share_below(values: HostArray, others: HostArray) -> HostArray:
    others = np.sort(others)
    return (np.searchsorted(others, values) + np.searchsorted(others, values, "right")) / (
        2 * len(others)
    )


def matched_auc(ours: Sample, theirs: Sample) -> tuple[float, float]:
    """Return the AUC between rows of the same class, and its margin if both came from one source.

    Across classes, a request for one easy class would look remembered however well it was
    forgotten.
    """
    n_matched = int(np.isin(ours.labels, theirs.labels).sum())
    if not n_matched:
        raise ValueError("held_out has no rows of the forgotten rows' classes.")
    auc = 0.0
    variances = np.zeros(2)
    ranks = [np.full(len(each.values), 0.5) for each in (ours, theirs)]
    for label in np.intersect1d(ours.labels, theirs.labels):
        own, other = (each.values[each.labels == label] for each in (ours, theirs))
        both = np.concatenate([own, other])
        share = len(own) / n_matched
        auc += share * _share_below(own, other).mean()
        # The Mann-Whitney variance, with ties.
        places = _share_below(both, both)
        variances += share**2 * places.var(ddof=1) / np.array([len(own), len(other)])
        ranks[0][ours.labels == label], ranks[1][theirs.labels == label] = np.split(
            places, [len(own)]
        )
    for side, (places, each) in enumerate(zip(ranks, (ours, theirs), strict=True)):
        if each.groups.max() and (alone := _variance_of_mean(places, np.arange(len(places)))):
            variances[side] *= max(1, _variance_of_mean(places, each.groups) / alone)
    return float(auc), _margin(variances.sum(), ours.groups, theirs.groups)


def mean_and_margin(values: HostArray, groups: HostArray) -> tuple[float, float]:
    return float(values.mean()), _margin(_variance_of_mean(values, groups), groups)


def excess(forgotten: Sample, held_out: Sample) -> tuple[float, float]:
    """Return the mean and margin of the forgotten rows' values, less those of their classes.

    The values are differences between models, and held-out rows take out what all rows share.
    """
    n_classes = max(forgotten.labels.max(), held_out.labels.max()) + 1
    levels = class_means(held_out.values, held_out.labels, n_classes)
    own = forgotten.values - levels[forgotten.labels]
    mixes = [
        np.bincount(each.labels, minlength=n_classes) / len(each.labels)
        for each in (forgotten, held_out)
    ]
    others = (
        (held_out.values - levels[held_out.labels])
        * mixes[0][held_out.labels]
        / mixes[1][held_out.labels]
    )
    variance = _variance_of_mean(own, forgotten.groups) + _variance_of_mean(others, held_out.groups)
    return float(own.mean()), _margin(variance, forgotten.groups, held_out.groups)


def distance(confidence: HostArray, references: HostArray, groups: HostArray) -> Measure:
    gaps = np.abs(confidence - references).mean(axis=0)
    noise = np.mean(
        [np.abs(first - second) for first, second in combinations(references, 2)], axis=0
    )
    # References that agree exactly would make any difference infinite.
    floor = max(float(noise.mean()), 1e-3)
    ratio = float(gaps.mean() / floor)
    margin = mean_and_margin(gaps - ratio * noise, groups)[1] / floor
    return Measure(ratio, margin, 1.0, DISTANCE_TOLERANCE, (0, math.inf))
