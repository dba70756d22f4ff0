"""Score every threshold of a small two-class node without sorting it.

Most nodes of a regrown subtree are small. Each sample's key is tried as a cut. For `LANES` cuts at
a time, one pass over the node adds up the samples that lie at or below each cut::

    keys              5   2   9   2
    weights           1   3   1   2
    weight up to key  6   5   7   5

That is quadratic, but has no branch and no scattered access. The sums are those of a sorted scan,
and so are the scores, bit for bit.
"""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.intrinsics import INT32
from mumi_gpu.kernels.core.jit import (
    compiled,
    inlined,
    integer,
    intrinsic,
    unsigned,
)
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.core.numba_internals import loop, variable
from mumi_gpu.kernels.cpu.samples import (
    TreeSamples,
    is_known_constant,
    note_constant,
)
from mumi_gpu.kernels.cpu.scoring import (
    NO_FEATURE,
    Split,
    SplitRule,
    between,
    no_split,
    shuffled,
    two_class_score,
)
from mumi_gpu.kernels.cpu.tuned.packed_weights import (
    FIRST_SHIFT,
    MOST_WEIGHT,
    PADDING,
    SIZE_SHIFT,
    WEIGHT_SHIFT,
    pack_weights,
    size_in,
    weight_in,
)
from mumi_gpu.kernels.cpu.tuned.two_values import count_least
from mumi_gpu.kernels.cpu.tuned.vectors import (
    INDICES,
    LANES,
    Reals,
    add_where,
    arguments,
    load_vector,
    shuffle,
    spread,
    store_vector,
)

NOT_SMALL = -2  # in place of a feature: the node is left to `split.best_split`
_MOST_SAMPLES = 208
_MOST_ENUMERATED = 7
_ROOM = _MOST_SAMPLES + LANES
_CHAINS = PADDING  # independent sums, which hide the latency of an addition
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


class SmallScratch(NamedTuple):
    """The last three arrays have two rows: one for the best feature yet, and one for the next."""

    words: HostArray  # each sample's, from `pack_weights`
    firsts: HostArray  # for regression, each sample's weight in the first class
    lone_cut: HostArray  # stands in for the keys, as cuts, if they have only two values
    keys: HostArray
    sums: HostArray  # of the words up to each cut
    scores: HostArray  # of each cut


@compiled
def new_small_scratch() -> SmallScratch:
    return SmallScratch(
        words=np.zeros(_ROOM, np.uint32),
        firsts=np.zeros(_ROOM),
        lone_cut=np.zeros(_ROOM, np.uint32),
        keys=np.zeros((2, _ROOM), np.uint32),
        sums=np.zeros((2, _ROOM), np.uint32),
        scores=np.zeros((2, _ROOM)),
    )


def _emit_sums(
    builder: Any, cuts: Any, keys: Any, n: Any, words: Any, firsts: Any
) -> tuple[Any, Any]:
    """Add up the words of the samples at or below each of a vector of cuts, and any `firsts`."""
    word_chains = [variable(builder, INDICES(None)) for _ in range(_CHAINS)]
    first_chains = [variable(builder, _DOUBLES(None)) for _ in range(_CHAINS)]
    with loop(builder, n, _CHAINS) as start:
        for chain in range(_CHAINS):
            sample = builder.add(start, n.type(chain))
            key = spread(builder, builder.load(builder.gep(keys, [sample])))
            goes_left = builder.icmp_unsigned("<=", key, cuts)
            add_where(builder, goes_left, word_chains[chain], words, sample)
            if firsts is not None:
                add_where(builder, goes_left, first_chains[chain], firsts, sample)
    word_sums = functools.reduce(builder.add, map(builder.load, word_chains))
    if firsts is None:
        return word_sums, _emit_field(builder, word_sums, FIRST_SHIFT)
    return word_sums, functools.reduce(builder.fadd, map(builder.load, first_chains))


def _emit_field(builder: Any, words: Any, shift: int) -> Any:
    """Unpack one field from a vector of words, as floats."""
    shifted = builder.lshr(words, INDICES([shift] * LANES))
    return builder.sitofp(builder.and_(shifted, INDICES([MOST_WEIGHT] * LANES)), _DOUBLES)


def _emit_larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _emit_largest_lane(builder: Any, vector: Any) -> Any:
    distance = LANES // 2
    while distance:
        swapped = shuffle(builder, vector, [lane ^ distance for lane in range(LANES)])
        vector = _emit_larger(builder, vector, swapped)
        distance //= 2
    return builder.extract_element(vector, INT32(0))


@intrinsic
def _score_cuts(
    _: Any,
    keys: Any,
    words: Any,
    firsts: Any,
    cuts: Any,
    sizes: Any,
    class_weights: Any,
    sums: Any,
    scores: Any,
) -> Any:
    """Fill in the `sums` of the words up to each cut, and its Gini score. Return the best score.

    `sizes` are the numbers of keys and of cuts, and the fewest samples that may go to a side. A cut
    that sends fewer scores 0. Whatever lies in `cuts` after the last one only repeats a cut, or
    sends no sample to one side. `firsts` is None, or stands in for that field of the words.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        keys, words, firsts, cuts, sizes, class_weights, sums, scores = arguments(
            context, builder, signature, args
        )
        n, n_cuts, min_leaf = (builder.extract_value(sizes, place) for place in range(3))
        all_first, all_second = (
            spread(builder, builder.extract_value(class_weights, label)) for label in range(2)
        )
        least_size = spread(builder, builder.sitofp(min_leaf, _DOUBLES.element))
        most_size = spread(builder, builder.sitofp(builder.sub(n, min_leaf), _DOUBLES.element))
        best = variable(builder, _DOUBLES(None))
        with loop(builder, n_cuts, LANES) as start:
            some_cuts = load_vector(builder, builder.gep(cuts, [start]))
            word_sums, first = _emit_sums(builder, some_cuts, keys, n, words, firsts)
            n_left = _emit_field(builder, word_sums, WEIGHT_SHIFT)
            size = _emit_field(builder, word_sums, SIZE_SHIFT)
            terms = (Reals(builder, vector) for vector in (all_first, all_second, n_left, first))
            score = inspect.unwrap(two_class_score)(*terms).vector
            allowed = builder.and_(
                builder.fcmp_ordered(">=", size, least_size),
                builder.fcmp_ordered("<=", size, most_size),
            )
            score = builder.select(allowed, score, _DOUBLES(None))
            store_vector(builder, word_sums, builder.gep(sums, [start]))
            store_vector(builder, score, builder.gep(scores, [start]))
            builder.store(_emit_larger(builder, score, builder.load(best)), best)
        return _emit_largest_lane(builder, builder.load(best))

    return types.float64(keys, words, firsts, cuts, sizes, class_weights, sums, scores), generate


@inlined
def _best_possible(scratch: SmallScratch, n: int, all_first: float, all_second: float) -> float:
    """Return the best score of any way to part a few samples with targets, or infinity for more."""
    if n > _MOST_ENUMERATED:
        return np.inf
    best = n_left = first = 0.0
    for step in range(1, 1 << (n - 1)):  # in a Gray code, one sample changes sides at each step
        sample = 0
        while not step >> sample & 1:
            sample += 1
        sign = 1 - 2 * (step >> (sample + 1) & 1)
        n_left += sign * weight_in(scratch.words[sample])
        first += sign * scratch.firsts[sample]
        best = max(best, two_class_score(all_first, all_second, n_left, first))
    return best


@inlined
def _split_at_best_cut(
    scratch: SmallScratch, row: int, n: int, n_cuts: int, feature: int, score: float
) -> Split:
    """Find the lowest cut with this score in a `row` of the scratch, and the next key above it."""
    keys = scratch.keys[unsigned(row)]
    sums = scratch.sums[unsigned(row)]
    scores = scratch.scores[unsigned(row)]
    lower = upper = left_sum = np.uint32(0xFFFFFFFF)
    for cut in range(n_cuts):
        is_best = scores[cut] == score
        lower = min(lower, keys[cut] if is_best else lower)
        left_sum = min(left_sum, sums[cut] if is_best else left_sum)
    if n_cuts == 1:  # the lone cut is at the least key
        for sample in range(n):
            lower = min(lower, keys[sample])
    for sample in range(n):
        upper = min(upper, keys[sample] if keys[sample] > lower else upper)
    key = between(integer(lower), integer(upper), 0.5)
    return Split(score, feature, key, 2 * size_in(left_sum) <= n)


@inlined
def not_small() -> Split:
    return Split(-np.inf, integer(NOT_SMALL), integer(0), False)


@inlined
def _gather_keys(cells: HostArray, starts: HostArray, n: int, keys: HostArray) -> tuple[int, int]:
    """Copy one feature into `keys`. Return the bits in which any differ, and count the missing."""
    # A minimum in this loop would be compiled to a branch that cannot be predicted.
    one_key = cells[unsigned(starts[0])]
    differing_bits = n_missing = 0
    for sample in range(n):
        key = keys[sample] = cells[unsigned(starts[sample])]
        differing_bits |= key ^ one_key
        n_missing += key == MISSING
    return differing_bits, n_missing


@inlined
def _find_lone_cut(keys: HostArray, n: int, differing_bits: int, lone_cut: HostArray) -> bool:
    """Say whether the keys have just two values, and if so store the lesser, their only cut."""
    other_key = np.uint32(keys[0] ^ differing_bits)  # two values differ in exactly those bits
    lone_cut[0] = least = min(keys[0], other_key)
    return count_least(keys, n, least, max(keys[0], other_key)) > 0


@inlined
def best_small_split(
    samples: TreeSamples,
    lo: int,
    n: int,
    totals: HostArray,
    scratch: SmallScratch,
    n_features: int,
    rule: SplitRule,
    seed: int,
) -> Split:
    """Return what `split.best_split` does for two classes, or else `not_small()`."""
    if n > _MOST_SAMPLES or rule.entropy or rule.random_splits or rule.min_weight > 0:
        return not_small()
    words = scratch.words
    fits, first, second = pack_weights(samples, lo, n, samples.labels[unsigned(lo)], words)
    if not fits:
        return not_small()
    all_first = float(first)
    all_second = float(second)
    best_possible = all_first + all_second  # the score of two pure sides
    if samples.regression:
        all_first = totals[0]
        all_second = totals[1]
        for sample in range(n + PADDING):
            scratch.firsts[sample] = samples.firsts[unsigned(lo + sample)] if sample < n else 0
        best_possible = _best_possible(scratch, n, all_first, all_second)

    starts = samples.starts[unsigned(lo) :]
    best = 0.0
    best_feature = NO_FEATURE
    best_n_cuts = 0
    # The scratch has two rows. One keeps the best feature so far, while the other tries the next.
    trial_row = 0
    best_row = 1
    n_visited = 0
    any_varied = False
    while n_visited < n_features and (n_visited < rule.max_features or not any_varied):
        feature = shuffled(seed, n_visited, n_features)
        n_visited += 1
        if is_known_constant(samples, feature, lo, n):
            continue
        cells = samples.cells[unsigned(feature * samples.stride) :]
        keys = scratch.keys[unsigned(trial_row)]
        differing_bits, n_missing = _gather_keys(cells, starts, n, keys)
        if not differing_bits:
            note_constant(samples, feature, lo, n)
            continue
        if n_missing:
            return not_small()
        any_varied = True

        has_lone_cut = n > 2 * LANES and _find_lone_cut(keys, n, differing_bits, scratch.lone_cut)
        n_cuts = 1 if has_lone_cut else n
        cuts = keys if n_cuts > 1 else scratch.lone_cut
        sums = scratch.sums[unsigned(trial_row)]
        scores = scratch.scores[unsigned(trial_row)]
        sizes = n, n_cuts, rule.min_leaf
        class_weights = all_first, all_second
        if samples.regression:
            score = _score_cuts(
                keys, words, scratch.firsts, cuts, sizes, class_weights, sums, scores
            )
        else:
            score = _score_cuts(keys, words, None, cuts, sizes, class_weights, sums, scores)
        if score > best:
            best = score
            best_feature = feature
            best_n_cuts = n_cuts
            best_row, trial_row = trial_row, best_row
            if score >= best_possible:  # a later feature could only tie
                break
    if best_feature == NO_FEATURE:
        return no_split()
    return _split_at_best_cut(scratch, best_row, n, best_n_cuts, best_feature, best)
