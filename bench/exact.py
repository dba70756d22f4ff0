"""The parts of `bench.speed` for ``method="exact"``, with 100 trees of depth 20 unless told."""

import argparse
import copy
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil

from bench import datasets, peers
from bench.measures import score
from bench.timing import Row, Timing, measure, row, run_and_watch, stream_row, wall_clock
from mumi_gpu import MUMIForestClassifier

_STREAMED = ("higgs", "adult", "bank_marketing", "vaccine", "letter")
_N_SEEDS = 3


def _ours(threads: int, **settings: Any) -> MUMIForestClassifier:
    defaults: dict[str, Any] = {
        "max_depth": 20,
        "voting": "soft",
        "random_state": 0,
        "device": "cpu",
    }
    return MUMIForestClassifier(method="exact", n_jobs=threads, **defaults | settings)


def _score(model: Any, data: datasets.Split) -> float:
    return score(model, data[2:], "AUC" if len(model.classes_) == 2 else "accuracy")


def _fit_all(forests: dict[str, Any], data: datasets.Split, n_seeds: int) -> dict[str, Timing]:
    """Take turns, so that a slow minute hurts all alike. The names gain the mean held-out score."""
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in forests}
    for seed in range(n_seeds):
        for name, forest in forests.items():
            seconds = wall_clock(partial(forest.set_params(random_state=seed).fit, *data[:2]))
            runs[name].append((seconds, _score(forest, data)))
    return {
        f"{name} (score {np.mean(found, axis=0)[1]:.4f})": Timing.of([run[0] for run in found])
        for name, found in runs.items()
    }


def _fit_row(task: str, times: dict[str, Timing]) -> Row:
    ours = next(iter(times))
    return row(f"{ours} fit, {task}", times.pop(ours), times)


def _streams(
    args: argparse.Namespace,
    model: MUMIForestClassifier,
    data: datasets.Split,
    task: str,
    others: dict[str, Timing],
) -> Iterator[Row]:
    """Forget rows one by one, learn them back, and check the result against a refit."""
    X, y = data[:2]
    task = f"{task} (score {_score(model, data):.3f})"
    rows = np.random.default_rng(0).permutation(len(y))[: args.requests]
    for call in (model.unlearn, model.learn):
        seconds = [wall_clock(partial(call, X[i], y[i])) for i in rows]
        yield stream_row(f"exact {call.__name__}, 1 of {task}", seconds, others)
        others = {name: time for name, time in others.items() if "DynFrs" not in name}
    if not model.verify():
        raise RuntimeError("The model is not that of a fresh fit.")


def _dynfrs(
    args: argparse.Namespace, data: datasets.Split, trees_per_row: int
) -> dict[str, Timing]:
    binary = len(np.unique(data.y_train)) == 2
    run = peers.dynfrs(args.dynfrs, data, args.requests, trees_per_row) if binary else None
    return {} if run is None else {f"DynFrs (score {run.auc:.3f})": Timing.of([run.seconds])}


def on_real_sets(args: argparse.Namespace) -> Iterator[Row]:
    _warm_up(args.threads)
    for name in datasets.available(args.data) if args.data else ():
        if name not in (args.sets or datasets.SOURCES):
            continue
        data = datasets.load(name, args.data, 40_000)
        model = _ours(args.threads)
        forests = {"exact": model} | peers.trainers(args.threads, max_depth=20)
        # With few positives, the score of one seed says little.
        times = _fit_all(
            forests,
            data,
            _N_SEEDS
            * (4 if np.unique(data[1], return_counts=True)[1].min() / len(data[1]) < 0.01 else 1),
        )
        yield _fit_row(name, times)
        if name not in _STREAMED:
            continue
        X, y, dynfrs = *data[:2], _dynfrs(args, data, 63)
        yield from _streams(args, model, data, name, times | dynfrs)
        others = {peer: Timing.of([100 * time.median]) for peer, time in dynfrs.items()}
        if name in ("higgs", "adult"):
            dare = peers.dare(args.dare_python, X, y, [100])
            others |= {"DaRE": dare[100]} if dare else {}
        rng = np.random.default_rng(0)

        def setup(model: Any = model, X: Any = X, y: Any = y, rng: Any = rng) -> tuple[Any, ...]:
            rows = rng.choice(len(y), 100, replace=False)
            return copy.deepcopy(model), X[rows], y[rows]

        yield row(
            f"exact unlearn, 100 of {name}",
            measure(MUMIForestClassifier.unlearn, setup, least=5),
            others,
        )
        sparse = _ours(args.threads, max_samples=0.1).fit(X, y)
        yield from _streams(args, sparse, data, f"{name}, max_samples=0.1", _dynfrs(args, data, 10))


def at_scale(args: argparse.Namespace) -> Iterator[Row]:
    _warm_up(args.threads)
    for n_rows, n_trees in ((200_000, 20), (1_000_000, 10)):
        forests = {"exact": _ours(args.threads, n_estimators=n_trees)}
        forests |= peers.trainers(args.threads, max_depth=20, n_estimators=n_trees)
        times = _fit_all(forests, datasets.higgs_shaped(n_rows), 1)
        yield _fit_row(f"{n_rows:,} generated rows, {n_trees} trees", times)
    for n_rows, n_trees in ((1_000_000, 100), (11_000_000, 10)):
        command = [
            sys.executable,
            "-m",
            "bench.exact",
            n_rows,
            n_trees,
            args.requests,
            args.threads,
        ]
        output, peak = run_and_watch(list(map(str, command)))
        fit, rows_bytes, auc, *seconds = map(float, output.split())
        task = f"{n_rows:,} generated rows, {n_trees} trees"
        others = {}
        if n_trees == 100:
            others = _dynfrs_with_memory(args, datasets.higgs_shaped(n_rows))
        memory = f"peak {peak / 1e9:.1f} GB, {rows_bytes / 1e9:.1f} GB before the fit"
        yield row(f"exact fit, {task} (score {auc:.3f}, {memory})", Timing.of([fit]), {})
        yield stream_row(f"exact unlearn, 1 of {task}", seconds, others)


def _dynfrs_with_memory(args: argparse.Namespace, data: datasets.Split) -> dict[str, Timing]:
    try:
        run = peers.dynfrs(args.dynfrs, data, args.requests)
    except MemoryError as error:
        print(f"DynFrs {error}, on {len(data.y_train):,} rows.")
        return {}
    if run is None:
        return {}
    name = f"DynFrs (score {run.auc:.3f}, peak {run.peak_bytes / 1e9:.1f} GB)"
    return {name: Timing.of([run.seconds])}


def _warm_up(threads: int) -> None:
    X, y, _, _ = datasets.higgs_shaped(2000)
    model = _ours(threads).fit(X, y)
    model.unlearn(X[0], y[0])
    model.learn(X[0], y[0])
    model.predict_proba(X)


def _one_pass(n_rows: int, n_trees: int, n_requests: int, threads: int) -> None:
    """This has a process to itself, so that the peak memory is its own."""
    _warm_up(threads)
    data = datasets.higgs_shaped(n_rows)
    model = _ours(threads, n_estimators=n_trees)
    X, y = data[:2]
    before = psutil.Process().memory_info().rss
    fit = wall_clock(partial(model.fit, X, y))
    seconds = [wall_clock(partial(model.unlearn, X[i], y[i])) for i in range(n_requests)]
    print(fit, before, _score(model, data), *seconds)


if __name__ == "__main__":
    _one_pass(*map(int, sys.argv[1:]))
