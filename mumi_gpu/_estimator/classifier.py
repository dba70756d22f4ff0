"""The public estimator: it checks input, takes the locks, and calls the layers below."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from mumi_gpu._data.sources import LocalRows, Retained
from mumi_gpu._data.tables import as_labels, as_table, as_weights, encode_labels, header_of, is_dask
from mumi_gpu._estimator import prediction as _predict
from mumi_gpu._estimator import requests as _requests
from mumi_gpu._estimator.fitting import TrainingRows, build_model, match_training, train_source
from mumi_gpu._estimator.settings import check, check_settings
from mumi_gpu._forest.journal import Journal, ReadWriteLock
from mumi_gpu._io import export as _export
from mumi_gpu._io import storage as _storage
from mumi_gpu._io.readers import Source, read_forest
from mumi_gpu._methods import images
from mumi_gpu._methods.local import method as local
from mumi_gpu._methods.receipt import Receipt
from mumi_gpu._methods.regrow import method as regrow
from mumi_gpu._model import Edit, Fitted, Model, Request
from mumi_gpu._training.trainers import FOREST_SETTINGS
from mumi_gpu.kernels import Cpu, Device, gpu_problem, select_device

_UNLEARN_SETTINGS = ("method", "n_image_trees", "image_weight", "cell_size")


class MUMIForestClassifier(ClassifierMixin, BaseEstimator):
    """A random forest that can forget training rows.

    Parameters
    ----------
    n_estimators, criterion, max_depth, min_samples_split, min_samples_leaf, max_features, \\
max_leaf_nodes, min_impurity_decrease, bootstrap, max_samples, class_weight, random_state
        As in :class:`sklearn.ensemble.RandomForestClassifier`, whichever library trains.
    splitter : {"best", "random"}, default="best"
        ``"random"`` grows extra trees.
    n_jobs : int or None, default=-1
        CPU threads for all work: -1 is every core, and None is one.
    verbose : bool or int, default=False
        Show the progress of training on the CPU, and of ``"regrow"``.
    method : {"auto", "local", "regrow", "global"}, default="auto"
        How :meth:`unlearn` forgets. ``"auto"`` is ``"regrow"`` when it is given ``retained``, and
        otherwise ``"local"``, refusing where that cannot forget. ``"global"`` is the MUMI paper's
        algorithm.
    n_image_trees : int or "auto", default="auto"
        The trees that each ``"global"`` request adds. ``"auto"`` adds as many as bring the rows'
        mean vote down to that of unseen rows.
    image_weight : float, default=1.0
        The vote of each new image tree, where an original tree has 1.
    cell_size : int, default=256
        The fewest retained rows in a subtree that ``"regrow"`` replaces. Larger is slower and
        closer to retraining, which it equals at the size of the training set.
    voting : {"hard", "soft"}, default="hard"
        Whether a tree votes for its leaf's largest class, or splits its vote by the leaf's counts.
        Choose before unlearning: ``"local"`` forgets in the vote that is in use.
    device : {"auto", "gpu", "cpu"}, default="auto"
        Where the model lives, read when it is fitted, adopted or loaded.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set only when the training columns had string names.
    trainer_ : {"cuml", "sklearn", "treelite"}
        The library that the forest came from.
    device_ : {"gpu", "cpu"}
    """

    classes_: Any
    n_features_in_: int
    trainer_: str
    _model: Model
    _lock: ReadWriteLock

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        max_samples: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        n_jobs: int | None = -1,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = False,
        method: str = "auto",
        n_image_trees: int | str = "auto",
        image_weight: float = 1.0,
        cell_size: int = 256,
        voting: str = "hard",
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.bootstrap = bootstrap
        self.max_samples = max_samples
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.method = method
        self.n_image_trees = n_image_trees
        self.image_weight = image_weight
        self.cell_size = cell_size
        self.voting = voting
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train with cuML on a GPU, and with scikit-learn otherwise.

        Parameters
        ----------
        X : table of shape (n_rows, n_features)
            NumPy, pandas, Polars, CuPy, cuDF, SciPy sparse or Dask. NaN is a missing value.
        y : array-like of shape (n_rows,)
        sample_weight : array-like of shape (n_rows,), optional
            The model keeps the weights, so :meth:`unlearn` does not need them again.
        """
        check_settings(self, self.get_params())
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples cannot be set when bootstrap=False.")
        device, settings = select_device(self.device, self.n_jobs), self._forest_settings()
        run = {"n_jobs": self.n_jobs, "random_state": self.random_state, "verbose": self.verbose}
        with device.active():
            source, training = train_source(settings, run, device, X, y, sample_weight)
        return self._install(source, training, device)

    @classmethod
    def from_forest(
        cls,
        forest: Any,
        X: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        method: str = "auto",
        n_image_trees: int | str = "auto",
        image_weight: float = 1.0,
        cell_size: int = 256,
        voting: str = "soft",
        device: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = -1,
    ) -> Self:
        """Adopt a copy of a trained forest. With the default soft vote, no prediction changes.

        Parameters
        ----------
        forest : object
            A scikit-learn random forest or extra trees classifier, a cuML one (multi-GPU too), or a
            Treelite model whose leaves are class fractions.
        X, y, sample_weight : optional
            All that the forest was trained on. The model can then refuse rows that it never saw,
            count true duplicates separately, and measure how its trees drew their rows.

        The other parameters are the constructor's.
        """
        model = cls(
            method=method,
            n_image_trees=n_image_trees,
            image_weight=image_weight,
            cell_size=cell_size,
            voting=voting,
            device=device,
            random_state=random_state,
            n_jobs=n_jobs,
        )
        check_settings(model, model.get_params())
        if (X is None) != (y is None) or (X is None and sample_weight is not None):
            raise ValueError("Pass both X and y, or neither of them and no sample_weight.")
        chosen, source = select_device(device, n_jobs), read_forest(forest, Cpu(n_jobs))
        model.set_params(**source.settings)
        with chosen.active():
            training = None if X is None else match_training(source, chosen, X, y, sample_weight)
        model._install(source, training, chosen)
        if source.library == "treelite":
            model.set_params(**model._model.tree_params.sampling.as_settings(model.classes_))
        return model

    def predict(self, X: Any) -> Any:
        """Return the class with the most votes for each row; a tie goes to the first in `classes_`.

        Input on the GPU gives a CuPy array, unless the labels are text. Dask input gives a lazy
        array.
        """
        return self._infer("predict", X, _predict.predict_labels)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's share of the vote, of shape (n_rows, n_classes)."""
        return self._infer("predict_proba", X, _predict.predict_shares)

    def apply(self, X: Any) -> Any:
        """Return each row's leaf in each tree, image trees last, as numbered in level order."""
        return self._infer("apply", X, _predict.find_leaves)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on these rows."""
        predicted = self.predict(X)
        predicted, y = (part.compute() if is_dask(part) else part for part in (predicted, y))
        y = Device.to_host(as_labels(y, len(predicted)))
        from sklearn.metrics import accuracy_score

        weights = as_weights(sample_weight, len(y))
        return float(accuracy_score(y, Device.to_host(predicted), sample_weight=weights))

    def unlearn(
        self,
        X: Any,
        y: Any,
        *,
        retained: tuple[Any, Any] | None = None,
        errors: Literal["raise", "ignore"] = "raise",
    ) -> Receipt:
        """Forget training rows, in place. If this raises, the model is as it was.

        Parameters
        ----------
        X, y
            The rows and labels, with the values they were trained on. One row may be a vector.
        retained : (X, y), optional
            All training rows that are not forgotten, now or earlier, for ``"regrow"``.
        errors : {"raise", "ignore"}, default="raise"
            Whether to refuse or to skip a row that is already forgotten or was never trained on.

        Raises
        ------
        CannotForgetError
            If ``method="auto"`` cannot forget these rows without `retained`.
        """
        started, soft = time.perf_counter(), self._ready()
        check_settings(self, _UNLEARN_SETTINGS)
        check("errors", errors)
        method = self.method if self.method != "auto" else "local" if retained is None else "regrow"
        if method == "regrow" and retained is None:
            raise ValueError("method='regrow' needs the other training rows: pass retained=(X, y).")
        with self._lock.planning, self._model.forest.device.active():
            model, asked = self._model, self._read_request(X, y)
            request = _requests.admit(model, asked, errors)
            if not len(request.digests):
                return Receipt(method, 0, len(asked.digests), time.perf_counter() - started)
            if method == "local":
                edit = local.plan(model, request, soft, guarded=self.method == "auto")
            elif method == "regrow":
                edit = regrow.plan(
                    model,
                    request,
                    self._read_retained(retained),
                    self.cell_size,
                    bool(self.verbose),
                )
            else:
                edit = images.plan(
                    model, request, soft, self.n_image_trees, float(self.image_weight)
                )
            return self._commit(
                edit, request, method, len(asked.digests) - len(request.digests), started
            )

    def compact(self, X: Any, y: Any) -> Receipt:
        """Replace all image trees with one set (section 6 of the paper).

        `X` and `y` are all the rows that ``"global"`` has forgotten, which the model does not keep.
        Further rows may follow them, and are forgotten too.
        """
        started, soft = time.perf_counter(), self._ready()
        check_settings(self, _UNLEARN_SETTINGS)
        with self._lock.planning, self._model.forest.device.active():
            model, request = self._model, self._read_request(X, y)
            new = _requests.split_for_compaction(model, request)
            if not len(request.digests):
                return Receipt("global", 0, 0, time.perf_counter() - started)
            edit = images.plan(
                model, request, soft, self.n_image_trees, float(self.image_weight), replacing=True
            )
            return self._commit(edit, new, "global", 0, started)

    @property
    def device_(self) -> str:
        return self._fitted().forest.device.name

    @property
    def n_forgotten_(self) -> int:
        """The rows forgotten since training."""
        return int(self._fitted().forgotten.sum())

    @property
    def n_image_trees_(self) -> int:
        """The image trees now in the vote."""
        forest = self._fitted().forest
        return len(forest.weights) - forest.n_original

    @property
    def feature_importances_(self) -> Any:
        """The mean decrease in impurity, from the original trees' current counts."""
        return self._read(_predict.feature_importances)

    def to_sklearn(self) -> Any:
        """Return a ``RandomForestClassifier`` that predicts as this model now does."""
        soft, names = self._ready(), getattr(self, "feature_names_in_", None)
        return self._read(
            lambda m: _export.to_sklearn(
                m.forest, soft, m.tree_params.rule.entropy, self.classes_, names
            )
        )

    def to_treelite(self) -> Any:
        """Return a ``treelite.Model`` with the same probabilities, ordered as `classes_`."""
        soft = self._ready()
        return self._read(lambda model: _export.to_treelite(model.forest, soft))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file. A failure leaves an existing file whole."""
        self._fitted()
        check_settings(self, self.get_params())
        names = getattr(self, "feature_names_in_", None)
        # Saves take turns with requests, so an older state can never replace a newer one.
        with self._lock.planning:
            fitted = Fitted(self._model, self.trainer_, self.classes_, names)
            _storage.save_model(Path(path), self.get_params(), fitted)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "auto") -> Self:
        """Read a saved model onto `device`, wherever it was saved. No code in the file is run."""
        check("device", device)
        params, fitted = _storage.load_model(Path(path), device)
        return cls(**params)._set_fitted(fitted)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_model" in state:
            del state["_lock"]
            state["_model"] = self._read(_storage.flatten)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model" in state:
            on_cpu = self.device == "cpu" or gpu_problem() is not None
            device = select_device("cpu" if on_cpu else "gpu", self.n_jobs)
            header, arrays = state["_model"]
            self._model = _storage.restore(header, arrays, device, Cpu(self.n_jobs))
            self._lock = ReadWriteLock()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _forest_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FOREST_SETTINGS}

    def _install(self, source: Source, training: TrainingRows | None, device: Device) -> Self:
        seed = int(check_random_state(self.random_state).randint(2**62, dtype=np.int64))
        with device.active():
            model = build_model(
                source, self._forest_settings(), training, seed, device, Cpu(self.n_jobs)
            )
        classes = np.arange(model.forest.n_classes) if source.classes is None else source.classes
        return self._set_fitted(Fitted(model, source.library, classes, source.feature_names))

    def _set_fitted(self, fitted: Fitted) -> Self:
        self.__dict__.pop("feature_names_in_", None)
        if fitted.feature_names is not None:
            self.feature_names_in_ = np.array(fitted.feature_names, object)
        self.classes_, self.n_classes_ = fitted.classes, len(fitted.classes)
        self.n_features_in_, self.trainer_ = fitted.model.forest.n_features, fitted.trainer
        self._model, self._lock = fitted.model, ReadWriteLock()
        return self

    def _fitted(self) -> Model:
        if "_model" not in vars(self):
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet; call fit, from_forest or load "
                "first."
            )
        return self._model

    def _ready(self) -> bool:
        """Apply the settings that may change between calls, and say whether the vote is soft."""
        device = self._fitted().forest.device
        if device.n_jobs is not self.n_jobs:
            check("n_jobs", self.n_jobs)
            device.n_jobs = self.n_jobs
        if self.voting not in ("hard", "soft"):
            check("voting", self.voting)
        return self.voting == "soft"

    def _read(self, task: Callable[[Model], Any]) -> Any:
        device = self._fitted().forest.device

        def read() -> Any:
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

    def _infer(self, name: str, X: Any, task: Callable[..., Any]) -> Any:
        soft = self._ready()
        if is_dask(X):
            from mumi_gpu._data import dask as _dask

            return _dask.map_partitions(self, name, X)
        return self._read(partial(task, self._table(X), soft, self.classes_))

    def _read_request(self, X: Any, y: Any) -> Request:
        X, y = _requests.as_batch(X, y, vars(self).get("feature_names_in_"), self.n_features_in_)
        table = self._table(X)
        labels = encode_labels(
            as_labels(y, table.shape[0]), self.classes_, self._model.forest.device
        )
        return _requests.read_request(self._model, table, labels)

    def _read_retained(self, retained: Any) -> Retained:
        if not isinstance(retained, tuple | list) or len(retained) != 2:
            raise ValueError(f"retained must be a pair (X, y), got a {type(retained).__name__}.")
        (X, y), forest = retained, self._model.forest
        if is_dask(X):
            from mumi_gpu._data import dask as _dask

            self._table(_dask.example(X), "retained")
            return _dask.DaskRows(forest.device, X, y, self.classes_, forest.double)
        table = self._table(X, "retained")
        y = as_labels(y.compute() if is_dask(y) else y, table.shape[0], "retained y")
        return LocalRows(
            forest.device,
            table,
            encode_labels(y, self.classes_, forest.device, "retained y"),
            forest.double,
        )

    def _commit(
        self, edit: Edit, request: Request, method: str, n_skipped: int, started: float
    ) -> Receipt:
        def swap(journal: Journal) -> None:
            journal.record(partial(setattr, self, "_model", self._model))
            with self._model.forest.device.active():
                self._model = _requests.carry_out(edit, request, journal)

        self._lock.edit(swap)
        return Receipt(
            method, len(request.digests), n_skipped, time.perf_counter() - started, *edit.changes
        )
