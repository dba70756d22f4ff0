"""The boundary condition: the vote that a row would get from a forest that never saw it.

Trees that did not draw a row already vote as retraining would, but which trees those are is not
known. A leaf with none of the row's class certainly is one. Scaling up their number is unbiased for
pure leaves, but noisy, and blind in mixed ones. So a small network maps the pooled statistics of a
row's leaves to the fall in its vote. It also reads their recent mean over the row's class, which
ties it to the forest at hand, and the share of rows gone, since past edits look like evidence and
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
from mumi_gpu.kernels.cpu.features import ABSENT, COUNTED, FEW_MISSED, MISSED, MIXED, N_EVIDENCE

CONTEXT_ROWS = 256
MOST_DRIFT = 0.5
# A context's columns after the evidence. Drift is the share of rows that "local" had forgotten.
_DRIFT, _FALL, _ROWS = range(N_EVIDENCE, N_EVIDENCE + 3)
_N_ROOTS, _N_OTHERS = 21, 15
_MOST_INFLATION = 20.0
_MOST_FROM_MIXED = 1.5


class Network(NamedTuple):
    first: Array  # for a row's evidence
    first_for_class: Array  # for `class_inputs`
    second: Array
    last: Array


@functools.cache
def shipped_network() -> Network:
    weights = load(resources.files(__package__).joinpath("out_of_bag.safetensors").read_bytes())
    return Network(**{name: layer.astype(np.float64) for name, layer in weights.items()})


def gather_evidence(model: Model, leaves: Array, labels: Array, weights: Array | None) -> Array:
    device = model.forest.device
    rates, units = model.recipe.sampling.for_rows(labels, weights, device.xp)
    return device.pool_evidence(model.forest.counts, leaves, labels, rates, units)


def with_evidence(
    model: Model, context: Array, evidence: Array, labels: Array
) -> tuple[Array, Array]:
    """Blend rows into their classes' means. Also return the weight that each row got."""
    drift = min(model.n_local / max(float(model.recipe.sampling.class_rows.sum()), 1), MOST_DRIFT)
    device, xp = model.forest.device, model.forest.device.xp
    cells = (labels[:, None] * N_EVIDENCE + xp.arange(N_EVIDENCE)).ravel()
    sums = device.to_host(xp.bincount(cells, evidence.ravel(), len(context) * N_EVIDENCE))
    return _blend(context, sums, device.to_host(xp.bincount(labels, minlength=len(context))), drift)


def with_sample(model: Model, rows: Rows, weights: Array | None, network: Network) -> Model:
    """Start the context from some training rows."""
    leaves = model.forest.device.find_leaves(model.forest.original, rows.keys)
    blank = model._replace(context=blank_context(model.forest.n_classes))
    return model._replace(
        context=estimate_falls(blank, leaves, rows.labels, weights, False, network)[2]
    )


def blank_context(n_classes: int) -> Array:
    """Return a row for each class: means over its recent rows, and then their number."""
    return np.zeros((n_classes, _ROWS + 1))


def class_inputs(model: Model, context: Array, soft: bool) -> Array:
    """Return what the network is told about each class, ending in a constant."""
    sampling, min_leaf = model.recipe.sampling, model.recipe.rule.min_leaf
    by_class = sampling.units, sampling.class_rows
    return _class_inputs(context, *by_class, model.forest.n_original, min_leaf, float(soft))


def estimate_falls(
    model: Model, leaves: Array, labels: Array, weights: Array | None, soft: bool, network: Network
) -> tuple[Array, Array, Array]:
    """Return how far the rows' votes must fall, their evidence, and the new context."""
    device, xp = model.forest.device, model.forest.device.xp
    evidence = gather_evidence(model, leaves, labels, weights)
    context, row_weights = with_evidence(model, model.context, evidence, labels)
    offsets = class_inputs(model, context, soft) @ network.first_for_class
    layers = map(device.to_device, (network.first, offsets, network.second, network.last))
    falls = xp.maximum(device.run_network(evidence, labels, *layers), 0)
    context[:, _FALL] += device.to_host(xp.bincount(labels, falls, len(context))) * row_weights
    falls *= device.to_device(_corrections(context, model.forest.n_original))[labels]
    return falls, evidence, context


# The rest runs on the host. It is compiled because NumPy's overhead would double a small request.


@compiled
def _blend(context: Array, sums: Array, n_new: Array, drift: float) -> tuple[Array, Array]:
    context, weights = context.copy(), np.empty(len(context))
    for label, means in enumerate(context):
        weights[label] = 1 / max(means[_ROWS] + n_new[label], 1)
        means[_ROWS] = min(means[_ROWS] + n_new[label], CONTEXT_ROWS)
        for column in range(_ROWS):
            means[column] *= 1 - n_new[label] * weights[label]
        means[_DRIFT] += drift * n_new[label] * weights[label]
        for column in range(N_EVIDENCE):
            means[column] += sums[label * N_EVIDENCE + column] * weights[label]
    return context, weights


@inlined
def _counted_fall(means: Array, n_trees: int) -> tuple[float, float]:
    """Return a class's mean fall as absent leaves alone tell it, and how many trees told it."""
    missed = max(means[MISSED], 1e-13)
    return means[COUNTED] * (missed + FEW_MISSED) / missed, missed * max(means[_ROWS], 1) * n_trees


@compiled
def _class_inputs(
    context: Array,
    units: Array,
    class_rows: Array,
    n_trees: int,
    min_leaf: int,
    soft: float,
) -> Array:
    inputs = np.empty((len(context), N_EVIDENCE + _N_ROOTS + _N_OTHERS))
    n_rows = n_units = 0.0
    for label in range(len(context)):
        n_rows, n_units = n_rows + class_rows[label], n_units + class_rows[label] * units[label]
    for label, means in enumerate(context):
        counted, n_witnesses = _counted_fall(means, n_trees)
        trust, drift = n_witnesses / (n_witnesses + 30), means[_DRIFT]
        counted = min(counted, 1) * trust
        others = (
            max(means[_ROWS], 1) ** -0.5,
            math.sqrt(class_rows[label] / max(n_rows, 1)),
            math.log(units[label] / max(n_units / max(n_rows, 1), 1e-9)),
            trust,
            counted,
            counted / (1 + 20 * drift),
            means[ABSENT] * drift**0.5,
            min(max(n_trees, 10), 400) ** -0.5,
            1 / len(context),
            1 / min_leaf,
            drift,
            drift**0.5,
            drift * soft,
            soft,
            1.0,
        )
        for index in range(N_EVIDENCE):
            inputs[label, index] = means[index]
        for index in range(_N_ROOTS):
            inputs[label, N_EVIDENCE + index] = math.sqrt(abs(means[ABSENT + index]))
        for index in range(_N_OTHERS):
            inputs[label, N_EVIDENCE + _N_ROOTS + index] = others[index]
    return inputs


@compiled
def _corrections(context: Array, n_trees: int) -> Array:
    """Return the factors that bring each class's mean fall within what plain counting allows.

    Absent leaves give the whole fall in a fresh forest of pure leaves. Mixed leaves can add to it,
    and past edits make it look larger than it is.
    """
    factors = np.empty(len(context))
    for label, means in enumerate(context):
        counted, n_witnesses = _counted_fall(means, n_trees)
        noise = math.sqrt((counted + 1 / n_witnesses) / n_witnesses)
        least = counted / (1 + _MOST_INFLATION * means[_DRIFT]) - 2 * noise
        most = counted + _MOST_FROM_MIXED * means[MIXED] + 0.5 * noise
        estimated = max(means[_FALL], 1e-9)
        factor = min(max(estimated, least), most) / estimated
        factors[label] = min(max(factor, 0.5), 2) if n_witnesses > 30 else 1
    return factors
