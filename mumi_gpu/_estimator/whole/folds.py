"""Work out which of the remaining rows each forest of a loaded calibrated classifier has."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import check_cv

from mumi_gpu._estimator.whole.wrappers import unwrap
from mumi_gpu.kernels import HostArray


def likely_splits(
    calibrated: Any, members: list[Any], X: Any, y: HostArray, groups: Any
) -> Iterator[list[HostArray]]:
    """Yield ways to give each member its training rows, if these are in the order of training.

    The sizes of each member's classes hold the folds in place after rows have gone, as long as
    the folds were not shuffled. Drawing the folds again is right until then, for any ``cv``.
    """
    labels, classes = pd.factorize(y)
    sizes = np.array([_class_sizes(member, classes) for member in members])
    totals = np.bincount(labels)
    ranks = pd.Series(labels).groupby(labels).cumcount().to_numpy()

    def fits(split: list[HostArray]) -> bool:
        found = [np.bincount(labels[rows], minlength=len(classes)) for rows in split]
        return np.array_equal(found, sizes)

    # K-fold: each member lacks the next run of each class's rows.
    stops = np.cumsum(totals - sizes, axis=0)
    starts = stops - (totals - sizes)
    runs = zip(starts[:, labels], stops[:, labels], strict=True)
    split = [np.flatnonzero((ranks < start) | (ranks >= stop)) for start, stop in runs]
    if (stops[-1] <= totals).all():  # any rows after the last run were learned by all
        yield split
    try:
        drawn = [
            rows for rows, _ in check_cv(calibrated.cv, y, classifier=True).split(X, y, groups)
        ]
        if fits(drawn):
            yield drawn
    except (ValueError, IndexError):
        pass  # the cv was for the table as it was before rows went
    # A time series: each member has the first rows.
    yield [np.flatnonzero(ranks < own[labels]) for own in sizes]


def _class_sizes(estimator: Any, classes: HostArray) -> HostArray:
    """Count the remaining rows with each of these labels that an estimator was trained on."""
    if wrapper := unwrap(estimator):
        total = np.sum([_class_sizes(member, classes) for member in wrapper.members], axis=0)
        return total // max(len(wrapper.members) - 1, 1)  # in K folds, all but one have a row
    model = estimator._fitted()
    sizes = np.rint(model.tree_params.sampling.class_rows - model.masked).astype(np.int64)
    return pd.Series(sizes, model.classes).reindex(classes, fill_value=0).to_numpy()
