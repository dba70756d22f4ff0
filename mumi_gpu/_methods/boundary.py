"""The boundary condition: the vote that a row would get from a forest that never saw it.

Trees that did not draw a row already vote as retraining would, but which trees those are is not
known. A leaf with none of the row's class certainly is one. Scaling up their number is unbiased for
pure leaves, but noisy, and blind in mixed ones. So a small network maps the pooled statistics of a
row's leaves to the fall in its vote. It also reads their recent mean over the row's class, which
ties it to the forest at hand, and the share of rows gone, since past edits look like evidence.

`bench.calibrate` fits the weights in `boundary.safetensors`, on generated problems only.
"""

import functools
from importlib import resources
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load

from .._input import Rows
from .._model import Model
from ..kernels.common import Array
from ..kernels.evidence import N_EVIDENCE

CONTEXT_ROWS = 256
MOST_DRIFT = 0.5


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


def updated_context(model: Model, evidence: Array, labels: Array) -> Array:
    """Blend these rows into each class's mean evidence, in which older rows fade."""
    device, shape = model.forest.device, (model.forest.n_classes, N_EVIDENCE)
    xp = device.xp
    cells = (labels[:, None] * N_EVIDENCE + xp.arange(N_EVIDENCE)).ravel()
    sums = device.to_host(xp.bincount(cells, evidence.ravel(), shape[0] * shape[1])).reshape(shape)
    n_new = device.to_host(xp.bincount(labels, minlength=shape[0]))[:, None]
    n_rows, means = model.context[:, :1] + n_new, model.context[:, 1:]
    means = means + (sums - n_new * means) / np.maximum(n_rows, 1)
    return np.concatenate([np.minimum(n_rows, CONTEXT_ROWS), means], axis=1)


def context_from_sample(model: Model, rows: Rows, weights: Array | None) -> Array:
    leaves = model.forest.device.find_leaves(model.forest.original, rows.keys)
    return updated_context(model, gather_evidence(model, leaves, rows.labels, weights), rows.labels)


def class_inputs(model: Model, context: Array, soft: bool) -> Array:
    """Return what the network is told about each class, ending in a constant."""
    sampling = model.recipe.sampling
    n_rows = max(sampling.class_rows.sum(), 1)
    drift = min(model.n_local / n_rows, MOST_DRIFT)
    inputs = np.empty((len(context), N_EVIDENCE + 10))
    inputs[:, :N_EVIDENCE] = context[:, 1:]
    inputs[:, -10] = np.maximum(context[:, 0], 1) ** -0.5
    inputs[:, -9] = np.sqrt(sampling.class_rows / n_rows)
    inputs[:, -8] = np.log(
        sampling.units
        * (sampling.class_rows.sum() / max(sampling.class_rows @ sampling.units, 1e-9))
    )
    inputs[:, -7:] = (
        np.clip(model.forest.n_original, 10, 400) ** -0.5,
        1 / len(context),
        1 / model.recipe.rule.min_leaf,
        drift,
        drift * soft,
        soft,
        1,
    )
    return inputs


def estimate_votes(
    model: Model, leaves: Array, labels: Array, weights: Array | None, soft: bool, network: Network
) -> tuple[Array, Array, Array]:
    """Return the rows' votes for their own class after retraining, their evidence, and the new context."""
    device = model.forest.device
    evidence = gather_evidence(model, leaves, labels, weights)
    context = updated_context(model, evidence, labels)
    offsets = class_inputs(model, context, soft) @ network.first_for_class
    layers = map(device.to_device, (network.first, offsets, network.second, network.last))
    falls = device.run_network(evidence, labels, *layers)
    return evidence[:, int(soft)] - device.xp.maximum(falls, 0), evidence, context
