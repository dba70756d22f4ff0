"""Name a model's state, without a pass over the model for each request.

An exact forest is decided by its rows, settings and seed, so its fingerprint is a hash of those.
Any other's starts as a hash of its trees, and each request hashes it with what the request did.
Rows count only through a sum over all that the model lists, never one by one.
"""

import hashlib
from typing import Any

import numpy as np

from mumi_gpu._data.vectors import narrowed
from mumi_gpu._forest.trees import Trees
from mumi_gpu._model import Model

# Released fingerprints hash these fields of the split rule, in this order.
_EXACT_RULE = (
    "max_features",
    "min_split",
    "min_leaf",
    "min_gain",
    "entropy",
    "random_splits",
    "most_sorted",
)


def hashed(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(np.ascontiguousarray(part).data if is_array else repr(part).encode())
    return digest.hexdigest()


def of_trees(trees: list[Trees]) -> str:
    return hashed(*(field for tree in trees for field in tree))


def of_exact(model: Model) -> str:
    params, sampling = model.tree_params, model.tree_params.sampling
    rule = tuple(getattr(params.rule, name) for name in _EXACT_RULE)
    return hashed(
        (model.seed, model.forest.n_original, rule, params.max_depth, params.max_leaves),
        (
            narrowed(model.classes).tolist(),
            model.forest.regression,
            sampling.bootstrap,
            model.row_index.total,
        ),
        sampling.rates,
        sampling.draw_weights + 0.0,  # one zero, not two
    )


def after_request(model: Model, *request: Any) -> str:
    """`model` is the edited one, and still has its old fingerprint."""
    if model.tree_params.is_exact:
        return of_exact(model)
    replayed = model.store is not None and model.store.replay is not None
    return hashed(model.fingerprint, model.seed, model.row_index.total, replayed, request)
