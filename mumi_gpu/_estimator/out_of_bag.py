"""Score each remaining row by the trees that did not draw it."""

from collections.abc import Callable

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from mumi_gpu._model import Model
from mumi_gpu.kernels import HostArray


def out_of_bag_score(model: Model, soft: bool, metric: bool | Callable[..., float]) -> float:
    """Raise an AttributeError if there is none, so that ``hasattr`` can tell."""
    if model.store is None:
        raise AttributeError("oob_score_ needs the model's rows; call attach first.")
    votes, n_votes = _votes(model, soft)
    labels, targets = model.store.host_outcomes()
    is_scored = (labels >= 0) & (n_votes > 0)
    if not is_scored.any():
        raise AttributeError("oob_score_ needs rows that some tree did not draw, and none has.")
    if targets is None:
        truth = model.classes[labels[is_scored]]
        predicted = model.classes[votes[is_scored].argmax(axis=1)]
        usual = accuracy_score
    else:
        truth = targets[is_scored]
        predicted = votes[is_scored, 0] / n_votes[is_scored]
        usual = r2_score
    return float((metric if callable(metric) else usual)(truth, predicted))


def _votes(model: Model, soft: bool) -> tuple[HostArray, HostArray]:
    """Return the sum of each stored row's out-of-bag votes, and their number."""
    index = model.engine.index_of_draws(model)
    if index is None:
        raise AttributeError(
            "oob_score_ needs to know which rows each tree drew, and this model does not. An exact "
            "model always does. Any other does if scikit-learn trained it with a bootstrap, and it "
            "got its rows from fit, from_forest or adopt, in their training order. It stops "
            "knowing when its trees draw again, as in a large sync, after the classes change, or "
            "when a weighted forest both forgets and learns."
        )
    forest = model.forest
    n_stored = len(model.rows.labels)
    votes = np.zeros((n_stored, forest.n_classes))
    n_votes = np.zeros(n_stored, np.int64)
    for tree in range(forest.n_original):
        is_out = np.ones(n_stored, bool)
        is_out[index.drawn_rows(model.rows, tree)] = False
        on_device = model.rows.find_leaves(forest.some_trees(slice(tree, tree + 1)))
        leaves = forest.device.to_host(on_device)[0, is_out]
        slots = slice(*forest.offsets[tree : tree + 2].tolist())
        counts = forest.device.to_host(forest.counts[slots])[leaves].astype(np.float64)
        if forest.regression:
            votes[is_out] += counts[:, 1:]
        elif soft:
            votes[is_out] += counts / counts.sum(axis=1, keepdims=True)
        else:
            votes[is_out, counts.argmax(axis=1)] += 1
        n_votes += is_out
    return votes, n_votes
