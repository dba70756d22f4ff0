"""Measure a model against its references, and reach a verdict."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mumi_gpu._audit import statistics
from mumi_gpu._audit.finding import Finding
from mumi_gpu._audit.references import References, Seen
from mumi_gpu._audit.statistics import Measure, Sample
from mumi_gpu.kernels import HostArray

AUC = "membership AUC"
BIAS = "bias"
DISTANCE = "distance"
SMALL_LEAVES = "small leaves"
Groups = tuple[HostArray, HostArray]  # of the forgotten rows, and of the held-out ones


def measure(seen: Seen, references: References | None, groups: Groups) -> dict[str, Measure]:
    def auc_of(each: Seen) -> tuple[float, float]:
        samples = (
            Sample(view.confidence, view.labels, own)
            for view, own in zip(each, groups, strict=True)
        )
        return statistics.matched_auc(*samples)

    auc = Measure(*auc_of(seen), 0.5, statistics.AUC_TOLERANCE, (0, 1))
    if references is None:
        return {AUC: auc}
    ideal, control = (float(np.mean([auc_of(each)[0] for each in kind])) for kind in references)
    retrained = np.array([each.forgotten.confidence for each in references.retrained])
    bias = statistics.mean_and_margin(seen.forgotten.confidence - retrained.mean(axis=0), groups[0])
    measures = {
        AUC: replace(auc, ideal=ideal, control=control),
        BIAS: replace(
            _controlled(
                "confidence", seen, references, groups, lambda _: statistics.BIAS_TOLERANCE
            ),
            value=bias[0],
            margin=bias[1],
        ),
        DISTANCE: statistics.distance(seen.forgotten.confidence, retrained, groups[0]),
    }
    if seen.forgotten.small_leaves is not None:
        measures[SMALL_LEAVES] = _controlled(
            "small_leaves",
            seen,
            references,
            groups,
            lambda control: max(statistics.LEAF_TOLERANCE, statistics.LEAF_SHARE * abs(control)),
        )
    return measures


def _controlled(
    field: str,
    seen: Seen,
    references: References,
    groups: Groups,
    tolerance: Callable[[float], float],
) -> Measure:
    """Compare the model, and the controls, with the retrained models row by row."""

    def gap(first: list[Seen], second: list[Seen]) -> tuple[float, float]:
        def side(number: int) -> Sample:
            own, other = (
                np.mean([getattr(each[number], field) for each in kind], axis=0)
                for kind in (first, second)
            )
            return Sample(own - other, seen[number].labels, groups[number])

        return statistics.excess(side(0), side(1))

    value, margin = gap([seen], references.retrained)
    control, control_margin = gap(references.controls, references.retrained)
    apart, apart_margin = gap(references.controls, [seen])
    return Measure(
        value,
        margin,
        0.0,
        tolerance(control),
        control=control,
        sensitivity=abs(control) / max(control_margin, 1e-9),
        unlike_control=bool(apart * np.sign(control) > apart_margin and value / control < 0.5),
    )


def judge(measures: dict[str, Measure], n_groups: int) -> Finding:
    if failed := [name for name, each in measures.items() if each.fails]:
        return Finding("fail", _why(failed, measures))
    if BIAS not in measures:
        return Finding(
            "inconclusive",
            "nothing shows that this test could see the rows. Pass retained=(X, y), or attach the "
            "remaining rows, so that models can be trained with and without them",
        )
    if any(each.clears for each in measures.values()) and not any(
        each.doubts for each in measures.values()
    ):
        where = "predictions or trees" if SMALL_LEAVES in measures else "predictions"
        return Finding(
            "pass", f"models that kept these rows show them, and this one's {where} do not"
        )
    sensitivity = max(each.sensitivity for each in measures.values())
    more = "more forgotten rows"
    if sensitivity > 0.5:
        more = f"about {math.ceil(n_groups * max(2, 9 / sensitivity**2)):,} forgotten rows or ids"
    return Finding(
        "inconclusive",
        "the test cannot tell this model from one that kept the rows. Audit "
        f"{more} at once, or fit with method='exact', which a refit settles",
    )


def _why(failed: list[str], measures: dict[str, Measure]) -> str:
    first = measures[failed[0]]
    if failed == [SMALL_LEAVES]:
        return "its predictions hide the rows, and its trees do not"
    if failed[0] == DISTANCE:
        return "their predictions are far from retraining's"
    return "the model still knows them" if first.value > first.ideal else "they stand out downwards"
