"""Take equal models through the same work on the GPU and the CPU, and require equal results."""

import importlib
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor

from bench.datasets import Split, higgs_shaped
from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor, audit
from mumi_gpu._io.state import flatten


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
        tree.threshold[:], tree.n_node_samples[:] = (
            np.floor(tree.threshold),
            tree.weighted_n_node_samples,
        )
        tree.weighted_n_node_samples[:] = np.nan
    return forest, X


def _check_regression(X: Any, y: Any, probes: Any) -> None:
    settings: dict[str, Any] = {"max_depth": 6, "max_features": 4, "random_state": 0}
    forest, devices = RandomForestRegressor(2, **settings).fit(X, y), ("cpu", "gpu")
    for models in (
        [
            MUMIForestRegressor.from_forest(forest, X, y, device=name, random_state=0)
            for name in devices
        ],
        [
            MUMIForestRegressor(2, method="exact", device=name, **settings).fit(X, y)
            for name in devices
        ],
    ):
        for call, rows in (("unlearn", slice(2)), ("learn", slice(2)), ("unlearn", slice(200))):
            for model in models:
                getattr(model, call)(X[rows], y[rows])
            _assert_equal(models, probes, f"a regressor's {call}")


def check_kernels() -> None:
    """Run every method on forests that together reach every kernel."""
    X, y, probes, _ = higgs_shaped(4000, 300)
    X[::17, 3], many = np.nan, y + 2 * (X[:, 1] > 0)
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
            for device in ("cpu", "gpu")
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
    _check_regression(X, X[:, 0] + many + 1e3, probes)
    settings: dict[str, Any] = {"method": "exact", "max_depth": 6, "random_state": 0}
    models = [
        MUMIForestClassifier(2, device=name, **settings).fit(X, many) for name in ("cpu", "gpu")
    ]
    for call in ("unlearn", "learn"):
        for model in models:
            getattr(model, call)(X[:20], many[:20])
        _assert_equal(models, probes, f"an exact {call}")


def check_main_job(data: Split, n_trees: int) -> Iterator[str]:
    """Fit, unlearn, predict and audit on the GPU, and yield a line for each step."""
    (X, y, X_test, y_test), cupy = data, importlib.import_module("cupy")
    n, ids = min(300, len(y) // 5), np.arange(len(y))
    fitted = MUMIForestClassifier(n_trees, max_depth=20, random_state=0, device="gpu")
    fitted.fit(cupy.asarray(X), cupy.asarray(y), ids=ids)
    accuracy = fitted.score(cupy.asarray(X_test), y_test)
    yield f"fit by {fitted.trainer_}: held-out accuracy {accuracy:.3f}"
    # cuML's forest cannot be trained again on the CPU, so both devices start from its pickle.
    models = [
        pickle.loads(pickle.dumps(fitted.set_params(device=name))).attach(X, y, ids=ids)
        for name in ("cpu", "gpu")
    ]
    _assert_equal(models, X_test, "fit")
    for step, chosen in (
        ("before unlearning", ids[:0]),
        ("after 1 row", ids[:1]),
        (f"after {n} rows", ids[1:n]),
    ):
        receipts = [model.unlearn(ids=chosen) for model in models]
        _assert_equal(models, X_test, step)
        report = audit(models[1], (X[:n], y[:n]), (X_test, y_test), progress=False)
        yield (
            f"{step}: {receipts[1].subtrees_regrown} subtrees regrown, held-out accuracy "
            f"{report.held_out_accuracy:.3f}, membership AUC {report.membership_auc:.2f}, "
            f"audit {report.verdict}"
        )
