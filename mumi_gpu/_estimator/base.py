"""What a fitted estimator keeps beside its model, and how it is read, replaced and copied."""

import contextlib
import copy
import copyreg
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, ClassVar, Self, SupportsIndex

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from mumi_gpu import _masking
from mumi_gpu._data.tables import as_table, header_of
from mumi_gpu._engines.supplied import UserRows
from mumi_gpu._engines.training import FitJob
from mumi_gpu._estimator.settings import check, check_settings
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.lock import ReadWriteLock
from mumi_gpu._io import state
from mumi_gpu._io.storage import Saved
from mumi_gpu._model import Model
from mumi_gpu._model.request import RequestSettings
from mumi_gpu._training.trainers import FOREST_SETTINGS
from mumi_gpu.kernels import Device, HostArray, gpu_problem, select_device


class FittedForest(BaseEstimator):
    _regression: ClassVar[bool] = False

    class_weight: Any
    device: str
    method: str
    n_jobs: int | None
    random_state: int | np.random.RandomState | None
    verbose: int
    voting: str

    classes_: Any
    n_features_in_: int
    trainer_: str
    _model: Model
    _lock: ReadWriteLock
    # Of the files that it was loaded from or saved to, as they were then.
    _checksums: dict[str, str]
    _attempted_checksums: tuple[str, ...] = ()  # of saves that may or may not have happened
    # The classes that went with their last rows, which no file or pickle may name.
    _gone_labels: frozenset[Any] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data without rows, for a tool such as skops that stores attributes."""
        return {
            name: value.to_save() if isinstance(value, _Private) else value
            for name, value in self._fields().items()
        }

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Copies and pickles both come this way, and each takes its own form of a private field."""
        return copyreg.__newobj__, (type(self),), self._fields()  # type: ignore[attr-defined]

    def _fields(self) -> dict[str, Any]:
        # A request in another thread may change the attributes while they are read.
        with self._lock.planning if "_lock" in vars(self) else contextlib.nullcontext():
            fields = dict(super().__getstate__())
        if "_model" in fields:
            del fields["_lock"]
            fields["_model"] = _Private(self._copy_model, self._flatten_model)
            fields["_gone_labels"] = _Private(lambda _: self._gone_labels, tuple)
            if self._gone_labels and isinstance(self.class_weight, dict):
                fields["class_weight"] = _Private(
                    partial(copy.deepcopy, self.class_weight),
                    lambda: self._params_to_save()["class_weight"],
                )
        return fields

    def _copy_model(self, memo: dict[int, Any]) -> Model:
        with self._lock.planning, self._model.forest.device.active():
            return copy.deepcopy(self._model, memo)

    def _flatten_model(self) -> tuple[Any, ...]:
        with self._lock.planning:
            model = _masking.ready_to_lose_rows(self._model, self.method)
            return *state.flatten(model), model.classes

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # copy.copy hands these over as they are, but two locks must not guard one model.
        fields = {
            name: value.to_copy({}) if isinstance(value, _Private) else value
            for name, value in fields.items()
        }
        # A pickle may be older than a setting, which then has its default.
        parameters = signature(type(self)).parameters
        fields = {name: each.default for name, each in parameters.items()} | fields
        super().__setstate__(fields)
        model: Any = fields.get("_model")
        if model is not None and not isinstance(model, Model):
            header, arrays = model[:2]
            classes = model[2] if len(model) > 2 else self.classes_  # as in format 1
            on_cpu = self.device == "cpu" or gpu_problem() is not None
            device = select_device("cpu" if on_cpu else "gpu", self.n_jobs)
            params = {name: fields[name] for name in self._get_param_names()}
            header = header | {"trainer": self.trainer_, "params": params}
            model = state.restore(header, arrays, classes, device)
        if model is not None:
            self._set_fitted(model, self.trainer_, fields.get("feature_names_in_"))
            self._checksums = fields.get("_checksums", {})
            self._gone_labels = frozenset(fields.get("_gone_labels", ()))

    def _params_to_save(self) -> dict[str, Any]:
        params = self.get_params()
        weights = params.get("class_weight")
        if isinstance(weights, dict):
            engine = self._model.engine
            params["class_weight"] = engine.saved_class_weight(weights, self._gone_labels)
        return params

    def _saved(self, model: Model) -> Saved:
        names = vars(self).get("feature_names_in_")
        return Saved(self._params_to_save(), model, self.trainer_, names)

    def _take_saved_settings(self, params: dict[str, Any]) -> None:
        if unknown := sorted(params.keys() - self._get_param_names()):
            raise ValueError(
                f"it has the setting {unknown[0]!r}, which this mumi-gpu lacks; upgrade it"
            )
        for name, value in params.items():
            setattr(self, name, value)
        check_settings(self, params)

    def _forest_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in FOREST_SETTINGS}

    def _fit_job(self, rows: UserRows, device: Device) -> FitJob:
        return FitJob(
            rows=rows,
            settings=self._forest_settings(),
            regression=self._regression,
            device=device,
            random_state=self.random_state,
            verbose=self.verbose,
        )

    def _set_fitted(self, model: Model, trainer: str, feature_names: HostArray | None) -> Self:
        self.__dict__.pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = np.array(feature_names, object)
        if not self._regression:
            self.classes_ = model.classes
            self.n_classes_ = len(model.classes)
        self.n_features_in_ = model.forest.n_features
        self.trainer_ = trainer
        if self.method == "local":  # so that no request has to wait for it
            model = _masking.ready_to_lose_rows(model, self.method)
        self._model = model
        self._lock = ReadWriteLock()
        self._checksums = {}
        self._gone_labels = frozenset()
        return self

    def _replace_model(self, model: Model, journal: Journal) -> None:
        if model.classes is not self._model.classes and not self._regression:
            known = self._gone_labels.union(self.classes_.tolist())
            journal.assign(self, "_gone_labels", known.difference(model.classes.tolist()))
            journal.assign(self, "classes_", model.classes)
            journal.assign(self, "n_classes_", len(model.classes))
        journal.assign(self, "_model", model)

    def _take_attributes(self, other: Self, journal: Journal) -> None:
        """Take the settings and names of another estimator, whose model this one has taken."""
        own = {name: getattr(self, name) for name in ("_model", "_lock", "_checksums")}
        journal.assign(self, "__dict__", vars(other) | own | {"_gone_labels": self._gone_labels})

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
        if self._regression:
            return True
        if self.voting not in ("hard", "soft"):
            check("voting", self.voting)
        return self.voting == "soft"

    def _request_settings(self) -> RequestSettings:
        self._apply_settings()
        check_settings(self, RequestSettings._fields)
        own = vars(self)
        return RequestSettings(
            **{name: own[name] for name in RequestSettings._fields if name in own}
        )

    def _read[Result](self, task: Callable[[Model], Result]) -> Result:
        device = self._fitted().forest.device

        def read() -> Result:
            # The CPU's context does nothing, but entering it would slow a one-row call by 5%.
            if device.name == "cpu":
                return task(self._model)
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


class _Private:
    """A field that has one value in a copy of the estimator, and another in a pickle.

    A ``__deepcopy__`` on the estimator would do, but wrappers that forward attributes take it over.
    """

    def __init__(
        self, to_copy: Callable[[dict[int, Any]], Any], to_save: Callable[[], Any]
    ) -> None:
        self.to_copy = to_copy
        self.to_save = to_save

    def __reduce__(self) -> tuple[Any, ...]:
        saved = self.to_save()
        return type(saved), (saved,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.to_copy(memo)
