"""The measures of forgetting, with their intervals."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from mumi_gpu.kernels import Array

# A measure fails when its whole interval is further than its tolerance from the ideal.
AUC_TOLERANCE = 0.01
BIAS_TOLERANCE = 0.02
DISTANCE_TOLERANCE = 1.0
_Z = 2.576  # 99%


@dataclass(frozen=True)
class Measure:
    """An estimate, the half-width of its 99% interval, and its value after retraining."""

    value: float
    margin: float
    ideal: float
    tolerance: float

    @property
    def fails(self) -> bool:
        return abs(self.value - self.ideal) > self.tolerance + self.margin


def _share_below(values: Array, others: Array) -> Array:
    others = np.sort(others)
    return (np.searchsorted(others, values) + np.searchsorted(others, values, "right")) / (
        2 * len(others)
    )


def matched_auc(
    ours: Array, labels: Array, theirs: Array, their_labels: Array
) -> tuple[float, float]:
    """Return the AUC between rows of the same class, and its margin if both came from one source.

    Across classes, a request for one easy class would look remembered however well it was
    forgotten.
    """
    n_matched = int(np.isin(labels, their_labels).sum())
    if not n_matched:
        raise ValueError("held_out has no rows of the forgotten rows' classes.")
    auc = variance = 0.0
    for label in np.intersect1d(labels, their_labels):
        own, other = ours[labels == label], theirs[their_labels == label]
        both, share = np.concatenate([own, other]), len(own) / n_matched
        auc += share * _share_below(own, other).mean()
        # The Mann-Whitney variance, with ties.
        variance += (
            share**2 * _share_below(both, both).var(ddof=1) * (1 / len(own) + 1 / len(other))
        )
    return float(auc), _Z * math.sqrt(variance)


def bias_and_distance(confidence: Array, references: Array) -> dict[str, Measure]:
    def margin(values: Array) -> float:
        return (
            float(_Z * values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else math.inf
        )

    differences = confidence - references.mean(axis=0)
    gaps = np.abs(confidence - references).mean(axis=0)
    noise = np.mean(
        [np.abs(first - second) for first, second in combinations(references, 2)], axis=0
    )
    # References that agree exactly would make any difference infinite.
    floor = max(float(noise.mean()), 1e-3)
    distance = float(gaps.mean() / floor)
    return {
        "bias": Measure(float(differences.mean()), margin(differences), 0.0, BIAS_TOLERANCE),
        "distance": Measure(
            distance, margin(gaps - distance * noise) / floor, 1.0, DISTANCE_TOLERANCE
        ),
    }
