"""The public calls that both estimators have, each of which hands over to a layer below."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from mumi_gpu import _engines, _masking
from mumi_gpu._data.ids import as_ids, rereadable
from mumi_gpu._data.tables import is_dask
from mumi_gpu._data.vectors import encode_outcomes
from mumi_gpu._engines import attaching
from mumi_gpu._engines.regrow.fitting import adopt_model, draw_seed
from mumi_gpu._engines.supplied import UserRows, example_of, read_supplied
from mumi_gpu._estimator import picking, prediction, syncing
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.forgetting import Forgetting
from mumi_gpu._estimator.learning import Learning
from mumi_gpu._estimator.out_of_bag import out_of_bag_score
from mumi_gpu._estimator.settings import check, check_settings
from mumi_gpu._estimator.transaction import Transaction
from mumi_gpu._io import container, export, replacing, storage
from mumi_gpu._model import Model
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._readers.readers import read_forest
from mumi_gpu.kernels import Device, HostArray, select_device


class MUMIForest(FittedForest):
    bootstrap: bool
    max_samples: float | None
    oob_score: bool | Callable[..., float]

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
            The model keeps the weights for as long as it holds the rows.
        ids : array-like of shape (n_rows,), optional
            Numbers or text by which rows can be forgotten. Several rows may share one.
        """
        check_settings(self, self.get_params())
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples cannot be set when bootstrap=False.")
        if self.oob_score and not self.bootstrap:
            raise ValueError("oob_score needs bootstrap=True.")
        rows = UserRows(X, y, sample_weight, ids)
        job = self._fit_job(rows, select_device(self.device, self.n_jobs))
        return self._set_fitted(*_engines.fit(self.method, job))

    def attach(self, X: Any, y: Any, *, ids: Any = None, sample_weight: Any = None) -> Self:
        """Give the model its rows, as after :meth:`load`. They are checked, and then held.

        Parameters
        ----------
        X, y, ids
            All training rows that are not forgotten, in any order, as for :meth:`fit`. Each row
            must have the id that it had. To change the ids, first attach the rows without any.
        sample_weight : array-like of shape (n_rows,), optional
            Needed if the rows had weights, which a file or pickle without rows does not keep.
        """
        return self._attach(UserRows(X, y, sample_weight, ids), attaching.attached)

    def _attach(self, rows: UserRows, attached: Callable[..., Model]) -> Self:
        self._apply_settings()
        table = self._table(example_of(rows.X))
        with self._lock.planning:
            model = self._model
            device = model.forest.device
            with device.active():
                supplied = read_supplied(device, rows, table, model.forest.double)
                outcomes = encode_outcomes(supplied.y, model.classes, self._regression)
                model = attached(model, supplied, outcomes)
            self._model = model
        return self

    def apply(self, X: Any) -> Any:
        """Return each row's leaf in each tree, image trees last, as numbered in level order."""
        return self._infer("apply", X, prediction.find_leaves)

    def unlearn(
        self,
        X: Any = None,
        y: Any = None,
        *,
        ids: Any = None,
        retained: tuple[Any, Any] | None = None,
        sample_weight: Any = None,
        errors: Literal["raise", "ignore"] = "raise",
        request_id: Any = None,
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
            If they had sample weights, use :meth:`attach` instead.
        sample_weight : array-like of shape (n_rows,), optional
            The weights that the rows in `X` had in training. Only a model that was loaded without
            its rows needs them, to mask each row by as much as it weighed.
        errors : {"raise", "ignore"}, default="raise"
            Whether to refuse or to skip a row or id that is already forgotten or was never trained
            on.
        request_id : str, int or UUID, optional
            Your name for the request, which the receipt repeats.

        Raises
        ------
        CannotForgetError
            If the model neither holds the remaining rows nor is given them, and must remove rows.
        """
        call = Forgetting(
            X=X, y=y, ids=ids, retained=retained, sample_weight=sample_weight, errors=errors
        )
        return Transaction([self], request_id).run(Transaction.carry_out, call)

    def learn(
        self,
        X: Any,
        y: Any,
        *,
        ids: Any = None,
        sample_weight: Any = None,
        replace: bool = False,
        request_id: Any = None,
    ) -> Receipt:
        """Add training rows, in place. If this raises, the model is as it was.

        The model must hold its rows. An exact one stays exact, and any other regrows the subtrees
        around the new rows.

        Parameters
        ----------
        X, y
            The rows and labels, which may bring a new class. One row may be a vector.
        ids : array-like of shape (n_rows,), optional
            Needed if the model's rows have ids. An id may already be in use.
        sample_weight : array-like of shape (n_rows,), optional
            On the scale of those in training. The default is 1.
        replace : bool, default=False
            First remove all rows that have these ids, in the same request. That corrects a person,
            and a retry adds nothing twice.
        request_id : str, int or UUID, optional
        """
        calls = Learning(X=X, y=y, ids=ids, sample_weight=sample_weight).as_calls(replace)
        return Transaction([self], request_id).run(Transaction.carry_out, *calls)

    def sync(
        self, X: Any, y: Any, *, ids: Any = None, sample_weight: Any = None, request_id: Any = None
    ) -> Receipt:
        """Make the model's rows exactly these, in place. If this raises, the model is as it was.

        A model that holds its rows removes those that the table lacks, and learns those that are
        new or have changed. Any other takes the table if that is certain to be its rows. If not,
        it grows every tree again on the table, and the receipt has ``rebuilt=True``.

        Parameters
        ----------
        X, y, ids, sample_weight
            The whole table as it is now, in any order, as for :meth:`fit`.
        request_id : str, int or UUID, optional
        """
        rows = UserRows(X, y, sample_weight, rereadable(ids))

        def work(transaction: Transaction) -> Receipt:
            return transaction.carry_out(*syncing.calls_for([(self, rows)])[self])

        return Transaction([self], request_id).run(work)

    def contains(self, ids: Any) -> HostArray:
        """Return a boolean for each id, which says whether the model holds a row with it."""
        self._fitted()
        with self._lock.planning:
            return ~picking.find_ids(self._model, as_ids(ids))[1]

    def verify(self) -> bool:
        """Fit again on the rows that an exact model holds, and say whether the trees match.

        A forest from an older version of the trainer cannot be verified until its next request.
        """
        self._apply_settings()
        with self._lock.planning:
            model = self._model
            if cause := model.engine.why_no_refit():
                raise ValueError(cause)
            if model.store is None:
                raise ValueError("verify needs the model's rows; call attach first.")
            with model.forest.device.active():
                return model.engine.equals_a_refit(model)

    @property
    def device_(self) -> str:
        return self._fitted().forest.device.name

    @property
    def fingerprint_(self) -> str:
        """A hash that names the model's state, in receipts and in its saved file."""
        return self._fitted().fingerprint

    @property
    def seed_(self) -> int | None:
        """For an exact model, the `random_state` with which a fresh fit gives it; else None."""
        model = self._fitted()
        return model.engine.refit_seed(model)

    @property
    def holds_rows_(self) -> bool:
        """Whether the model has its remaining training rows, which removing any needs."""
        return self._fitted().store is not None

    @property
    def n_forgotten_(self) -> int:
        """The rows forgotten since training. An exact model's file does not keep the count."""
        return self._fitted().n_forgotten

    @property
    def oob_score_(self) -> float:
        """The score of the current rows, each by the trees that did not draw it.

        It is worked out on each use, which costs about as much as predicting the rows.
        """
        soft = self._apply_settings()
        if not self.oob_score:
            raise AttributeError("oob_score_ needs the setting oob_score=True.")
        with self._lock.planning, self._model.forest.device.active():
            return out_of_bag_score(self._model, soft, self.oob_score)

    @property
    def feature_importances_(self) -> Any:
        """The mean decrease in impurity, from the original trees' current counts."""
        return self._read(prediction.feature_importances)

    def to_sklearn(self) -> Any:
        """Return a scikit-learn random forest that predicts as this model now does."""
        soft = self._apply_settings()
        names = getattr(self, "feature_names_in_", None)
        return self._read(
            lambda m: export.to_sklearn(
                m.forest, soft, m.tree_params.rule.entropy, m.classes, names
            )
        )

    def to_treelite(self) -> Any:
        """Return a ``treelite.Model`` with the same numbers, or probabilities as in `classes_`."""
        soft = self._apply_settings()
        return self._read(
            lambda model: export.to_treelite(model.forest, soft, self.trainer_ == "mumi")
        )

    def save(
        self, path: str | os.PathLike[str] | BinaryIO, *, with_rows: bool | None = None
    ) -> None:
        """Write the model to a path, or to a binary file object. A failure leaves a path whole.

        Parameters
        ----------
        path : path-like or file object
        with_rows : bool, optional
            Whether the file holds the remaining rows and their ids. It is then personal data, and
            readable by its owner alone. By default it does not, and a path that has rows is
            refused.

        Raises
        ------
        SaveConflictError
            If this model was loaded from the path or saved to it, and another has been saved there
            since. Saving over that could bring its forgotten rows back.
        """
        self._fitted()
        check_settings(self, self.get_params())
        if with_rows is not None:
            check("with_rows", with_rows)
        # Saves take turns with requests, so an older state can never replace a newer one.
        with self._lock.planning:
            model = _masking.ready_to_lose_rows(self._model, self.method)
            packed = storage.pack_model(self._saved(model), bool(with_rows))
            if not isinstance(path, str | os.PathLike):
                for part in packed.content:
                    path.write(part)
                return
            target = Path(path).resolve()
            seen = replacing.last_seen(self._checksums, target)
            # An interrupt may hide that the file was replaced, so the attempt is noted first.
            self._attempted_checksums += (packed.checksum,)
            expected = () if seen is None else (seen, *self._attempted_checksums)
            container.write(target, packed, with_rows, expected)
            self._checksums = replacing.with_seen(
                self._checksums, Path(path), target, packed.checksum
            )
            self._attempted_checksums = ()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        device: str = "auto",
        n_jobs: int | Literal["saved"] | None = "saved",
    ) -> Self:
        """Read a saved model onto `device`, wherever it was saved. No code in the file is run.

        `path` may be a binary file object. `n_jobs` replaces the saved setting, and so also holds
        for the fit that an exact model with rows needs.
        """
        check("device", device)
        own: dict[str, Any] = {"device": device}
        if n_jobs != "saved":
            check("n_jobs", n_jobs)
            own["n_jobs"] = n_jobs
        loaded = cls()

        def choose_device(params: dict[str, Any]) -> Device:
            loaded._take_saved_settings(params | own)
            return select_device(device, loaded.n_jobs)

        if not isinstance(path, str | os.PathLike):
            saved, _ = storage.load_model(path, cls._regression, choose_device)
            return loaded._set_fitted(saved.model, saved.trainer, saved.feature_names)
        target = Path(path).resolve()  # once, since another process may move a link
        saved, checksum = storage.load_model(target, cls._regression, choose_device)
        loaded._set_fitted(saved.model, saved.trainer, saved.feature_names)
        loaded._checksums = replacing.with_seen({}, Path(path), target, checksum)
        return loaded

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _adopt(self, forest: Any, X: Any, y: Any, sample_weight: Any, ids: Any) -> Self:
        check_settings(self, self.get_params())
        if self.method == "exact":
            raise ValueError(
                "An adopted forest cannot be exact, since another trainer grew it. Fit one with "
                "method='exact', or adopt this one with the default, which removes rows too."
            )
        if (X is None) != (y is None) or (X is None and not (sample_weight is ids is None)):
            raise ValueError("Pass both X and y, or none of X, y, sample_weight and ids.")
        chosen = select_device(self.device, self.n_jobs)
        source = read_forest(forest, chosen, self._regression)
        settings = self._take_settings(source.settings)._forest_settings()
        rows = UserRows(X, y, sample_weight, ids)
        adopted = adopt_model(source, settings, chosen, draw_seed(self.random_state), rows)
        if X is None:
            self._take_settings(source.likely_settings)
        if not source.tells_sampling:
            self._take_settings(adopted.tree_params.sampling.as_settings(adopted.classes))
        return self._set_fitted(adopted, source.library, source.feature_names)

    def _take_settings(self, settings: dict[str, Any]) -> Self:
        return self.set_params(
            **{name: value for name, value in settings.items() if hasattr(self, name)}
        )

    def _infer(self, name: str, X: Any, task: Callable[..., Any]) -> Any:
        soft = self._apply_settings()
        if is_dask(X):
            from mumi_gpu._estimator import lazy

            return lazy.map_partitions(self, name, X)
        return self._read(partial(task, self._table(X), soft))
