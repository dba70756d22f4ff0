"""The races that a kernel may have, by kernel and array. Any other fails its launch."""

from typing import NamedTuple

KINDS = ("read", "write", "atomic")


class Allowed(NamedTuple):
    pairs: set[str]
    reason: str


def pairs_in(bits):
    """Name the pairs of accesses that `runtime.cpp` has marked, whichever came first."""
    return {
        "/".join(sorted((KINDS[bit // 3], KINDS[bit % 3]))) for bit in range(9) if bits >> bit & 1
    }


_TWO_WRITES = {"write/write"}
_MERGING = Allowed(
    {"read/write", "write/write"},
    "Only the thread that wins the atomic on a pair's parent link edits the pair, and it publishes "
    "the new leaf behind a fence. The others read through volatile pointers.",
)

ALLOWED = {
    ("encode_rows", "overflow"): Allowed(_TWO_WRITES, "Every writer stores 1."),
    ("insert_entries", "is_full"): Allowed(_TWO_WRITES, "Every writer stores 1."),
    ("decrement_counts", "decremented"): Allowed(
        _TWO_WRITES, "Rows that share a leaf work out the same counts for it."
    ),
    ("decrement_counts", "cleared"): Allowed(_TWO_WRITES, "Every writer stores true."),
    ("survey_bins", "greatest"): Allowed(
        {"atomic/read"}, "A stale read is too low, and so only costs a needless atomicMax."
    ),
    ("merge_siblings", "nodes"): _MERGING,
    ("merge_siblings", "counts"): _MERGING,
    ("merge_siblings", "parents"): Allowed(
        {"atomic/read"}, "The atomicCAS that follows the read decides who merges the pair."
    ),
}
