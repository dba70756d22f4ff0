"""The public classifier: its settings, and the calls that are about classes."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from mumi_gpu._data.vectors import as_labels, as_weights, on_host
from mumi_gpu._estimator import prediction
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.forgetting import Compacting
from mumi_gpu._estimator.transaction import Transaction
from mumi_gpu._model.receipt import Receipt


class MUMIForestClassifier(ClassifierMixin, MUMIForest):
    """A random forest that can forget training rows.

    Parameters
    ----------
    n_estimators, criterion, max_depth, min_samples_split, min_samples_leaf, \\
min_weight_fraction_leaf, max_features, max_leaf_nodes, min_impurity_decrease, ccp_alpha, \\
bootstrap, oob_score, max_samples, class_weight, random_state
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
        Only ``"soft"`` gives probabilities as fine as scikit-learn's.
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
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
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
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.ccp_alpha = ccp_alpha
        self.bootstrap = bootstrap
        self.oob_score = oob_score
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
        return model._adopt(forest, X, y, sample_weight, ids)

    def predict(self, X: Any) -> Any:
        """Return the class with the most votes for each row; a tie goes to the first in `classes_`.

        Input on the GPU gives a CuPy array, unless the labels are text. Dask input gives a lazy
        array.
        """
        return self._infer("predict", X, prediction.predict_labels)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's share of the vote, of shape (n_rows, n_classes)."""
        return self._infer("predict_proba", X, prediction.predict_shares)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of :meth:`predict_proba`, which is -inf for a class with no vote."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on these rows."""
        from sklearn.metrics import accuracy_score

        predicted = on_host(self.predict(X))
        y = as_labels(y, len(predicted))
        weights = as_weights(sample_weight, len(predicted))
        return float(accuracy_score(y, predicted, sample_weight=weights))

    def compact(self, X: Any, y: Any, *, request_id: Any = None) -> Receipt:
        """Replace all image trees with one set (section 6 of the paper).

        `X` and `y` are all the rows that ``"global"`` has forgotten, which the model does not keep.
        Further rows may follow them, and are forgotten too.
        """
        return Transaction([self], request_id).run(Transaction.carry_out, Compacting(X, y))

    @property
    def n_image_trees_(self) -> int:
        """The image trees now in the vote."""
        forest = self._fitted().forest
        return len(forest.weights) - forest.n_original
