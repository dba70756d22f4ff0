"""Reproduce Tables 2-7 of the MUMI paper, with held-out scores and measures of forgetting."""

import argparse
import copy
import functools
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bench import datasets
from bench.measures import compare, metric_for, score
from bench.results import ResultLog
from bench.timing import hardware
from mumi_gpu import MUMIForestClassifier

SIZES = {"10": 2, "100": 3, "1000": 4, "0.1%": 5}  # and the paper's table for each


class Experiment:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.prepared = functools.lru_cache(1)(self._prepare)
        self.methods = {
            "nothing": None,
            f"MUMI k={args.k}": {"method": "global", "n_image_trees": args.k},
            "MUMI auto": {"method": "global"},
            "local": {"method": "local"},
            "regrow": {"method": "regrow"},
        }

    def _train(self, X: Any, y: Any, seed: int) -> MUMIForestClassifier:
        args = self.args
        return MUMIForestClassifier(
            args.trees, max_depth=args.depth, random_state=seed, device=args.device
        ).fit(X, y)

    def _prepare(self, name: str) -> tuple[datasets.Split, MUMIForestClassifier]:
        data = datasets.load(name, self.args.data, self.args.max_rows)
        X, y = data.X_train[:500], data.y_train[:500]
        for method in ("local", "regrow", "global"):  # keeps compilation out of the times
            warm = self._train(X, y, 0).set_params(method=method, n_image_trees=1)
            warm.unlearn(X[:2], y[:2])
        return data, self._train(data.X_train, data.y_train, 0)

    def run(self, name: str, size: str) -> list[dict[str, Any]]:
        (X, y, *test), trained = self.prepared(name)
        n_rows = max(1, len(y) // 1000) if size == "0.1%" else min(int(size), len(y) // 2)
        rows, metric = (
            np.random.default_rng(n_rows).choice(len(y), n_rows, replace=False),
            metric_for(y),
        )
        forgotten, held_out = (X[rows], y[rows]), (test[0], test[1])
        retained = np.delete(X, rows, axis=0), np.delete(y, rows)

        def measured(method: str, model: Any, seconds: float) -> dict[str, Any]:
            scores = {"X_t": score(model, held_out, metric), "X_f": score(model, forgotten, metric)}
            found = compare(model, references, forgotten, held_out, metric)
            return {"method": method, "metric": metric, "seconds": seconds} | scores | found

        references = [self._train(*retained, seed) for seed in (2, 3)]
        started = time.perf_counter()
        results = [measured("retrain", self._train(*retained, 1), time.perf_counter() - started)]
        for method, params in self.methods.items():
            model, seconds = copy.deepcopy(trained).set_params(**params or {}), 0.0
            try:
                if params:
                    seconds = model.unlearn(*forgotten).seconds
            except ValueError as refusal:
                tqdm.write(f"{name}, {size} rows, {method}: {refusal}")
                results.append({"method": method, "metric": metric})
            else:
                results.append(measured(method, model, seconds))
        return results


def print_table(title: str, results: pd.DataFrame, values: list[str], digits: int = 3) -> None:
    index, methods = (
        pd.MultiIndex.from_frame(results[["dataset", "metric"]]).unique(),
        results["method"].unique(),
    )
    table = results.pivot(index=["dataset", "metric"], columns="method", values=values)
    table = table.reindex(index=index, columns=pd.MultiIndex.from_product([values, methods]))
    table.loc[("average", ""), :] = table.mean()
    print(f"\n{title}\n{table.to_string(float_format=f'%.{digits}f', na_rep='-')}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="see docs/benchmarks.md for the files"
    )
    parser.add_argument(
        "--sets", nargs="+", choices=datasets.NAMES, help="default: all that are there"
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=SIZES,
        default=list(SIZES),
        metavar="N",
        help="of 10 100 1000 0.1%%",
    )
    parser.add_argument("--max-rows", type=int, help="use at most this many rows of each set")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("-k", type=int, default=50, help="image trees")
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument(
        "--out", type=Path, default=Path("results/paper"), help="finished jobs are kept here"
    )
    args = parser.parse_args(argv)
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")
    present = datasets.available(args.data)
    if missing := [
        str(datasets.locate(name, args.data)) for name in args.sets or () if name not in present
    ]:
        parser.error(f"cannot find {', '.join(missing)}")
    if not args.sets and (absent := [name for name in datasets.NAMES if name not in present]):
        print(f"Skipped, having no file: {', '.join(absent)}")

    log, experiment = ResultLog(args.out), Experiment(args)
    setup = f"{args.trees}-{args.depth}-{args.k}-{args.max_rows or 'all'}-{args.device}"
    bar = tqdm(list(product(args.sets or present, args.sizes)))
    for name, size in bar:
        bar.set_description(f"{name}, {size} rows")
        file = datasets.locate(name, args.data)
        key = {
            "dataset": name,
            "bytes": file.stat().st_size if file.exists() else 0,
            "size": size,
            "setup": setup,
        }
        log.run(key, functools.partial(experiment.run, name, size))
    print(f"{hardware()}; {args.trees} trees of depth {args.depth}, hard vote.")
    print("A dash is a refused request, or a score that needs both classes among the rows.")
    by_size = dict(list(log.table().groupby("size", sort=False)))
    for size, results in by_size.items():
        print_table(
            f"Table {SIZES[str(size)]}. Scores after unlearning {size} rows",
            results,
            ["X_t", "X_f"],
        )
    for size, results in by_size.items():
        print_table(
            f"Table {6 + (SIZES[str(size)] > 3)}. Seconds to unlearn {size} rows",
            results,
            ["seconds"],
            4,
        )
    for size, results in by_size.items():
        print_table(
            f"Forgetting of {size} rows", results, ["membership AUC", "bias", "distance"], 2
        )


if __name__ == "__main__":
    main()
