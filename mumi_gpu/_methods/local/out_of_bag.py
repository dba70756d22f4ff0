"""The boundary condition: the vote that a row would get from a forest that never saw it.

Trees that did not draw a row already vote as retraining would, but which trees those are is not
known. A leaf with none of the row's class certainly is one. Scaling up their number is unbiased for
pure leaves, but noisy, and blind in mixed ones. So a small network maps the pooled statistics of a
row's leaves to the fall in its vote. It also reads their recent mean over the row's class, which
ties it to the forest at hand, and the share of rows gone, since past edits look like leaf_features and
later ones undo some of this one. Finally, plain counting bounds each class's mean.

`bench.calibrate` fits the weights in `boundary.safetensors`, on generated problems only.
"""

import functools
import math
from importlib import resources
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load

from mumi_gpu._data.tables import Rows
from mumi_gpu._model import Model
from mumi_gpu.kernels.cpu.common import Array, compiled, inlined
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
# A class_means's columns after the evidence. Drift is the share of rows that "local" had forgotten.
_FORGOTTEN, _DROP, _ROWS = range(N_LEAF_FEATURES, N_LEAF_FEATURES + 3)
_N_ROOTS, _N_OTHERS = 21, 15
_MOST_INFLATION = 20.0
_MOST_FROM_MIXED = 1.5


class Network(NamedTuple):
    first: Array  # for a row's leaf_features
    first_for_class: Array  # for `class_inputs`
    second: Array
    last: Array


@functools.cache
def shipped_network() -> Network:
    weights = load(resources.files(__package__).joinpath("out_of_bag.safetensors").read_bytes())
    return Network(**{name: layer.astype(np.float64) for name, layer in weights.items()})


def leaf_features_of(model: Model, leaves: Array, labels: Array, weights: Array | None) -> Array:
    device = model.forest.device
    rates, units = model.tree_params.sampling.for_rows(labels, weights, device.xp)
    return device.pool_leaf_features(model.forest.counts, leaves, labels, rates, units)


def update_class_means(
    model: Model, class_means: Array, leaf_features: Array, labels: Array
) -> tuple[Array, Array]:
    """Blend rows into their classes' means. Also return the weight that each row got."""
    forgotten = min(
        model.n_local / max(float(model.tree_params.sampling.class_rows.sum()), 1), MOST_FORGOTTEN
    )
    device, xp = model.forest.device, model.forest.device.xp
    cells = (labels[:, None] * N_LEAF_FEATURES + xp.arange(N_LEAF_FEATURES)).ravel()
    sums = device.to_host(
        xp.bincount(cells, leaf_features.ravel(), len(class_means) * N_LEAF_FEATURES)
    )
    return _blend(
        class_means,
        sums,
        device.to_host(xp.bincount(labels, minlength=len(class_means))),
        forgotten,
    )


def with_sample(model: Model, rows: Rows, weights: Array | None, network: Network) -> Model:
    """Start the class_means from some training rows."""
    leaves = model.forest.device.find_leaves(model.forest.original, rows.keys)
    blank = model._replace(class_means=blank_class_means(model.forest.n_classes))
    return model._replace(
        class_means=estimate_drops(blank, leaves, rows.labels, weights, False, network)[2]
    )


def blank_class_means(n_classes: int) -> Array:
    """Return a row for each class: means over its recent rows, and then their number."""
    return np.zeros((n_classes, _ROWS + 1))


def class_inputs(model: Model, class_means: Array, soft: bool) -> Array:
    """Return what the network is told about each class, ending in a constant."""
    sampling, min_leaf = model.tree_params.sampling, model.tree_params.rule.min_leaf
    by_class = sampling.units, sampling.class_rows
    return _class_inputs(class_means, *by_class, model.forest.n_original, min_leaf, float(soft))


def estimate_drops(
    model: Model, leaves: Array, labels: Array, weights: Array | None, soft: bool, network: Network
) -> tuple[Array, Array, Array]:
    """Return how far the rows' votes must fall, their evidence, and the new class_means."""
    device, xp = model.forest.device, model.forest.device.xp
    leaf_features = leaf_features_of(model, leaves, labels, weights)
    class_means, row_weights = update_class_means(model, model.class_means, leaf_features, labels)
    offsets = class_inputs(model, class_means, soft) @ network.first_for_class
    layers = map(device.to_device, (network.first, offsets, network.second, network.last))
    drops = xp.maximum(device.run_network(leaf_features, labels, *layers), 0)
    class_means[:, _DROP] += (
        device.to_host(xp.bincount(labels, drops, len(class_means))) * row_weights
    )
    drops *= device.to_device(_corrections(class_means, model.forest.n_original))[labels]
    return drops, leaf_features, class_means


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
    """Return a class's mean fall as absent leaves alone tell it, and how many trees told it."""
    missed = max(means[MISSED], 1e-13)
    return means[COUNTED] * (missed + FEW_MISSED) / missed, missed * max(means[_ROWS], 1) * n_trees


@compiled
def _class_inputs(
    class_means: Array,
    units: Array,
    class_rows: Array,
    n_trees: int,
    min_leaf: int,
    soft: float,
) -> Array:
    inputs = np.empty((len(class_means), N_LEAF_FEATURES + _N_ROOTS + _N_OTHERS))
    n_rows = n_units = 0.0
    for label in range(len(class_means)):
        n_rows, n_units = n_rows + class_rows[label], n_units + class_rows[label] * units[label]
    for label, means in enumerate(class_means):
        counted, n_witnesses = _counted_drop(means, n_trees)
        trust, forgotten = n_witnesses / (n_witnesses + 30), means[_FORGOTTEN]
        counted = min(counted, 1) * trust
        others = (
            max(means[_ROWS], 1) ** -0.5,
            math.sqrt(class_rows[label] / max(n_rows, 1)),
            math.log(units[label] / max(n_units / max(n_rows, 1), 1e-9)),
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
    """Return the factors that bring each class's mean fall within what plain counting allows.

    Absent leaves give the whole fall in a fresh forest of pure leaves. Mixed leaves can add to it,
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
