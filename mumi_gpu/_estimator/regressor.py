"""The public regressor: its settings, and the calls that are about numbers."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin

from mumi_gpu._data.vectors import as_labels, as_targets, as_weights, on_host
from mumi_gpu._estimator import prediction
from mumi_gpu._estimator.calls import MUMIForest


class MUMIForestRegressor(RegressorMixin, MUMIForest):
    """A random forest that predicts one number by squared error, and can forget training rows.

    Parameters
    ----------
    n_estimators, max_depth, min_samples_split, min_samples_leaf, min_weight_fraction_leaf, \\
max_features, max_leaf_nodes, min_impurity_decrease, ccp_alpha, bootstrap, oob_score, \\
max_samples, random_state
        As in :class:`sklearn.ensemble.RandomForestRegressor`, whichever library trains.
    criterion : {"squared_error"}, default="squared_error"
    method : {"auto", "exact", "regrow"}, default="auto"
        How :meth:`unlearn` removes rows. The masking methods are defined on class votes.
    splitter, n_jobs, verbose, cell_size, device
        As in :class:`MUMIForestClassifier`.

    Attributes
    ----------
    n_features_in_, feature_names_in_, trainer_, device_
        As in :class:`MUMIForestClassifier`.
    """

    _regression: ClassVar[bool] = True

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        max_samples: float | None = None,
        n_jobs: int | None = -1,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = False,
        method: str = "auto",
        cell_size: int = 200,
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.ccp_alpha = ccp_alpha
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.max_samples = max_samples
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.method = method
        self.cell_size = cell_size
        self.device = device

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
        cell_size: int = 200,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = -1,
    ) -> Self:
        """Adopt a copy of a trained forest, which then predicts as it did, to rounding.

        Parameters
        ----------
        forest : object
            A scikit-learn random forest or extra trees regressor, a cuML one (multi-GPU too), or a
            Treelite regressor that averages its trees.

        The other parameters are those of :meth:`MUMIForestClassifier.from_forest`.
        """
        model = cls(
            method=method,
            cell_size=cell_size,
            device=device,
            random_state=random_state,
            n_jobs=n_jobs,
        )
        return model._adopt(forest, X, y, sample_weight, ids)

    def predict(self, X: Any) -> Any:
        """Return the mean of the trees' predictions, in float64.

        Input on the GPU gives a CuPy array, and Dask input a lazy one.
        """
        return self._infer("predict", X, prediction.predict_means)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², on these rows."""
        from sklearn.metrics import r2_score

        predicted = on_host(self.predict(X))
        y = as_labels(y, len(predicted))
        weights = as_weights(sample_weight, len(predicted))
        return float(r2_score(as_targets(y), predicted, sample_weight=weights))
