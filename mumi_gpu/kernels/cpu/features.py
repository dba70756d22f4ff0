"""What its leaves tell about a training row."""

import math
from typing import Any

import numpy as np
from numba.core import cgutils, types

from mumi_gpu.kernels.cpu.common import Array, at, compiled, helper, inlined, integer, intrinsic
from mumi_gpu.kernels.cpu.leaves import summarise, wins

N_LEAF_FEATURES = 26
HIDDEN = (64, 32)
# The leaf features that are read by name.
ABSENT, MIXED, COUNTED, MISSED, _LOG_RATE = 2, 9, 23, 24, 25
FEW_MISSED = 0.02  # keeps COUNTED finite for a row that nearly every tree draws
FIXED_POINT = 2.0**32
_N_FACTS, _N_POOLED = 7, N_LEAF_FEATURES - 3
_ROWS = 248  # not a power of two, whose multiples would crowd into a few sets of the cache


@inlined
def _terms(scratch: Array, row: int) -> tuple[float, ...]:
    size, own, total = scratch[row], scratch[_ROWS + row], scratch[2 * _ROWS + row]
    rival, vote = scratch[3 * _ROWS + row], scratch[4 * _ROWS + row]
    next_own, next_total = scratch[5 * _ROWS + row], scratch[6 * _ROWS + row]
    share, absent, pure = own / total, 1.0 * (own == 0), 1.0 * (own == total)
    alone = (1 - absent) * size / (size + own)
    close = size / (size + abs(own - rival))
    small = size / (size + total)
    paired = 1.0 * (next_total > 0)
    next_share = next_own / (next_total + (1 - paired))
    return (
        vote,
        share,
        absent,
        pure,
        alone,
        alone * pure,
        alone * alone * pure,
        alone * (1 - share),
        alone * alone * (1 - share),
        math.sqrt(alone) * (1 - share),
        alone * share * (1 - share),
        alone * (1 - vote),
        math.sqrt(alone) * (1 - vote),
        close * (1 - vote) * (1 - absent),
        close * vote * (1 - pure),
        math.sqrt(small),
        small * absent,
        paired,
        next_share,
        next_share * absent,
        next_share * alone,
        paired * pure * alone * (next_own == 0),
        (own + next_own) / (total + next_total),
    )


@intrinsic
def _add_each(_: Any, sums: Any, row: Any, terms: Any) -> Any:
    """Add the terms to a row's sums. Numba would not unroll a loop over the tuple."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(sums)(context, builder, args[0]).data
        for index, term in enumerate(cgutils.unpack_tuple(builder, args[2]), _N_FACTS):
            place = builder.gep(data, [builder.add(args[1], args[1].type(index * _ROWS))], True)
            builder.store(builder.fadd(builder.load(place), term), place)

    return types.void(sums, types.intp, terms), generate


@helper
def _add_terms(scratch: Array, n_rows: int) -> None:
    for row in range(n_rows):
        _add_each(scratch, row, _terms(scratch, row))


@inlined
def _read_facts(counts: Array, n_classes: int, leaves: Array, labels: Array, facts: Array) -> None:
    for row in range(len(labels)):
        leaf, label = integer(leaves[row]), integer(labels[row])
        own, total, rival, rival_label = summarise(counts, n_classes, leaf, label)
        facts[1, row], facts[2, row], facts[3, row] = own, total, rival
        facts[4, row] = wins(own, label, rival, rival_label)
        own, total, _, _ = summarise(counts, n_classes, leaf ^ 1, label)
        facts[5, row], facts[6, row] = max(own, 0.0), max(total, 0.0)  # a split's are not positive


@compiled
def pool_leaf_features(
    start: int,
    stop: int,
    counts: Array,
    leaves: Array,
    labels: Array,
    draws: Array,
    leaf_features: Array,
) -> None:
    # One array with a fixed stride shows the compiler that it may work on several rows at once.
    scratch = np.empty((_N_FACTS + _N_POOLED) * _ROWS)
    table = scratch.reshape(-1, _ROWS)
    for first in range(start, stop, _ROWS):
        some, pooled = labels[first : min(first + _ROWS, stop)], leaf_features[first:]
        for row in range(len(some)):
            table[0, row], table[_N_FACTS:, row] = draws[first + row, 0], 0
            pooled[row, MISSED], pooled[row, _LOG_RATE] = (
                draws[first + row, 1],
                draws[first + row, 2],
            )
        for tree in range(len(leaves)):
            if counts.shape[1] == 2:
                _read_facts(counts, 2, leaves[tree, first:], some, table)
            else:
                _read_facts(counts, counts.shape[1], leaves[tree, first:], some, table)
            _add_terms(scratch, len(some))
        for row in range(len(some)):
            for index in range(_N_POOLED):
                pooled[row, index] = table[_N_FACTS + index, row] / len(leaves)
            missed = pooled[row, MISSED]
            pooled[row, COUNTED] = pooled[row, ABSENT] * (1 - missed) / (missed + FEW_MISSED)


@compiled
def run_network(
    start: int,
    stop: int,
    leaf_features: Array,
    labels: Array,
    first: Array,
    class_offsets: Array,
    second: Array,
    last: Array,
    outputs: Array,
) -> None:
    inner, outer = np.empty(first.shape[1]), np.empty(second.shape[1])
    for row in range(start, stop):
        for unit in range(len(inner)):
            inner[unit] = class_offsets[at(labels[row]), unit]
        for index in range(len(first)):
            value = leaf_features[row, index]
            for unit in range(len(inner)):
                inner[unit] += value * first[index, unit]
        for unit in range(len(outer)):
            outer[unit] = second[len(inner), unit]
        for index in range(len(inner)):
            value = max(inner[index], 0.0)
            for unit in range(len(outer)):
                outer[unit] += value * second[index, unit]
        output = last[len(outer)]
        for index in range(len(outer)):
            output += max(outer[index], 0.0) * last[index]
        outputs[row] = output


@compiled
def sum_by_class(start: int, stop: int, values: Array, labels: Array, sums: Array) -> None:
    for row in range(len(labels)):
        for column in range(start, stop):
            sums[at(labels[row]), at(column)] += integer(values[row, at(column)] * FIXED_POINT)
