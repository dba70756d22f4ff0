"""Time mumi-gpu on the CPU beside its peers, with equal threads, after checking the results."""

import argparse
import copy
import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import cpu_count
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from threadpoolctl import threadpool_limits

from bench import calls, datasets, exact, peers
from bench.measures import confidence, score
from bench.results import ResultLog
from bench.timing import Row, Timing, hardware, index_bytes, measure, row, stream_row, wall_clock
from mumi_gpu import MUMIForestClassifier

# Features, classes, depth and training rows.
SHAPES = [
    (13, 2, 6, 50_000),
    (13, 2, None, 50_000),
    (16, 26, None, 16_000),
    (100, 5, 12, 20_000),
    (1000, 2, 6, 5000),
    (1000, 10, None, 5000),
]
PREDICTED = "higgs", "adult", "bank_marketing", "census", "credit_card", "letter", "vaccine"


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def train(self, X: Any, y: Any, depth: int | None = 20) -> Any:
        return RandomForestClassifier(
            max_depth=depth, n_jobs=self.args.threads, random_state=0
        ).fit(X, y)

    def adopt(self, forest: Any, *rows: Any, **params: Any) -> MUMIForestClassifier:
        params = {
            "voting": "hard",
            "device": "cpu",
            "n_jobs": self.args.threads,
            "random_state": 0,
        } | params
        return MUMIForestClassifier.from_forest(forest, *rows, **params)

    def real_sets(self, *names: str) -> Iterator[tuple[str, datasets.Split]]:
        for name in names:
            if self.args.data and name in datasets.available(self.args.data):
                yield name, datasets.load(name, self.args.data, 40_000)
            else:
                print(f"Skipped: {name} needs --data.")

    def checked_predictors(
        self, forest: Any, X: Any, y: Any, rows: Any
    ) -> dict[str, peers.Predictor]:
        expected = forest.predict_proba(rows)
        others = peers.predictors(forest, X, y)
        np.testing.assert_allclose(
            self.adopt(forest, voting="soft").predict_proba(rows), expected, atol=1e-12
        )
        votes = np.array([tree.predict(rows) for tree in forest.estimators_])
        hard = (votes[:, :, None] == np.arange(forest.n_classes_)).sum(axis=0).argmax(axis=1)
        np.testing.assert_array_equal(self.adopt(forest).predict(rows), forest.classes_[hard])
        for name, peer in others.items():
            error = np.abs(peer.predict_proba(rows) - expected).mean()
            if error > (1e-4 if peer.same_forest else 0.1):
                raise RuntimeError(f"{name} is off by {error}")
        return others

    def race(
        self,
        task: str,
        forest: Any,
        others: dict[str, peers.Predictor],
        method: str,
        rows: Any,
        votings: tuple[str, ...],
    ) -> Iterator[Row]:
        times = {
            name: measure(functools.partial(getattr(peer, method), rows))
            for name, peer in others.items()
        }
        for voting in votings:
            call = getattr(self.adopt(forest, voting=voting), method)
            yield row(f"{method}, {voting}, {task}", measure(functools.partial(call, rows)), times)

    def predict(self) -> Iterator[Row]:
        generated = (
            [] if self.args.sets else [("generated", datasets.higgs_shaped(150_000, 300_000))]
        )
        for name, (X, y, rows, _) in chain(generated, self.real_sets(*self.args.sets or PREDICTED)):
            if name != "generated":  # in random order, so that no path is still in the cache
                rows = rows[np.random.default_rng(0).integers(len(rows), size=100_000)]
            forest = self.train(X, y)
            others = self.checked_predictors(forest, X, y, rows[:5000])
            for method, voting in (("predict", "hard"), ("predict_proba", "soft")):
                yield from self.race(name, forest, others, method, rows, (voting,))
            singles = (rows[index : index + 1] for index in range(len(rows)))
            predictors = {"ours": self.adopt(forest)} | others
            times = {
                peer: measure(each.predict, lambda: (next(singles),), most=5000)  # noqa: B023
                for peer, each in predictors.items()
            }
            yield row(f"predict, one row, {name}", times.pop("ours"), times)

    def breadth(self) -> Iterator[Row]:
        for n_features, n_classes, depth, n_train in SHAPES:
            n_rows = 20_000 if n_features > 100 else 100_000
            X, y = make_classification(
                n_train + n_rows,
                n_features,
                n_informative=10,
                n_classes=n_classes,
                flip_y=0.1,
                random_state=0,
            )
            rows = X[n_train:].astype(np.float32)
            X = X[:n_train].astype(np.float32)
            y = y[:n_train]
            forest = self.train(X, y, depth)
            others = self.checked_predictors(forest, X, y, rows[:1000])
            shape = f"x {n_features}, {n_classes} classes, depth {depth or 'unlimited'}"
            for size in (100, 3000, n_rows):
                yield from self.race(
                    f"{size:,} {shape}", forest, others, "predict_proba", rows[:size], ("soft",)
                )
            if depth == 6:  # where reading the input matters most
                with tempfile.TemporaryDirectory() as folder:
                    np.save(Path(folder, "rows.npy"), rows)
                    for name, table in {
                        "float64": rows.astype(np.float64),
                        "Fortran": np.asfortranarray(rows),
                        "Fortran float64": np.asfortranarray(rows, np.float64),
                        "pandas": pd.DataFrame(rows.astype(np.float64)),
                        "memory map": np.load(Path(folder, "rows.npy"), mmap_mode="r"),
                    }.items():
                        yield from self.race(
                            f"{n_rows:,} {shape}, {name}",
                            forest,
                            others,
                            "predict_proba",
                            table,
                            ("soft",),
                        )

    def time_unlearning(
        self, trained: MUMIForestClassifier, X: Any, y: Any, size: int, **params: Any
    ) -> Timing:
        """Time a request and the prediction after it, each time with other rows."""
        rng = np.random.default_rng(size)
        trained = copy.deepcopy(trained).set_params(**params)
        order = iter(rng.permutation(len(y)))

        def setup() -> tuple[Any, ...]:
            rows = [next(order)] if size == 1 else rng.choice(len(y), size, replace=False)
            return trained if size == 1 else copy.deepcopy(trained), X[rows], y[rows]

        def request(model: MUMIForestClassifier, X_f: Any, y_f: Any) -> None:
            model.unlearn(X_f, y_f)
            model.predict(X_f[:1])

        if size >= 100:
            model, X_f, y_f = setup()
            request(model, X_f, y_f)
            if confidence(model, (X_f, y_f)).mean() >= confidence(trained, (X_f, y_f)).mean():
                raise RuntimeError(f"{params} did not lower the forgotten rows' votes")
        return measure(request, setup, least=3 if trained.method == "auto" else 9)

    def time_stream(
        self, model: MUMIForestClassifier, X: Any, y: Any, task: str, others: dict[str, Timing]
    ) -> Iterator[Row]:
        """Time the first request, which builds the index, and then the mean of a stream."""
        rows = np.random.default_rng(0).permutation(len(y))[: 1 + self.args.requests]
        first, *seconds = (wall_clock(functools.partial(model.unlearn, X[i], y[i])) for i in rows)
        n_bytes = index_bytes(model) / len(y) / model.n_estimators
        yield row(
            f"first request, {task}; the index takes {n_bytes:.2f} bytes a row a tree",
            Timing.of([first]),
            {},
        )
        yield stream_row(f"default, 1 of {task}", seconds, others)

    def time_retraining(self, X: Any, y: Any) -> dict[str, Timing]:
        return {
            f"retraining on {name}": measure(functools.partial(forest.fit, X, y), least=2)
            for name, forest in peers.trainers(self.args.threads, max_depth=20).items()
        }

    def remove(self) -> Iterator[Row]:
        for name, data in self.real_sets("higgs", "adult", "bank_marketing", "vaccine", "letter"):
            X, y, X_test, y_test = data
            forest = self.train(X, y)
            retraining = self.time_retraining(X, y)
            trained = self.adopt(forest, X, y, voting="soft")
            binary = len(forest.classes_) == 2
            copy.deepcopy(trained).unlearn(X[:2], y[:2])  # loads the kernels
            run = peers.dynfrs(self.args.dynfrs, data, self.args.requests) if binary else None
            others = (
                {} if run is None else {f"DynFrs (AUC {run.auc:.3f})": Timing.of([run.seconds])}
            )
            dare = (
                peers.dare(self.args.dare_python, X, y, [100]) if name in ("higgs", "adult") else {}
            )
            task = f"{name} (AUC {score(trained, (X_test, y_test), 'AUC'):.3f})" if binary else name
            yield from self.time_stream(copy.deepcopy(trained), X, y, task, retraining | others)
            if name == "higgs":
                loaded = pickle.loads(pickle.dumps(trained))
                yield row(f"attach, {name}", measure(functools.partial(loaded.attach, X, y)), {})
                yield from self.time_stream(
                    loaded, X, y, f"{name} after load and attach", retraining | others
                )
            for size in (10, 100, 1000, len(y) // 2):
                others = retraining | ({"DaRE": dare[size]} if size in dare else {})
                if size > 1000:  # retraining is quicker on what is then left
                    others = self.time_retraining(X[size:], y[size:])
                yield row(
                    f"default, {size:,} of {name}, index included",
                    self.time_unlearning(trained, X, y, size),
                    others,
                )

    def calls(self) -> Iterator[Row]:
        yield from calls.run(self.args.threads)

    def exact(self) -> Iterator[Row]:
        yield from exact.on_real_sets(self.args)

    def exact_large(self) -> Iterator[Row]:
        yield from exact.at_scale(self.args)

    def mask(self) -> Iterator[Row]:
        for name, (X, y, _, _) in self.real_sets("higgs", "adult"):
            forest = self.train(X, y)
            retraining = self.time_retraining(X, y)
            trained = self.adopt(forest, X, y, method="local")  # which calibrates it
            trained.unlearn(X[0], y[0])
            X = X[1:]
            y = y[1:]
            for size in (1, 1000):
                yield row(
                    f"local, {size:,} of {name}",
                    self.time_unlearning(trained, X, y, size),
                    retraining,
                )
            for size in (10, 100, 1000, 10_000):
                # scikit-learn is faster on one thread for small requests, so it gets its best.
                on_sklearn = min(
                    measure(
                        functools.partial(
                            peers.algorithm_1, forest, X[:size], y[:size], 50, n_jobs
                        ),
                        least=5,
                    )
                    for n_jobs in {1, self.args.threads}
                )
                ours = self.time_unlearning(trained, X, y, size, method="global", n_image_trees=50)
                yield row(
                    f"global, k=50, {size:,} of {name}",
                    ours,
                    {"Algorithm 1 on scikit-learn": on_sklearn},
                )

    def start(self) -> Iterator[Row]:
        for name, (X, y, _, _) in self.real_sets("higgs", "adult"):
            forest = self.train(X, y)
            order = np.random.default_rng(0).permutation(len(y))
            for task, rows in (("in order", (X, y)), ("shuffled", (X[order], y[order]))):
                yield row(
                    f"from_forest with rows {task}, {name}",
                    measure(functools.partial(self.adopt, forest, *rows)),
                    {},
                )
            yield row(f"fit less its trainer, {name}", self.time_fit_overhead(forest, X, y), {})
            yield row(
                f"import, load and predict, {name}",
                self.time_first_call(self.adopt(forest, X, y)),
                {},
            )

    def time_fit_overhead(self, forest: Any, X: Any, y: Any) -> Timing:
        """Time `fit` with a trainer that returns at once, whose noise would hide the rest."""
        from unittest import mock

        model = MUMIForestClassifier(max_depth=20, n_jobs=self.args.threads, device="cpu")
        with mock.patch.object(RandomForestClassifier, "fit", return_value=forest):
            return measure(functools.partial(model.fit, X, y))

    def time_first_call(self, model: MUMIForestClassifier) -> Timing:
        script = (
            "import sys, numpy, mumi_gpu; model = mumi_gpu.MUMIForestClassifier.load(sys.argv[1], "
            "device='cpu');model.predict(numpy.zeros((1, model.n_features_in_), 'f4'))"
        )
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model"))
            return measure(
                lambda: subprocess.run(
                    [sys.executable, "-c", script, Path(folder, "model")], check=True
                )
            )


def markdown(results: pd.DataFrame) -> str:
    lines = ["| task | mumi-gpu | peers, and their time over ours |", "| --- | ---: | --- |"]
    for task, ours, others in results[["task", "ours", "peers"]].itertuples(index=False):
        ratios = "; ".join(
            f"{name} {Timing(*time)}, **{time[0] / ours[0]:,.1f}x**"
            for name, time in others.items()
        )
        lines.append(f"| {task} | {Timing(*ours)} | {ratios} |")
    return "\n".join(lines)


def chart(results: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    results = results[results["part"].isin(["predict", "remove"]) & results["peers"].map(bool)]
    results = results.assign(
        task=results["task"].str.replace(r" \(.*?\)|, (mean of|index).*", "", regex=True)
    )
    best = [min(others.items(), key=lambda peer: peer[1][0]) for others in results["peers"]]
    ratios = [time[0] / ours[0] for (_, time), ours in zip(best, results["ours"], strict=True)]
    figure = Figure((10, 0.27 * len(results) + 1), layout="constrained")
    ax = figure.subplots()
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios]
    ax.barh(results["task"], np.array(ratios) - 1, left=1, color=colours)
    for place, (ratio, (name, _)) in enumerate(zip(ratios, best, strict=True)):
        ax.text(1.05 * max(ratio, 1), place, f"{ratio:,.1f}x {name}", va="center")
    ax.set(
        xscale="log",
        xlim=(min(1, min(ratios) / 2), 30 * max(ratios)),
        title=f"Speed over the fastest peer ({hardware()})",
    )
    ax.axvline(1, color="black", lw=1)
    ax.invert_yaxis()
    ax.margins(y=0.01)
    figure.savefig(path, dpi=100)


def main() -> None:
    parts = ["predict", "remove", "exact", "exact_large", "mask", "start", "breadth", "calls"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--data", type=Path, help="see docs/benchmarks.md for the files")
    parser.add_argument("--sets", nargs="+", choices=datasets.SOURCES, help="for predict and exact")
    parser.add_argument("--dynfrs", type=Path, help="a DynFrs binary")
    parser.add_argument("--requests", type=int, default=1000, help="in a stream")
    parser.add_argument("--dare-python", type=Path, help="a Python 3.10 that has dare-rf")
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--out", type=Path, default=Path("results/speed"))
    parser.add_argument("--resume", action="store_true", help="reuse the parts already in --out")
    args = parser.parse_args()
    bench = Bench(args)
    log = ResultLog(args.out, args.resume)
    with threadpool_limits(args.threads):
        for part in args.parts:
            run: Callable[[], Iterator[Row]] = getattr(bench, part)
            log.run({"part": part, "threads": args.threads}, run)
    versions = ", ".join(f"{name} {version(name)}" for name in ("scikit-learn", "numba", "numpy"))
    print(
        f"{hardware()}; {args.threads} threads; {versions}. Medians, ± half the interquartile "
        "range.\n"
    )
    print(markdown(log.table()))
    if (
        peers.installed("matplotlib")
        and {"predict", "remove"} & set(args.parts)
        and len(log.table())
    ):
        chart(log.table(), args.out / "speed.png")


if __name__ == "__main__":
    main()
