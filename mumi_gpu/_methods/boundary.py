"""The boundary condition: the vote that a row would get from a forest that never saw it.

Trees that did not draw a row already vote as retraining would, but which trees those are is not
known. A leaf with none of the row's class certainly is one. Scaling up their number is unbiased for
pure leaves, but noisy, and blind in mixed ones. So a small network maps the pooled statistics of a
row's leaves to the fall in its vote. It also reads their recent mean over the row's class, which
ties it to the forest at hand, and the share of rows gone, since past edits look like evidence.
Finally each class's mean is held within the bounds that plain counting sets.

`bench.calibrate` fits the weights in `boundary.safetensors`, on generated problems only.
"""

import functools
from dataclasses import replace
from importlib import resources
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load

from .._input import Rows
from .._model import Model
from ..kernels.common import Array
from ..kernels.evidence import ABSENT, MIXED, N_EVIDENCE

CONTEXT_ROWS = 256
MOST_DRIFT = 0.5
# A context's columns after the evidence. Drift is the share of rows that "local" had forgotten.
_DRIFT, _FALL, _ROWS = range(N_EVIDENCE, N_EVIDENCE + 3)
_MOST_INFLATION = 20.0
_MOST_FROM_MIXED = 1.5


class Network(NamedTuple):
    first: Array  # for a row's evidence
    first_for_class: Array  # for `class_inputs`
    second: Array
    last: Array


@functools.cache
def shipped_network() -> Network:
    weights = load(resources.files(__package__).joinpath("boundary.safetensors").read_bytes())
    return Network(**{name: layer.astype(np.float64) for name, layer in weights.items()})


def gather_evidence(model: Model, leaves: Array, labels: Array, weights: Array | None) -> Array:
    device = model.forest.device
    rates, units = model.recipe.sampling.for_rows(labels, weights, device.xp)
    return device.pool_evidence(model.forest.counts, leaves, labels, rates, units)


def with_evidence(
    model: Model, context: Array, evidence: Array, labels: Array
) -> tuple[Array, Array]:
    """Blend rows into their classes' means. Also return the weight that each row got."""
    device, shape = model.forest.device, (len(context), N_EVIDENCE)
    cells = (labels[:, None] * N_EVIDENCE + device.xp.arange(N_EVIDENCE)).ravel()
    sums = device.to_host(device.xp.bincount(cells, evidence.ravel(), shape[0] * shape[1]))
    n_new = device.to_host(device.xp.bincount(labels, minlength=shape[0]))
    drift = min(model.n_local / max(float(model.recipe.sampling.class_rows.sum()), 1), MOST_DRIFT)
    context, weights = context.copy(), 1 / np.maximum(context[:, _ROWS] + n_new, 1)
    context[:, _ROWS] = np.minimum(context[:, _ROWS] + n_new, CONTEXT_ROWS)
    context[:, :_ROWS] *= 1 - (n_new * weights)[:, None]
    context[:, :N_EVIDENCE] += sums.reshape(shape) * weights[:, None]
    context[:, _DRIFT] += drift * n_new * weights
    return context, weights


def with_sample(model: Model, rows: Rows, weights: Array | None, network: Network) -> Model:
    """Start the context from some training rows."""
    leaves = model.forest.device.find_leaves(model.forest.original, rows.keys)
    blank = replace(model, context=blank_context(model.forest.n_classes))
    return replace(
        model, context=estimate_falls(blank, leaves, rows.labels, weights, False, network)[2]
    )


def blank_context(n_classes: int) -> Array:
    """Return a row for each class: means over its recent rows, and then their number."""
    return np.zeros((n_classes, _ROWS + 1))


def _counted_falls(model: Model, context: Array) -> tuple[Array, Array]:
    """Return each class's mean fall as absent leaves alone tell it, and how many trees told it."""
    missed = np.exp(-np.minimum(model.recipe.sampling.rates, 30))
    n_witnesses = missed * np.maximum(context[:, _ROWS], 1) * model.forest.n_original
    return context[:, ABSENT] * (1 / missed - 1), n_witnesses


def class_inputs(model: Model, context: Array, soft: bool) -> Array:
    """Return what the network is told about each class, ending in a constant."""
    sampling, drift, means = model.recipe.sampling, context[:, _DRIFT], context[:, :N_EVIDENCE]
    shares = sampling.class_rows / max(sampling.class_rows.sum(), 1)
    counted, n_witnesses = _counted_falls(model, context)
    trust = n_witnesses / (n_witnesses + 30)
    counted = np.minimum(counted, 1) * trust
    n_trees = min(max(model.forest.n_original, 10), 400)
    others = np.broadcast_arrays(
        np.maximum(context[:, _ROWS], 1) ** -0.5,
        np.sqrt(shares),
        np.log(sampling.units / max(shares @ sampling.units, 1e-9)),
        trust,
        counted,
        counted / (1 + 20 * drift),
        means[:, ABSENT] * drift**0.5,
        n_trees**-0.5,
        1 / len(context),
        1 / model.recipe.rule.min_leaf,
        drift,
        drift**0.5,
        drift * soft,
        soft,
        1,
    )
    roots = np.sqrt(np.abs(means[:, ABSENT:-3]))
    return np.concatenate([means, roots, np.array(others).T], axis=1)


def _corrections(model: Model, context: Array) -> Array:
    """Return the factors that bring each class's mean fall within what plain counting allows.

    Absent leaves give the whole fall in a fresh forest of pure leaves. Mixed leaves can add to it,
    and past edits make it look larger than it is.
    """
    counted, n_witnesses = _counted_falls(model, context)
    noise = np.sqrt((counted + 1 / n_witnesses) / n_witnesses)
    least = counted / (1 + _MOST_INFLATION * context[:, _DRIFT]) - 2 * noise
    most = counted + _MOST_FROM_MIXED * context[:, MIXED] + 0.5 * noise
    estimated = np.maximum(context[:, _FALL], 1e-9)
    return np.where(
        n_witnesses > 30, np.clip(np.clip(estimated, least, most) / estimated, 0.5, 2), 1
    )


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
    if weights is None:  # counting needs one rate for the whole class
        falls *= device.to_device(_corrections(model, context))[labels]
    return falls, evidence, context
