"""Add the vote of a leaf to a row's sums, and turn those sums into a result."""

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import inlined, integer, unsigned
from mumi_gpu.kernels.core.nodes import is_mixed, vote_of
from mumi_gpu.kernels.core.task import MEAN


@inlined
def add_mean(counts: HostArray, leaf: int, weight: float, sums: HostArray, row: int) -> None:
    """Add a regression leaf's mean, which is the second of its counts."""
    sums[row, 0] += weight * counts[leaf, MEAN]


@inlined
def add_vote(
    words: HostArray,
    counts: HostArray,
    leaf: int,
    weight: float,
    soft: bool,
    sums: HostArray,
    row: int,
) -> None:
    """Give a tree's weight to the leaf's winner, or if `soft` share it out among its classes."""
    if not (soft and is_mixed(words, integer(leaf))):
        sums[row, vote_of(words, integer(leaf))] += weight
        return
    size = 0.0
    for label in range(counts.shape[1]):
        size += counts[leaf, label]
    for label in range(counts.shape[1]):
        sums[row, label] += weight * (counts[leaf, label] / size)


@inlined
def close_votes(sums: HostArray, total: float, winners: HostArray) -> None:
    """Turn each row's sums into shares of `total`, and note the first class with the largest."""
    for row in range(len(sums)):
        winner = 0
        for label in range(sums.shape[1]):
            sums[row, label] /= total
            winner = label if sums[row, label] > sums[row, unsigned(winner)] else winner
        winners[row] = winner
