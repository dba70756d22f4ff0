"""The result of an audit, as a verdict, a table and a plot."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mumi_gpu._audit.statistics import Measure
from mumi_gpu._version import __version__
from mumi_gpu.kernels import HostArray


@dataclass(frozen=True)
class AuditReport:
    """The result of :func:`audit`. Print it, or use `to_frame`, `to_json` or `plot`.

    Attributes
    ----------
    verdict : {"pass", "fail", "inconclusive"}
    reason : str
        Why; or if it is inconclusive, what would settle it.
    forgotten_accuracy, held_out_accuracy : float
        For a regressor, R².
    forgotten_confidence, held_out_confidence : ndarray
        The probability that the model gives each row's true class. For a regressor, minus each
        row's absolute error, in units of `error_scale`, which is their mean on the held-out rows.
    fingerprint : str or None
        That of the audited model, if it is ours.
    measures : dict
        The membership AUC and, with reference forests, bias, distance and small leaves, with their
        intervals.
    """

    verdict: str
    reason: str
    forgotten_accuracy: float
    held_out_accuracy: float
    measures: dict[str, Measure]
    forgotten_confidence: HostArray = field(repr=False)
    held_out_confidence: HostArray = field(repr=False)
    classes: HostArray | None = field(repr=False)
    error_scale: float | None = None
    fingerprint: str | None = None

    @property
    def membership_auc(self) -> float:
        return self.measures["membership AUC"].value

    @property
    def bias(self) -> float | None:
        return self.measures["bias"].value if "bias" in self.measures else None

    @property
    def distance(self) -> float | None:
        return self.measures["distance"].value if "distance" in self.measures else None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def to_frame(self) -> pd.DataFrame:
        score = "accuracy" if self.error_scale is None else "R²"
        rows: dict[str, dict[str, Any]] = {
            f"{score}, forgotten": {"value": self.forgotten_accuracy},
            f"{score}, held out": {"value": self.held_out_accuracy},
        }
        for name, measure in self.measures.items():
            rows[name] = {
                "value": measure.value,
                "low": measure.low,
                "high": measure.high,
                "ideal": measure.ideal,
                "if kept": np.nan if measure.control is None else measure.control,
                "check": "FAIL" if measure.fails else "ok",
            }
        return pd.DataFrame(list(rows.values()), index=list(rows))

    def to_json(self) -> str:
        """Return the verdict and the table, with nothing of any one row. Infinity is null."""
        table = json.loads(
            self.to_frame().replace([np.inf, -np.inf], np.nan).to_json(orient="index")
        )
        sizes = {
            "n_forgotten": len(self.forgotten_confidence),
            "n_held_out": len(self.held_out_confidence),
        }
        return json.dumps(
            {
                "verdict": self.verdict,
                "reason": self.reason,
                **sizes,
                "measures": table,
                "fingerprint": self.fingerprint,
                "version": __version__,
            }
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw both distributions of confidence, which overlap if the rows are forgotten."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(layout="constrained")[1]
        forgotten = self.forgotten_confidence
        held_out = self.held_out_confidence
        measure = "confidence in the true class"
        most = 1.0
        if self.error_scale is not None:
            measure = "absolute error"
            most = 4 * self.error_scale
            forgotten, held_out = (
                np.minimum(-part * self.error_scale, most) for part in (forgotten, held_out)
            )
        edges = most * (np.linspace(0, 1, 21) + np.r_[0, np.full(19, -1e-9), 0])
        ax.hist(held_out, edges, density=True, color="0.8", label="held out")
        ax.hist(
            forgotten,
            edges,
            density=True,
            histtype="step",
            lw=2,
            color="C3",
            label="forgotten",
        )
        ax.set(xlabel=measure, ylabel="density", xlim=(0, most))
        ax.set_title(f"membership AUC {self.membership_auc:.2f}: {self.verdict}")
        ax.legend(loc="upper left", frameon=False)
        return ax

    def __str__(self) -> str:
        n_forgotten = len(self.forgotten_confidence)
        n_held_out = len(self.held_out_confidence)
        sizes = f"{n_forgotten:,} forgotten and {n_held_out:,} held-out rows"
        table = self.to_frame().fillna({"check": ""}).to_string(float_format="%.3f", na_rep="")
        return (
            f"Audit of {sizes}, with 99% intervals\n{table}\n{self.verdict.upper()}: {self.reason}"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
