"""The out-of-bag estimate: the vote that a row would get from a forest that never saw it.

The paper calls it the boundary condition. A row's out-of-bag trees already vote as retraining
would, but which trees those are is not known. One whose leaf has none of the row's class certainly
is. Scaling up their number is unbiased for pure leaves, but noisy, and blind in mixed ones. So a
small network maps the features of a row's leaves to the drop in its vote. It also reads their
running mean over the row's class, which ties it to the forest at hand, and the fraction of rows
forgotten, since past edits look like out-of-bag leaves and later ones undo some of this one.
Finally, plain counting bounds each class's mean.

`bench.calibrate` fits the weights in `out_of_bag.safetensors`, on generated problems only.
"""

import functools
import math
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple, TypeAlias

import numpy as np
from safetensors.numpy import load

from mumi_gpu._model import Model
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import Array, features
from mumi_gpu.kernels.cpu.common import compiled, inlined
from mumi_gpu.kernels.cpu.features import (
    ABSENT,
    COUNTED,
    FEW_MISSED,
    MISSED,
    MIXED,
    N_LEAF_FEATURES,
)

RECENT_ROWS = 256
MOST_FORGOTTEN = 0.5
# The columns of the class means that follow the leaf features.
_FORGOTTEN, _DROP, _ROWS = range(N_LEAF_FEATURES, N_LEAF_FEATURES + 3)
_N_ROOTS, _N_OTHERS = 21, 15
_MOST_INFLATION = 20.0
_MOST_FROM_MIXED = 1.5


class Network(NamedTuple):
    first: Array  # for a row's leaf_features
    first_for_class: Array  # for `class_inputs`
    second: Array
    last: Array


NetworkLoader: TypeAlias = Callable[[], Network]


class State(NamedTuple):
    n_rows: int  # forgotten by "local"
    class_means: Array  # see `blank_class_means`


class Estimate(NamedTuple):
    votes: Array  # for each row's own class, on the device
    class_means: Array  # with these rows blended in


@functools.cache
def shipped_network() -> Network:
    weights = load(resources.files(__package__).joinpath("out_of_bag.safetensors").read_bytes())
    return Network(**{name: layer.astype(np.float64) for name, layer in weights.items()})


def obstacle(sampling: Sampling) -> str | None:
    """Say why leaf counts cannot tell what out-of-bag trees would do, if they cannot."""
    if not sampling.has_counts:
        return "the forest's leaves have no counts"
    if not sampling.bootstrap:
        return "the forest was trained without bootstrap, so every tree saw every row"
    if sampling.basis == "unknown":
        return (
            "the forest was trained with weights, so its leaf counts need from_forest(forest, X, y)"
        )
    return None


def blank_class_means(n_classes: int) -> Array:
    """Return a row for each class: means over its recent rows, and then their number."""
    return np.zeros((n_classes, _ROWS + 1))


def leaf_features_of(model: Model, leaves: Array, labels: Array, weights: Array | None) -> Array:
    """`labels` and `weights` are on the host, here and below."""
    device, draws = model.forest.device, model.tree_params.sampling.for_rows(labels, weights)
    return features.pool_leaf_features(
        device, model.forest.counts, leaves, device.to_device(labels), *draws
    )


def update_class_means(
    model: Model, state: State, leaf_features: Array, labels: Array
) -> tuple[Array, Array]:
    """Blend rows into their classes' means. Also return the weight that each class's rows got."""
    n_masked, class_means = state
    device, n_rows = model.forest.device, float(model.tree_params.sampling.class_rows.sum())
    sums = features.sum_by_class(device, leaf_features, device.to_device(labels), len(class_means))
    forgotten = min(n_masked / max(n_rows, 1), MOST_FORGOTTEN)
    return _blend(
        class_means, sums.ravel(), np.bincount(labels, minlength=len(class_means)), forgotten
    )


def class_inputs(model: Model, class_means: Array, soft: bool) -> Array:
    """Return what the network is told about each class, ending in a constant."""
    sampling, min_leaf = model.tree_params.sampling, model.tree_params.rule.min_leaf
    by_class = sampling.draw_weights, sampling.class_rows
    return _class_inputs(class_means, *by_class, model.forest.n_original, min_leaf, float(soft))


def estimate(
    model: Model,
    state: State,
    leaves: Array,
    labels: Array,
    weights: Array | None,
    soft: bool,
    network: NetworkLoader,
) -> Estimate:
    device, xp = model.forest.device, model.forest.device.xp
    leaf_features, on_device = (
        leaf_features_of(model, leaves, labels, weights),
        device.to_device(labels),
    )
    class_means, shares = update_class_means(model, state, leaf_features, labels)
    offsets = device.to_device(class_inputs(model, class_means, soft) @ network().first_for_class)
    first, _, second, last = device.constants(network)
    drops = features.run_network(device, leaf_features, on_device, first, offsets, second, last)
    drops = xp.maximum(drops, 0)
    sums = features.sum_by_class(device, drops[:, None], on_device, len(class_means))
    class_means[:, _DROP] += sums[:, 0] * shares
    drops *= device.to_device(_corrections(class_means, model.forest.n_original)[labels])
    return Estimate(leaf_features[:, int(soft)] - drops, class_means)


# The rest runs on the host. It is compiled because NumPy's overhead would double a small request.


@compiled
def _blend(class_means: Array, sums: Array, n_new: Array, forgotten: float) -> tuple[Array, Array]:
    class_means, weights = class_means.copy(), np.empty(len(class_means))
    for label, means in enumerate(class_means):
        weights[label] = 1 / max(means[_ROWS] + n_new[label], 1)
        means[_ROWS] = min(means[_ROWS] + n_new[label], RECENT_ROWS)
        for column in range(_ROWS):
            means[column] *= 1 - n_new[label] * weights[label]
        means[_FORGOTTEN] += forgotten * n_new[label] * weights[label]
        for column in range(N_LEAF_FEATURES):
            means[column] += sums[label * N_LEAF_FEATURES + column] * weights[label]
    return class_means, weights


@inlined
def _counted_drop(means: Array, n_trees: int) -> tuple[float, float]:
    """Return a class's mean drop as absent leaves alone tell it, and how many trees told it."""
    missed = max(means[MISSED], 1e-13)
    return means[COUNTED] * (missed + FEW_MISSED) / missed, missed * max(means[_ROWS], 1) * n_trees


@compiled
def _class_inputs(
    class_means: Array,
    draw_weights: Array,
    class_rows: Array,
    n_trees: int,
    min_leaf: int,
    soft: float,
) -> Array:
    inputs = np.empty((len(class_means), N_LEAF_FEATURES + _N_ROOTS + _N_OTHERS))
    n_rows = total_weight = 0.0
    for label in range(len(class_means)):
        n_rows, total_weight = (
            n_rows + class_rows[label],
            total_weight + class_rows[label] * draw_weights[label],
        )
    for label, means in enumerate(class_means):
        counted, n_witnesses = _counted_drop(means, n_trees)
        trust, forgotten = n_witnesses / (n_witnesses + 30), means[_FORGOTTEN]
        counted = min(counted, 1) * trust
        others = (
            max(means[_ROWS], 1) ** -0.5,
            math.sqrt(class_rows[label] / max(n_rows, 1)),
            math.log(draw_weights[label] / max(total_weight / max(n_rows, 1), 1e-9)),
            trust,
            counted,
            counted / (1 + 20 * forgotten),
            means[ABSENT] * forgotten**0.5,
            min(max(n_trees, 10), 400) ** -0.5,
            1 / len(class_means),
            1 / min_leaf,
            forgotten,
            forgotten**0.5,
            forgotten * soft,
            soft,
            1.0,
        )
        for index in range(N_LEAF_FEATURES):
            inputs[label, index] = means[index]
        for index in range(_N_ROOTS):
            inputs[label, N_LEAF_FEATURES + index] = math.sqrt(abs(means[ABSENT + index]))
        for index in range(_N_OTHERS):
            inputs[label, N_LEAF_FEATURES + _N_ROOTS + index] = others[index]
    return inputs


@compiled
def _corrections(class_means: Array, n_trees: int) -> Array:
    """Return the factors that bring each class's mean drop within what plain counting allows.

    Absent leaves give the whole drop in a fresh forest of pure leaves. Mixed leaves can add to it,
    and past edits make it look larger than it is.
    """
    factors = np.empty(len(class_means))
    for label, means in enumerate(class_means):
        counted, n_witnesses = _counted_drop(means, n_trees)
        noise = math.sqrt((counted + 1 / n_witnesses) / n_witnesses)
        least = counted / (1 + _MOST_INFLATION * means[_FORGOTTEN]) - 2 * noise
        most = counted + _MOST_FROM_MIXED * means[MIXED] + 0.5 * noise
        estimated = max(means[_DROP], 1e-9)
        factor = min(max(estimated, least), most) / estimated
        factors[label] = min(max(factor, 0.5), 2) if n_witnesses > 30 else 1
    return factors
