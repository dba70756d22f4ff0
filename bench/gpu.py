"""On a GPU: take the main job through the kernels and the CPU alike, then time the card.

Each step has a process and a time limit of its own, and the report is written as results come. The
exit code is 1 unless every step finished.
"""

import argparse
import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import datasets, gpu_checks, gpu_timings
from bench.steps import Report, Step
from bench.timing import hardware, wall_clock
from mumi_gpu import MUMIForestClassifier
from mumi_gpu.kernels import gpu_problem

METHODS = ("auto", "exact")


def describe_card() -> Iterator[str]:
    if problem := gpu_problem():
        raise RuntimeError(f"This benchmark needs a GPU, but {problem}.")
    cuda = importlib.import_module("cupy").cuda
    name = cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()
    yield f"{name}. Host: {hardware()}, all of which the CPU's times use."
    yield "\nTimes are by the host's clock, to the end of all work on the card. They are medians, ±"
    yield "half the interquartile range, unless marked as one run. A first call includes compiling."


def compile_for_cpu() -> Iterator[str]:
    """Numba keeps what it compiles on disk, so later steps do not spend their time on that."""
    X, y, _, _ = datasets.higgs_shaped(2000)

    def use(method: str) -> None:
        model = MUMIForestClassifier(2, method=method, device="cpu").fit(X, y)
        model.unlearn(X[0], y[0])
        model.learn(X[0], y[0])
        model.predict(X)

    yield f"It took {sum(wall_clock(partial(use, method)) for method in METHODS):.0f} s."


def main_jobs(args: argparse.Namespace) -> Iterator[Step]:
    """The main job goes first, since it says the most about a first run on a card."""
    if args.data is None:
        data = datasets.higgs_shaped(min(args.rows, 26_000))
        kind = "generated"
    else:
        data = datasets.load("higgs", args.data, 100_000)
        kind = "Higgs"
    for method in METHODS:
        title = f"The main job on {len(data.y_train):,} {kind} rows, method={method!r}"
        yield Step(
            title, partial(gpu_checks.main_job, data, args.trees, method, args.repeats), 0.25
        )


def kernel_checks(args: argparse.Namespace) -> Iterator[Step]:
    for title, check in gpu_checks.KERNEL_CHECKS.items():
        yield Step(title, check, 0.15)


def large_steps(args: argparse.Namespace) -> Iterator[Step]:
    X, y, _, _ = datasets.higgs_shaped(args.rows)
    job = gpu_timings.Job(X, y, args.trees, args.repeats, args.out.with_suffix(".checksums"))
    job.checksums.unlink(missing_ok=True)
    size = f"{args.rows:,} x 28, {args.trees} trees of depth 20"
    for method in reversed(METHODS):
        yield Step(f"GPU, {size}, method={method!r}", partial(job.removal, "gpu", method), 0.2)
        prediction = partial(job.prediction, method, with_peer=not args.no_peers)
        yield Step(f"Prediction, {size}, method={method!r}", prediction, 0.15)
    if not args.no_peers:
        yield Step(f"Retraining with cuML, {size}", job.retraining, 0.15)
    for method in reversed(METHODS):
        yield Step(f"CPU, {size}, method={method!r}", partial(job.removal, "cpu", method), 0.3)


def all_steps(args: argparse.Namespace, report: Report) -> list[Step]:
    """The steps share their rows, which are read here. If that fails, the other steps still run."""
    steps = [Step("Compiling for the CPU", compile_for_cpu, 0.25)]
    for some_steps in (main_jobs, kernel_checks, large_steps):
        try:
            steps += some_steps(args)
        except Exception as error:
            report.say(f"\nFAILED to get the rows for {some_steps.__name__}: {error!r}")
            report.unfinished.append(some_steps.__name__)
    return steps


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with higgs; otherwise rows are generated"
    )
    parser.add_argument("--rows", type=int, default=11_000_000, help="for the timings at scale")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=21, help="the most runs of one timing")
    parser.add_argument("--minutes", type=float, default=9.5, help="for the whole run")
    parser.add_argument("--no-peers", action="store_true", help="leave out nvForest and cuML")
    parser.add_argument("--out", type=Path, default=Path("results/gpu.md"))
    args = parser.parse_args(argv)
    if args.data is not None and not datasets.locate("higgs", args.data).exists():
        parser.error(f"{args.data} has neither higgs.csv.gz nor HIGGS.csv.gz")
    report = Report(args.out, 60 * args.minutes)
    report.say("# mumi-gpu on a GPU")
    if report.run(Step("The card", describe_card, 0.1)):
        report.run_all(all_steps(args, report))
    if report.unfinished:
        report.say(f"\nThese steps did not finish: {'; '.join(report.unfinished)}.")
        parser.exit(1)
    report.say("\nEvery step finished.")


if __name__ == "__main__":
    main()
