"""Count the copies and near copies that a table has of some rows, and weigh them against chance."""

from typing import NamedTuple, Self

import numpy as np
from scipy.stats import hypergeom

from mumi_gpu._audit.nearness import Neighbourhood
from mumi_gpu._audit.rows import Rows

# Rows are counted up to each of these gaps. One row within a close gap is suspect, if the table
# has no such pair of its own. The wide gaps show many rows that are each changed a good deal.
_CLOSE_GAPS = (0.0, 0.001, 0.03)
_WIDE_GAPS = (0.1, 0.3, 0.6)
_UNLIKELY = 0.003
_BEYOND_DOUBT = 1e-6


class Copies(NamedTuple):
    """Equal rows count as one throughout."""

    n_rows: int
    n_equal: int  # the rows that the table has, up to rounding
    are_suspect: bool  # more are near to the table's rows than those are to each other
    are_certain: bool  # far more are, and very near

    @classmethod
    def of(cls, rows: Rows, table: Rows) -> Self:
        neighbourhood = Neighbourhood(rows, table)
        gaps = neighbourhood.gaps()
        usual = neighbourhood.usual_gaps()
        limits = np.array([*_CLOSE_GAPS, *_WIDE_GAPS])
        n_near = (gaps[:, None] <= limits).sum(axis=0)
        n_usual = (usual[:, None] <= limits).sum(axis=0)
        # This is Fisher's exact test, of whether the rows are near more often than the table's.
        chances = hypergeom.sf(n_near - 1, len(gaps) + len(usual), n_near + n_usual, len(gaps))
        is_close = limits <= _CLOSE_GAPS[-1]
        is_unheard_of = is_close & (n_near > 0) & (n_usual == 0)
        return cls(
            n_rows=len(gaps),
            n_equal=int(n_near[0]),
            are_suspect=bool(is_unheard_of.any() or chances.min() < _UNLIKELY),
            are_certain=bool(chances[is_close].min() < _BEYOND_DOUBT),
        )

    @property
    def are_all_equal(self) -> bool:
        return self.n_equal == self.n_rows
