"""Score every threshold of a small two-class node without sorting it.

Most nodes of a regrown subtree are small. For `LANES` samples at a time, one pass over the node
adds up all that lies at or below each of them. That is quadratic, but has no branch and no
scattered access, and the scores are those of a sorted scan, bit for bit.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, intrinsic, unsigned
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.core.numba_internals import data_of
from mumi_gpu.kernels.cpu.split import (
    Samples,
    SplitRule,
    between,
    is_known_constant,
    note_constant,
    score_two,
    shuffled,
)
from mumi_gpu.kernels.cpu.tuned.sorts import LANES, count_least
from mumi_gpu.kernels.cpu.tuned.vectors import add_where, spread

NOT_SMALL = -2
_MOST_SAMPLES = 208
_MOST_ENUMERATED = 7
_ROOM = _MOST_SAMPLES + LANES
# A sample's count, its whole weight and the first class's part of that are added as one word.
_MOST_WEIGHT = (1 << 11) - 1
_SIZE_SHIFT, _FIRST_SHIFT = 22, 11
_CHAINS = 4  # independent sums, to hide the latency of an addition


@compiled
def new_scratch() -> tuple[Array, Array]:
    """Keys, sums and scores come in two sets: the best feature's so far, and the one in hand."""
    return np.zeros((6, _ROOM), np.uint32), np.zeros((3, _ROOM))


@intrinsic
def _score_cuts(
    _: Any,
    keys: Any,
    packed: Any,
    cuts: Any,
    sums: Any,
    scores: Any,
    sizes: Any,
    totals: Any,
    firsts: Any,
) -> Any:
    """Fill in the `sums` up to each cut and its Gini score, and return the best.

    `sizes` are the numbers of keys and of cuts, and the least that may go to a side; a cut that
    sends fewer scores 0. Whatever lies after the last cut only repeats one, or sends none. `firsts`
    is None, or stands in for the first class's part of `packed`.
    """
    arrays = keys, packed, cuts, sums, scores

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words, reals = (ir.VectorType(kind, LANES) for kind in (ir.IntType(32), ir.DoubleType()))
        keys, packed, cuts, sums, scores = (
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(arrays, args, strict=False)
        )
        parts = data_of(context, builder, firsts, args[7])
        n, n_cuts, least = cgutils.unpack_tuple(builder, args[5])

        everywhere = functools.partial(spread, builder, n_lanes=LANES)

        def lanes(data: Any, first: Any, kind: Any) -> Any:
            return builder.bitcast(builder.gep(data, [first]), kind.as_pointer())

        def field(sum_: Any, shift: int) -> Any:
            bits = builder.and_(
                builder.lshr(sum_, words([shift] * LANES)), words([_MOST_WEIGHT] * LANES)
            )
            return builder.sitofp(bits, reals)

        def squares(first: Any, second: Any) -> Any:
            return builder.fadd(builder.fmul(first, first), builder.fmul(second, second))

        def larger(first: Any, second: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", first, second), first, second)

        all_first, all_second = map(everywhere, cgutils.unpack_tuple(builder, args[6]))
        low, high = (
            everywhere(builder.sitofp(size, reals.element))
            for size in (least, builder.sub(n, least))
        )
        best = cgutils.alloca_once_value(builder, reals(None))
        chains = [cgutils.alloca_once(builder, words) for _ in range(_CHAINS)]
        part_chains = [cgutils.alloca_once(builder, reals) for _ in range(_CHAINS)]
        with cgutils.for_range_slice(builder, n.type(0), n_cuts, n.type(LANES)) as (start, _):
            own = builder.load(lanes(cuts, start, words), align=4)
            for chain in (*chains, *part_chains):
                builder.store(chain.type.pointee(None), chain)
            with cgutils.for_range_slice(builder, n.type(0), n, n.type(_CHAINS)) as (sample, _):
                for extra, chain in enumerate(chains):
                    place = builder.add(sample, n.type(extra))
                    key = everywhere(builder.load(builder.gep(keys, [place])))
                    counted = builder.icmp_unsigned("<=", key, own)
                    add_where(builder, counted, chain, packed, place)
                    if parts is not None:
                        add_where(builder, counted, part_chains[extra], parts, place)
            below = functools.reduce(builder.add, map(builder.load, chains))
            n_left, first, size = (field(below, shift) for shift in (0, _FIRST_SHIFT, _SIZE_SHIFT))
            if parts is not None:
                first = functools.reduce(builder.fadd, map(builder.load, part_chains))
            second, n_right = (
                builder.fsub(n_left, first),
                builder.fsub(builder.fadd(all_first, all_second), n_left),
            )
            left = builder.fmul(squares(first, second), n_right)
            right = builder.fmul(
                squares(builder.fsub(all_first, first), builder.fsub(all_second, second)), n_left
            )
            score = builder.fdiv(builder.fadd(left, right), builder.fmul(n_left, n_right))
            allowed = builder.and_(
                builder.fcmp_ordered(">=", size, low), builder.fcmp_ordered("<=", size, high)
            )
            score = builder.select(allowed, score, reals(None))
            builder.store(below, lanes(sums, start, words), align=4)
            builder.store(score, lanes(scores, start, reals), align=8)
            builder.store(larger(score, builder.load(best)), best)
        result, width = builder.load(best), LANES // 2
        while width:
            turned = words([lane ^ width for lane in range(LANES)])
            result, width = (
                larger(result, builder.shuffle_vector(result, result, turned)),
                width // 2,
            )
        return builder.extract_element(result, words.element(0))

    return types.float64(*arrays, sizes, totals, firsts), generate


@inlined
def pack(samples: Samples, lo: int, n: int, label: int, packed: Array) -> tuple[int, int]:
    """Return the weight of one class and of the other, or -1 if they cannot be packed."""
    weights, labels = samples.weights[unsigned(lo) :], samples.labels[unsigned(lo) :]
    whole, first, total = True, 0, 0
    for sample in range(n):
        weight: Any = np.int32(min(weights[sample], np.float32(_MOST_WEIGHT + 1)))
        own = weight * (labels[sample] == label)
        packed[sample] = 1 << _SIZE_SHIFT | own << _FIRST_SHIFT | weight
        whole, first, total = (
            whole & (np.float32(weight) == weights[sample]),
            first + own,
            total + weight,
        )
    for spare in range(_CHAINS):
        packed[unsigned(n + spare)] = 0
    return (first, total - first) if whole and total <= _MOST_WEIGHT else (-1, -1)


@inlined
def unpack(sum_: int) -> tuple[int, int, int]:
    """Return the weight of each class, and the number of samples."""
    first = sum_ >> _FIRST_SHIFT & _MOST_WEIGHT
    return first, (sum_ & _MOST_WEIGHT) - first, sum_ >> _SIZE_SHIFT


@inlined
def _ceiling(packed: Array, firsts: Array, n: int, totals: tuple[float, float]) -> float:
    """Return the best score of any way to part a few samples, or infinity for more."""
    if n > _MOST_ENUMERATED:
        return np.inf
    best = n_left = first = 0.0
    for step in range(1, 1 << (n - 1)):  # in a Gray code, one sample changes sides at each step
        sample = 0
        while not step >> sample & 1:
            sample += 1
        sign = 1 - 2 * (step >> (sample + 1) & 1)
        n_left += sign * integer(packed[sample] & _MOST_WEIGHT)
        first += sign * firsts[sample]
        best = max(best, score_two(totals[0], totals[1], n_left, first))
    return best


@inlined
def best_small_split(
    samples: Samples,
    lo: int,
    n: int,
    n_features: int,
    rule: SplitRule,
    seed: Any,
    totals: Array,
    words: Array,
    scores: Array,
) -> tuple[float, int, int, bool]:
    """Like `best_split`, for two classes. The feature is `NOT_SMALL` if this way cannot serve."""
    if n > _MOST_SAMPLES or rule.entropy or rule.random_splits or rule.min_weight > 0:
        return 0.0, NOT_SMALL, 0, False
    packed, lone_cut, starts = words[4], words[5], samples.starts[unsigned(lo) :]
    first, second = pack(samples, lo, n, samples.labels[unsigned(lo)], packed)
    regression, firsts, sums = samples.regression, scores[2], (float(first), float(second))
    if regression:
        sums = totals[0], totals[1]
        for sample in range(n + _CHAINS):
            firsts[sample] = samples.firsts[unsigned(lo + sample)] if sample < n else 0
    ceiling = _ceiling(packed, firsts, n, sums) if regression else sums[0] + sums[1]
    best, best_feature, best_cuts, spare, n_visited, any_varied = 0.0, -1, 0, 0, 0, False
    while (
        first >= 0 and n_visited < n_features and (n_visited < rule.max_features or not any_varied)
    ):
        feature = shuffled(seed, n_visited, n_features)
        n_visited += 1
        if is_known_constant(samples, feature, lo, n):
            continue
        cells, keys = samples.cells[unsigned(feature * samples.stride) :], words[unsigned(spare)]
        # A minimum in this loop would be compiled to a branch that cannot be predicted.
        leader, differences, n_missing = cells[unsigned(starts[0])], 0, 0
        for sample in range(n):
            key = keys[sample] = cells[unsigned(starts[sample])]
            differences, n_missing = differences | (key ^ leader), n_missing + (key == MISSING)
        if not differences:
            note_constant(samples, feature, lo, n)
            continue
        if n_missing:
            return 0.0, NOT_SMALL, 0, False
        any_varied, other, n_cuts = True, np.uint32(leader ^ differences), n
        least, most = min(leader, other), max(leader, other)  # if there are only two values
        if n > 2 * LANES and count_least(keys, n, least, most):  # as in a one-hot column
            lone_cut[0], n_cuts = least, 1
        cuts, sizes = keys if n_cuts > 1 else lone_cut, (n, n_cuts, rule.min_leaf)
        below, own_scores = words[unsigned(2 + spare)], scores[unsigned(spare)]
        if regression:
            score = _score_cuts(keys, packed, cuts, below, own_scores, sizes, sums, firsts)
        else:
            score = _score_cuts(keys, packed, cuts, below, own_scores, sizes, sums, None)
        if score > best:
            best, best_feature, best_cuts, spare = score, feature, n_cuts, 1 - spare
            if score >= ceiling:  # a later feature could only tie
                break
    if best_feature < 0:
        return -np.inf, -1 if first >= 0 else NOT_SMALL, 0, False
    keys, below, own_scores = (
        words[unsigned(1 - spare)],
        words[unsigned(3 - spare)],
        scores[unsigned(1 - spare)],
    )
    lower, upper, size = np.uint32(0xFFFFFFFF), np.uint32(0xFFFFFFFF), np.uint32(0xFFFFFFFF)
    for cut in range(best_cuts):
        chosen = own_scores[cut] == best
        lower, size = (
            min(lower, keys[cut] if chosen else lower),
            min(size, below[cut] if chosen else size),
        )
    for sample in range(n if best_cuts == 1 else 0):
        lower = min(lower, keys[sample])
    for sample in range(n):
        upper = min(upper, keys[sample] if keys[sample] > lower else upper)
    return (
        best,
        best_feature,
        between(integer(lower), integer(upper), 0.5),
        2 * (integer(size) >> _SIZE_SHIFT) <= n,
    )
