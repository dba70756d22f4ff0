"""Measure ``"local"`` against retraining, over datasets, settings and requests."""

import argparse
import functools
import pickle
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bench import datasets
from bench.measures import compare, metric_for
from bench.results import ResultLog
from mumi_gpu import MUMIForestClassifier

SETTINGS: dict[str, dict[str, Any]] = {
    "unpruned": {},
    "depth-20": {"max_depth": 20},
    "depth-10": {"max_depth": 10},
    "leaf-5": {"min_samples_leaf": 5},
    "split-40": {"min_samples_split": 40},
    "leaves-100": {"max_leaf_nodes": 100},
    "balanced": {"max_depth": 20, "class_weight": "balanced"},
    "half-samples": {"max_samples": 0.5},
}
# For each set of forgotten rows: a name, and the rows in each request (None is all).
TRIALS: dict[str, list[tuple[str, int | None]]] = {
    "tenth": [("10% at once", None), ("10% row by row", 1)],
    "class": [("a third of a class, row by row", 1)],
}
MEASURES = ["bias", "bias rare", "bias near", "AUC gap", "score gap", "recall gap"]


def train(X: Any, y: Any, settings: dict[str, Any], seed: int) -> MUMIForestClassifier:
    return MUMIForestClassifier(**settings, random_state=seed).fit(X, y)


def run(
    data: datasets.Split, settings: dict[str, Any], kind: str, seed: int
) -> list[dict[str, Any]]:
    X = data.X_train
    y = data.y_train
    rng = np.random.default_rng(seed)
    labels, sizes = np.unique(y, return_counts=True)
    rare = np.flatnonzero(y == labels[sizes.argmin()])
    pool, share = (np.arange(len(y)), 10) if kind == "tenth" else (rare, 3)
    rows = rng.choice(pool, min(len(pool) // share, len(y) // 10), replace=False)
    retained = np.delete(X, rows, axis=0), np.delete(y, rows)
    trained = train(X, y, settings, 3 * seed)
    references = [train(*retained, settings, 3 * seed + k) for k in (1, 2)]
    results: list[dict[str, Any]] = []
    # A pickle has no rows. One that was made for "local" has the calibration that they gave.
    bare = pickle.loads(pickle.dumps(trained))
    bare._model = bare._model._replace(local=None)
    models = {
        "calibrated": pickle.dumps(trained.set_params(method="local")),
        "defaults": pickle.dumps(bare),
    }
    for estimate, voting, (name, size) in product(models, ("hard", "soft"), TRIALS[kind]):
        model = pickle.loads(models[estimate]).set_params(voting=voting, method="local")
        for part in np.array_split(rows, len(rows) // (size or len(rows))):
            model.unlearn(X[part], y[part])
        others = [reference.set_params(voting=voting) for reference in references]
        found = compare(
            model, others, (X[rows], y[rows]), (data.X_test, data.y_test), metric_for(y)
        )
        results.append({"trial": name, "estimate": estimate, "voting": voting} | found)
    return results


def summarise(results: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Average over seeds; then give the mean distance, and the mean and worst size of the rest."""
    cells = results.groupby(["estimate", "trial", "dataset", "setting", "voting"])[
        ["distance", *MEASURES]
    ].mean()
    groups = cells.abs().groupby(by)
    table = groups[MEASURES].agg(lambda sizes: f"{sizes.mean():.3f} / {sizes.max():.3f}")
    table["bias above 0.02"] = groups["bias"].agg(
        lambda sizes: f"{(sizes > 0.02).sum()} of {len(sizes)}"
    )
    table.insert(0, "distance", groups["distance"].mean().round(2))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--requests", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--max-rows", type=int, default=8000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("results/masking"))
    args = parser.parse_args()
    log = ResultLog(args.out)
    load = functools.lru_cache(1)(lambda name: datasets.load(name, args.data, args.max_rows))

    def job(name: str, setting: str, kind: str, seed: int) -> list[dict[str, Any]]:
        return run(load(name), SETTINGS[setting], kind, seed)

    jobs = product(
        range(args.seeds), args.sets or datasets.available(args.data), args.settings, args.requests
    )
    for seed, name, setting, kind in tqdm(list(jobs)):
        key = {
            "dataset": name,
            "rows": args.max_rows,
            "setting": setting,
            "request": kind,
            "seed": seed,
        }
        log.run(key, functools.partial(job, name, setting, kind, seed))
    for by in (["dataset"], ["setting"], []):
        print(summarise(log.table(), ["estimate", "trial", *by]).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
