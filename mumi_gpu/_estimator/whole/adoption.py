"""Adopt the forests inside a fitted pipeline, search or calibrated classifier."""

import copy
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from mumi_gpu._data.ids import as_ids
from mumi_gpu._data.tables import is_dask
from mumi_gpu._data.vectors import as_labels, as_weights
from mumi_gpu._engines.matching import OtherRowsError
from mumi_gpu._estimator.calibrated import MUMICalibratedClassifierCV
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.classifier import MUMIForestClassifier
from mumi_gpu._estimator.picking import by_value, find_ids
from mumi_gpu._estimator.regressor import MUMIForestRegressor
from mumi_gpu._estimator.whole import folds
from mumi_gpu._estimator.whole.wrappers import Wrapper, forests_in, unwrap
from mumi_gpu._readers.readers import is_regression_forest


class _Rows(NamedTuple):
    X: Any
    y: Any
    ids: Any
    sample_weight: Any

    def take(self, rows: Any) -> "_Rows":
        return _Rows(*(None if part is None else _safe_indexing(part, rows) for part in self))


def adopt(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    ids: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    **settings: Any,
) -> Any:
    """Return a copy of a fitted estimator that predicts the same, and whose forests can forget.

    Only the forests forget. Every other fitted step keeps what it learned from the rows: a scaler
    their share of its means, an encoder their categories, ``KNNImputer`` the rows themselves.

    Parameters
    ----------
    estimator : object
        A forest that either estimator's ``from_forest`` takes, or a ``Pipeline``, search or
        ``CalibratedClassifierCV`` around one, nested in any way. A model of ours in it, as after
        unpickling, is given its remaining rows.
    X, y
        The table and labels as they were passed to ``fit``, before any step. For a calibrated
        classifier with several forests they must be in the same order.
    ids, sample_weight : array-like of shape (n_rows,), optional
    groups : array-like of shape (n_rows,), optional
        If a calibrated classifier's ``cv`` was given them.
    **settings
        Passed on to ``from_forest``, such as `method` or `device`.

    Returns
    -------
    The copy. Call ``unlearn(ids=...)`` on our estimator in the forest's place,
    such as ``pipeline[-1]``, or on the calibrated classifier, which has one for all its forests.
    """
    if not is_dask(X):
        n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
        y = as_labels(y, n_rows)
        sample_weight = as_weights(sample_weight, n_rows)
        ids = None if ids is None else as_ids(ids, n_rows)
    adoption = _Adoption(groups, settings)
    adoption.visit(estimator, _Rows(X, y, ids, sample_weight))
    # deepcopy takes what is already in its memo as the copy, so the forests are never copied.
    result = copy.deepcopy(estimator, adoption.replacements)
    for calibrated in adoption.calibrated:
        adoption.replacements[id(calibrated)].__class__ = MUMICalibratedClassifierCV
    return result


def estimator_for(forest: Any) -> type[MUMIForestClassifier] | type[MUMIForestRegressor]:
    return MUMIForestRegressor if is_regression_forest(forest) else MUMIForestClassifier


def _refuse_empty_wrapper(estimator: Any) -> None:
    is_search = hasattr(estimator, "refit") and hasattr(estimator, "cv")
    if is_search or isinstance(estimator, CalibratedClassifierCV):
        check_is_fitted(estimator)
    if is_search:
        raise ValueError("This search has no forest to adopt, since it has refit=False.")


def _is_unlisted(forest: Any) -> bool:
    return isinstance(forest, MUMIForest) and forest._fitted().is_unlisted


def _have_other_ids(forest: MUMIForest, rows: _Rows) -> Any:
    """Say which rows have an id that the forest does not, if both have ids."""
    if rows.ids is None or forest._model.row_index.ids is None:
        return np.zeros(len(rows.y), bool)
    return find_ids(forest._model, rows.ids)[1]


class _Adoption:
    def __init__(self, groups: Any, settings: dict[str, Any]) -> None:
        self.groups = groups
        self.settings = settings
        self.replacements: dict[int, Any] = {}
        self.calibrated: list[Any] = []

    def visit(self, estimator: Any, rows: _Rows, uses: Any = None) -> None:
        """With `uses`, a model of ours picks its own rows out, and counts them there."""
        wrapper = unwrap(estimator)
        if wrapper is None:
            _refuse_empty_wrapper(estimator)
            self.replacements[id(estimator)] = self._adopted(estimator, rows, uses)
        elif wrapper.kind == "pipeline":
            self._visit_pipeline(estimator, wrapper, rows, uses)
        elif wrapper.kind == "calibrated":
            self._visit_calibrated(estimator, wrapper.members, rows, uses)
        else:
            self.visit(wrapper.members[0], rows, uses)
            if wrapper.kind == "search":
                self._unfit_candidates(estimator)

    def _unfit_candidates(self, search: Any) -> None:
        candidates = (value for params in search.cv_results_["params"] for value in params.values())
        self._unfit(search.estimator, *candidates)
        for column in filter(np.ma.isMaskedArray, search.cv_results_.values()):
            # A masked array's own copy would share the candidates.
            values = copy.deepcopy(column.data, self.replacements)
            self.replacements[id(column)] = np.ma.array(values, mask=column.mask.copy())

    def _adopted(self, forest: Any, rows: _Rows, uses: Any) -> MUMIForest:
        if not isinstance(forest, MUMIForest):
            return estimator_for(forest).from_forest(
                forest,
                rows.X,
                rows.y,
                ids=rows.ids,
                sample_weight=rows.sample_weight,
                **self.settings,
            )
        model = copy.deepcopy(forest).set_params(**self.settings)
        if uses is not None:
            # Equal rows are interchangeable, so each goes to the forests as often as the others.
            order = np.lexsort([uses, _have_other_ids(model, rows)])
            table = model._table(_safe_indexing(rows.X, order))
            labels = rows.y[order]
            own = order[
                model._read(lambda state: by_value(state, table, labels, "ignore").numbers) >= 0
            ]
            uses[own] += 1
            rows = rows._replace(sample_weight=None).take(own)
        return model.attach(rows.X, rows.y, ids=rows.ids, sample_weight=rows.sample_weight)

    def _visit_pipeline(self, pipeline: Any, wrapper: Wrapper, rows: _Rows, uses: Any) -> None:
        for name, step in wrapper.steps:
            if hasattr(step, "fit_resample"):
                raise ValueError(
                    f"Cannot adopt a pipeline with the resampling step {name!r} "
                    f"({type(step).__name__}): the forest was trained on other rows than X, and "
                    "copies made from a forgotten row would stay. Train with class_weight instead."
                )
        rows = rows._replace(X=wrapper.transform(rows.X))
        try:
            self.visit(wrapper.members[0], rows, uses)
        except ValueError as error:
            if "TargetEncoder" not in {
                type(value).__name__ for value in pipeline.get_params().values()
            }:
                raise
            raise ValueError(
                f"{error} The likely cause is the TargetEncoder, which gives a row other values in "
                "transform than it did in training. Fit it first, and train the forest on its "
                "transform."
            ) from error

    def _visit_calibrated(
        self, calibrated: Any, members: list[Any], rows: _Rows, uses: Any
    ) -> None:
        prefit = isinstance(members[0], FrozenEstimator) or calibrated.cv == "prefit"
        if prefit or (len(members) == 1 and calibrated.ensemble is False):
            self.visit(members[0], rows, uses)
        elif any(map(_is_unlisted, forests_in(calibrated))):
            self._visit_loaded_members(calibrated, members, rows)
        elif isinstance(forests_in(calibrated)[0], MUMIForestClassifier):
            uses = np.zeros(len(rows.y), int) if uses is None else uses
            for member in members:  # rows may have gone, so the folds cannot be drawn again
                self.visit(member, rows, uses)
        else:
            splits = check_cv(calibrated.cv, rows.y, classifier=True).split(
                rows.X, rows.y, self.groups
            )
            try:
                for member, (training, _) in zip(members, splits, strict=True):
                    self.visit(member, rows.take(training))
            except ValueError as error:
                raise ValueError(
                    f"{error} Each forest of a calibrated classifier saw one split of the rows, so "
                    "they must be in the order of training, and a cv that shuffles needs an int as "
                    "its random_state."
                ) from error
        self._unfit(calibrated.estimator)
        self.calibrated.append(calibrated)

    def _visit_loaded_members(self, calibrated: Any, members: list[Any], rows: _Rows) -> None:
        """A pickle does not say which rows each forest has, so try the likely splits."""
        cause = ""
        for split in folds.likely_splits(calibrated, members, rows.X, rows.y, self.groups):
            try:
                for member, training in zip(members, split, strict=True):
                    self.visit(member, rows.take(training))
                return
            except OtherRowsError as error:
                cause = cause or f" The likeliest split gave: {error}"
        raise OtherRowsError(
            "Each forest of a calibrated classifier has a part of the rows, and a pickle "
            "does not say which. Pass all the remaining rows, in the order of training. If its cv "
            "shuffled or used groups, and rows have been forgotten, first set its cv to a list "
            f"with each forest's (training, test) positions among the remaining rows.{cause}"
        )

    def _unfit(self, *templates: Any) -> None:
        """An estimator that was passed in to be cloned may itself have been fitted on the rows."""
        for template in templates:
            if hasattr(template, "fit") and id(forests_in(template)[0]) not in self.replacements:
                self.replacements[id(template)] = clone(template)
