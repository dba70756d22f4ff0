"""Assemble a model from a trained forest and, if they are at hand, its training rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ._adopt import Source
from ._forest import Forest
from ._input import Rows, digest_table, encode_rows
from ._ledger import Ledger
from ._methods.boundary import CONTEXT_ROWS, context_from_sample
from ._methods.guards import forest_obstacle
from ._model import Model
from ._recipe import infer_recipe, relative_weights
from .kernels import Cpu, Device
from .kernels.common import Array
from .kernels.evidence import N_EVIDENCE

_SAMPLE_ROWS = 8192


class TrainingRows(NamedTuple):
    """What a model takes from its training rows. The table is only sampled, and is not kept."""

    table: Any
    labels: Array  # on the host, as are the others
    digests: Array
    weights: Array | None

    @classmethod
    def read(
        cls, device: Device, table: Any, labels: Array, weights: Array | None
    ) -> "TrainingRows":
        return cls(table, device.to_host(labels), digest_table(device, table, labels), weights)


def build_model(
    source: Source,
    settings: dict[str, Any],
    training: TrainingRows | None,
    seed: int,
    device: Device,
    host: Cpu,
) -> Model:
    n_trees, n_classes = len(source.trees), source.trees[0].counts.shape[1]
    forest = Forest.build(source.trees, np.ones(n_trees), n_trees, source.n_features, host).on(
        device
    )
    blank = np.zeros(n_classes, np.int64), np.zeros((n_classes, 1 + N_EVIDENCE))
    if training is None:
        ledger = Ledger(False, np.zeros(0, np.uint64))
        return Model(forest, infer_recipe(source, settings, None), ledger, seed, *blank)

    labels, weights = training.labels, training.weights
    if source.n_rows not in (None, len(labels)):
        raise ValueError(
            f"X has {len(labels):,} rows, but the forest was trained on {source.n_rows:,}."
        )
    weights = source.row_weights if weights is None else weights
    if weights is not None:
        source, weights = replace(source, weighted=True), relative_weights(weights, labels)
    recipe = infer_recipe(
        source, settings, np.bincount(labels, minlength=n_classes).astype(np.float64)
    )
    model = Model(forest, recipe, Ledger(True, training.digests, weights), seed, *blank)
    if training.table is None or forest_obstacle(recipe.sampling):
        return model
    chosen = _sample(labels, n_classes, min(_SAMPLE_ROWS, (32 << 20) // source.n_features), seed)
    rows: Rows = encode_rows(device, training.table, labels, chosen, forest.double)
    return replace(
        model,
        context=context_from_sample(model, rows, None if weights is None else weights[chosen]),
    )


def _sample(labels: Array, n_classes: int, most: int, seed: int) -> Array:
    """Pick about as many random rows of each class as a context holds."""
    chances = min(CONTEXT_ROWS, max(1, most // n_classes)) / np.maximum(np.bincount(labels), 1)
    return np.flatnonzero(np.random.default_rng(seed).random(len(labels)) < chances[labels])
