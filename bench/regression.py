"""The regressor on real tables, with a numeric column as the target: speed and forgetting."""

import argparse
import copy
import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from bench import datasets, peers
from bench.measures import Labelled, regression_distance
from bench.shadow import shadow_test
from bench.timing import Timing, hardware, measure, row, stream_row, wall_clock
from mumi_gpu import MUMIForestRegressor

# The columns are m_bb, age and age.
TARGETS = {"higgs": 25, "adult": 0, "bank_marketing": 0}


def load(name: str, folder: Path, max_rows: int) -> datasets.Split:
    X, _, X_test, _ = datasets.load(name, folder, max_rows)
    column = TARGETS[name]
    return datasets.Split(
        np.delete(X, column, axis=1),
        X[:, column].astype(np.float64),
        np.delete(X_test, column, axis=1),
        X_test[:, column].astype(np.float64),
    )


def speed(name: str, data: datasets.Split, n_requests: int) -> None:
    X, y, X_test, y_test = data
    threads = cpu_count()
    trainers = peers.trainers(threads, regression=True, max_depth=20)
    exact = MUMIForestRegressor(method="exact", max_depth=20, random_state=0, device="cpu")
    copy.deepcopy(exact).set_params(n_estimators=2).fit(X, y).unlearn(
        X[0], y[0]
    )  # loads the kernels
    times = {}
    for trainer, forest in (trainers | {"exact": exact}).items():
        seconds = wall_clock(partial(forest.fit, X, y))
        times[f"{trainer} (R² {forest.score(X_test, y_test):.3f})"] = Timing.of([seconds])
    ours, fit_time = times.popitem()
    row(f"{ours} fit, {name}", fit_time, times)

    forest = trainers["scikit-learn"]
    adopted = MUMIForestRegressor.from_forest(forest, X, y, device="cpu", random_state=0)
    rows = np.tile(X_test, (100_000 // len(X_test) + 1, 1))[:100_000]
    others = peers.regressors(trainers, X)
    for peer, predict in ({"mumi-gpu": adopted.predict} | others).items():
        error = np.abs(np.ravel(predict(X_test)) - forest.predict(X_test)).mean() / y.std()
        if error > (0.2 if peer == "intelex" else 1e-4):  # which runs its own forest
            raise RuntimeError(f"{peer} is off by {error}")
    row(
        f"predict 100,000 rows, {name}",
        measure(partial(adopted.predict, rows)),
        {peer: measure(partial(predict, rows)) for peer, predict in others.items()},
    )
    for method, model in (("default", adopted), ("exact", exact)):
        chosen = np.random.default_rng(0).permutation(len(y))[: n_requests + 1]
        stream = [wall_clock(partial(model.unlearn, X[i], y[i])) for i in chosen]
        stream_row(f"{method}, 1 of {name}", stream[1:], times)
    if not exact.verify():
        raise RuntimeError("The model is not that of a fresh fit.")


def _ways(n_trees: int, training: Labelled, rows: Any, seed: int) -> dict[str, Any]:
    X, y = training
    kept = MUMIForestRegressor(n_trees, random_state=seed).fit(X, y)
    models = {
        "default": copy.deepcopy(kept),
        "after load": pickle.loads(pickle.dumps(kept)).attach(X, y),
    }
    for model in models.values():
        for one in rows:
            model.unlearn(X[one], y[one])
    return models | {"doing nothing": kept}


def _distances(data: datasets.Split, n_trees: int) -> Iterator[float]:
    X, y = data[:2]
    references = [
        MUMIForestRegressor(n_trees, random_state=seed).fit(X[160:], y[160:]) for seed in (1, 2, 3)
    ]
    for model in _ways(n_trees, (X, y), range(160), 0).values():
        yield regression_distance(model, references, X[:160])


def forgetting(name: str, data: datasets.Split, n_models: int, n_trees: int) -> None:
    aucs = shadow_test(*data[:2], partial(_ways, n_trees), n_models)
    for (way, found), distance in zip(aucs.items(), _distances(data, n_trees), strict=True):
        print(
            f"  {name}, {way}: distance {distance:.2f}; shadow test {found['trees']:.3f} from the "
            f"trees, {found['predictions']:.3f} from predictions",
            flush=True,
        )


def main() -> None:
    parts = ["speed", "forgetting"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--requests", type=int, default=1000, help="in a stream")
    parser.add_argument("--models", type=int, default=24, help="for the shadow test")
    parser.add_argument("--trees", type=int, default=50, help="for the measures of forgetting")
    args = parser.parse_args()
    print(f"{hardware()}, all of them in use.")
    for name in args.sets:
        if "speed" in args.parts:
            speed(name, load(name, args.data, 40_000), args.requests)
        if "forgetting" in args.parts:
            forgetting(name, load(name, args.data, 8000), args.models, args.trees)


if __name__ == "__main__":
    main()
