"""An exact model holds sample weights as they are, since a mean would depend on all the rows."""

import numpy as np

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._engines.matching import KNOWS_WEIGHTS
from mumi_gpu.kernels import HostArray


def check_same(supplied: RowIndex, known: HostArray | None) -> None:
    """Equal rows may come in any order, so their weights are compared sorted."""
    digests = supplied.digests
    ones = np.ones(len(digests), np.float32)
    given = ones if supplied.weights is None else supplied.weights
    expected = ones if known is None else known
    if not np.array_equal(
        given[np.lexsort([given, digests])], expected[np.lexsort([expected, digests])]
    ):
        raise ValueError(KNOWS_WEIGHTS)


def check_ids_are_paired(supplied: RowIndex, known: HostArray | None) -> None:
    """Refuse to guess which of some equal rows' ids has which of their known weights."""
    if supplied.ids is None or known is None:
        return
    order = supplied.digests.argsort()
    if ((np.diff(supplied.digests[order]) == 0) & (np.diff(known[order]) != 0)).any():
        raise ValueError(
            "Some equal rows have different weights, and the model cannot tell which id has "
            "which. Pass sample_weight too."
        )
