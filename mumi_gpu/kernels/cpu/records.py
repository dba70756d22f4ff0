"""The layout of the records from which an exact forest's large nodes take their splits.

A *record* has all that a node's split was chosen from, so that it can be adjusted when a row leaves
or arrives. Its *columns* are the features tried. Each has `EDGES` sorted edges, from `MISSING` to
the highest key, and a row falls in the bin numbered by the edges below its key. A bin has each
class's weight and then the number of rows, as do the node's totals. `record.cuh` mirrors this file.
"""

from typing import NamedTuple

from mumi_gpu.kernels.core.arrays import Array, DeviceArray
from mumi_gpu.kernels.core.jit import inlined
from mumi_gpu.kernels.cpu.targets import RANGE

EDGES = 32
STRATA = EDGES - 2
NO_RECORD = -1

# A record's head has each stratum's priority, and then these.
N_VISITED = STRATA  # the features visited, or 0 if the columns are not filled in
STATE = N_VISITED + 1  # one of the three below
RANGE_AT = STATE + 1  # the range of the targets, which `targets` describes
TOTALS = RANGE_AT + RANGE  # each class's weight
N_ROWS = -1
UNCHANGED, ADJUSTED, STALE = range(3)


class Records(NamedTuple):
    """One record, or an array of them."""

    head: Array
    features: Array
    edges: Array
    bins: Array


class Pool(NamedTuple):
    """Which node has which record. A link leads to the record of a root, or of a record's child."""

    links: DeviceArray  # the trees' roots, and then two for each record
    n_trees: int
    free: DeviceArray  # a stack of unused records
    n_free: int  # on that stack, when the host last looked
    balance: DeviceArray  # (1,) those released since, less those asked for, even if none was left
    least_rows: int  # a smaller node gets no record


@inlined
def child_link(pool: Pool, record: int, side: int) -> int:
    return NO_RECORD if record == NO_RECORD else pool.n_trees + 2 * record + side


@inlined
def count_classes(record: Records) -> int:
    return len(record.head) - TOTALS - 1
