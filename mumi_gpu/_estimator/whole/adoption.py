"""Copy a fitted estimator, with one of our estimators in the place of each forest."""

import copy
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import TunedThresholdClassifierCV, check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from mumi_gpu._data.ids import as_ids
from mumi_gpu._data.tables import is_dask, refuse_lazy
from mumi_gpu._data.vectors import as_labels, as_weights
from mumi_gpu._engines import attaching
from mumi_gpu._engines.matching import OtherRowsError
from mumi_gpu._engines.supplied import UserRows
from mumi_gpu._estimator.calibrated import MUMICalibratedClassifierCV
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.classifier import MUMIForestClassifier
from mumi_gpu._estimator.picking import by_value, find_ids
from mumi_gpu._estimator.regressor import MUMIForestRegressor
from mumi_gpu._estimator.whole import folds, steps
from mumi_gpu._estimator.whole.wrappers import (
    Wrapper,
    forests_in,
    templates_of,
    unwrap,
    wrappers_in,
)
from mumi_gpu._readers.readers import is_regression_forest
from mumi_gpu._training.certainty import are_certainly_its_rows


def adopted(estimator: Any, rows: UserRows, groups: Any, settings: dict[str, Any]) -> Any:
    """Without rows, the forests are adopted without any, and ours are copied as they are."""
    return _Adoption(estimator, groups, settings, is_strict=False).copy(rows)


def adopted_if_certain(
    estimator: Any, rows: UserRows, groups: Any, settings: dict[str, Any]
) -> Any | None:
    """Return None unless the rows are the forests' own beyond doubt."""
    try:
        return _Adoption(estimator, groups, settings, is_strict=True).copy(rows)
    except ValueError:
        return None  # a fault in the estimator or the table is raised again by what follows


def estimator_for(forest: Any) -> type[MUMIForestClassifier] | type[MUMIForestRegressor]:
    return MUMIForestRegressor if is_regression_forest(forest) else MUMIForestClassifier


def _refuse_empty_wrapper(estimator: Any) -> None:
    is_search = hasattr(estimator, "refit") and hasattr(estimator, "scoring")
    if is_search or isinstance(estimator, CalibratedClassifierCV | TransformedTargetRegressor):
        check_is_fitted(estimator)
    if is_search:
        raise ValueError("This search has no forest to adopt, since it has refit=False.")


def keep_metadata_requests(forest: Any, model: Any) -> None:
    if "_metadata_request" not in getattr(forest, "__dict__", ()):
        return
    with config_context(enable_metadata_routing=True):
        routing = forest.get_metadata_routing()
        model.set_fit_request(**routing.fit.requests)
        model.set_score_request(**routing.score.requests)


def _unfitted(template: Any) -> Any:
    """``clone`` would keep a frozen forest as it is."""
    thawed = {
        id(wrapper.estimator): _unfitted(wrapper.members[0])
        for wrapper in wrappers_in(template)
        if wrapper.kind == "frozen"
    }
    return clone(copy.deepcopy(template, thawed) if thawed else template)


def _is_unlisted(forest: Any) -> bool:
    return isinstance(forest, MUMIForest) and forest._fitted().is_unlisted


def _have_other_ids(forest: MUMIForest, rows: UserRows) -> Any:
    """Say which rows have an id that the forest does not, if both have ids."""
    if rows.ids is None or forest._model.row_index.ids is None:
        return np.zeros(len(rows.y), bool)
    return find_ids(forest._model, rows.ids)[1]


class _Adoption:
    def __init__(
        self,
        estimator: Any,
        groups: Any,
        settings: dict[str, Any],
        is_strict: bool,
    ) -> None:
        """If it `is_strict`, rows that pass only a rough check are refused."""
        self.estimator = estimator
        self.groups = groups
        self.settings = settings
        self.is_strict = is_strict
        self.replacements: dict[int, Any] = {}

    def copy(self, rows: UserRows) -> Any:
        X, y, sample_weight, ids = rows
        refuse_lazy(X)
        if X is not None and not is_dask(X):
            n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
            ids = None if ids is None else as_ids(ids, n_rows)
            rows = UserRows(X, as_labels(y, n_rows), as_weights(sample_weight, n_rows), ids)
        self.visit(self.estimator, rows)
        for wrapper in wrappers_in(self.estimator):
            self._unfit_templates(wrapper)
        # deepcopy takes what is already in its memo as the copy, so the forests are never copied.
        result = copy.deepcopy(self.estimator, self.replacements)
        for wrapper in wrappers_in(result):
            if wrapper.kind == "calibrated":
                wrapper.estimator.__class__ = MUMICalibratedClassifierCV
        return result

    def visit(self, estimator: Any, rows: UserRows, uses: Any = None) -> None:
        """With `uses`, a model of ours picks its own rows out, and counts them there."""
        wrapper = unwrap(estimator)
        if wrapper is None:
            _refuse_empty_wrapper(estimator)
            is_ours = isinstance(estimator, MUMIForest)
            model = self._copied(estimator, rows, uses) if is_ours else self._read(estimator, rows)
            self.replacements[id(estimator)] = model
        elif rows.X is None:
            for member in wrapper.members:
                self.visit(member, rows)
        elif wrapper.kind == "calibrated":
            self._visit_calibrated(estimator, wrapper.members, rows, uses)
        else:
            self._visit_member(wrapper, rows, uses)

    def _unfit_templates(self, wrapper: Wrapper) -> None:
        """An estimator that was passed in to be cloned may itself have been fitted on the rows."""
        for template in templates_of(wrapper):
            if id(forests_in(template)[0]) not in self.replacements:
                self.replacements[id(template)] = _unfitted(template)
        if wrapper.kind == "search":
            for column in filter(np.ma.isMaskedArray, wrapper.estimator.cv_results_.values()):
                # A masked array's own copy would share the candidates.
                values = copy.deepcopy(column.data, self.replacements)
                self.replacements[id(column)] = np.ma.array(values, mask=column.mask.copy())

    def _read(self, forest: Any, rows: UserRows) -> MUMIForest:
        X, y, sample_weight, ids = rows
        kind = estimator_for(forest)
        model = kind.from_forest(
            forest, X, y, ids=ids, sample_weight=sample_weight, **self.settings
        )
        keep_metadata_requests(forest, model)
        state = model._model
        if self.is_strict:
            with state.forest.device.active():
                if not are_certainly_its_rows(state.forest, state.rows, state.tree_params.sampling):
                    raise OtherRowsError("The rows may not be those of training.")
        return model

    def _copied(self, forest: MUMIForest, rows: UserRows, uses: Any) -> MUMIForest:
        model = copy.deepcopy(forest).set_params(**self.settings)
        if rows.X is None:
            return model
        state = model._fitted()
        if self.is_strict and (state.may_show_other_rows or not state.can_tell_its_rows):
            raise OtherRowsError("The trees may show other rows than the model can check.")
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
        try:
            return model._attach(rows, attaching.attached)
        except OtherRowsError:
            can_be_rounded = (
                state.is_unlisted and state.engine.allows_rounding and not self.is_strict
            )
            if not (can_be_rounded and steps.rounding_in(self.estimator)):
                raise
        return model._attach(rows, attaching.attached_despite_rounding)

    def _visit_member(self, wrapper: Wrapper, rows: UserRows, uses: Any) -> None:
        outer = wrapper.estimator
        is_tuned = isinstance(outer, TunedThresholdClassifierCV)
        if is_tuned and not outer.refit and outer.cv != "prefit":
            raise OtherRowsError(
                "This TunedThresholdClassifierCV has refit=False, so its forest saw only one split "
                "of the rows."
            )
        rows = rows._replace(X=wrapper.transform(rows.X), y=wrapper.transform_targets(rows.y))
        try:
            self.visit(wrapper.members[0], rows, uses)
        except OtherRowsError as error:
            if wrapper.kind != "pipeline" or steps.cross_fitted_step(outer) is None:
                raise
            raise ValueError(
                f"{error.args[0]} The likely cause is the TargetEncoder, which gives a row other "
                "values in transform than it did in training. Fit it first, wrap it in "
                "FrozenEstimator, and train the forest behind that."
            ) from error

    def _visit_calibrated(
        self, calibrated: Any, members: list[Any], rows: UserRows, uses: Any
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
            if self.is_strict and not uses.all():
                raise OtherRowsError("The table has rows that no forest has.")
        else:
            splits = check_cv(calibrated.cv, rows.y, classifier=True).split(
                rows.X, rows.y, self.groups
            )
            try:
                for member, (training, _) in zip(members, splits, strict=True):
                    self.visit(member, rows.take(training))
            except ValueError as error:
                cause = error.args[0]
                raise OtherRowsError(
                    f"{cause} Each forest of a calibrated classifier saw one split of the "
                    "rows, so they must be in the order of training, and a cv that shuffles needs "
                    "an int as its random_state."
                ) from error

    def _visit_loaded_members(self, calibrated: Any, members: list[Any], rows: UserRows) -> None:
        """A pickle does not say which rows each forest has, so try the likely splits."""
        cause = ""
        for split in folds.likely_splits(calibrated, members, rows.X, rows.y, self.groups):
            if self.is_strict and len(np.unique(np.concatenate(split))) < len(rows.y):
                continue  # the rows that it leaves out may be new
            try:
                for member, training in zip(members, split, strict=True):
                    self.visit(member, rows.take(training))
                return
            except OtherRowsError as error:
                cause = cause or f" The likeliest split gave: {error.args[0]}"
        raise OtherRowsError(
            "Each forest of a calibrated classifier has a part of the rows, and a pickle "
            "does not say which. Pass all the remaining rows, in the order of training. If its cv "
            "shuffled or used groups, and rows have been forgotten, first set its cv to a list "
            f"with each forest's (training, test) positions among the remaining rows.{cause}"
        )
