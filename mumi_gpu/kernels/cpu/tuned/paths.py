"""The list of tuned paths, and a switch for each, which only tests and benchmarks turn off.

A tuned path gives the same result as the plain code, bit for bit. A kernel that has any takes
`paths` as its last argument, and chooses with a test such as ``paths & SMALL_NODES``. To delete a
path, remove its line here, the branches that name it, and the code that only they call.
"""

import contextlib
from collections.abc import Iterator

BY_NAME: dict[str, int] = {}


def _path(name: str) -> int:
    BY_NAME[name] = 1 << len(BY_NAME)
    return BY_NAME[name]


# These stand in for `sorted_scan`. Each path has a module of the same name.
SMALL_NODES = _path("small_nodes")
TWO_VALUES = _path("two_values")
FEW_VALUES = _path("few_values")
RANK_SORT = _path("rank_sort")
RADIX_SORT = _path("radix_sort")
TWO_CLASSES = _path("two_classes")
# This stands in for reading each key from the table, where it lies.
COLUMN_COPY = _path("column_copy")
# These stand in for parts of `binned_split`.
EDGE_VECTORS = _path("edge_vectors")
PACKED_BINS = _path("packed_bins")
# The first of these stands in for the loops in `walk`, and the others are parts of the first.
VECTOR_WALK = _path("vector_walk")
REGISTER_ROWS = _path("register_rows")
TWO_CLASS_VOTES = _path("two_class_votes")

ALL = sum(BY_NAME.values())
enabled = ALL


@contextlib.contextmanager
def only(paths: int) -> Iterator[None]:
    """Use just these paths for a while, in every thread of the process."""
    global enabled
    before = enabled
    enabled = paths
    try:
        yield
    finally:
        enabled = before
