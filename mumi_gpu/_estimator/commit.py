"""Apply a method's edit, and strike the request's rows off everything that the model keeps."""

import numpy as np

from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu._methods import METHODS, new_states, saved_states
from mumi_gpu._methods.base import Changes, Edit, Method, Request, emptied_classes
from mumi_gpu._model import Model
from mumi_gpu.kernels import Array


def commit(
    model: Model, method: Method, edit: Edit, request: Request, borrowed: bool, journal: Journal
) -> tuple[Model, Changes]:
    """`borrowed` says that the edit has a store of its own, without the request's rows."""
    journal.record(model.forest.drop_numbers)
    if not borrowed:
        model.row_index.forget(request.numbers, request.digests, journal)
        if model.store is not None:
            model.store.wipe(request.numbers, journal)
    # Last, since it may end in the wait that the commit needs anyway.
    model, changes = edit(journal)
    model.forest.drop_numbers()
    if not method.removes:
        return model._replace(masked=model.masked + request.class_rows), changes

    sampling = model.tree_params.sampling
    sampling = sampling._replace(class_rows=np.maximum(sampling.class_rows - request.class_rows, 0))
    emptied = emptied_classes(model, request)
    model = model._replace(
        tree_params=model.tree_params._replace(sampling=sampling),
        n_removed=model.n_removed + len(request.digests),
        states={name: each.state_after_removal(model) for name, each in METHODS.items()},
    )
    if emptied.any():
        changes["image_trees_removed"] = len(model.forest.weights) - model.forest.n_original
        model = _with_classes(model, ~emptied)
    if borrowed:
        model = model._replace(store=None, states=saved_states(model))
    return model, changes


def _with_classes(model: Model, kept: Array) -> Model:
    """Drop classes from a forest whose trees were all just regrown, which leaves no row masked."""
    assert model.store is not None
    old, store = model.forest, model.store.with_classes(kept)
    trees = Trees.join(old.first_trees(old.n_original).read_all()).with_classes(kept)
    forest = Forest.build(
        trees, np.ones(old.n_original), old.n_original, old.n_features, old.device
    )
    sampling = model.tree_params.sampling.with_classes(kept)._replace(
        class_rows=store.class_rows * 1.0
    )
    classes = model.classes[kept]
    return Model(
        forest,
        model.tree_params._replace(sampling=sampling),
        # The width of a text array would tell the length of the label that has gone.
        np.array(classes.tolist()) if classes.dtype.kind in "US" else classes,
        store.index,
        store,
        model.seed,
        model.n_forgotten,
        np.zeros(forest.n_classes, np.int64),
        new_states(forest.n_classes),
    )
