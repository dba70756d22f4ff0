"""The out-of-bag estimate: the vote that a row would get from a forest that never saw it.

The paper calls it the boundary condition. A row's out-of-bag trees already vote as retraining
would, but which trees those are is not known. So the fall in a row's vote is taken to be a weighted
sum of eight features of its leaves. `calibration` fits the weights to a forest whose rows are at
hand, and any other forest gets `DEFAULTS`.
"""

from typing import NamedTuple

import numpy as np

from mumi_gpu._model.model import LocalState, Model
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import Array, DeviceArray, HostArray, features
from mumi_gpu.kernels.features import N_FEATURES

# For the hard and the soft vote, in the order of `kernels.cpu.features.FEATURES`. They are what
# `python -m bench.calibrate` prints, from generated problems only.
DEFAULTS = np.array(
    [
        [0.68, 0.18, 1.47, 2.23, -0.9, -1.0, 2.98, 3.1],
        [0.68, 0.19, 1.36, 2.27, -0.93, -0.93, 3.03, -3.63],
    ]
)
# A relabelled leaf looks out-of-bag to the first features, and is no longer small to the others.
# Left alone, each request would make the next one do more. These are per vote taken from a class.
_FALSE_SIGNS = 14.0 * (np.arange(N_FEATURES) < 3)
_LOST_SIGNS = 2.6 * (np.arange(N_FEATURES) < 6)
# Relabelling has already lowered the votes of the rows that shared those leaves, or raised them,
# and later requests will do more of both. Without calibration it is safer to do too little.
_HARM = 0.5
_UNCALIBRATED_HARM = 1.5
_HELP = 2.3


class Draws(NamedTuple):
    """How trees draw some rows."""

    amounts: Array  # what a row adds to the average tree, in draws of a usual row of its class
    spreads: Array  # the standard deviation of the weight that it adds
    sizes: Array  # the mean of that weight, in the trees that draw it
    misses: Array  # its chance not to be drawn


def blank_state(n_classes: int) -> LocalState:
    return LocalState(0, np.zeros((n_classes, *DEFAULTS.shape)), np.zeros((n_classes, 4)))


def state_of(model: Model) -> LocalState:
    return model.local or blank_state(model.forest.n_classes)


def obstacle(sampling: Sampling) -> str | None:
    """Say why leaf counts alone cannot tell what out-of-bag trees would do, if they cannot."""
    if not sampling.has_counts:
        return "the forest's leaves have no counts"
    if not sampling.bootstrap:
        return "the forest was trained without bootstrap, so every tree saw every row"
    if sampling.basis == "unknown":
        return (
            "the forest was trained with weights, so its leaf counts need from_forest(forest, X, y)"
        )
    return None


def draws_of(sampling: Sampling, labels: HostArray, weights: HostArray | None) -> Draws:
    """All are on the host, whose ``exp`` serves both devices."""
    rates, draw_weights = sampling.for_rows(labels, weights)
    amounts = rates * draw_weights / sampling.draw_weights[labels]
    rates = np.maximum(rates * (draw_weights > 0), 1e-6)
    misses = np.exp(-rates) * sampling.bootstrap
    sizes = np.maximum(draw_weights, 1e-30) * rates / (1 - misses)
    return Draws(amounts, draw_weights * np.sqrt(rates), sizes, misses)


def estimate(
    model: Model,
    state: LocalState,
    leaves: DeviceArray,
    labels: DeviceArray,
    draws: Draws,
    soft: bool,
) -> tuple[DeviceArray, DeviceArray]:
    """Return what `features.estimate_votes` does. `labels` and `draws` are on the device."""
    forest = model.forest
    sampling = model.tree_params.sampling
    n_draws = np.maximum(sampling.class_rows * sampling.rates, 1e-9) * forest.n_original
    # Each is a column with a share for each class: the votes that earlier relabelling took from it
    # and gave to it, and those again times the number of its other draws in the same leaves.
    shares = state.relabelled / n_draws[:, None]
    taken, given, harm, help_ = np.hsplit(shares, 4)
    weights = DEFAULTS[int(soft)] + state.adjustments[:, int(soft)]
    # Make up for the signs that those leaves no longer show, and for those that they show falsely.
    weights *= (1 + _LOST_SIGNS * (taken + 2 * given)) / (1 + _FALSE_SIGNS * taken)
    # A class's rows have already had this much of their fall, or of its opposite.
    offsets = _HELP * help_ - (_HARM if state.n_votes else _UNCALIBRATED_HARM) * harm
    coefficients = np.concatenate([weights, offsets], axis=1)
    rows = labels, draws.sizes, draws.misses, forest.device.to_device(coefficients)
    return features.estimate_votes(forest.device, forest.counts, leaves, *rows, soft)
