"""Reproduce Tables 2-7 of the MUMI paper, beside the paper's own figures."""

import argparse
import copy
import functools
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from bench import datasets
from bench.measures import Labelled, confidence, membership_auc, metric_for, score
from bench.results import ResultLog
from bench.timing import Row, hardware, wall_clock
from mumi_gpu import MUMIForestClassifier

SIZES = {"10": 2, "100": 3, "1000": 4, "0.1%": 5}  # and the paper's table for each
METHODS: dict[str, dict[str, Any]] = {
    "retrain": {},
    "nothing": {},
    "global": {"method": "global"},
    "global auto": {"method": "global", "n_image_trees": "auto"},
    "local": {"method": "local"},
    "regrow": {"method": "regrow"},
}
# Zhang and Ting's results for retraining and for MUMI, from their Tables 2 to 7.
PUBLISHED = Path(__file__).with_name("paper_figures.csv")
_MOST_SCORED = 100_000


class Experiment:
    """One dataset. Nothing is read or trained until a job needs it."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name = name
        self.args = args

    def _new_model(self, seed: int) -> MUMIForestClassifier:
        args = self.args
        return MUMIForestClassifier(
            args.trees,
            max_depth=args.depth,
            n_image_trees=args.k,
            voting=args.voting,
            random_state=seed,
            device=args.device,
        )

    @functools.cached_property
    def data(self) -> datasets.Split:
        return datasets.load(self.name, self.args.data, self.args.max_rows)

    @functools.cached_property
    def trained(self) -> tuple[MUMIForestClassifier, float]:
        """Return the model of all the rows, and the seconds that it took to fit."""
        X = self.data.X_train
        y = self.data.y_train
        some = np.r_[np.unique(y, return_index=True)[1], :500]
        for method in ("local", "regrow", "global"):  # keeps compilation out of the times
            warm = self._new_model(0).set_params(method=method, n_image_trees=1)
            warm.fit(X[some], y[some]).unlearn(X[some[-2:]], y[some[-2:]])
        model = self._new_model(0)
        return model, wall_clock(lambda: model.fit(X, y))

    def run(self, size: str, method: str) -> list[Row]:
        X = self.data.X_train
        y = self.data.y_train
        n_rows = max(1, len(y) // 1000) if size == "0.1%" else min(int(size), len(y) // 2)
        rows = np.random.default_rng(n_rows).choice(len(y), n_rows, replace=False)
        forgotten = (X[rows], y[rows])
        kept = np.delete(np.arange(len(y)), rows)
        if method == "retrain":
            return [self._scores(self._new_model(1).fit(X[kept], y[kept]), forgotten, kept)]
        model, seconds = self.trained
        if method == "nothing":  # a fit of all the rows stands for the time of every retraining
            return [self._scores(model, forgotten, kept) | {"fit seconds": seconds}]
        model = copy.deepcopy(model).set_params(**METHODS[method])
        try:
            seconds = model.unlearn(*forgotten).seconds
        except ValueError as refusal:
            tqdm.write(f"{self.name}, {size} rows, {method}: {refusal}")
            return []
        return [self._scores(model, forgotten, kept) | {"seconds": seconds}]

    def _scores(self, model: Any, forgotten: Labelled, kept: Any) -> Row:
        X, y, X_test, y_test = self.data
        metric = metric_for(y)
        some = kept[:_MOST_SCORED]
        return {
            "metric": metric,
            "X_t": score(model, (X_test, y_test), metric),
            "X_r": score(model, (X[some], y[some]), metric),
            "X_f": score(model, forgotten, metric),
            "membership AUC": membership_auc(model, forgotten, (X_test, y_test)),
            "confidence": float(confidence(model, forgotten).mean()),
        }


def beside_the_papers(ours: pd.DataFrame) -> pd.DataFrame:
    if "fit seconds" in ours:
        fits = ours.groupby("dataset")["fit seconds"].transform("max")
        ours = ours.assign(seconds=fits.where(ours["method"] == "retrain", ours.get("seconds")))
    theirs = pd.read_csv(PUBLISHED, dtype={"size": str})
    return pd.concat([theirs.merge(ours[["dataset", "size"]].drop_duplicates()), ours])


def print_table(title: str, results: pd.DataFrame, value: str, digits: int = 3) -> None:
    table = results.pivot(index="dataset", columns="method", values=value)
    table = table.loc[results["dataset"].unique(), results["method"].unique()]
    table = table.dropna(axis="columns", how="all")
    table.loc["average of full lines"] = table.dropna().mean()
    print(f"\n{title}\n{table.to_string(float_format=f'%.{digits}f', na_rep='-')}")


def print_tables(results: pd.DataFrame) -> None:
    print("A dash is a refused request, or a score that needs both classes among the rows.")
    print("Metrics:", results.dropna(subset="metric").groupby("dataset")["metric"].max().to_dict())
    scored = {"X_t": "held-out", "X_r": "remaining", "X_f": "forgotten"}
    for size, some in results.groupby("size", sort=False):
        number = SIZES[str(size)]
        after = f"after unlearning {size} rows"
        for value, rows in scored.items():
            print_table(f"Table {number}. Scores on {rows} rows ({value}) {after}", some, value)
        print_table(f"Table {6 + (number > 3)}. Seconds to unlearn {size} rows", some, "seconds", 4)
        print_table(f"Membership AUC {after}", some, "membership AUC", 2)
        print_table(f"Mean probability of the forgotten rows' classes {after}", some, "confidence")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="see docs/benchmarks.md for the files")
    add("--sets", nargs="+", choices=datasets.NAMES, help="default: all that are there")
    add(
        "--sizes", nargs="+", choices=SIZES, default=[*SIZES], metavar="N", help="10 100 1000 0.1%%"
    )
    add("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    add("--max-rows", type=int, help="use at most this many rows of each set")
    add("--trees", type=int, default=100)
    add("--depth", type=int, default=20)
    add("-k", type=int, default=50, help='image trees for "global"')
    add("--voting", choices=["hard", "soft"], default="hard", help="the paper's is hard")
    add("--device", choices=["auto", "cpu", "gpu"], default="auto")
    add("--out", type=Path, default=Path("results/paper"), help="finished jobs are kept here")
    args = parser.parse_args(argv)
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")
    present = datasets.available(args.data)
    if missing := [name for name in args.sets or () if name not in present]:
        files = (str(datasets.locate(name, args.data)) for name in missing)
        parser.error(f"cannot find {', '.join(files)}")
    if not args.sets and (absent := [name for name in datasets.NAMES if name not in present]):
        print(f"Skipped, having no file: {', '.join(absent)}")
    args.sets = args.sets or present
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    log = ResultLog(args.out)
    bar = tqdm(args.sets)
    setup = (
        f"{args.trees}-{args.depth}-{args.k}-{args.voting}-{args.max_rows or 'all'}-{args.device}"
    )
    for name in bar:
        experiment = Experiment(name, args)
        file = datasets.locate(name, args.data)
        for size, method in product(args.sizes, args.methods):
            bar.set_description(f"{name}, {size} rows, {method}")
            key = {"dataset": name, "bytes": file.stat().st_size if file.exists() else 0}
            key |= {"size": size, "method": method, "setup": setup}
            log.run(key, functools.partial(experiment.run, size, method))
    print(
        f"{hardware()}; {args.trees} trees of depth {args.depth}, {args.voting} vote, k={args.k}."
    )
    print_tables(beside_the_papers(log.table()))


if __name__ == "__main__":
    main()
