"""Judge whether a model treats forgotten rows as it treats rows it never saw."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import check_random_state
from tqdm.auto import tqdm

from mumi_gpu._data.tables import as_labels, digest_table, encode_labels, is_dask
from mumi_gpu._estimator.classifier import MUMIForestClassifier
from mumi_gpu._estimator.requests import as_batch
from mumi_gpu.kernels import Cpu, Device
from mumi_gpu.kernels.cpu.common import Array

# A measure fails when its whole interval is further than its tolerance from the ideal.
AUC_TOLERANCE = 0.01
BIAS_TOLERANCE = 0.02
DISTANCE_TOLERANCE = 1.0
_Z = 2.576  # 99%
_WIDEST_MARGIN = 0.2


@dataclass(frozen=True)
class Measure:
    """An estimate, the half-width of its 99% interval, and its value after retraining."""

    value: float
    margin: float
    ideal: float
    tolerance: float

    @property
    def fails(self) -> bool:
        return abs(self.value - self.ideal) > self.tolerance + self.margin


@dataclass(frozen=True)
class AuditReport:
    """The result of :func:`audit`. Print it, or use :meth:`to_frame` or :meth:`plot`.

    Attributes
    ----------
    forgotten_accuracy, held_out_accuracy : float
    forgotten_confidence, held_out_confidence : ndarray
        The probability that the model gives each row's true class.
    measures : dict
        The membership AUC and, with reference forests, bias and distance, with their intervals.
    """

    forgotten_accuracy: float
    held_out_accuracy: float
    measures: dict[str, Measure]
    forgotten_confidence: Array = field(repr=False)
    held_out_confidence: Array = field(repr=False)
    classes: Array = field(repr=False)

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
    def verdict(self) -> str:
        """``"pass"``, ``"fail"``, or ``"inconclusive"`` when there are too few rows to tell."""
        if any(measure.fails for measure in self.measures.values()):
            return "fail"
        return (
            "pass" if self.measures["membership AUC"].margin <= _WIDEST_MARGIN else "inconclusive"
        )

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def to_frame(self) -> pd.DataFrame:
        rows: dict[str, dict[str, Any]] = {
            "accuracy, forgotten": {"value": self.forgotten_accuracy},
            "accuracy, held out": {"value": self.held_out_accuracy},
        }
        for name, measure in self.measures.items():
            rows[name] = {
                "value": measure.value,
                "low": measure.value - measure.margin,
                "high": measure.value + measure.margin,
                "ideal": measure.ideal,
                "check": "FAIL" if measure.fails else "ok",
            }
        return pd.DataFrame(list(rows.values()), index=list(rows))

    def plot(self, ax: Any = None) -> Any:
        """Draw both distributions of confidence, which overlap if the rows are forgotten."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(layout="constrained")[1]
        edges = np.linspace(0, 1, 21) + np.r_[0, np.full(19, -1e-9), 0]
        ax.hist(self.held_out_confidence, edges, density=True, color="0.8", label="held out")
        ax.hist(
            self.forgotten_confidence,
            edges,
            density=True,
            histtype="step",
            lw=2,
            color="C3",
            label="forgotten",
        )
        ax.set(xlabel="confidence in the true class", ylabel="density", xlim=(0, 1))
        ax.set_title(f"membership AUC {self.membership_auc:.2f}: {self.verdict}")
        ax.legend(loc="upper left", frameon=False)
        return ax

    def __str__(self) -> str:
        failed = next((m for m in self.measures.values() if m.fails), None)
        if failed is None:
            reason = "no sign of the forgotten rows" if self.passed else "too few rows to tell"
        elif failed is self.measures.get("distance"):
            reason = "their probabilities are far from retraining's"
        else:
            reason = (
                "the model still knows them"
                if failed.value > failed.ideal
                else "they stand out downwards"
            )
        n_forgotten, n_held_out = len(self.forgotten_confidence), len(self.held_out_confidence)
        sizes = f"{n_forgotten:,} forgotten and {n_held_out:,} held-out rows"
        table = self.to_frame().fillna({"check": ""}).to_string(float_format="%.3f", na_rep="")
        return f"Audit of {sizes}, with 99% intervals\n{table}\n{self.verdict.upper()}: {reason}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def audit(
    model: Any,
    forgotten: tuple[Any, Any],
    held_out: tuple[Any, Any],
    *,
    retained: tuple[Any, Any] | None = None,
    n_references: int = 3,
    random_state: int | None = 0,
    progress: bool = True,
) -> AuditReport:
    """Test whether the forgotten rows can still be told from rows that the model never saw.

    Parameters
    ----------
    model : classifier
        Any fitted classifier with ``predict_proba``, or a pipeline that ends in one.
    forgotten, held_out : (X, y)
        Without `retained` these must come from one population, though their class mix may differ.
    retained : (X, y), optional
        The remaining training rows. Clones of the model are trained on them as references, which
        adds bias and distance, and sets the ideal membership AUC to theirs instead of 0.5.
    n_references : int, default=3
    random_state : int or None, default=0
        Seeds the references.
    progress : bool, default=True
        Show a progress bar while they train.
    """
    if n_references < 2:
        raise ValueError(f"n_references must be at least 2, got {n_references}.")
    confidence, labels, accuracy = _confidence(model, forgotten, "forgotten")
    unseen, unseen_labels, unseen_accuracy = _confidence(model, held_out, "held_out")
    auc, margin = _matched_auc(confidence, labels, unseen, unseen_labels)
    measures = {"membership AUC": Measure(auc, margin, 0.5, AUC_TOLERANCE)}
    report = AuditReport(accuracy, unseen_accuracy, measures, confidence, unseen, model.classes_)
    if retained is None:
        return report
    seeds = check_random_state(random_state).randint(2**31, size=n_references).tolist()
    bar = tqdm(seeds, "reference forests", disable=not progress, leave=False)
    references = (_retrain(model, retained, seed) for seed in bar)
    return compare_with_references(report, references, forgotten, held_out)


def compare_with_references(
    report: AuditReport,
    references: Iterable[Any],
    forgotten: tuple[Any, Any],
    held_out: tuple[Any, Any],
) -> AuditReport:
    confidences, aucs = [], []
    for reference in references:
        confidence, labels, _ = _confidence(reference, forgotten, "forgotten", report.classes)
        unseen, unseen_labels, _ = _confidence(reference, held_out, "held_out", report.classes)
        confidences.append(confidence)
        aucs.append(_matched_auc(confidence, labels, unseen, unseen_labels)[0])
    auc = replace(report.measures["membership AUC"], ideal=float(np.mean(aucs)))
    differences = _compare(report.forgotten_confidence, np.array(confidences))
    return replace(report, measures={"membership AUC": auc} | differences)


def _confidence(
    model: Any, rows: tuple[Any, Any], name: str, classes: Array = None
) -> tuple[Array, Array, float]:
    """Return the probability of each row's class, the classes' indices, and the accuracy."""
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise ValueError(f"{name} must be a pair (X, y), got a {type(rows).__name__}.")
    X, y = as_batch(
        rows[0],
        rows[1],
        getattr(model, "feature_names_in_", None),
        getattr(model, "n_features_in_", 1),
    )
    shares = Device.to_host(model.predict_proba(X))
    if not len(shares):
        raise ValueError(f"{name} has no rows.")
    if classes is None:
        classes = model.classes_
    else:  # a reference lacks any class that was forgotten whole
        known, shares = shares, np.zeros((len(shares), len(classes)))
        shares[:, np.searchsorted(classes, model.classes_)] = known
    labels = encode_labels(as_labels(y, len(shares), name), classes, Cpu(), name)
    return (
        shares[np.arange(len(labels)), labels],
        labels,
        float(np.mean(shares.argmax(axis=1) == labels)),
    )


def _retrain(model: Any, retained: tuple[Any, Any], seed: int) -> Any:
    reference = clone(model)
    reference.set_params(
        **{name: seed for name in reference.get_params() if name.endswith("random_state")}
    )
    X, y = retained
    if (
        isinstance(model, MUMIForestClassifier)
        and model._model.row_index.has_weights
        and not is_dask(X)
    ):
        device, table = model._model.forest.device, model._table(X, "retained")
        labels = encode_labels(as_labels(y, table.shape[0]), model.classes_, device)
        with device.active():
            digests = digest_table(device, table, labels)
        weights = model._read(lambda state: state.row_index.weights_of(digests))
        # The model keeps weights relative to their class, whose level is in its sampling.
        levels = model._model.tree_params.sampling.levels()[device.to_host(labels)]
        return reference.set_params(class_weight=None).fit(X, y, sample_weight=weights * levels)
    return reference.fit(X, y)


def _share_below(values: Array, others: Array) -> Array:
    others = np.sort(others)
    return (np.searchsorted(others, values) + np.searchsorted(others, values, "right")) / (
        2 * len(others)
    )


def _matched_auc(
    ours: Array, labels: Array, theirs: Array, their_labels: Array
) -> tuple[float, float]:
    """Return the AUC between rows of the same class, and its margin if both came from one source.

    Across classes, a request for one easy class would look remembered however well it was
    forgotten.
    """
    n_matched = int(np.isin(labels, their_labels).sum())
    if not n_matched:
        raise ValueError("held_out has no rows of the forgotten rows' classes.")
    auc = variance = 0.0
    for label in np.intersect1d(labels, their_labels):
        own, other = ours[labels == label], theirs[their_labels == label]
        both, share = np.concatenate([own, other]), len(own) / n_matched
        auc += share * _share_below(own, other).mean()
        # The Mann-Whitney variance, with ties.
        variance += (
            share**2 * _share_below(both, both).var(ddof=1) * (1 / len(own) + 1 / len(other))
        )
    return float(auc), _Z * math.sqrt(variance)


def _compare(confidence: Array, references: Array) -> dict[str, Measure]:
    def margin(values: Array) -> float:
        return (
            float(_Z * values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else math.inf
        )

    differences = confidence - references.mean(axis=0)
    gaps = np.abs(confidence - references).mean(axis=0)
    noise = np.mean(
        [np.abs(first - second) for first, second in combinations(references, 2)], axis=0
    )
    # References that agree exactly would make any difference infinite.
    floor = max(float(noise.mean()), 1e-3)
    distance = float(gaps.mean() / floor)
    return {
        "bias": Measure(float(differences.mean()), margin(differences), 0.0, BIAS_TOLERANCE),
        "distance": Measure(
            distance, margin(gaps - distance * noise) / floor, 1.0, DISTANCE_TOLERANCE
        ),
    }
