"""What a fitted estimator keeps beside its model, and how it is read, replaced and copied."""

import copy
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from mumi_gpu._data.tables import as_table, header_of
from mumi_gpu._estimator.settings import check
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.lock import ReadWriteLock
from mumi_gpu._io import state
from mumi_gpu._model import Model
from mumi_gpu.kernels import Array, gpu_problem, select_device

Result = TypeVar("Result")


class FittedForest(BaseEstimator):
    class_weight: Any
    device: str
    method: str
    n_jobs: int | None
    voting: str

    classes_: Any
    n_features_in_: int
    trainer_: str
    _model: Model
    _lock: ReadWriteLock

    def __getstate__(self) -> dict[str, Any]:
        if "_model" not in vars(self):
            return dict(super().__getstate__())
        with self._lock.planning:
            fields = dict(super().__getstate__(), _model=state.flatten(self._model))
        del fields["_lock"]
        return fields

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        if "_model" in fields:
            on_cpu = self.device == "cpu" or gpu_problem() is not None
            device, (header, arrays) = (
                select_device("cpu" if on_cpu else "gpu", self.n_jobs),
                fields["_model"],
            )
            self._model = state.restore(
                header | {"trainer": self.trainer_}, arrays, self.classes_, device
            )
            self._lock = ReadWriteLock()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, this stays in memory, and so keeps the rows."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        if "_model" not in vars(self):
            duplicate.__dict__.update(copy.deepcopy(vars(self), memo))
            return duplicate
        with self._lock.planning, self._model.forest.device.active():
            memo[id(self._lock)] = ReadWriteLock()
            duplicate.__dict__.update(copy.deepcopy(vars(self), memo))
        return duplicate

    def _set_fitted(self, model: Model, trainer: str, feature_names: Array | None) -> Self:
        self.__dict__.pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = np.array(feature_names, object)
        self.classes_, self.n_classes_ = model.classes, len(model.classes)
        self.n_features_in_, self.trainer_ = model.forest.n_features, trainer
        self._model, self._lock = model, ReadWriteLock()
        return self

    def _replace_model(self, model: Model, journal: Journal) -> None:
        if model.classes is not self._model.classes:
            if isinstance(self.class_weight, dict):
                gone = set(self.classes_.tolist()) - set(model.classes.tolist())
                kept = {label: w for label, w in self.class_weight.items() if label not in gone}
                journal.assign(self, "class_weight", kept)
            journal.assign(self, "classes_", model.classes)
            journal.assign(self, "n_classes_", len(model.classes))
        journal.assign(self, "_model", model)

    def _fitted(self) -> Model:
        if "_model" not in vars(self):
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet; call fit, from_forest or load "
                "first."
            )
        return self._model

    def _apply_settings(self) -> bool:
        """Apply the settings that may change between calls, and say whether the vote is soft."""
        device = self._fitted().forest.device
        if device.n_jobs is not self.n_jobs:
            check("n_jobs", self.n_jobs)
            device.n_jobs = self.n_jobs
        if self.voting not in ("hard", "soft"):
            check("voting", self.voting)
        return self.voting == "soft"

    def _read(self, task: Callable[[Model], Result]) -> Result:
        device = self._fitted().forest.device

        def read() -> Result:
            with device.active():
                return task(self._model)

        return self._lock.read(read)

    def _table(self, X: Any, name: str = "X") -> Any:
        table = as_table(X, name)
        names = vars(self).get("feature_names_in_")
        if names is not None and list(getattr(table, "columns", ())) == names.tolist():
            return table
        if names is not None or table.shape[1] != self.n_features_in_ or hasattr(table, "columns"):
            validate_data(self, header_of(table), reset=False, skip_check_array=True)
        return table
