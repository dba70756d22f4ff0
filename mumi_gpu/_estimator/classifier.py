"""The public classifier: its settings and its calls, each of which hands over to a layer below."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state

from mumi_gpu._data.tables import is_dask
from mumi_gpu._data.vectors import as_labels, as_weights, encode_labels, on_host
from mumi_gpu._estimator import fitting, prediction, requests, supplied
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.exact_fitting import train_exact_model
from mumi_gpu._estimator.learning import learning
from mumi_gpu._estimator.settings import check, check_settings
from mumi_gpu._io import export, storage
from mumi_gpu._io.readers import read_forest
from mumi_gpu._methods.exact import equals_a_refit, with_trainer
from mumi_gpu._methods.receipt import Receipt
from mumi_gpu._training.trainers import FOREST_SETTINGS
from mumi_gpu.kernels import Device, select_device


class MUMIForestClassifier(ClassifierMixin, FittedForest):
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
    method : {"auto", "exact", "regrow", "local", "global"}, default="auto"
        How :meth:`unlearn` forgets. ``"regrow"`` removes rows from the trees, and needs the
        remaining ones. With ``"exact"``, our own trainer fits the forest, and after any request it
        is the forest of a fresh fit. ``"auto"`` is ``"exact"`` on such a forest and ``"regrow"`` on
        any other. ``"local"`` and ``"global"``, the MUMI paper's algorithm, only
        mask rows: predictions change, and the trees still show them.
    n_image_trees : int or "auto", default="auto"
        The trees that each ``"global"`` request adds. ``"auto"`` adds as many as bring the rows'
        mean vote down to that of unseen rows.
    image_weight : float, default=1.0
        The vote of each new image tree, where an original tree has 1.
    cell_size : int, default=200
        About how many drawn rows a subtree that ``"regrow"`` replaces has. Larger is slower and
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
    trainer_ : {"cuml", "sklearn", "treelite", "mumi"}
        The library that the forest came from.
    device_ : {"gpu", "cpu"}
    """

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
        cell_size: int = 200,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, ids: Any = None) -> Self:
        """Train with cuML on a GPU and scikit-learn otherwise, or with our own trainer if exact.

        The model holds a copy of the rows in memory, or refers to a read-only memory map or a Dask
        collection.

        Parameters
        ----------
        X : table of shape (n_rows, n_features)
            NumPy, pandas, Polars, CuPy, cuDF, SciPy sparse or Dask. NaN is a missing value.
        y : array-like of shape (n_rows,)
        sample_weight : array-like of shape (n_rows,), optional
            The model keeps the weights, so :meth:`unlearn` does not need them again.
        ids : array-like of shape (n_rows,), optional
            Numbers or text by which rows can be forgotten. Several rows may share one.
        """
        check_settings(self, self.get_params())
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples cannot be set when bootstrap=False.")
        device, settings = select_device(self.device, self.n_jobs), self._forest_settings()
        if self.method == "exact":
            training = fitting.read_training(device, X, y, sample_weight, ids)
            with device.active():
                model = train_exact_model(
                    settings, training, self._exact_seed(), bool(self.verbose)
                )
            return self._set_fitted(model, "mumi", training.feature_names)
        run = {"n_jobs": self.n_jobs, "random_state": self.random_state, "verbose": self.verbose}
        source, model = fitting.train_model(
            settings, run, device, self._draw_seed, X, y, sample_weight, ids
        )
        return self._set_fitted(model, source.library, source.feature_names)

    @classmethod
    def from_forest(
        cls,
        forest: Any,
        X: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        ids: Any = None,
        method: str = "auto",
        n_image_trees: int | str = "auto",
        image_weight: float = 1.0,
        cell_size: int = 200,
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
        X, y, sample_weight, ids : optional
            All that the forest was trained on, in any order, as for :meth:`fit`. The rows are
            checked against the trees. In their training order they make requests faster.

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
        if method == "exact":
            raise ValueError(
                "An adopted forest cannot be exact, since another trainer grew it. Fit one with "
                "method='exact', or adopt this one with the default, which removes rows too."
            )
        if (X is None) != (y is None) or (X is None and not (sample_weight is ids is None)):
            raise ValueError("Pass both X and y, or none of X, y, sample_weight and ids.")
        chosen = select_device(device, n_jobs)
        source = read_forest(forest, chosen)
        settings = model.set_params(**source.settings)._forest_settings()
        adopted = fitting.adopt_model(
            source, settings, chosen, model._draw_seed(), X, y, sample_weight, ids
        )
        if not source.tells_sampling:
            model.set_params(**adopted.tree_params.sampling.as_settings(adopted.classes))
        return model._set_fitted(adopted, source.library, source.feature_names)

    def attach(self, X: Any, y: Any, *, ids: Any = None, sample_weight: Any = None) -> Self:
        """Give the model its rows, as after :meth:`load`. They are checked, and then held.

        Parameters
        ----------
        X, y, ids
            All training rows that are not forgotten, in any order, as for :meth:`fit`.
        sample_weight : array-like of shape (n_rows,), optional
            Needed only if the forest had weights and the model has never seen its rows.
        """
        self._apply_settings()
        device, table = self._model.forest.device, self._table(supplied.example_of(X))
        with self._lock.planning:
            with device.active():
                rows = supplied.read_supplied(
                    device, X, table, y, self._model.forest.double, sample_weight, ids
                )
                labels = encode_labels(rows.y, self.classes_)
                attached = with_trainer(
                    supplied.with_remaining_rows(self._model, rows, labels, None)
                )
            self._model = attached
        return self

    def predict(self, X: Any) -> Any:
        """Return the class with the most votes for each row; a tie goes to the first in `classes_`.

        Input on the GPU gives a CuPy array, unless the labels are text. Dask input gives a lazy
        array.
        """
        return self._infer("predict", X, prediction.predict_labels)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's share of the vote, of shape (n_rows, n_classes)."""
        return self._infer("predict_proba", X, prediction.predict_shares)

    def apply(self, X: Any) -> Any:
        """Return each row's leaf in each tree, image trees last, as numbered in level order."""
        return self._infer("apply", X, prediction.find_leaves)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on these rows."""
        from sklearn.metrics import accuracy_score

        predicted = on_host(self.predict(X))
        y, weights = as_labels(y, len(predicted)), as_weights(sample_weight, len(predicted))
        return float(accuracy_score(y, predicted, sample_weight=weights))

    def unlearn(
        self,
        X: Any = None,
        y: Any = None,
        *,
        ids: Any = None,
        retained: tuple[Any, Any] | None = None,
        errors: Literal["raise", "ignore"] = "raise",
    ) -> Receipt:
        """Forget training rows, in place. If this raises, the model is as it was.

        Parameters
        ----------
        X, y
            The rows and labels, with the values they were trained on. One row may be a vector.
        ids : list, optional
            Instead of `X` and `y`: forget every row that has one of these ids.
        retained : (X, y), optional
            For a model that does not hold its rows: all that are not forgotten, now or earlier.
        errors : {"raise", "ignore"}, default="raise"
            Whether to refuse or to skip a row or id that is already forgotten or was never trained
            on.

        Raises
        ------
        CannotForgetError
            If the model neither holds the remaining rows nor is given them, and must remove rows.
        """
        return requests.run(self, requests.forgetting(self, X, y, ids, retained, errors), _itself)

    def learn(self, X: Any, y: Any, *, ids: Any = None, sample_weight: Any = None) -> Receipt:
        """Add training rows, in place. If this raises, the model is as it was.

        The model must hold its rows. An exact one stays exact, and any other regrows the subtrees
        around the new rows. To correct a row, :meth:`unlearn` it and learn the right one.

        Parameters
        ----------
        X, y
            The rows and labels, which may bring a new class. One row may be a vector.
        ids : array-like of shape (n_rows,), optional
            Needed if the model's rows have ids. An id may already be in use.
        sample_weight : array-like of shape (n_rows,), optional
            On the scale of those in training. The default is 1.
        """
        return requests.run(self, learning(self, X, y, ids, sample_weight), _itself)

    def verify(self) -> bool:
        """Fit again on the rows that an exact model holds, and say whether the trees match."""
        self._apply_settings()
        with self._lock.planning:
            model = self._model
            if not model.tree_params.is_exact:
                raise ValueError("Only an exact model can be verified, and this one is not.")
            if model.store is None:
                raise ValueError("verify needs the model's rows; call attach first.")
            with model.forest.device.active():
                return equals_a_refit(model)

    def compact(self, X: Any, y: Any) -> Receipt:
        """Replace all image trees with one set (section 6 of the paper).

        `X` and `y` are all the rows that ``"global"`` has forgotten, which the model does not keep.
        Further rows may follow them, and are forgotten too.
        """
        return requests.run(self, requests.compacting(self, X, y), _itself)

    @property
    def device_(self) -> str:
        return self._fitted().forest.device.name

    @property
    def seed_(self) -> int:
        """For an exact model, the `random_state` with which a fresh fit gives it."""
        return self._fitted().seed

    @property
    def holds_rows_(self) -> bool:
        """Whether the model has its remaining training rows, which removing any needs."""
        return self._fitted().store is not None

    @property
    def n_forgotten_(self) -> int:
        """The rows forgotten since training. An exact model's file does not keep the count."""
        return self._fitted().n_forgotten

    @property
    def n_image_trees_(self) -> int:
        """The image trees now in the vote."""
        forest = self._fitted().forest
        return len(forest.weights) - forest.n_original

    @property
    def feature_importances_(self) -> Any:
        """The mean decrease in impurity, from the original trees' current counts."""
        return self._read(prediction.feature_importances)

    def to_sklearn(self) -> Any:
        """Return a ``RandomForestClassifier`` that predicts as this model now does."""
        soft, names = self._apply_settings(), getattr(self, "feature_names_in_", None)
        return self._read(
            lambda m: export.to_sklearn(
                m.forest, soft, m.tree_params.rule.entropy, m.classes, names
            )
        )

    def to_treelite(self) -> Any:
        """Return a ``treelite.Model`` with the same probabilities, ordered as `classes_`."""
        soft = self._apply_settings()
        return self._read(lambda model: export.to_treelite(model.forest, soft))

    def save(self, path: str | os.PathLike[str], *, with_rows: bool = False) -> None:
        """Write the model to one file. A failure leaves an existing file whole.

        Only `with_rows` does the file hold the remaining rows and their ids. It is then personal
        data, and readable by its owner alone.
        """
        self._fitted()
        check_settings(self, self.get_params())
        check("with_rows", with_rows)
        names = getattr(self, "feature_names_in_", None)
        # Saves take turns with requests, so an older state can never replace a newer one.
        with self._lock.planning:
            saved = storage.Saved(self.get_params(), self._model, self.trainer_, names)
            storage.save_model(Path(path), saved, with_rows)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "auto") -> Self:
        """Read a saved model onto `device`, wherever it was saved. No code in the file is run."""
        check("device", device)

        def choose_device(params: dict[str, Any]) -> Device:
            check_settings(cls(**params), params)
            return select_device(device, params["n_jobs"])

        params, model, trainer, names = storage.load_model(Path(path), choose_device)
        return cls(**params).set_params(device=device)._set_fitted(model, trainer, names)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _forest_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FOREST_SETTINGS}

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**62, dtype=np.int64))

    def _exact_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            check_random_state(self.random_state)
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**32, dtype=np.int64))

    def _infer(self, name: str, X: Any, task: Callable[..., Any]) -> Any:
        soft = self._apply_settings()
        if is_dask(X):
            from mumi_gpu._estimator import lazy

            return lazy.map_partitions(self, name, X)
        return self._read(partial(task, self._table(X), soft))


def _itself(receipt: Receipt) -> Receipt:
    return receipt
