"""Train on generated rows, forget some in every way, and compare each way with retraining."""

import argparse
import copy
import statistics
import time
from pathlib import Path
from typing import Any

import pandas as pd

from mumi_gpu import AuditReport, MUMIForestClassifier
from mumi_gpu._audit.audit import Auditor
from mumi_gpu._audit.rows import Rows
from mumi_gpu._sample_data import make_collisions

_EFFECTS = {
    "do nothing": "kept",
    "global": "masked",
    "local": "masked",
    "regrow": "removed",
    "retrain": "removed",
}


def _plot(reports: dict[str, AuditReport], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((14.5, 2.9), layout="constrained")
    axes = figure.subplots(1, len(reports), sharey=True)
    for ax, (name, report) in zip(axes, reports.items(), strict=True):
        report.plot(ax).set_title(f"{name}\n{ax.get_title()}")
        ax.label_outer()
        ax.get_legend().set_visible(ax is axes[0])
    figure.savefig(path, dpi=110)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=10_000, help="training rows (default 10000)")
    parser.add_argument("--forget", type=int, default=300, help="rows to forget (default 300)")
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="draw the audits (needs matplotlib)"
    )
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> None:
    if not 2 <= args.forget <= args.rows // 2:
        args.refuse("--forget must be from 2 to half of --rows")
    X, y = make_collisions(args.rows, seed=0)
    held_out = make_collisions(5000, seed=1)
    n = args.forget
    forgotten = (X[:n], y[:n])
    retained = (X[n:], y[n:])

    def train(rows: tuple[Any, Any], seed: int) -> MUMIForestClassifier:
        return MUMIForestClassifier(max_depth=20, random_state=seed).fit(
            *rows, ids=range(len(rows[1]))
        )

    print(
        f"Training 100 trees on {args.rows:,} rows. The first run also compiles the kernels.",
        flush=True,
    )
    trained = train((X, y), 0)
    print(
        f"Trained by {trained.trainer_} on the {trained.device_.upper()}. Forgetting {n:,} rows.\n",
        flush=True,
    )
    models = {"do nothing": trained}
    seconds = {"do nothing": 0.0}
    for method in ("global", "local", "regrow"):
        for _ in range(2):  # the first call loads or compiles kernels
            models[method] = copy.deepcopy(trained).set_params(method=method)
            seconds[method] = models[method].unlearn(ids=range(n)).seconds
    started = time.perf_counter()
    models["retrain"] = train(retained, 1)
    seconds["retrain"] = time.perf_counter() - started

    auditor = Auditor(Rows(*forgotten), Rows(*held_out), Rows(*retained))
    reports = {name: auditor.report(model) for name, model in models.items()}
    rows = {
        name: {
            "time": f"{1000 * seconds[name]:,.1f} ms",
            "the rows are": _EFFECTS[name],
            "accuracy: held out": report.held_out_accuracy,
            "forgotten": report.forgotten_accuracy,
            "membership AUC": report.membership_auc,
            "bias": report.bias,
            "distance": f"{report.distance:.2f}",
            "small leaves": report.measures["small leaves"].value,
            "audit": report.verdict,
        }
        for name, report in reports.items()
    }
    print(pd.DataFrame.from_dict(rows, "index").to_string(float_format="%.3f"))
    print(
        "\nAfter retraining, the membership AUC is near 0.5, the bias and small leaves near 0, and "
        f"the distance near 1.\nThe audit of 'local': {reports['local'].reason}."
    )
    one_by_one = [trained.unlearn(ids=[row]).seconds for row in range(min(n, 50))]
    print(
        f"The default, 'regrow', removes a single row in "
        f"{1000 * statistics.median(one_by_one):.1f} ms."
    )
    if args.plot:
        _plot(reports, args.plot)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m mumi_gpu", description=__doc__)
    add_arguments(parser)
    run(parser.parse_args(argv))


if __name__ == "__main__":
    main()
