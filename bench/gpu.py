"""On a GPU: take the main job through the kernels and the CPU alike, then time the card."""

import argparse
import importlib
import importlib.util
import pickle
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import datasets
from bench.gpu_checks import check_kernels, check_main_job
from bench.timing import Timing, hardware, measure
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._training import trainers
from mumi_gpu.kernels import gpu_problem
from mumi_gpu.kernels.rows import encode_rows


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.cupy, self.started = args, importlib.import_module("cupy"), time.monotonic()
        self.lines: list[str] = []

    def say(self, line: str) -> None:
        """The report is written as it grows, so a failure keeps what came before it."""
        print(line, flush=True)
        self.lines.append(line)
        self.args.out.write_text("\n".join(self.lines) + "\n")

    def clock(self, call: Callable[[], object]) -> float:
        start, stop = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        start.record()
        call()
        stop.record()
        stop.synchronize()
        return float(self.cupy.cuda.get_elapsed_time(start, stop)) / 1000

    def time(
        self,
        task: str,
        call: Callable[..., object],
        setup: Callable[[], tuple[Any, ...]] = tuple,
        ours: Timing | None = None,
    ) -> Timing | None:
        if time.monotonic() - self.started > 60 * self.args.minutes:
            self.say(f"| {task} | skipped: out of time | |")
            return None
        timing = measure(call, setup, self.clock, most=self.args.repeats)
        self.say(f"| {task} | {timing} | {f'{timing.median / ours.median:.2f}x' if ours else ''} |")
        return timing

    def train(self, X: Any, y: Any) -> MUMIForestClassifier:
        model = MUMIForestClassifier(self.args.trees, max_depth=20, random_state=0, device="gpu")
        if not trainers.has_cuml():
            model.set_params(max_samples=min(len(y), 100_000))
            self.say(
                f"cuML is not installed, so scikit-learn trains each tree on {model.max_samples:,} "
                "draws, and retraining is not timed."
            )
        seconds = self.clock(partial(model.fit, X, y))
        self.say(
            f"\n| {len(y):,} x 28, {self.args.trees} trees of depth 20 | time | over our predict "
            "|\n| --- | ---: | ---: |"
        )
        self.say(
            f"| {'retraining' if model.trainer_ == 'cuml' else 'fit'} with {model.trainer_}, one "
            f"run | {seconds:.3g} s | |"
        )
        return model

    def predict(self, model: MUMIForestClassifier, X: Any, host_X: Any) -> None:
        # A pickle opens on the device that the setting names.
        expected = pickle.loads(pickle.dumps(model.set_params(device="cpu"))).predict(
            host_X[:20_000]
        )
        model.set_params(device="gpu")
        labels = model.predict(X).get()
        np.testing.assert_array_equal(labels[:20_000], expected)
        ours = self.time("predict", partial(model.predict, X))
        self.time("predict_proba", partial(model.predict_proba, X), ours=ours)
        self.time("predict from host memory", partial(model.predict, host_X), ours=ours)
        self.time("copying the rows to the device", partial(self.cupy.asarray, host_X), ours=ours)

        forest, n_rows = model._model.forest, len(labels)
        kernel = self.cupy.RawKernel(
            Path(__file__).with_name("plain_vote.cu").read_text(), "plain_vote"
        )
        keys, winners = encode_rows(forest.device, X, False), self.cupy.empty(n_rows, np.int32)
        arguments = (n_rows, *forest.everything, len(forest.weights), keys, X.shape[1], winners)
        plain = partial(
            kernel,
            (-(-n_rows // 256),),
            (256,),
            tuple(np.int64(a) if isinstance(a, int) else a for a in arguments),
        )
        plain()
        np.testing.assert_array_equal(winners.get(), labels)
        self.time("a plain kernel, one thread a row", plain, ours=ours)

        if self.args.no_peers or importlib.util.find_spec("nvforest") is None:
            self.say("| nvForest | skipped: nvforest is not installed, or --no-peers | |")
            return
        served = importlib.import_module("nvforest").load_from_treelite_model(
            model.to_treelite(), device="gpu"
        )
        served = served.optimize(data=X[:1_000_000], timeout=2) or served
        np.testing.assert_allclose(
            served.predict_proba(X[:20_000]).get(), model.predict_proba(X[:20_000]).get(), atol=1e-5
        )
        self.time("nvForest predict, after optimize()", partial(served.predict, X), ours=ours)

    def unlearn(self, model: MUMIForestClassifier, X: Any, y: Any) -> None:
        """Successive requests go to one model, since copying it would take longer than they do."""
        n, gone = max(2, len(y) // 1000), 1
        # Light image votes let every repeat through; the weight does not change the work.
        model.set_params(n_image_trees=max(1, self.args.trees // 2), image_weight=0.01)
        seconds = self.clock(partial(model.unlearn, X[0], y[0]))
        self.say(f"| first request, with the index, one run | {seconds:.3g} s | |")

        def next_rows(size: int) -> tuple[Any, ...]:
            nonlocal gone
            rows, gone = slice(gone, gone + size), gone + size
            return X[rows], y[rows]

        for method, size in (("regrow", 1), ("regrow", min(n, 1000)), ("local", n), ("global", n)):
            self.time(
                f"{method}, {size:,} rows",
                model.set_params(method=method).unlearn,
                partial(next_rows, size),
            )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with higgs; otherwise rows are generated"
    )
    parser.add_argument("--rows", type=int, default=11_000_000)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--minutes", type=float, default=7, help="start no timing after this long")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/gpu.md"))
    args = parser.parse_args(argv)
    if problem := gpu_problem():
        parser.exit(1, f"This benchmark needs a GPU, but {problem}.\n")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    run = Run(args)
    card = run.cupy.cuda.runtime.getDeviceProperties(run.cupy.cuda.Device().id)["name"].decode()
    run.say(
        f"# mumi-gpu on {card}\n\nHost: {hardware()}. CUDA events; medians, ± half the "
        "interquartile range.\n"
    )
    check_kernels()
    run.say("Every kernel gives the CPU's results.\n")
    data = (
        datasets.higgs_shaped(min(args.rows, 26_000))
        if args.data is None
        else datasets.load("higgs", args.data, 100_000)
    )
    run.say(
        f"On {len(data.y_train):,} {'Higgs' if args.data else 'generated'} rows, each step equals "
        "the CPU's:\n"
    )
    for line in check_main_job(data, args.trees):
        run.say(f"- {line}")
    host_X, host_y, _, _ = datasets.higgs_shaped(args.rows)
    X, y = run.cupy.asarray(host_X), run.cupy.asarray(host_y)
    model = run.train(X, y)
    run.predict(model, X, host_X)
    run.unlearn(model, X, y)


if __name__ == "__main__":
    main()
