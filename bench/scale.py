"""One pass at the size of Higgs on the CPU, and checks that costs do not grow with it."""

import argparse
import copy
import resource
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from bench.datasets import higgs_shaped
from bench.timing import hardware, measure, wall_clock
from mumi_gpu import MUMIForestClassifier


def report(name: str, call: Callable[[], Any]) -> Any:
    """Print a call's time, and the most memory that it held beyond what it returned or found."""
    tracemalloc.start()
    started = time.perf_counter()
    result = call()
    seconds, (kept, peak) = time.perf_counter() - started, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"| {name} | {seconds:.3f} s | {(peak - kept) / 2**20:,.0f} MB |", flush=True)
    return result


def adopt(forest: Any, X: Any, y: Any) -> MUMIForestClassifier:
    return MUMIForestClassifier.from_forest(
        forest, X, y, voting="hard", n_image_trees=50, device="cpu", random_state=0
    )


def request_times(model: MUMIForestClassifier, X: Any, y: Any) -> str:
    def time_method(method: str) -> str:
        def setup() -> tuple[Any]:
            return (copy.deepcopy(model).set_params(method=method),)

        return str(measure(lambda fresh: fresh.unlearn(X[:1000], y[:1000]), setup, least=5))

    return f"| {len(y):,} | {time_method('auto')} | {time_method('global')} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=11_000_000)
    parser.add_argument("--max-samples", type=int, default=200_000, help="draws for each tree")
    args = parser.parse_args()
    X, y, _, _ = higgs_shaped(args.rows)
    train = partial(RandomForestClassifier, max_depth=20, n_jobs=-1, random_state=0)
    print(f"{hardware()}; 100 trees of depth 20, each on {args.max_samples:,} draws.\n")

    print("| training rows | local, 1,000 rows | global, 1,000 rows |\n| ---: | ---: | ---: |")
    for n_rows in (args.max_samples, args.rows // 10, args.rows):
        forest = train(max_samples=args.max_samples).fit(X[:n_rows], y[:n_rows])
        print(
            request_times(adopt(forest, X[:n_rows], y[:n_rows]), X[:n_rows], y[:n_rows]), flush=True
        )

    n = args.rows // 1000
    warm = adopt(train(n_estimators=2).fit(X[:99], y[:99]), X[:99], y[:99])
    warm.unlearn(X[:1], y[:1], retained=(X[1:99], y[1:99]))
    warm.predict(X[:9])
    print(f"\n| {args.rows:,} x 28 | time | working memory |\n| --- | ---: | ---: |")
    trained = report("from_forest, with the rows", partial(adopt, forest, X, y))
    report("predict", partial(trained.predict, X))
    report("predict_proba", partial(trained.predict_proba, X))
    for method in ("local", "global", "regrow"):
        model = copy.deepcopy(trained).set_params(method=method)
        report(
            f"{method}, {n:,} rows", partial(model.unlearn, X[:n], y[:n], retained=(X[n:], y[n:]))
        )
    print(
        f"\nThe process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} "
        "GB."
    )

    print("\n| one-row requests | median time | memory gained |\n| --- | ---: | ---: |")
    for first in range(0, 10_000, 2000):
        seconds = [
            wall_clock(partial(trained.unlearn, X[i], y[i])) for i in range(first, first + 1000)
        ]
        tracemalloc.start()  # it slows each call, so it watches other requests than the clock
        for index in range(first + 1000, first + 2000):
            trained.unlearn(X[index], y[index])
        gained = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        print(
            f"| {first + 1:,} to {first + 2000:,} | {1e6 * np.median(seconds):.0f} us | "
            f"{gained / 1024:.0f} KB |"
        )


if __name__ == "__main__":
    main()
