"""Measure what each tuned CPU path gains, through the public calls, on real datasets.

    python -m bench.tuned --data FOLDER

Two equal models get the same calls in turn, one with every path and one without the path in hand.
A gain of 25% means that the call takes 1.25 times as long without the path. All runs on one thread.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from bench import datasets
from bench.timing import hardware, wall_clock
from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu.kernels.cpu.tuned import paths

# These have continuous columns, one-hot columns, and small integers with 26 classes.
SETS = ("higgs", "adult", "letter")
GROWN_TREES = 8  # the time to grow is in proportion to the trees, so a few will do
WALKED_TREES = 100  # the time to predict depends on whether the forest fits the cache
SINGLE_ROWS = 20  # in one round of requests or predictions for a row at a time
LEAST_ROUNDS = 3
MOST_ROUNDS = 15

GROWING = ("exact fit", "unlearn one row", "unlearn 1%")
BINNING = ("exact fit", "exact unlearn one row")
PREDICTING = ("predict", "soft predict_proba", "predict one row")
# A path that is not listed here is measured on the calls that grow trees.
CALLS = {
    "edge_vectors": BINNING,
    "packed_bins": BINNING,
    "vector_walk": PREDICTING,
    "register_rows": PREDICTING,
    "two_class_votes": PREDICTING,
}


class Side(NamedTuple):
    """One of the two equal models in a comparison."""

    run: Callable[[int], object]  # takes the number of the round
    model: Any


class Problem:
    """One dataset, and the models that the comparisons on it start from."""

    def __init__(self, name: str, data: datasets.Split, regression: bool = False) -> None:
        self.name = name
        self.data = data
        self.regression = regression
        self.kind: Any = MUMIForestRegressor if regression else MUMIForestClassifier

    def as_regression(self) -> "Problem":
        """Return the problem of predicting the last column from the others."""
        train, _, test, _ = self.data
        data = datasets.Split(train[:, :-1].copy(), train[:, -1], test[:, :-1].copy(), test[:, -1])
        return Problem(f"{self.name}, regression", data, regression=True)

    def exact(self, n_trees: int) -> Any:
        X, y, _, _ = self.data
        model = self.kind(
            n_trees,
            method="exact",
            max_depth=20,
            max_features="sqrt",
            random_state=0,
            device="cpu",
            n_jobs=1,
        )
        return model.fit(X, y, ids=range(len(y)))

    def adopted(self) -> Any:
        X, y, _, _ = self.data
        return self.kind.from_forest(
            self.trained, X, y, ids=range(len(y)), random_state=0, device="cpu", n_jobs=1
        )

    @functools.cached_property
    def trained(self) -> Any:
        kind = RandomForestRegressor if self.regression else RandomForestClassifier
        forest = kind(GROWN_TREES, max_depth=20, max_features="sqrt", random_state=0, n_jobs=-1)
        return forest.fit(self.data.X_train, self.data.y_train)

    @functools.cached_property
    def predictor(self) -> Any:
        return self.exact(WALKED_TREES)

    def side(self, call: str) -> Side:
        X, y, X_test, _ = self.data
        if call == "exact fit":
            model = self.exact(GROWN_TREES)
            return Side(lambda _: model.fit(X, y), model)
        if call == "unlearn 1%":
            model = self.adopted()
            size = len(y) // 100
            return Side(
                lambda turn: model.unlearn(ids=range(turn * size, (turn + 1) * size)), model
            )
        if call.endswith("unlearn one row"):
            model = self.exact(GROWN_TREES) if call.startswith("exact") else self.adopted()
            return Side(_row_by_row(lambda row: model.unlearn(ids=[row])), model)
        model = self.predictor
        if not self.regression:
            model.set_params(voting="soft" if call.startswith("soft") else "hard")
        if call == "predict one row":
            rows = np.ascontiguousarray(X_test[:, None])
            return Side(_row_by_row(lambda row: model.predict(rows[row % len(rows)])), model)
        predict = model.predict_proba if call.startswith("soft") else model.predict
        return Side(lambda _: predict(X_test), model)


def _row_by_row(call: Callable[[int], object]) -> Callable[[int], object]:
    return lambda turn: [call(turn * SINGLE_ROWS + row) for row in range(SINGLE_ROWS)]


class Gain(NamedTuple):
    """The median and the quartiles, over the rounds, of the extra time without a path."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:+.0%} ({self.low:+.0%} to {self.high:+.0%})"


def compare(problem: Problem, call: str, path: str, deadline: float) -> Gain:
    """Alternate between the two sides until the `deadline`, and check that they end up alike."""
    enabled = (paths.ALL, paths.ALL & ~paths.BY_NAME[path])
    sides = (problem.side(call), problem.side(call))
    seconds = np.zeros((1 + MOST_ROUNDS, 2))  # the first round only warms up
    for turn in range(len(seconds)):
        for side in (turn % 2, 1 - turn % 2):
            with paths.only(enabled[side]):
                seconds[turn, side] = wall_clock(functools.partial(sides[side].run, turn))
        if turn >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
    predictions = []
    for own, (_, model) in zip(enabled, sides, strict=True):
        with paths.only(own):
            predictions.append(model.predict(problem.data.X_test[:1000]))
    np.testing.assert_array_equal(predictions[0], predictions[1], f"{path} changed a result")
    with_path, without_path = seconds[1 : turn + 1].T
    return Gain(*np.percentile(without_path / with_path - 1, [50, 25, 75]).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of the datasets")
    parser.add_argument(
        "--sets",
        nargs="+",
        default=SETS,
        choices=datasets.NAMES,
        help="the first also gives a regression problem",
    )
    parser.add_argument("--paths", nargs="+", default=list(paths.BY_NAME), choices=paths.BY_NAME)
    parser.add_argument("--rows", type=int, default=30_000, help="the most to train on")
    parser.add_argument("--seconds", type=float, default=240, help="to share among the comparisons")
    options = parser.parse_args()

    problems = [
        Problem(name, datasets.load(name, options.data, options.rows)) for name in options.sets
    ]
    problems.append(problems[0].as_regression())
    jobs = [
        (problem, path, call)
        for problem in problems
        for path in options.paths
        for call in CALLS.get(path, GROWING)
        if not (problem.regression and call.startswith("soft"))
    ]
    print(hardware())
    gains: dict[str, dict[str, Gain]] = {path: {} for path in options.paths}
    started = time.perf_counter()
    for number, (problem, path, call) in enumerate(jobs, 1):
        gain = compare(problem, call, path, started + options.seconds * number / len(jobs))
        gains[path][f"{problem.name}: {call}"] = gain
        print(f"{number}/{len(jobs)} {path}, {problem.name}: {call}: {gain}", file=sys.stderr)

    for path, by_call in gains.items():
        ranked = sorted(by_call.items(), key=lambda item: -item[1].median)
        print(f"\n{path} gains at most {ranked[0][1].median:+.0%}")
        for call, gain in ranked:
            print(f"  {call:<45}{gain}")


if __name__ == "__main__":
    main()
