"""A forest that is always the one that a fresh fit on its remaining rows would give."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np

from mumi_gpu._data.leaf_index import LeafIndex
from mumi_gpu._data.row_set import RowSet, hash_pairs
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.vectors import narrowed
from mumi_gpu._engines.classes import places_of, with_classes
from mumi_gpu._engines.exact import trainer as training
from mumi_gpu._engines.exact import weights
from mumi_gpu._engines.exact.update import plan_update
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.engine import Engine
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._model.request import Edit, Request, RequestSettings
from mumi_gpu._model.saved import Arrays, Header, as_count, require
from mumi_gpu._training.params import TreeParams, class_weights
from mumi_gpu.kernels import DeviceArray, HostArray
from mumi_gpu.kernels.grow import MOST_SORTED

# Released fingerprints hash these fields of the split rule, in this order.
_HASHED_RULE = (
    "max_features",
    "min_split",
    "min_leaf",
    "min_gain",
    "entropy",
    "random_splits",
    "most_sorted",
)


class ExactEngine(Engine):
    name = "exact"
    guarantee = "exact"
    telling_columns = ("ids", "weights")
    weight_tolerance = 0.0
    allows_rounding = False  # its draws depend on the last digit of every value

    def __init__(self, trainer: training.Trainer | None = None, version: int | None = None) -> None:
        """`version` is that of the trainer that grew the forest, by default today's."""
        self.trainer = trainer
        self.version = training.TRAINER_VERSION if version is None else version

    def emptied(self) -> Self:
        return type(self)(version=self.version)

    def drop_caches(self) -> None:
        self.trainer = None

    def row_columns(self) -> dict[str, DeviceArray]:
        return {} if self.trainer is None else self.trainer.row_columns()

    def own_weights(self, sample_weight: HostArray | None, labels: HostArray) -> HostArray | None:
        with np.errstate(over="ignore"):  # the trainer refuses such a weight
            return None if sample_weight is None else sample_weight.astype(np.float32)

    def checked_weights(
        self, model: Model, store: RowStore, given: HostArray | None, known: HostArray | None
    ) -> HostArray | None:
        if given is None:
            weights.check_ids_are_paired(store.index, known)
            return known
        weights.check_same(store.index, known)
        return store.index.weights

    def attached(self, model: Model, sample_weight: HostArray | None) -> Model:
        self._refuse_newer_trainer()
        if self.version != training.TRAINER_VERSION:
            # A refit could not check an older trainer's trees, so it waits for the first request.
            return model.with_store(model.rows.on_device())
        fitted = _refitted(model)
        if not fitted.forest.has_same_trees(model.forest):
            raise ValueError("A fit on these rows does not give the model's trees.")
        return fitted

    def choose_copies(self, model: Model, request: Request, journal: Journal) -> Request:
        """Equal rows are drawn by their number among the copies, so the last ones must go."""
        return request._replace(numbers=model.rows.index.last_copies(request.numbers, journal))

    def prepare(self, model: Model, request: Request) -> None:
        """The trainer is built by a fit, when the rows are attached."""

    def plan_removal(
        self, model: Model, request: Request, settings: RequestSettings, journal: Journal
    ) -> Edit:
        return self._update(model, request, -1, journal) or self.plan_all(model, settings, journal)

    def plan_learning(
        self, model: Model, request: Request, settings: RequestSettings, journal: Journal
    ) -> Edit:
        return self._update(model, request, 1, journal) or self.plan_all(model, settings, journal)

    def plan_all(self, model: Model, settings: RequestSettings, journal: Journal) -> Edit:
        self.drop_caches()  # to make room for the new trainer
        fitted = _refitted(model, bool(settings.verbose))
        return lambda _: (fitted, {"subtrees_regrown": model.forest.n_original})

    def widened(
        self,
        model: Model,
        classes: HostArray,
        labels: HostArray,
        sample_weight: HostArray | None,
        settings: RequestSettings,
    ) -> Model:
        if classes is model.classes:
            return model
        old = model.tree_params.sampling
        new = old._replace(
            rates=np.full(len(classes), old.rates[0]),
            draw_weights=class_weights(settings.class_weight, classes),
            weight_scales=np.ones(len(classes)),
            class_rows=np.zeros(len(classes)),
        )
        sampling = new.with_classes_of(old, places_of(model.classes, classes))
        return with_classes(model, classes, sampling)

    def may_have_lost_classes(self, model: Model) -> bool:
        """Its file does not tell whether any row was removed."""
        return True

    @property
    def repeats_requests(self) -> bool:
        """The same rows give the same trees in every process."""
        return self.trainer is not None

    def fingerprint(self, model: Model, request: object) -> str:
        """The forest is decided by its rows, settings and seed, so this is a hash of those."""
        params = model.tree_params
        sampling = params.sampling
        rule = tuple(getattr(params.rule, name) for name in _HASHED_RULE)
        labels = narrowed(model.classes).tolist()
        return hashed(
            (model.seed, model.forest.n_original, rule, params.max_depth, params.max_leaves),
            (labels, model.forest.regression, sampling.bootstrap, model.row_index.total),
            sampling.rates,
            _one_zero(sampling.draw_weights),
        )

    def index_of_draws(self, model: Model) -> LeafIndex | None:
        if self.trainer is not None:
            return self.trainer.index
        if self.why_no_refit():
            return None
        n_trees = model.forest.n_original
        stumps = training.stumps_for(model.rows, n_trees)
        return training.Trainer(stumps, model.rows, model.tree_params, model.seed).index

    def refit_seed(self, model: Model) -> int:
        return model.seed

    def why_no_refit(self) -> str | None:
        if self.version == training.TRAINER_VERSION:
            return None
        return (
            f"The forest was grown by version {self.version} of the exact trainer, and a refit by "
            f"this mumi-gpu's version {training.TRAINER_VERSION} would give other trees. Its next "
            "unlearn or learn fits it again, and it can then be verified."
        )

    def equals_a_refit(self, model: Model) -> bool:
        """Fit again from nothing but the values of the rows, and compare the trees."""
        n_classes = len(model.classes)
        store = model.rows.relabelled(np.arange(n_classes), n_classes)
        return _refitted(model.with_store(store)).forest.has_same_trees(model.forest)

    @classmethod
    def restore(cls, header: Header, arrays: Arrays, params: TreeParams) -> Self:
        rule = params.rule
        require(0 < rule.most_sorted <= MOST_SORTED, "its nodes are too large to sort")
        require(not rule.min_weight, "it is exact, and has a least weight")
        require(params.sampling.rates.max() <= 1, "its trees draw too many rows")
        require("rows.indptr" not in arrays, "it is exact, and its rows are sparse")
        version = as_count(header["trainer_version"])
        require(version > 0, "its trainer has no version")
        return cls(version=version)

    def saved_fields(self, model: Model) -> Header:
        return {"n_removed": None, "trainer_version": self.version}

    def with_weight_check(self, row_set: RowSet, model: Model, rows: HostArray) -> RowSet:
        index = model.row_index
        assert index.weights is not None
        return row_set._replace(weights_hash=hash_pairs(index.digests[rows], index.weights[rows]))

    def saved_class_weight(
        self, class_weight: dict[Any, float], gone_labels: Collection[Any]
    ) -> dict[Any, float]:
        """It keeps all its settings, as a fresh fit would."""
        return class_weight

    def for_file(self, model: Model, params: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
        """The file does not tell how or where the model was made."""
        params = params | {"n_jobs": -1, "device": "auto", "verbose": False}
        params["random_state"] = model.seed
        if params["method"] in ("auto", self.name):
            params["method"] = self.name
            model = model._replace(local=None, has_lost_ids=False)
        if isinstance(named := params.get("class_weight"), dict):
            params["class_weight"] = {
                _one_zero(label): _one_zero(float(named[label])) for label in sorted(named)
            }
        if model.classes.dtype.kind in "iufO":
            model = model._replace(classes=narrowed(np.array(model.classes.tolist())))
        return model, params

    def _update(self, model: Model, request: Request, sign: int, journal: Journal) -> Edit | None:
        # The trainer is changed in place, so after a failure the next request refits.
        journal.record(self.drop_caches)
        return None if self.trainer is None else plan_update(model, self.trainer, request, sign)

    def _refuse_newer_trainer(self) -> None:
        if self.version > training.TRAINER_VERSION:
            raise ValueError(
                f"The forest was grown by version {self.version} of the exact trainer, newer than "
                f"this mumi-gpu's {training.TRAINER_VERSION}, which cannot fit it again; upgrade "
                "mumi-gpu."
            )


def _refitted(model: Model, progress: bool = False) -> Model:
    """Return the model with the forest and the trainer of a fresh fit."""
    store = model.rows if model.rows.expects_rows else model.rows.on_device()
    n_trees = model.forest.n_original
    forest, trainer = training.train(store, model.tree_params, n_trees, model.seed, progress)
    return model.with_store(store)._replace(forest=forest, engine=ExactEngine(trainer))


def _one_zero(value: Any) -> Any:
    """Turn -0.0 into 0.0, which would otherwise give an equal model other bytes."""
    return value + 0.0 if isinstance(value, float | np.floating | np.ndarray) else value
