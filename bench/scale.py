"""Removal from 26,000 to 11 million generated rows on the CPU, and one pass at the largest size."""

import argparse
import copy
import resource
from functools import partial
from typing import Any

import numpy as np

from bench import peers
from bench.datasets import higgs_shaped
from bench.timing import hardware, wall_clock
from mumi_gpu import MUMIForestClassifier


def _train(X: Any, y: Any, **settings: Any) -> tuple[MUMIForestClassifier, dict[str, float]]:
    """Return scikit-learn's forest with its rows, and the seconds that each trainer took."""
    trainers, models = peers.trainers(-1, max_depth=20, **settings), []
    seconds = {name: wall_clock(partial(forest.fit, X, y)) for name, forest in trainers.items()}
    adopt = partial(
        MUMIForestClassifier.from_forest,
        trainers["scikit-learn"],
        X,
        y,
        device="cpu",
        random_state=0,
    )
    seconds["from_forest"] = wall_clock(lambda: models.append(adopt(voting="hard")))
    return models[0], seconds


def _show(seconds: dict[str, float]) -> None:
    print("; ".join(f"{name} {time:.3g} s" for name, time in seconds.items()), flush=True)


def streams(X: Any, y: Any, n_trees: int, n_requests: int) -> None:
    model, seconds = _train(X, y, n_estimators=n_trees)
    first, *stream = (wall_clock(partial(model.unlearn, X[i], y[i])) for i in range(1 + n_requests))
    seconds |= {"first request": first, "one row, mean": float(np.mean(stream))}
    seconds |= dict(
        zip(("median", "99th percentile"), np.percentile(stream, [50, 99]), strict=True)
    )
    for name, rows in (
        ("1,000 rows", slice(-1000, None)),
        ("5% of the rows", slice(len(y) // 2, len(y) * 11 // 20)),
    ):
        seconds[name] = model.unlearn(X[rows], y[rows]).seconds
    assert model._model.store is not None
    print(
        f"\n{len(y):,} rows, {n_trees} trees; index "
        f"{model._model.store.derived['leaf_index'].nbytes / 2**20:,.0f} MB"
    )
    _show(seconds)


def one_pass(X: Any, y: Any, max_samples: int) -> None:
    trained, seconds = _train(X, y, max_samples=max_samples)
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
    print(f"\n{len(y):,} rows, 100 trees, each on {max_samples:,} draws")
    _show(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[26_000, 1_000_000, 11_000_000])
    parser.add_argument("--trees", type=int, default=2, help="with a full bootstrap")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--max-samples", type=int, default=200_000, help="for the pass; 0 skips it")
    args = parser.parse_args()
    X, y, _, _ = higgs_shaped(max(args.rows))
    for method in ("local", "global", "regrow"):  # loads the kernels
        _train(X[:500], y[:500], n_estimators=4)[0].set_params(
            method=method, n_image_trees=1
        ).unlearn(X[:2], y[:2])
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
