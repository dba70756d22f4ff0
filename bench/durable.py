"""Time a durable model on generated rows, beside a model in memory, a saved file and retraining."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import peers
from bench.datasets import higgs_shaped
from bench.timing import hardware, wall_clock
from mumi_gpu import DurableModel, MUMIForestClassifier

_TURNOVER_REQUESTS = 400


@cache
def _handle(path: Path) -> DurableModel:
    return DurableModel.open(path, device="cpu")


def _predict_elsewhere(path: Path, row: Any) -> float:
    return wall_clock(partial(_handle(path).predict, row))


def _forget_elsewhere(path: Path, number: int) -> float:
    return wall_clock(partial(_handle(path).unlearn, ids=[number]))


def _median(call: Callable[[int], object], numbers: Iterable[int]) -> float:
    return float(np.median([wall_clock(partial(call, number)) for number in numbers]))


class Run:
    """One model of 100 trees of depth 20. Its methods note their seconds, and go in order."""

    def __init__(self, X: Any, y: Any, method: str, n_trees: int, folder: Path) -> None:
        self.X = X
        self.y = y
        self.folder = folder
        self.path = folder / "model.db"
        self.seconds: dict[str, float] = {}
        self.model: Any = MUMIForestClassifier(
            n_trees, max_depth=20, method=method, device="cpu", random_state=0
        )
        self.seconds["fit"] = wall_clock(lambda: self.model.fit(X, y, ids=np.arange(len(y))))
        self.seconds["create"] = wall_clock(lambda: DurableModel.create(self.path, self.model))
        self.n_bytes = self.path.stat().st_size

    def in_memory(self, n_requests: int) -> None:
        model = self.model
        file = self.folder / "model.safetensors"
        model.unlearn(ids=[0])
        removal = _median(lambda number: model.unlearn(ids=[number]), range(1, n_requests))
        self.seconds["delete, in memory"] = removal
        self.seconds["predict, in memory"] = _median(
            lambda _: model.predict(self.X[:1]), range(999)
        )
        model.save(file, with_rows=True)
        self.model = model = None

        def delete() -> None:
            loaded = MUMIForestClassifier.load(file, device="cpu")
            loaded.unlearn(ids=[n_requests])
            loaded.save(file, with_rows=True)

        self.seconds["load, unlearn and save"] = wall_clock(delete)
        file.unlink()

    def durably(self, n_requests: int) -> None:
        row = self.X[:1]
        seconds = self.seconds
        seconds["open and predict"] = wall_clock(lambda: _handle(self.path).predict(row))
        live = _handle(self.path)
        seconds["first request"] = wall_clock(lambda: live.unlearn(ids=[0]))
        seconds["delete, durably"] = _median(lambda n: live.unlearn(ids=[n]), range(1, n_requests))
        seconds["predict, nothing new"] = _median(lambda _: live.predict(row), range(999))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            predictions = []
            for number in range(n_requests, 2 * n_requests):
                live.unlearn(ids=[number])
                predictions.append(other.submit(_predict_elsewhere, self.path, row).result())
            seconds["another process's next prediction"] = float(np.median(predictions))
            in_turn = []
            for number in range(2 * n_requests, 3 * n_requests, 2):
                in_turn.append(other.submit(_forget_elsewhere, self.path, number).result())
                in_turn.append(_forget_elsewhere(self.path, number + 1))
            seconds["delete, two processes in turn"] = float(np.median(in_turn))

    def turn_over_twice(self) -> float:
        """Replace random rows by new ones, and return the file's size over that of a new one."""
        n_rows = len(self.y)
        live = _handle(self.path)
        X, y, _, _ = higgs_shaped(3 * n_rows, 1)
        held = np.flatnonzero(live.contains(np.arange(n_rows)))
        rng = np.random.default_rng(0)
        for new in np.array_split(np.arange(n_rows, 3 * n_rows), _TURNOVER_REQUESTS // 2):
            places = rng.choice(len(held), len(new), replace=False)
            live.unlearn(ids=held[places])
            live.learn(X[new], y[new], ids=new)
            held[places] = new
        return self.path.stat().st_size / self.n_bytes


def _measure(n_rows: int, method: str, args: argparse.Namespace) -> dict[str, str]:
    X, y, _, _ = higgs_shaped(n_rows, 1)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        run = Run(X, y, method, args.trees, Path(folder))
        run.in_memory(args.requests)
        run.durably(args.requests)
        cells = {name: f"{1000 * taken:,.3f} ms" for name, taken in run.seconds.items()}
        cells["file"] = f"{run.n_bytes / 1e6:,.0f} MB"
        if args.turnover:
            cells["file after turning over twice"] = f"{run.turn_over_twice():.2f}x"
        _handle.cache_clear()
    if args.retrain:
        trainers = peers.trainers(-1, n_estimators=args.trees, max_depth=20).values()
        fastest = min(wall_clock(partial(forest.fit, X, y)) for forest in trainers)
        cells["the fastest retraining"] = f"{1000 * fastest:,.3f} ms"
    return cells


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[26_000])
    parser.add_argument("--methods", nargs="+", default=["regrow", "exact"])
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--turnover", action="store_true", help="also turn the table over twice")
    parser.add_argument("--retrain", action="store_true", help="also time the peers' trainers")
    args = parser.parse_args(argv)
    print(hardware())
    warm_up = argparse.Namespace(**vars(args) | {"trees": 2, "requests": 4, "turnover": False})
    for method in args.methods:
        _measure(2000, method, warm_up)  # which loads the kernels
        for n_rows in args.rows:
            cells = pd.Series(_measure(n_rows, method, args))
            print(
                f"\n{method}, {n_rows:,} rows, {args.trees} trees\n{cells.to_string()}", flush=True
            )


if __name__ == "__main__":
    main()
