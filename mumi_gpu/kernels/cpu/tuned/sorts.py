"""Sort one node's keys on the CPU, which is most of the cost of growing a tree."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.core.arrays import Array
from mumi_gpu.kernels.core.jit import helper, inlined, intrinsic, unsigned
from mumi_gpu.kernels.cpu.tuned.vectors import spread

LANES = 16
HISTOGRAMS = (2, 1 << 11)
_FEW = 192


@intrinsic
def _count_below(_: Any, keys: Any, n: Any, first: Any, ranks: Any) -> Any:
    """For `LANES` keys from `first`, count the smaller ones among the first `n`, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), LANES)
        source, target = (context.make_array(keys)(context, builder, args[i]).data for i in (0, 3))

        def lanes_of(data: Any) -> Any:
            return builder.bitcast(builder.gep(data, [args[2]]), vector.as_pointer())

        own, zeros = builder.load(lanes_of(source), align=4), vector([0] * LANES)
        counts = cgutils.alloca_once_value(builder, zeros)
        with cgutils.for_range(builder, args[1]) as loop:
            key = builder.load(builder.gep(source, [loop.index]))
            other = spread(builder, key, LANES)
            below = builder.zext(builder.icmp_unsigned("<", other, own), vector)
            builder.store(builder.add(builder.load(counts), below), counts)
        builder.store(builder.load(counts), lanes_of(target), align=4)

    return types.void(keys, types.intp, types.intp, ranks), generate


@inlined
def _radix_sort(
    entries: Array, n: int, least: int, low_bit: int, bits: int, spare: Array, histograms: Array
) -> None:
    """Sort stably by two digits of ``key - least``, of `bits` each from `low_bit`."""
    base, mask = unsigned(least) << unsigned(32), unsigned((1 << bits) - 1)
    low, high = unsigned(32 + low_bit), unsigned(32 + low_bit + bits)
    for digit in range(1 << bits):
        histograms[0, digit] = histograms[1, digit] = 0
    for index in range(n):
        histograms[0, ((entries[index] - base) >> low) & mask] += 1
        histograms[1, ((entries[index] - base) >> high) & mask] += 1
    n_low = n_high = 0
    for digit in range(1 << bits):
        histograms[0, digit], n_low = n_low, n_low + histograms[0, digit]
        histograms[1, digit], n_high = n_high, n_high + histograms[1, digit]
    for index in range(n):
        digit = ((entries[index] - base) >> low) & mask
        spare[histograms[0, digit]] = entries[index]
        histograms[0, digit] += 1
    for index in range(n):
        digit = ((spare[index] - base) >> high) & mask
        entries[histograms[1, digit]] = spare[index]
        histograms[1, digit] += 1


@inlined
def count_least(keys: Array, n: int, least: int, most: int) -> int:
    """Return how many keys are `least` if all the others are `most`, and otherwise 0."""
    if (keys[0] != least) & (keys[0] != most):
        return 0
    low, high, n_least, n_most = np.uint32(least), np.uint32(most), 0, 0
    for index in range(n):
        n_least += keys[index] == low
        n_most += keys[index] == high
    return n_least if n_least + n_most == n else 0


@inlined
def sort_keys(
    keys: Array,
    n: int,
    least: int,
    most: int,
    two_values: bool,
    entries: Array,
    spare: Array,
    histograms: Array,
) -> None:
    """Fill `entries` with ``key << 32 | position``, in order. `keys` has `LANES` spare places."""
    if two_values:
        low, high = 0, n - 1
        for index in range(n):
            entries[unsigned(low)] = entries[unsigned(high)] = unsigned(keys[index]) << unsigned(
                32
            ) | unsigned(index)
            low, high = low + (keys[index] == least), high - (keys[index] == most)
    elif n <= _FEW:
        ranks = histograms[0]
        for first in range(0, n, LANES):
            _count_below(keys, n, first, ranks)
        for index in range(n):
            histograms[1, index] = index
        for index in range(n):
            rank = histograms[0, index]
            entries[histograms[1, rank]] = unsigned(keys[index]) << unsigned(32) | unsigned(index)
            histograms[1, rank] += 1
    else:
        _sort_many(keys, n, least, most, entries, spare, histograms)


@helper
def _sort_many(
    keys: Array, n: int, least: int, most: int, entries: Array, spare: Array, histograms: Array
) -> None:
    """Sort by the leading bits, which leaves few keys out of place, and move those one by one."""
    for index in range(n):
        entries[index] = unsigned(keys[index]) << unsigned(32) | unsigned(index)
    bits, span_bits = 8 if n < 512 else 9 if n < 1024 else 10 if n < 4096 else 11, 1
    while (most - least) >> span_bits:
        span_bits += 1
    _radix_sort(entries, n, least, max(span_bits - 2 * bits, 0), bits, spare, histograms)
    budget = 2 * n
    for index in range(1, n):
        entry, place = entries[unsigned(index)], index
        if entries[unsigned(index - 1)] > entry:
            while place and entries[unsigned(place - 1)] > entry:
                entries[unsigned(place)] = entries[unsigned(place - 1)]
                place -= 1
            entries[unsigned(place)], budget = entry, budget - (index - place)
            if budget < 0:  # the keys are clustered, so every bit counts
                for low_bit in (0, 16):
                    _radix_sort(entries, n, least, low_bit, 8, spare, histograms)
                return
