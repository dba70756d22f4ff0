"""Check that receipts tell a model's whole history."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from mumi_gpu._estimator.whole.requests import fingerprint_of
from mumi_gpu._model.receipt import Receipt


def verify_receipts(receipts: Iterable[Receipt], model: Any) -> None:
    """Check that each receipt starts where the one before it ended, and the last ends at the model.

    So no request that changed the model is missing after the first. Receipts are not signed, and
    this does not show that their other fields are true.

    Parameters
    ----------
    receipts : list of Receipt
        Oldest first.
    model : object
        A ``DurableModel``, or anything that :func:`unlearn` takes.

    Raises
    ------
    ValueError
        At the first broken link.
    """
    receipts = list(receipts)
    for place, receipt in enumerate(receipts):
        if not isinstance(receipt, Receipt):
            raise TypeError(
                f"The item at position {place} is a {type(receipt).__name__}, and not a Receipt. "
                "Read JSON with Receipt.from_json."
            )
    for place, (earlier, later) in enumerate(pairwise(receipts), start=1):
        if later.fingerprint_before != earlier.fingerprint_after:
            raise ValueError(
                f"The receipt at position {place}, from {later.time}, does not start where the one "
                "before it ended. One is missing, out of order, or of another model."
            )
    fingerprint = (
        model.fingerprint_ if hasattr(type(model), "fingerprint_") else fingerprint_of(model)
    )
    if receipts and receipts[-1].fingerprint_after != fingerprint:
        raise ValueError(
            f"The last receipt, from {receipts[-1].time}, does not end at this model. It has "
            "changed since, or is another model."
        )
