"""On a GPU: check every kernel against the CPU, time the card, and write a report."""

import argparse
import copy
import importlib
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from bench.datasets import higgs_shaped
from bench.timing import Timing, hardware, measure
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._training import trainers as _train
from mumi_gpu.kernels import gpu_problem


def check_kernels(n_rows: int) -> None:
    """Take equal models through every method, which runs every kernel, on both devices."""
    X, y, probes, _ = higgs_shaped(n_rows, 300)
    X[::17, 3], n = np.nan, n_rows // 30
    cases = [
        (RandomForestClassifier, y, "hard"),
        (ExtraTreesClassifier, y + 2 * (X[:, 1] > 0), "soft"),
    ]
    for kind, labels, voting in cases:
        forest = kind(8, min_samples_leaf=2, bootstrap=True, random_state=0).fit(X, labels)
        adopt = partial(
            MUMIForestClassifier.from_forest,
            forest,
            X,
            labels,
            voting=voting,
            n_image_trees=3,
            random_state=0,
        )
        models = [adopt(device=device, cell_size=n_rows // 10) for device in ("cpu", "gpu")]
        for step, method in enumerate(("auto", "regrow", "global")):
            rows, rest = slice(step * n, step * n + n), slice(step * n + n, None)
            for model in models:
                retained = (X[rest], labels[rest]) if method == "regrow" else None
                model.set_params(method=method).unlearn(X[rows], labels[rows], retained=retained)
            for output in ("predict", "predict_proba", "apply"):
                on_cpu, on_gpu = (
                    getattr(model, output)(np.vstack([X, probes])) for model in models
                )
                np.testing.assert_array_equal(on_gpu, on_cpu, err_msg=f"{output} after {method}")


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
        if not _train.has_cuml():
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
        # A copy goes to the device that the setting names.
        expected = copy.deepcopy(model.set_params(device="cpu")).predict(host_X[:20_000])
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
        keys, winners = forest.device.encode_rows(X)[0], self.cupy.empty(n_rows, np.int32)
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
        n, gone = max(2, len(y) // 1000), 0
        # Light image votes let every repeat through; the weight does not change the work.
        model.set_params(n_image_trees=max(1, self.args.trees // 2), image_weight=0.01)

        def next_rows(size: int) -> tuple[Any, ...]:
            nonlocal gone
            rows, gone = slice(gone, gone + size), gone + size
            return X[rows], y[rows], (X[gone:], y[gone:]) if model.method == "regrow" else None

        for method, size in (("auto", n), ("global", n), ("regrow", min(n, 1000))):
            model.set_params(method=method)
            task = f"{method.replace('auto', 'local')}, {size:,} rows"
            self.time(
                task,
                lambda X_f, y_f, rest: model.unlearn(X_f, y_f, retained=rest),
                partial(next_rows, size),
            )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
    check_kernels(min(args.rows, 6000))
    run.say("Every kernel gives the CPU's results.")
    host_X, host_y, _, _ = higgs_shaped(args.rows)
    X, y = run.cupy.asarray(host_X), run.cupy.asarray(host_y)
    model = run.train(X, y)
    run.predict(model, X, host_X)
    run.unlearn(model, X, y)


if __name__ == "__main__":
    main()
