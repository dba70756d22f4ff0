"""Judge whether a model treats forgotten rows as it treats rows it never saw."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from mumi_gpu._audit import records
from mumi_gpu._audit.measures import judge, measure
from mumi_gpu._audit.records import Finding
from mumi_gpu._audit.references import N_CONTROLS, References, Seen, train_references
from mumi_gpu._audit.report import AuditReport
from mumi_gpu._audit.rows import Rows, hashes_of, read_rows
from mumi_gpu._audit.views import Basis
from mumi_gpu._data.row_index import Overlap
from mumi_gpu._data.vectors import as_weights
from mumi_gpu._estimator.calibrated import forests_in

# Held-out rows may equal training rows this much more often than those equal each other.
_HELD_OUT_ALLOWANCE = 0.05


def audit(
    model: Any,
    forgotten: tuple[Any, Any],
    held_out: tuple[Any, Any],
    *,
    retained: tuple[Any, Any] | None = None,
    ids: Any = None,
    held_out_ids: Any = None,
    sample_weight: Any = None,
    n_references: int = 3,
    random_state: int | None = 0,
    progress: bool = True,
) -> AuditReport:
    """Test whether the forgotten rows can still be told from rows that the model never saw.

    It trains `n_references` clones of the model without the rows and two with them, and passes only
    if those two show the rows and the model does not. An exact model is refitted instead.

    Parameters
    ----------
    model : estimator
        Any fitted regressor or classifier with ``predict_proba``, or a pipeline that ends in one.
    forgotten, held_out : (X, y)
        The rows that the model should have forgotten, and rows that it never saw.
    retained : (X, y), optional
        The remaining training rows. A model that holds its rows does not need them. Any other can
        fail without them, but not pass.
    ids, held_out_ids : array-like, optional
        Whose each forgotten or held-out row is. Give them if one person can have several rows.
    sample_weight : array-like, optional
        The weights of `retained` in training. Our own estimators know theirs.
    n_references : int, default=3
    random_state : int or None, default=0
        Seeds the references.
    progress : bool, default=True
        Show a progress bar while they train.

    Raises
    ------
    ValueError
        If `held_out` has training rows, or `retained` has the forgotten ones.
    """
    if n_references < 2:
        raise ValueError(f"n_references must be at least 2, got {n_references}.")
    if retained is None and sample_weight is not None:
        raise ValueError("sample_weight is that of the rows in retained, which is missing.")
    auditor = Auditor(
        read_rows(model, forgotten, "forgotten", ids),
        read_rows(model, held_out, "held_out", held_out_ids),
        None if retained is None else read_rows(model, retained, "retained"),
        sample_weight,
        n_references,
        random_state,
        progress,
    )
    return auditor.report(model)


class Auditor:
    """Audits models of one kind against the same rows, and trains their references once."""

    def __init__(
        self,
        forgotten: Rows,
        held_out: Rows,
        retained: Rows | None,
        sample_weight: Any = None,
        n_references: int = 3,
        random_state: int | None = 0,
        progress: bool = False,
    ) -> None:
        self.forgotten, self.held_out, self.retained = forgotten, held_out, retained
        self.weights = None if retained is None else as_weights(sample_weight, len(retained.y))
        self.seeds = check_random_state(random_state).randint(2**31, size=n_references + N_CONTROLS)
        self.progress = progress
        self._references: References | None = None

    def report(self, model: Any) -> AuditReport:
        forgotten, held_out = self.forgotten, self.held_out
        basis = Basis.of(model, forgotten, held_out, self._count_training_rows(model))
        seen = Seen.by(model, forgotten, held_out, basis)
        self._check_overlaps(model)
        listed = records.still_listed(model, forgotten)
        refit = records.by_refit(model, self.retained, forgotten) if listed is None else None
        can_train = listed is None or self.retained is not None  # held rows would include these
        if can_train and refit is None and self._references is None:
            self._references = self._train(model, basis)
        measures = measure(seen, self._references, (forgotten.groups, held_out.groups))
        finding = judge(measures, int(forgotten.groups.max()) + 1)
        if finding.verdict == "pass" and records.has_masked(model, forgotten):
            finding = Finding(
                "inconclusive",
                "the model masked these rows, so its trees keep splits that they shaped, though "
                "too few to measure here. Audit more rows at once, or retrain",
            )
        finding = listed or refit or finding
        views = seen.forgotten, seen.held_out
        return AuditReport(
            finding.verdict,
            finding.reason,
            views[0].score,
            views[1].score,
            measures,
            views[0].confidence,
            views[1].confidence,
            basis.classes,
            basis.error_scale,
            fingerprint=getattr(
                model if hasattr(model, "fingerprint_") else forests_in(model)[0],
                "fingerprint_",
                None,
            ),
        )

    def _count_training_rows(self, model: Any) -> int:
        if self.retained is not None:
            return len(self.retained.y)
        forest = forests_in(model)[0]
        return forest._model.rows.index.n_remaining if getattr(forest, "holds_rows_", False) else 0

    def _train(self, model: Any, basis: Basis) -> References | None:
        forgotten, held_out, retained = self.forgotten, self.held_out, self.retained
        if retained is None:
            # The steps before a forest stay as they are, so it is audited alone, on their output.
            ours = records.ours_in(model, forgotten)
            if (
                hasattr(model, "calibrated_classifiers_")
                or len(ours) != 1
                or not ours[0][0].holds_rows_
            ):
                return None
            held_out, (model, forgotten) = records.ours_in(model, held_out)[0][1], ours[0]
            retained = records.held_rows(model)
        seeds = self.seeds.tolist()
        return train_references(
            model, retained, self.weights, forgotten, held_out, basis, seeds, self.progress
        )

    def _check_overlaps(self, model: Any) -> None:
        training = hashes_of(self.forgotten)
        overlaps = [records.overlap_with(*each) for each in records.ours_in(model, self.held_out)]
        if self.retained is not None:
            kept = hashes_of(self.retained)
            if (overlap := Overlap.of(training, kept)).beyond_duplicates():
                raise ValueError(
                    f"retained still has {overlap.n_shared:,} of the forgotten rows, so the "
                    "references would know them too. If they are other people's equal rows, leave "
                    "them out of forgotten."
                )
            training = np.append(training, kept)
        overlaps.append(Overlap.of(hashes_of(self.held_out), training))
        for overlap in filter(None, overlaps):
            if overlap.beyond_duplicates(_HELD_OUT_ALLOWANCE + overlap.duplicated / 2):
                raise ValueError(
                    f"{overlap.n_shared:,} of the rows in held_out are training rows, remaining or "
                    "forgotten. It must have rows that the model never saw."
                )
