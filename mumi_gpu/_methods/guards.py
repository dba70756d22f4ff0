"""Recognise the cases in which leaf counts cannot tell what retraining would do."""

import math

import numpy as np
from scipy.special import bdtrc

from mumi_gpu._model import Model, Request
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.features import ABSENT
from mumi_gpu.kernels.devices.device import LeafCopies

# A random request is refused with a probability below about exp(-_SURPRISE).
_SURPRISE = 9.0
# Company matters from this share of a class in a leaf, and in more than this share of the trees.
_LEAST_COVER = 0.1
_MOST_COVERED_TREES = 0.1


class CannotForgetError(ValueError):
    """The rows alone are not enough to forget them. The model is unchanged."""


def _refuse(cause: str) -> CannotForgetError:
    return CannotForgetError(
        f"These rows cannot be forgotten on their own: {cause}. Pass the other training rows as "
        "retained=(X, y), or set method='local' to go ahead and forget them only in part."
    )


def forest_obstacle(sampling: Sampling) -> str | None:
    if not sampling.has_counts:
        return "the forest's leaves have no counts"
    if not sampling.bootstrap:
        return "the forest was trained without bootstrap, so every tree saw every row"
    if sampling.basis == "unknown":
        return (
            "the forest was trained with weights, so its leaf counts need from_forest(forest, X, y)"
        )
    return None


def check_forest(sampling: Sampling) -> None:
    if cause := forest_obstacle(sampling):
        raise _refuse(cause)


def check_request(model: Model, request: Request, copy: LeafCopies, leaf_features: Array) -> None:
    _check_classes(model, request.class_rows)
    if len(request.digests) > 1:
        _check_cover(model, request, copy)
    if model.tree_params.sampling.basis == "assumed":
        _check_rate(model, leaf_features)


def _check_classes(model: Model, requested: Array) -> None:
    sizes, gone = model.tree_params.sampling.class_rows, model.forgotten + requested
    for label in ((2 * gone > sizes) & (requested > 0)).nonzero()[0]:
        share = gone.sum() / max(sizes.sum(), gone.sum())
        singled_out = bdtrc(
            gone[label] - 1, max(round(sizes[label]), gone[label]), share
        ) < math.exp(-_SURPRISE)
        if gone[label] > sizes[label] - 0.5 or (
            singled_out and gone[label] > 1.5 * share * sizes[label]
        ):
            raise _refuse(
                f"they cover for each other, being most or all of class classes_[{label}]"
            )


def _check_cover(model: Model, request: Request, copy: LeafCopies) -> None:
    """Refuse rows that share their leaves far more often than rows picked at random would."""
    device, sampling = model.forest.device, model.tree_params.sampling
    chances = (request.class_rows - 1) / np.maximum(sampling.class_rows - model.forgotten - 1, 1)
    row_sizes = np.maximum(sampling.rates, 1e-3) * sampling.units
    surprise = _SURPRISE + math.log(len(request.digests))
    n_trees = device.measure_cover(
        copy, device.to_device(row_sizes), device.to_device(chances), _LEAST_COVER, surprise
    )
    covered = n_trees > _MOST_COVERED_TREES * model.forest.n_original
    if covered.any():
        raise _refuse(
            f"{int(covered.sum())} of them are so alike that they cover for each other in the trees"
        )


def _check_rate(model: Model, leaf_features: Array) -> None:
    """Refuse if more trees missed a row than the assumed bootstrap allows."""
    n_trees = model.forest.n_original
    missed = (
        math.exp(-model.tree_params.sampling.rates.min())
        + model.n_local / model.tree_params.sampling.class_rows.sum()
    )
    n_missing = round(float(leaf_features[:, ABSENT].max()) * n_trees)
    if n_missing and len(leaf_features) * bdtrc(n_missing - 1, n_trees, min(missed, 1)) < math.exp(
        -_SURPRISE
    ):
        raise _refuse(
            "too many trees never drew one of them, so either it is not a training row or the "
            "forest used max_samples, which from_forest(forest, X, y) can measure"
        )
