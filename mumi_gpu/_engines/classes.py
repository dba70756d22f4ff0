"""Give a model other classes, when the last row of one leaves or the first row of one arrives."""

import numpy as np

from mumi_gpu._data.vectors import encode_labels, narrowed
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees
from mumi_gpu._model import Model
from mumi_gpu._model.model import ImageState
from mumi_gpu._training.params import Sampling
from mumi_gpu.kernels import HostArray


def joined(classes: HostArray, labels: HostArray) -> HostArray:
    """Return the classes with any new ones among `labels`, which must be of their kind."""
    new = labels[encode_labels(labels, classes, lenient=True) < 0]
    if not len(new):
        return classes
    if classes.dtype.kind in "iuf" and (new.astype(classes.dtype) == new).all():
        new = new.astype(classes.dtype)
    return narrowed(np.union1d(classes, np.array(new.tolist()) if new.dtype == object else new))


def with_classes(
    model: Model, classes: HostArray, sampling: Sampling, zeroed: HostArray | None = None
) -> Model:
    """Renumber the labels. Every tree must then be regrown, which leaves no row masked.

    The rows of the old classes that are `zeroed` get an own weight of 0.
    """
    old = model.forest
    places = places_of(model.classes, classes)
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
    model = model.with_store(store).with_sampling(
        sampling._replace(class_rows=store.class_rows * 1.0)
    )
    return model._replace(
        forest=forest,
        classes=classes,
        n_removed=model.n_forgotten,
        masked=np.zeros(len(classes), np.int64),
        local=None,
        images=ImageState(),
    )


def places_of(labels: HostArray, classes: HostArray) -> HostArray:
    return encode_labels(labels, classes, lenient=True)
