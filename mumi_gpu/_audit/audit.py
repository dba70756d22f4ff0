"""Judge whether a model treats forgotten rows as it treats rows it never saw."""

import copy
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from mumi_gpu._audit import records
from mumi_gpu._audit.finding import Finding
from mumi_gpu._audit.measures import AUC, judge, measure
from mumi_gpu._audit.objections import find_objection
from mumi_gpu._audit.references import N_CONTROLS, References, Seen, train_references
from mumi_gpu._audit.refit import by_refit
from mumi_gpu._audit.report import AuditReport
from mumi_gpu._audit.rows import Rows, hashes_of, read_rows
from mumi_gpu._audit.statistics import Measure
from mumi_gpu._audit.views import Basis
from mumi_gpu._data.row_index import Overlap
from mumi_gpu._data.vectors import as_weights
from mumi_gpu._durable.model import DurableModel
from mumi_gpu._estimator.calls import MUMIForest
from mumi_gpu._estimator.transaction import Transaction
from mumi_gpu._estimator.whole.wrappers import forests_in, has_wrapper

# Held-out rows may equal training rows this much more often than those equal each other.
_HELD_OUT_ALLOWANCE = 0.05
_MASKED = Finding(
    "inconclusive",
    "the model masked these rows, so its trees keep splits that they shaped, though too few to "
    "measure here. Audit more rows at once, or retrain",
)
_ODD_ROWS = Finding(
    "inconclusive",
    "a measure fails, though an exact forest depends only on its remaining rows. Rounding can "
    "cause that, so audit the rows with the values of training",
)
_MAY_BE_ALTERED = Finding(
    "inconclusive",
    "these rows stand out, and the model has no record of forgetting so many, so it may have them "
    "with other values. Audit them with the values of training, or pass retained=(X, y)",
)
_STEPS_MAY_KNOW = Finding(
    "inconclusive",
    "these rows stand out, and a step before the forest may be what knows them. Pass "
    "retained=(X, y), so that the steps are trained again too",
)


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
    if those two show the rows and the model does not. An exact model is refitted instead. No
    model passes while it, or `retained`, may have the rows or near copies of them.

    Parameters
    ----------
    model : estimator
        Any fitted regressor or classifier with ``predict_proba``, or a pipeline that ends in one.
    forgotten, held_out : (X, y)
        The rows that the model should have forgotten, and rows that it never saw.
    retained : (X, y), optional
        The remaining training rows. A model that holds its rows needs them only if some equal
        forgotten ones, and there are no ids. Any other can fail without them, but not pass.
    ids, held_out_ids : array-like, optional
        Whose each forgotten or held-out row is. Give them if one person can have several rows.
    sample_weight : array-like, optional
        The weights of `retained` in training. Our estimators know them if they hold their rows.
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
    model = _snapshot(model)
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


def _snapshot(model: Any) -> Any:
    """Copy a model of ours between two requests, since other threads may go on changing it."""
    if isinstance(model, DurableModel):
        return model.snapshot()
    forests = [each for each in forests_in(model) if isinstance(each, MUMIForest)]
    if not forests:
        return model
    for forest in forests:
        forest._fitted()
    return Transaction(forests).run(lambda _: copy.deepcopy(model))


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
        self.forgotten = forgotten
        self.held_out = held_out
        self.retained = retained
        self.weights = None if retained is None else as_weights(sample_weight, len(retained.y))
        self.seeds = check_random_state(random_state).randint(2**31, size=n_references + N_CONTROLS)
        self.progress = progress
        self._references: References | None = None

    def report(self, model: Any) -> AuditReport:
        forgotten = self.forgotten
        held_out = self.held_out
        basis = Basis.of(model, forgotten, held_out, self._count_training_rows(model))
        seen = Seen.by(model, forgotten, held_out, basis)
        self._check_overlaps(model)
        self._check_weights(model)
        finding, measures = self._judge(model, seen, basis)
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

    def _judge(self, model: Any, seen: Seen, basis: Basis) -> tuple[Finding, dict[str, Measure]]:
        forgotten = self.forgotten
        retained = self.retained
        groups = forgotten.groups, self.held_out.groups
        objection = find_objection(model, forgotten, retained, self.weights)
        refit = by_refit(model, forgotten, retained, self.weights) if objection is None else None
        stand_out = measure(seen, None, groups)[AUC].fails
        if self._references is None and self._needs_references(model, objection, refit, stand_out):
            self._references = self._train(model, basis)
        measures = measure(seen, self._references, groups)
        measured = judge(measures, int(forgotten.groups.max()) + 1)
        finding = objection or refit or measured
        if measured.fails and not finding.fails:
            if self._rules_out_memory(model, refit, measures[AUC]):
                return objection or _ODD_ROWS, measures
            return measured, measures
        if finding.verdict == "pass":
            finding = self._doubt_about(model, stand_out) or finding
        return finding, measures

    def _doubt_about(self, model: Any, stand_out: bool) -> Finding | None:
        """Return what speaks against a pass, though the model is like its references."""
        if records.has_masked(model, self.forgotten):
            return _MASKED
        if stand_out and self.retained is None:
            # The references have the model's own rows and steps, with all that those know.
            if records.has_steps(model, self.forgotten):
                return _STEPS_MAY_KNOW
            if records.forgot_too_few(model, self.forgotten):
                return _MAY_BE_ALTERED
        return None

    def _needs_references(
        self, model: Any, objection: Finding | None, refit: Finding | None, stand_out: bool
    ) -> bool:
        if objection is not None and objection.fails:
            return self.retained is not None  # the model's own rows include the forgotten ones
        if refit is None:
            return True
        # A refit leaves out all but the forest. Rows can also stand out for being easy or hard,
        # which only references tell from being remembered.
        return stand_out or (self.retained is not None and not isinstance(model, MUMIForest))

    def _rules_out_memory(self, model: Any, refit: Finding | None, auc: Measure) -> bool:
        """Say whether a failing measure must have another cause than the model's knowing the rows.

        An exact forest's thresholds are training values. Rounding can move a whole column across
        one, which lowers the confidence in all the rows, by an amount that depends on the seed.
        """
        if not records.is_exact(model):
            return False
        if self._references is None:
            return auc.value < auc.ideal
        is_refitted = refit is not None and refit.verdict == "pass"
        # References on the model's own rows differ from it by their seeds alone.
        return self.retained is None or (is_refitted and isinstance(model, MUMIForest))

    def _count_training_rows(self, model: Any) -> int:
        if self.retained is not None:
            return len(self.retained.y)
        forest = forests_in(model)[0]
        return forest._model.rows.index.n_remaining if getattr(forest, "holds_rows_", False) else 0

    def _train(self, model: Any, basis: Basis) -> References | None:
        forgotten = self.forgotten
        held_out = self.held_out
        retained = self.retained
        if retained is None:
            # The steps before a forest stay as they are, so it is audited alone, on their output.
            ours = records.ours_in(model, forgotten)
            if (
                has_wrapper(model, "calibrated", "target")
                or len(ours) != 1
                or not ours[0][0].holds_rows_
            ):
                return None
            held_out = records.ours_in(model, held_out)[0][1]
            model, forgotten = ours[0]
            retained = records.held_rows(model)
        seeds = self.seeds.tolist()
        return train_references(
            model, retained, self.weights, forgotten, held_out, basis, seeds, self.progress
        )

    def _check_weights(self, model: Any) -> None:
        lacks_weights = any(map(records.lacks_weights, forests_in(model)))
        if lacks_weights and self.retained is not None and self.weights is None:
            raise ValueError(
                "The model was trained with sample weights, which a file or pickle without rows "
                "does not keep. Pass sample_weight=, for the rows of retained."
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
