"""Train models like the audited one: without the rows, and as a positive control with them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from tqdm.auto import tqdm

from mumi_gpu._audit.records import is_exact, look_up, ours_in
from mumi_gpu._audit.rows import Rows, stacked
from mumi_gpu._audit.views import Basis, View, view_of
from mumi_gpu._estimator.whole.wrappers import forests_in, unwrap, weight_argument
from mumi_gpu.kernels import HostArray

N_CONTROLS = 2


class Seen(NamedTuple):
    forgotten: View
    held_out: View

    @classmethod
    def by(cls, model: Any, forgotten: Rows, held_out: Rows, basis: Basis) -> "Seen":
        return cls(
            view_of(model, forgotten, "forgotten", basis),
            view_of(model, held_out, "held_out", basis),
        )


class References(NamedTuple):
    retrained: list[Seen]
    controls: list[Seen]


def train_references(
    model: Any,
    retained: Rows,
    weights: HostArray | None,
    forgotten: Rows,
    held_out: Rows,
    basis: Basis,
    seeds: list[int],
    progress: bool,
) -> References:
    """The last `N_CONTROLS` seeds are for those that keep the rows. Only what they show is kept."""
    wrapper = unwrap(model)
    # A search is not run again, so the references have the settings that it chose.
    template = clone(wrapper.members[0] if wrapper and wrapper.kind == "search" else model)
    both = stacked(retained, forgotten)
    if weights is None:
        weights = _weights_of(model, template, retained)
    if weights is not None:  # the forgotten rows' own weights are gone with them
        weights = np.append(weights, _typical(weights, retained, forgotten))
    seen = []
    for place, seed in enumerate(
        tqdm(seeds, "reference forests", disable=not progress, leave=False)
    ):
        rows = retained if place < len(seeds) - N_CONTROLS else both
        reference = clone(template)
        reference.set_params(
            **{name: seed for name in reference.get_params() if name.endswith("random_state")}
        )
        _drop_absent_classes(reference, rows.y)
        weighted = {} if weights is None else {weight_argument(reference): weights[: len(rows.y)]}
        seen.append(Seen.by(reference.fit(rows.X, rows.y, **weighted), forgotten, held_out, basis))
    return References(seen[:-N_CONTROLS], seen[-N_CONTROLS:])


def _drop_absent_classes(reference: Any, labels: HostArray) -> None:
    """A trainer may refuse a class weight for a class that went with the forgotten rows."""
    present = set(pd.unique(labels).tolist())
    for name, weights in reference.get_params().items():
        if name.rpartition("__")[2] == "class_weight" and isinstance(weights, dict):
            kept = {label: weight for label, weight in weights.items() if label in present}
            reference.set_params(**{name: kept or None})


def _typical(weights: HostArray, retained: Rows, forgotten: Rows) -> HostArray:
    """Return the mean weight of each row's class, or of all rows if it has none left."""
    means = pd.Series(weights).groupby(retained.y).mean()
    return means.reindex(forgotten.y).fillna(weights.mean()).to_numpy()


def _weights_of(model: Any, template: Any, retained: Rows) -> HostArray | None:
    """Return the sample weights that the model knows, and set `template` up to take them."""
    ours = ours_in(model, retained)
    if not ours:
        return _kept_by_sklearn(forests_in(model)[0], len(retained.y))
    state = ours[0][0]._model
    sampling = state.tree_params.sampling
    if state.row_index.weights is None and np.ptp(sampling.weight_scales) == 0:
        return None
    weights = np.ones(len(retained.y))
    for forest, rows in ours:
        if (found := look_up(forest, rows)).weights is not None:
            weights = np.where(found.numbers < 0, weights, found.weights)
    if is_exact(ours[0][0]):
        return weights
    # The model keeps weights relative to their class, whose level is in its sampling.
    changes: dict[str, Any] = {"class_weight": None}
    if (
        ours[0][0].max_samples is not None
    ):  # as a fraction, some versions take it of the total weight
        changes["max_samples"] = max(1, round(sampling.mean_rate() * len(weights)))
    template.set_params(
        **{
            name: changes[last]
            for name in template.get_params()
            if (last := name.rpartition("__")[2]) in changes
        }
    )
    return weights * sampling.levels()[found.host_labels]


def _kept_by_sklearn(forest: Any, n_rows: int) -> HostArray | None:
    weights = getattr(forest, "_sample_weight", None)
    by_class = getattr(forest, "class_weight", None)
    if weights is None or len(np.unique(weights)) <= (
        1 if by_class is None else len(forest.classes_)
    ):
        return None
    if by_class is not None or len(weights) != n_rows:
        raise ValueError(
            "The model was trained with sample weights, and its references must be too. Pass "
            "sample_weight=, for the rows of retained."
        )
    return weights
