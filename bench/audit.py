"""How often the audit passes and fails models whose past is known."""

import argparse
import copy
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier
from tqdm.auto import tqdm

from bench import datasets
from bench.forgetting import SETS
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._audit.audit import Auditor
from mumi_gpu._audit.rows import Rows

DEPTHS, SIZES = (8, None), (30, 300)


def verdicts(
    data: datasets.Split, n_rows: int, depth: int | None, size: int, seed: int
) -> list[dict[str, Any]]:
    """Audit one request in every way. The models of one library share their references."""
    order = np.random.default_rng(seed).permutation(len(data.y_train))[:n_rows]
    X, y = data.X_train[order], data.y_train[order]
    forgotten, retained = Rows(X[:size], y[:size]), Rows(X[size:], y[size:])
    found = []
    for library, kind in (
        ("scikit-learn", RandomForestClassifier),
        ("ours", partial(MUMIForestClassifier, n_jobs=1)),
    ):
        models = {
            "untouched": kind(max_depth=depth, random_state=seed).fit(X, y),
            "retrained": kind(max_depth=depth, random_state=seed + 1).fit(*retained[:2]),
        }
        for way, method in (("default", "auto"), ("local", "local")) if library == "ours" else ():
            models[way] = copy.deepcopy(models["untouched"]).set_params(method=method)
            models[way].unlearn(*forgotten[:2])
        try:
            auditor = Auditor(forgotten, Rows(*data[2:]), retained, random_state=seed)
            results = {way: auditor.report(model).verdict for way, model in models.items()}
        except ValueError:  # true duplicates can look like rows in the wrong set
            results = dict.fromkeys(models, "refused")
        cell = {"library": library, "depth": str(depth), "rows": size}
        found += [cell | {"model": way, "verdict": verdict} for way, verdict in results.items()]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=SETS)
    parser.add_argument("--rows", type=int, default=2000, help="to train on, and held out")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    found = []
    for name in tqdm(args.sets):
        X, y, X_test, y_test = datasets.load(name, args.data, 40_000)
        data = datasets.Split(X, y, X_test[: args.rows], y_test[: args.rows])
        cells = enumerate(product(DEPTHS, SIZES, range(args.seeds)))
        jobs = (
            delayed(verdicts)(data, args.rows, depth, size, 2 * seed)
            for seed, (depth, size, _) in cells
        )
        found += [row | {"set": name} for rows in Parallel(-1)(jobs) for row in rows]
    table = pd.DataFrame(found)
    for keys in (["model", "library"], ["model", "library", "depth", "rows"], ["model", "set"]):
        print(pd.crosstab([table[key] for key in keys], table["verdict"]).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
