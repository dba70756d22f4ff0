"""Assemble a model from a trained forest and, if they are at hand, its training rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from mumi_gpu._data.row_index import MaskedRows
from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import feature_names_of, is_dask
from mumi_gpu._data.vectors import (
    class_means,
    encode_outcomes,
    relative_weights,
)
from mumi_gpu._engines.matching import OtherRowsError
from mumi_gpu._engines.regrow.engine import RegrowEngine
from mumi_gpu._engines.supplied import Supplied, UserRows, example_of, read_supplied
from mumi_gpu._engines.training import FitJob, Fitted, Training, read_training
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees
from mumi_gpu._model import Model
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._readers.inference import has_whole_counts, infer_params
from mumi_gpu._readers.readers import read_forest
from mumi_gpu._readers.source import Source
from mumi_gpu._training import trainers, verification
from mumi_gpu._training.params import TreeParams
from mumi_gpu._training.scaling import Scaling
from mumi_gpu._training.target_check import find_target_mismatch
from mumi_gpu.kernels import Device, HostArray


def draw_seed(random_state: int | np.random.RandomState | None) -> int:
    """Return the seed of a model's requests."""
    return int(check_random_state(random_state).randint(2**62, dtype=np.int64))


def fit(job: FitJob) -> Fitted:
    """Check the rows, train on them with cuML or scikit-learn, and adopt that forest."""
    device = job.device
    if is_dask(job.rows.X):
        from mumi_gpu._training import distributed

        distributed.require_cuml(device)
        if job.rows.sample_weight is not None:
            raise ValueError("cuML's multi-GPU forest does not take sample_weight.")
    training = read_training(job)
    source = _train(job, training)
    with device.active():
        store = training.supplied.stored(training.outcomes, len(training.classes), RegrowEngine())
        forest = _build_forest(source, device)
        params = _params_for(source, job.settings, store, training.supplied)
        _keep_replay(source, forest, store, params, most=3)
    # The seed is drawn last, so that a RandomState gives the forest that scikit-learn would.
    model = _assemble(source, forest, params, store, draw_seed(job.random_state))
    return Fitted(model, source.library, source.feature_names)


def _train(job: FitJob, training: Training) -> Source:
    """cuML cannot be imported while our allocator is in use, so the device must not be active."""
    table, names, supplied, classes, outcomes = training
    settings = job.settings
    if job.regression:
        assert outcomes.targets is not None
        scaling = Scaling.of_targets(outcomes.targets)
        targets, settings = scaling.for_trainer(outcomes.targets, settings)
        outcomes = outcomes._replace(targets=targets)
    if is_dask(job.rows.X):
        from mumi_gpu._training import distributed

        trained = distributed.train(settings, supplied.source, outcomes, classes, job.random_state)
    else:
        run = {
            "n_jobs": job.device.n_jobs,
            "random_state": job.random_state,
            "verbose": job.verbose,
        }
        trained = trainers.train(
            settings, table, outcomes, classes, supplied.weights, job.device, run
        )
    source = read_forest(trained, job.device, job.regression)
    if job.regression:
        source.trees = [scaling.restored(tree) for tree in source.trees]
    return replace(source, classes=classes, feature_names=names)


def adopt_model(
    source: Source, settings: dict[str, Any], device: Device, seed: int, rows: UserRows
) -> Model:
    """Check a forest, and any rows against it. `source` gets the names that it lacks."""
    counts_rows = source.binned and source.has_counts and not settings["bootstrap"]
    if counts_rows and (
        source.weighted or rows.sample_weight is not None or not has_whole_counts(source)
    ):
        raise ValueError(
            "Cannot adopt a cuML forest that was trained with weights and bootstrap=False: its "
            "leaves do not tell how much weight they hold."
        )
    if rows.X is None:
        if source.warm_start:
            raise ValueError(
                "The trees of a warm_start forest may have seen different rows. Adopt it with its "
                "rows, from_forest(forest, X, y), which checks that every tree saw them all."
            )
        with device.active():
            forest = _build_forest(source, device)
        return _assemble(source, forest, infer_params(source, settings, None), None, seed)
    table = example_of(rows.X)
    _match_columns(source, table)
    with device.active():
        double = source.trees[0].threshold.dtype == np.float64
        supplied = read_supplied(device, rows, table, double)
        if not (n_rows := len(supplied.y)) or source.n_rows not in (None, n_rows):
            trained_on = f"{source.n_rows:,}" if source.n_rows else "some"
            raise OtherRowsError(
                f"X has {n_rows:,} rows, but the forest was trained on {trained_on}."
            )
        _name_classes(source, supplied.y)
        assert source.classes is not None
        forest = _build_forest(source, device)
        outcomes = encode_outcomes(supplied.y, source.classes, source.regression)
        store = supplied.stored(outcomes, forest.n_classes, RegrowEngine())
        params = _verified_params(source, settings, forest, store, supplied)
        if cause := find_target_mismatch(forest, store, params.sampling):
            raise OtherRowsError(f"X and y cannot be the forest's training rows: {cause}.")
    return _assemble(source, forest, params, store, seed)


def _match_columns(source: Source, table: Any) -> None:
    if table.shape[1] != source.n_features:
        raise ValueError(
            f"X has {table.shape[1]} features, but the forest has {source.n_features}."
        )
    names = feature_names_of(table)
    if source.feature_names is None:
        source.feature_names = names
    elif names is not None and not np.array_equal(names, source.feature_names):
        raise ValueError("The feature names of X, or their order, differ from the forest's.")


def _name_classes(source: Source, y: HostArray) -> None:
    if source.classes is None:  # Treelite keeps no labels
        found = np.unique(y)
        n_classes = source.trees[0].counts.shape[1]
        padded = len(found) == 1 and not any(tree.counts[:, 1:].any() for tree in source.trees)
        source.classes = found if len(found) == n_classes or padded else np.arange(n_classes)
        source.trees = [tree.with_classes(slice(len(source.classes))) for tree in source.trees]


def _build_forest(source: Source, device: Device) -> Forest:
    n_trees = len(source.trees)
    return Forest.build(
        Trees.join(source.trees), np.ones(n_trees), n_trees, source.n_features, device
    )


def _params_for(
    source: Source, settings: dict[str, Any], store: RowStore, supplied: Supplied
) -> TreeParams:
    weighted = True if supplied.weights is not None else source.weighted
    weights = source.row_weights if supplied.weights is None else supplied.weights
    if weights is not None:
        chances = class_means(weights / weights.mean(), store.host_labels(), len(store.class_rows))
        source = replace(source, class_chances=chances)
        # The forest's own copy includes any class weights.
        if supplied.weights is not None or settings["class_weight"] is None:
            source.weight_scales = chances * weights.mean()
    source = replace(source, weighted=weighted, has_row_weights=store.index.weights is not None)
    return infer_params(source, settings, store.class_rows.astype(np.float64))


def _keep_replay(
    source: Source, forest: Forest, store: RowStore, params: TreeParams, most: int | None
) -> bool:
    if source.replay and verification.replays(forest, store, params.sampling, source.replay, most):
        store.replay = source.replay
    return store.replay is not None


def _verified_params(
    source: Source, settings: dict[str, Any], forest: Forest, store: RowStore, supplied: Supplied
) -> TreeParams:
    """Raise unless the rows are the forest's, and give them the weights that it kept if it can."""
    labels = store.host_labels()
    kept = source.row_weights
    if supplied.weights is None and kept is not None:
        # They are in the order of training, which only an exact match of the counts can confirm.
        store.index.weights = relative_weights(kept, labels)
    params = _params_for(source, settings, store, supplied)
    if _keep_replay(
        source, forest, store, params, None if source.warm_start else forest.n_original
    ):
        if source.replay is not None and source.replay.chances is not None:
            _check_chances(source.replay.chances, store, labels)
        return params
    if supplied.weights is None and store.index.weights is not None and not source.has_row_weights:
        store.index.weights = None  # they were only the classes'
        params = _params_for(source, settings, store, supplied)
    inexact = source.leaf_rows is not None and verification.may_misroute(store)
    guessed = supplied.weights is None and source.has_row_weights
    cause = verification.find_mismatch(
        forest,
        store,
        params.sampling,
        0 * store.class_rows,
        every_tree=source.warm_start,
        inexact=inexact,
    )
    if guessed and (cause or kept is None or params.sampling.bootstrap):
        raise ValueError(
            "The forest was trained with sample_weight, and we cannot tell which row had which "
            "weight. Pass sample_weight, in the order of the rows."
        )
    if cause is None and source.weighted is False and supplied.weights is None and not inexact:
        cause = verification.find_class_mismatch(source.trees, store.class_rows)
    if cause is not None:
        if source.warm_start:
            cause += ". With warm_start, every tree must have been trained on all of them"
        raise OtherRowsError(f"X and y cannot be the forest's training rows: {cause}.")
    return params


def _check_chances(chances: HostArray, store: RowStore, labels: HostArray) -> None:
    """Where weights only decide the draws, the counts can match with any weights that are given."""
    weights = relative_weights(chances, labels), store.index.weights
    expected, given = (1.0 if part is None else part for part in weights)
    if not (
        np.isclose(given, expected, rtol=1e-3, atol=0) | (np.bincount(labels, chances) == 0)[labels]
    ).all():
        raise ValueError(
            "sample_weight is not what the forest was trained with, in the order of the rows."
        )


def _assemble(
    source: Source, forest: Forest, params: TreeParams, store: RowStore | None, seed: int
) -> Model:
    n_classes = forest.n_classes
    return Model(
        engine=RegrowEngine(),
        forest=forest,
        tree_params=params,
        classes=np.arange(n_classes) if source.classes is None else source.classes,
        row_index=MaskedRows() if store is None else store.index,
        store=store,
        seed=seed,
        masked=np.zeros(n_classes, np.int64),
        fingerprint=hashed(*(field for tree in source.trees for field in tree.arrays().values())),
    )
