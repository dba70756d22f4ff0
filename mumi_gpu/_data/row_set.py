"""What a file without rows knows of them: enough to check them all at once, and none singly.

Each hash is a SHA-256 of sorted digests. A sum would not do, since the difference between two sums
names the row that went between them.
"""

import hashlib
import math
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.weight_check import WeightCheck
from mumi_gpu.kernels import HostArray

# A search gives up if it would hash more digests than this, or try more sets.
_MOST_HASHED = 50_000_000
_MOST_TRIED = 10_000


class RowSet(NamedTuple):
    """The rows that remained when a model was saved."""

    n_rows: int
    rows_hash: str
    ids_hash: str | None = None
    # If the rows have weights, an exact model has the first of these, and any other the second.
    weights_hash: str | None = None
    weight_check: WeightCheck | None = None
    # Of each id with its label and a leaf, which stay as they are if a step rounds in another way.
    people_hash: str | None = None

    @classmethod
    def of(cls, index: RowIndex, rows: HostArray) -> Self:
        """Describe the remaining `rows`, which are in digest order, but not their weights."""
        digests = index.digests[rows]
        ids_hash = None if index.ids is None else hash_pairs(digests, index.ids[rows])
        return cls(len(digests), _sha256(digests), ids_hash)

    @property
    def has_weights(self) -> bool:
        return self.weights_hash is not None or self.weight_check is not None

    def can_try(self, n_candidates: int, n_strangers: int) -> bool:
        """Say whether there are few enough ways for so many of some rows not to be in the set."""
        n_chosen = min(n_strangers, n_candidates - n_strangers)
        most_tried = min(max(_MOST_HASHED // self.n_rows, 1), _MOST_TRIED)
        return 0 <= n_chosen <= most_tried and math.comb(n_candidates, n_chosen) <= most_tried

    def completed(self, digests: HostArray, candidates: HostArray) -> HostArray | None:
        """Return the whole set, if it is `digests` and some of the `candidates`.

        Their number follows from the sizes, but which they are must be found by trial. So None
        can also mean that there were too many ways to choose them.
        """
        both = np.concatenate([candidates, digests])
        n_strangers = len(both) - self.n_rows
        if not self.can_try(len(candidates), n_strangers):
            return None
        order = both.argsort()
        ordered = both[order]
        for strangers in combinations(np.flatnonzero(order < len(candidates)), n_strangers):
            whole = np.delete(ordered, list(strangers))
            if _sha256(whole) == self.rows_hash:
                return whole
        return None


def hash_pairs(digests: HostArray, column: HostArray) -> str:
    """Hash which id or weight goes with which row, whatever the order of the rows."""
    order = np.lexsort([column, digests])
    return _sha256(digests[order], column[order])


def _sha256(*arrays: HostArray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
