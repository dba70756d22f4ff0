"""A row's sample weight is split into a level for its class, which the trees tell, and its own."""

from typing import Any

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._data.vectors import class_means
from mumi_gpu._data.weight_check import WeightCheck
from mumi_gpu._engines.classes import places_of, with_classes
from mumi_gpu._engines.matching import KNOWS_WEIGHTS, restored_weights
from mumi_gpu._model import Model
from mumi_gpu._training.params import Sampling, class_weights
from mumi_gpu.kernels import HostArray


def checked(
    model: Model, store: RowStore, given: HostArray, known: HostArray | None
) -> HostArray | None:
    """Return the supplied weights on the scale of the known ones, with which they must agree."""
    if known is None or not model.n_guessed_weights:
        return _checked_singly(store, known)
    scales = model.tree_params.sampling.weight_scales
    check = WeightCheck.of(store.index.digests, known, store.host_labels(), scales)
    if (weights := restored_weights(check, model, store, given, n_masked=0)) is None:
        raise ValueError(KNOWS_WEIGHTS)
    return weights


def _checked_singly(store: RowStore, known: HostArray | None) -> HostArray | None:
    labels = store.host_labels()
    ones = np.ones(len(labels), np.float32)
    expected = ones if known is None else known
    given = ones if store.index.weights is None else store.index.weights
    given = given * class_means(expected, labels)[labels]
    # The model cannot tell which of some equal rows had which weight.
    groups = np.unique(store.index.digests, return_inverse=True)[1]
    if not np.allclose(
        np.bincount(groups, given), np.bincount(groups, expected), rtol=1e-3, atol=0
    ):
        raise ValueError(KNOWS_WEIGHTS)
    return None if known is None else given.astype(np.float32)


def with_scales(model: Model, sample_weight: HostArray) -> Model:
    """Note how the sample weights of the model's rows compare with their own weights."""
    labels = model.rows.host_labels()
    own = model.rows.index.weights
    given_means = class_means(sample_weight, labels, len(model.classes))
    own_means = class_means(
        np.ones(len(labels)) if own is None else own, labels, len(model.classes)
    )
    scales = np.divide(given_means, own_means, np.zeros(len(own_means)), where=own_means > 0)
    sampling = model.tree_params.sampling._replace(weight_scales=scales)
    return model.with_sampling(sampling)._replace(n_guessed_weights=0)


def widened(
    model: Model,
    classes: HostArray,
    labels: HostArray,
    sample_weight: HostArray | None,
    class_weight: Any,
) -> Model:
    """Give a class that is new, or had no weight, the weight that training would have given it."""
    old = model.tree_params.sampling
    has_no_level = old.rates * old.draw_weights == 0
    if classes is model.classes and not has_no_level[labels].any():
        return model
    places = places_of(model.classes, classes)
    is_allowed = class_weights(class_weight, model.classes) > 0
    is_revived = has_no_level & is_allowed & np.isin(places, labels)
    if classes is model.classes and not is_revived.any():
        return model
    new = _as_in_training(old, classes, places, labels, sample_weight, class_weight)
    sampling = new.with_classes_of(old.with_classes(~is_revived), places[~is_revived])
    # Until now it was the level of their class that gave its old rows no weight.
    zeroed = is_revived & (old.weight_scales == 0)
    return with_classes(model, classes.copy(), sampling, zeroed)


def _as_in_training(
    old: Sampling,
    classes: HostArray,
    places: HostArray,
    labels: HostArray,
    sample_weight: HostArray | None,
    class_weight: Any,
) -> Sampling:
    """Return the sampling of all `classes`, as if each had only these new rows.

    `places` are those of the old classes among them.
    """
    n_classes = len(classes)
    scales = np.ones(n_classes)
    if sample_weight is not None:
        means = class_means(sample_weight, labels, n_classes)
        scales = np.where(means > 0, means, 1)
    masses = old.rates * old.draw_weights * old.class_rows
    weighted_rows = old.class_rows * (masses > 0)
    if isinstance(class_weight, str):  # each class weighs the same in all
        levels = masses[masses > 0].mean() / np.maximum(np.bincount(labels, minlength=n_classes), 1)
    else:
        named = class_weights(class_weight, classes)
        old_scales = np.where(old.weight_scales > 0, old.weight_scales, 1)
        levels = named * scales * masses.sum() / ((named[places] * old_scales) @ weighted_rows)
    if old.weights_draw and class_weight != "balanced_subsample":
        rates = levels
        draw_weights = np.ones(n_classes)
    else:
        rate = np.average(old.rates, weights=weighted_rows)
        rates = rate * (levels > 0)
        draw_weights = np.where(levels > 0, levels / rate, 1)
    return old._replace(
        rates=rates,
        draw_weights=draw_weights,
        weight_scales=scales,
        class_rows=np.zeros(n_classes),
        balanced_for=None if old.balanced_for is None else np.zeros(n_classes),
    )
