"""Give a model other classes, when the last row of one leaves or the first row of one arrives."""

from typing import Any

import numpy as np

from mumi_gpu._data.vectors import class_means, encode_labels, narrowed
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees
from mumi_gpu._methods import new_states
from mumi_gpu._model import Model
from mumi_gpu._training.params import Sampling, class_weights
from mumi_gpu.kernels import Array


def joined(classes: Array, labels: Array) -> Array:
    """Return the classes with any new ones among `labels`, which must be of their kind."""
    new = labels[encode_labels(labels, classes, lenient=True) < 0]
    if not len(new):
        return classes
    if classes.dtype.kind in "iuf" and (new.astype(classes.dtype) == new).all():
        new = new.astype(classes.dtype)
    return narrowed(np.union1d(classes, np.array(new.tolist()) if new.dtype == object else new))


def with_classes(
    model: Model, classes: Array, sampling: Sampling, zeroed: Array | None = None
) -> Model:
    """Renumber the labels. Every tree must then be regrown, which leaves no row masked.

    The rows of the old classes that are `zeroed` get an own weight of 0.
    """
    old, places = model.forest, places_of(model.classes, classes)
    trees = Trees.join(old.first_trees(old.n_original).read_all())
    counts = np.zeros((len(trees.left), len(classes)), np.float32)
    counts[:, places[places >= 0]] = trees.counts[:, places >= 0]
    forest = Forest.build(
        trees._replace(counts=counts),
        np.ones(old.n_original),
        old.n_original,
        old.n_features,
        old.device,
    )
    store = model.rows.relabelled(places, len(classes), zeroed)
    return Model(
        forest,
        model.tree_params._replace(sampling=sampling._replace(class_rows=store.class_rows * 1.0)),
        classes,
        store.index,
        store,
        model.seed,
        model.n_forgotten,
        np.zeros(len(classes), np.int64),
        new_states(len(classes)),
        model.fingerprint,
    )


def places_of(labels: Array, classes: Array) -> Array:
    return encode_labels(labels, classes, lenient=True)


def weightless(model: Model, class_weight: Any) -> Array:
    """Say which classes have no weight in the trees, though `class_weight` would allow them some.

    That is so if all of a class's training rows had a sample weight of 0.
    """
    sampling = model.tree_params.sampling
    has_no_level = sampling.rates * sampling.draw_weights == 0
    if model.tree_params.is_exact or not has_no_level.any():  # exact weights are the rows' own
        return np.zeros(len(model.classes), bool)
    return has_no_level & (class_weights(class_weight, model.classes) > 0)


def widened(
    model: Model, known: Array, labels: Array, weights: Array | None, class_weight: Any
) -> Model:
    """Return the model with the `known` classes, ready for rows with these labels and weights.

    A class that is new, or had no weight, is weighted as training would have weighted it.
    """
    old, places = model.tree_params.sampling, places_of(model.classes, known)
    sizes = np.bincount(labels, minlength=len(known))
    named = class_weights(class_weight, known)
    is_revived = weightless(model, class_weight) & (sizes[places] > 0)
    if model.tree_params.is_exact:
        rates, draw_weights, scales = np.full(len(known), old.rates[0]), named, np.ones(len(known))
    else:
        scales = (
            np.ones(len(known)) if weights is None else class_means(weights, labels, len(known))
        )
        scales[scales == 0] = 1
        masses = old.rates * old.draw_weights * old.class_rows
        if isinstance(class_weight, str):  # each class weighs the same in all
            levels = masses[masses > 0].mean() / np.maximum(sizes, 1)
        else:
            old_scales = np.where(old.weight_scales > 0, old.weight_scales, 1)
            given = (named[places] * old_scales) @ (old.class_rows * (masses > 0))
            levels = named * scales * masses.sum() / given
        if old.weights_draw and class_weight != "balanced_subsample":
            rates, draw_weights = levels, np.ones(len(known))
        else:
            rates = np.full(
                len(known), np.average(old.rates, weights=old.class_rows * (masses > 0))
            )
            rates, draw_weights = rates * (levels > 0), np.where(levels > 0, levels / rates, 1)
    balanced_for = None if old.balanced_for is None else np.zeros(len(known))
    for new, kept in (
        (rates, old.rates),
        (draw_weights, old.draw_weights),
        (scales, old.weight_scales),
        (balanced_for, old.balanced_for),
    ):
        if new is not None and kept is not None:
            new[places[~is_revived]] = kept[~is_revived]
    sampling = old._replace(
        rates=rates, draw_weights=draw_weights, weight_scales=scales, balanced_for=balanced_for
    )
    # Until now it was the level of their class that gave its old rows no weight.
    return with_classes(model, known, sampling, zeroed=is_revived & (old.weight_scales == 0))
