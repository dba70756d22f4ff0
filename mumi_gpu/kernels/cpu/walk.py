"""Send rows down trees, one at a time, and count their votes.

These are the plain kernels. Unless a test or a benchmark says otherwise, they hand their work to
those of the same name in `tuned.vector_walk`.
"""

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import compiled, inlined, integer
from mumi_gpu.kernels.core.nodes import is_split, next_slot
from mumi_gpu.kernels.cpu.tuned import vector_walk
from mumi_gpu.kernels.cpu.tuned.paths import VECTOR_WALK
from mumi_gpu.kernels.cpu.votes import add_mean, add_vote, close_votes


@inlined
def _leaf_of(words: HostArray, shift: int, root: int, keys: HostArray) -> int:
    slot = integer(root)
    while is_split(words, slot):
        slot = next_slot(words, shift, slot, keys)
    return slot


@compiled
def find_leaves(
    start: int,
    stop: int,
    nodes: HostArray,
    shift: int,
    roots: HostArray,
    X_encoded: HostArray,
    leaves: HostArray,
    paths: int,
) -> None:
    if paths & VECTOR_WALK:
        vector_walk.find_leaves(start, stop, nodes, shift, roots, X_encoded, leaves, paths)
        return
    words = nodes.reshape(-1)
    for tree in range(start, stop):
        for row in range(len(X_encoded)):
            leaves[tree, row] = _leaf_of(words, shift, roots[tree], X_encoded[row])


@compiled
def tally_votes(
    start: int,
    stop: int,
    nodes: HostArray,
    shift: int,
    roots: HostArray,
    X_encoded: HostArray,
    counts: HostArray,
    regression: bool,
    weights: HostArray,
    cast_before: HostArray,
    soft: bool,
    early_exit: bool,
    shares: HostArray,
    winners: HostArray,
    paths: int,
) -> None:
    """Add each row's votes in the order of the trees. The plain loop never exits early."""
    if paths & VECTOR_WALK:
        vector_walk.tally_votes(
            start,
            stop,
            nodes,
            shift,
            roots,
            X_encoded,
            counts,
            regression,
            weights,
            cast_before,
            soft,
            early_exit,
            shares,
            winners,
            paths,
        )
        return
    words = nodes.reshape(-1)
    for tree in range(len(roots)):
        for row in range(start, stop):
            leaf = _leaf_of(words, shift, roots[tree], X_encoded[row])
            if regression:
                add_mean(counts, leaf, weights[tree], shares, row)
            else:
                add_vote(words, counts, leaf, weights[tree], soft, shares, row)
    close_votes(shares[start:stop], cast_before[len(roots)], winners[start:stop])
