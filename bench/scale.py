"""Removal from 26,000 to 11 million generated rows on the CPU, and one pass at the largest size."""

import argparse
import copy
import resource
import time
from functools import partial
from typing import Any

import numpy as np

from bench import peers
from bench.datasets import higgs_shaped
from bench.timing import hardware, index_bytes, wall_clock
from mumi_gpu import MUMIForestClassifier


def _train(X: Any, y: Any, **settings: Any) -> tuple[Any, dict[str, float]]:
    """Return scikit-learn's forest, and the seconds that each trainer took."""
    trainers = peers.trainers(-1, max_depth=20, **settings)
    seconds = {name: wall_clock(partial(forest.fit, X, y)) for name, forest in trainers.items()}
    return trainers["scikit-learn"], seconds


def _adopt(forest: Any, X: Any, y: Any, **settings: Any) -> MUMIForestClassifier:
    return MUMIForestClassifier.from_forest(
        forest, X, y, voting="hard", device="cpu", random_state=0, **settings
    )


def _show(title: str, seconds: dict[str, float]) -> None:
    print(
        f"\n{title}\n" + "; ".join(f"{name} {taken:.3g} s" for name, taken in seconds.items()),
        flush=True,
    )


def streams(X: Any, y: Any, n_trees: int, n_requests: int) -> None:
    """Training 100 trees would take hours at full size, so the stream's forest repeats a few."""
    forest, seconds = _train(X, y, n_estimators=n_trees)
    seconds["removing 5% of the rows"] = _adopt(forest, X, y).unlearn(X[::20], y[::20]).seconds
    _show(f"{len(y):,} rows, {n_trees} trees", seconds)
    forest.estimators_ = [forest.estimators_[tree % n_trees] for tree in range(100)]
    model = _adopt(forest, X, y)
    first, *stream = (wall_clock(partial(model.unlearn, X[i], y[i])) for i in range(1 + n_requests))
    seconds = {"first request": first, "one row, mean": float(np.mean(stream))}
    seconds |= dict(
        zip(("median", "99th percentile"), np.percentile(stream, [50, 99]), strict=True)
    )
    seconds["1,000 rows"] = model.unlearn(X[-1000:], y[-1000:]).seconds
    megabytes = index_bytes(model) / 1e6
    _show(f"those trees repeated to 100; index {megabytes:,.0f} MB", seconds)


def one_pass(X: Any, y: Any, max_samples: int) -> None:
    forest, seconds = _train(X, y, max_samples=max_samples)
    started = time.perf_counter()
    trained = _adopt(forest, X, y)
    seconds["from_forest"] = time.perf_counter() - started
    n = len(y) // 1000
    seconds |= {
        name: wall_clock(partial(getattr(trained, name), X))
        for name in ("predict", "predict_proba")
    }
    for method in ("local", "global", "regrow"):
        model = copy.deepcopy(trained).set_params(method=method, n_image_trees=50)
        for part, rows in (("first", slice(0, n)), ("next", slice(n, 2 * n))):
            seconds[f"{method}, {part} {n:,} rows"] = (
                model.set_params(image_weight=0.5).unlearn(X[rows], y[rows]).seconds
            )
    _show(f"{len(y):,} rows, 100 trees, each on {max_samples:,} draws", seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[26_000, 1_000_000, 11_000_000])
    parser.add_argument("--trees", type=int, default=2, help="with a full bootstrap")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--max-samples", type=int, default=200_000, help="for the pass; 0 skips it")
    args = parser.parse_args()
    X, y, _, _ = higgs_shaped(max(args.rows))
    for method in ("local", "global", "regrow"):  # loads the kernels
        forest, _ = _train(X[:500], y[:500], n_estimators=4)
        _adopt(forest, X[:500], y[:500], method=method, n_image_trees=1).unlearn(X[:2], y[:2])
    print(f"{hardware()}; trees of depth 20; one run each.")
    for n_rows in args.rows if args.trees else ():
        streams(X[:n_rows], y[:n_rows], args.trees, args.requests)
    if args.max_samples:
        one_pass(X, y, args.max_samples)
    print(
        f"\nThe process peaked at "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB."
    )


if __name__ == "__main__":
    main()
