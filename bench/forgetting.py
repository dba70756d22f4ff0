"""Measure the default against retraining: the shadow test, and the bias in hard requests."""

import argparse
import copy
import functools
import pickle
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from tqdm.auto import tqdm

from bench import cuml_like, datasets
from bench.measures import Labelled, compare, metric_for, near_copies
from bench.results import ResultLog
from bench.shadow import shadow_test
from mumi_gpu import MUMIForestClassifier

SETS = ["higgs", "adult", "bank_marketing", "vaccine", "surgical", "letter"]
_forest = functools.partial(RandomForestClassifier, n_jobs=-1)
TRAINERS: dict[str, Any] = {
    "random rows": _forest,
    "one class": _forest,
    "near-copies": _forest,
    "heavy rows": _forest,
    "min_samples_split=40": functools.partial(_forest, min_samples_split=40),
    "max_leaf_nodes=100": functools.partial(_forest, max_leaf_nodes=100),
    "extra trees": functools.partial(ExtraTreesClassifier, n_jobs=-1),
    "cuML-style": cuml_like.RandomForestClassifier,
}


def bias(data: datasets.Split, kind: str, seed: int) -> list[dict[str, Any]]:
    """Send 160 rows one by one, since a request that large would regrow nearly everything."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(data.y_train))
    rows = np.arange(160)
    weights = None
    X = data.X_train[order]
    y = data.y_train[order]
    if kind == "one class":
        classes, sizes = np.unique(y, return_counts=True)
        rows = np.flatnonzero(y == classes[sizes.argmin()])[: min(160, sizes.min() // 2)]
    elif kind == "near-copies":
        X, y, rows = near_copies(X, y, rng, 8)
    elif kind == "heavy rows":
        weights = np.where(np.arange(len(y)) < 320, 12.0, 1.0)

    def train(kept: Any, seed: int) -> Any:
        return TRAINERS[kind](random_state=seed).fit(
            X[kept], y[kept], None if weights is None else weights[kept]
        )

    model = MUMIForestClassifier.from_forest(
        train(slice(None), 3 * seed), X, y, sample_weight=weights, random_state=seed
    )
    for row in rows:
        model.unlearn(X[row], y[row])
    kept = np.setdiff1d(np.arange(len(y)), rows)
    references = [MUMIForestClassifier.from_forest(train(kept, 3 * seed + k)) for k in (1, 2)]
    return [
        compare(model, references, (X[rows], y[rows]), (data.X_test, data.y_test), metric_for(y))
    ]


def _ways(training: Labelled, rows: Any, seed: int) -> dict[str, Any]:
    X, y = training
    trained = MUMIForestClassifier(random_state=seed).fit(X, y)
    models = {
        name: copy.deepcopy(trained).set_params(method=method)
        for name, method in (("default", "auto"), ("local", "local"))
    }
    models["after load"] = pickle.loads(pickle.dumps(trained)).attach(X, y)
    for model in models.values():
        model.unlearn(X[rows], y[rows])
    return models | {"retraining": trained.fit(np.delete(X, rows, axis=0), np.delete(y, rows))}


def shadow(data: datasets.Split, n_models: int) -> list[dict[str, Any]]:
    aucs = shadow_test(data.X_train, data.y_train, _ways, n_models)
    return [{"way": way} | found for way, found in aucs.items()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=SETS)
    parser.add_argument("--kinds", nargs="*", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--max-rows", type=int, default=8000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--models", type=int, default=24, help="for the shadow test; 0 skips it")
    parser.add_argument("--out", type=Path, default=Path("results/forgetting"))
    args = parser.parse_args(argv)
    shadows = ResultLog(args.out)
    biases = ResultLog(args.out)
    for name in tqdm(args.sets):
        data = datasets.load(name, args.data, args.max_rows)
        key = {"dataset": name, "rows": args.max_rows}
        if args.models:
            shadows.run(key | {"models": args.models}, functools.partial(shadow, data, args.models))
        for kind, seed in product(args.kinds, range(args.seeds)):
            biases.run(
                key | {"kind": kind, "seed": seed}, functools.partial(bias, data, kind, seed)
            )
    if args.models:
        table = shadows.table().pivot(
            index="dataset", columns="way", values=["trees", "predictions"]
        )
        print(f"Shadow test, AUC\n{table.to_string(float_format='%.3f')}\n")
    if args.kinds:
        cells = biases.table().groupby(["kind", "dataset"], sort=False).mean(numeric_only=True)
        print(f"Bias\n{cells['bias'].unstack().to_string(float_format='%+.3f')}\n")
        others = (
            cells[["distance", "recall gap", "retraining's recall gap", "score gap"]]
            .abs()
            .groupby("kind", sort=False)
        )
        print(
            pd.concat([others.mean(), others.max()], axis=1, keys=["mean", "worst"]).to_string(
                float_format="%.3f"
            )
        )


if __name__ == "__main__":
    main()
