"""Take equal models through the same work on the GPU and the CPU, and require equal results."""

import importlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor

from bench.datasets import Split, higgs_shaped
from bench.timing import Timing, wall_clock
from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor, audit
from mumi_gpu._io.state import flatten
from mumi_gpu.kernels import tiling

DEVICES = ("cpu", "gpu")


def _assert_equal(models: list[Any], X: Any, step: str) -> None:
    (header, arrays), (other_header, other_arrays) = (flatten(model._model) for model in models)
    np.testing.assert_equal(
        (header, arrays), (other_header, other_arrays), f"the models after {step}"
    )
    for output in ("predict", "predict_proba", "apply"):
        if not hasattr(models[0], output):
            continue
        first, second = (getattr(model, output)(X) for model in models)
        np.testing.assert_array_equal(first, second, f"{output} after {step}")


def _with_cumls_conventions(X: Any, y: Any) -> tuple[Any, Any]:
    """Return a forest whose thresholds are training values, as cuML's are, and its rows."""
    X = np.nan_to_num(X).round()
    forest = RandomForestClassifier(3, max_depth=6, random_state=0).fit(X, y)
    for tree in (member.tree_ for member in forest.estimators_):
        tree.threshold[:] = np.floor(tree.threshold)
        tree.n_node_samples[:] = tree.weighted_n_node_samples
        tree.weighted_n_node_samples[:] = np.nan
    return forest, X


def _rows(n_rows: int) -> tuple[Any, Any, Any, Any]:
    """Return rows with some NaN, two labels, four labels, and other rows to predict."""
    X, y, probes, _ = higgs_shaped(n_rows, 300)
    X[::17, 3] = np.nan
    return X, y, y + 2 * (X[:, 1] > 0), probes


def _check_requests(models: list[Any], X: Any, y: Any, probes: Any) -> None:
    for call, rows in (
        ("unlearn", slice(0, 1)),
        ("unlearn", slice(1, 20)),
        ("learn", slice(0, 20)),
        ("unlearn", slice(0, 200)),
    ):
        for model in models:
            getattr(model, call)(X[rows], y[rows])
        _assert_equal(models, probes, f"{call} of {rows.stop - rows.start} rows")


def _beyond_one_block() -> int:
    """Return a number of rows for which the top nodes of any tree are tiled."""
    return max(2 * tiling.binned_limit(), 2000)


def check_regressors() -> Iterator[str]:
    X, _, many, probes = _rows(_beyond_one_block())
    y = X[:, 0] + many + 1e3
    settings: dict[str, Any] = {"max_depth": 3, "max_features": 2, "random_state": 0}
    forest = RandomForestRegressor(2, **settings).fit(X, y)
    adopt = partial(MUMIForestRegressor.from_forest, forest, X, y, random_state=0)
    _check_requests([adopt(device=name, cell_size=len(y)) for name in DEVICES], X, y, probes)
    yield "- An adopted regressor gives the CPU's results."
    exact = partial(MUMIForestRegressor, 2, method="exact", **settings)
    _check_requests([exact(device=name).fit(X, y) for name in DEVICES], X, y, probes)
    yield "- So does an exact one."


def check_large_nodes() -> Iterator[str]:
    X, _, y, probes = _rows(_beyond_one_block())
    settings: dict[str, Any] = {"max_features": 2, "random_state": 0}
    exact = partial(MUMIForestClassifier, 2, method="exact", max_depth=3, **settings)
    _check_requests([exact(device=name).fit(X, y) for name in DEVICES], X, y, probes)
    yield f"- An exact forest with four classes and {len(y):,} rows gives the CPU's results."
    stumps = RandomForestClassifier(2, max_depth=1, **settings).fit(X, y)
    adopt = partial(MUMIForestClassifier.from_forest, stumps, X, y, random_state=0)
    _check_requests([adopt(device=name) for name in DEVICES], X, y, probes)
    yield "- So does an adopted one with large leaves."
    loaded = [pickle.loads(pickle.dumps(adopt(device=name))).attach(X, y) for name in DEVICES]
    root = stumps.estimators_[0].tree_
    nearest = np.abs(X[:, root.feature[0]] - root.threshold[0]).argsort()[:4]
    for model in loaded:
        model.unlearn(X[nearest], y[nearest])
    _assert_equal(loaded, probes, "moving a threshold")
    yield "- So does a loaded one, when the rows that define a threshold go."


def check_adopted_forests() -> Iterator[str]:
    """Run every method but the exact one."""
    X, y, many, probes = _rows(2000)
    entropy = ExtraTreesClassifier(
        3, criterion="entropy", min_samples_leaf=9, bootstrap=True, random_state=0
    )
    cases = [
        (RandomForestClassifier(3, max_depth=8, random_state=0).fit(X, y), X, y, "hard"),
        (entropy.fit(X, many), X, many, "soft"),
        (*_with_cumls_conventions(X, y), y, "hard"),
    ]
    for forest, rows, labels, voting in cases:
        models = [
            MUMIForestClassifier.from_forest(
                forest, rows, labels, voting=voting, n_image_trees=2, device=device, random_state=0
            )
            for device in DEVICES
        ]
        for start, stop, method in (
            (0, 2, "auto"),
            (2, 40, "local"),
            (40, 80, "global"),
            (80, 200, "auto"),
        ):
            for model in models:
                model.set_params(method=method).unlearn(rows[start:stop], labels[start:stop])
            _assert_equal(models, probes, method)
        for model in models:
            for some in (slice(0, 1), slice(1, 3)):  # the first makes room for the second
                model.learn(rows[some], labels[some])
        _assert_equal(models, probes, "learn")
    yield "- Random forests, extra trees and one with cuML's thresholds give the CPU's results."


KERNEL_CHECKS = {
    "Every method on adopted forests": check_adopted_forests,
    "Nodes that are too large for one block": check_large_nodes,
    "Regressors": check_regressors,
}
"""Together they reach every kernel."""


def _fit_both(data: Split, n_trees: int, method: str) -> tuple[list[Any], str]:
    """Return equal models on the CPU and the GPU, and the line of the report for their fit."""
    X, y, _, _ = data
    ids = np.arange(len(data.y_train))
    models = []
    times = []
    for name, xp in zip(DEVICES, (np, importlib.import_module("cupy")), strict=True):
        model = MUMIForestClassifier(
            n_trees, max_depth=20, random_state=0, device=name, method=method
        )
        times.append(
            Timing.of([wall_clock(partial(model.fit, xp.asarray(X), xp.asarray(y), ids=ids))])
        )
        models.append(model)
    trainers = " and ".join(model.trainer_ for model in models)
    if models[1].trainer_ == "cuml":  # the CPU cannot train that forest, so both start from it
        pickles = [pickle.dumps(models[1].set_params(device=name)) for name in DEVICES]
        models = [pickle.loads(each).attach(X, y, ids=ids) for each in pickles]
        trainers += "; both go on from a pickle of cuML's"
    return models, f"| fit, the first call | {times[0]} | {times[1]} | trained by {trainers} |"


def main_job(data: Split, n_trees: int, method: str, repeats: int) -> Iterator[str]:
    """Fit, unlearn, learn, predict and audit on both devices, and yield a table row for each."""
    X, y, X_test, y_test = data
    n_gone = min(300, len(y) // 5)
    ids = np.arange(len(y))
    n_alone = min(repeats, n_gone // 2)
    models, fitting = _fit_both(data, n_trees, method)
    _assert_equal(models, X_test, "fit")
    yield "After each step, the two models and their predictions are checked to be equal.\n"
    yield "| step | CPU | GPU | outcome |\n| --- | ---: | ---: | --- |"
    yield fitting

    def step(title: str, calls: list[Callable[[Any], Any]], outcome: Callable[[Any], str]) -> str:
        times = []
        outcomes = []
        for model in models:
            results: list[Any] = []
            seconds = [wall_clock(lambda: results.append(call(model))) for call in calls]  # noqa: B023
            times.append(Timing.of(seconds))
            outcomes.append(outcome(results[-1]))
        _assert_equal(models, X_test, title)
        # An audit of cuML's forest has other references on each device, so only that may differ.
        if models[1].trainer_ != "cuml":
            np.testing.assert_equal(outcomes[1], outcomes[0], title)
        return f"| {title} | {times[0]} | {times[1]} | {' / '.join(dict.fromkeys(outcomes))} |"

    def unlearn(chosen: Any) -> Callable[[Any], Any]:
        return lambda model: model.unlearn(ids=chosen)

    def learn(rows: Any) -> Callable[[Any], Any]:
        return lambda model: model.learn(X[rows], y[rows], ids=ids[rows])

    def predict(model: Any) -> Any:
        return model.predict(X_test)

    def check(model: Any) -> Any:
        return audit(model, (X[:n_gone], y[:n_gone]), (X_test, y_test), progress=False)

    def regrown(receipt: Any) -> str:
        return f"{receipt.subtrees_regrown} subtrees regrown"

    def accuracy(labels: Any) -> str:
        return f"held-out accuracy {np.mean(labels == y_test):.3f}"

    def verdict(report: Any) -> str:
        return f"{report.verdict}, membership AUC {report.membership_auc:.2f}"

    alone = [ids[row : row + 1] for row in range(1, 1 + n_alone)]
    yield step(f"predict {len(y_test):,} rows from host memory", [predict] * 3, accuracy)
    yield step(f"audit {n_gone} rows that it still has", [check], verdict)
    yield step("unlearn 1 row, the first call", [unlearn(ids[:1])], regrown)
    yield step("unlearn 1 row", [unlearn(row) for row in alone], regrown)
    rest = ids[1 + n_alone : n_gone]
    yield step(f"unlearn {len(rest)} rows, one run", [unlearn(rest)], regrown)
    yield step(f"audit those {n_gone} rows", [check], verdict)
    yield step("learn 1 row, the first call", [learn(ids[:1])], regrown)
    yield step("learn 1 row", [learn(row) for row in alone], regrown)
    yield step("predict again", [predict] * 3, accuracy)
