"""Sort many keys by their leading bits, and then move the few that are still out of place."""

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import helper, inlined, unsigned
from mumi_gpu.kernels.cpu.samples import (
    pack_ranked,
)

LEAST_KEYS = 193
SCRATCH_SHAPE = (2, 1 << 11)


@inlined
def _sort_by_two_digits(
    ranked: HostArray,
    n: int,
    least: int,
    low_bit: int,
    bits: int,
    spare: HostArray,
    digit_counts: HostArray,
) -> None:
    """Sort stably by two digits of ``key - least``, of `bits` each from `low_bit`."""
    base = pack_ranked(least, 0)
    mask = unsigned((1 << bits) - 1)
    low_shift = unsigned(32 + low_bit)
    high_shift = unsigned(32 + low_bit + bits)
    lows = digit_counts[0]
    highs = digit_counts[1]
    for digit in range(1 << bits):
        lows[digit] = highs[digit] = 0
    for place in range(n):
        lows[((ranked[place] - base) >> low_shift) & mask] += 1
        highs[((ranked[place] - base) >> high_shift) & mask] += 1
    # Each digit's count becomes the place of its next key.
    n_low = n_high = 0
    for digit in range(1 << bits):
        lows[digit], n_low = n_low, n_low + lows[digit]
        highs[digit], n_high = n_high, n_high + highs[digit]
    for place in range(n):
        digit = ((ranked[place] - base) >> low_shift) & mask
        spare[lows[digit]] = ranked[place]
        lows[digit] += 1
    for place in range(n):
        digit = ((spare[place] - base) >> high_shift) & mask
        ranked[highs[digit]] = spare[place]
        highs[digit] += 1


@helper
def sort_column(
    column: HostArray,
    n: int,
    least: int,
    most: int,
    ranked: HostArray,
    spare: HostArray,
    digit_counts: HostArray,
) -> None:
    """Do what `sorted_scan.sort_column` does, for keys from `least` to `most`."""
    for sample in range(n):
        ranked[sample] = pack_ranked(column[sample], sample)
    bits = 8 if n < 512 else 9 if n < 1024 else 10 if n < 4096 else 11
    span_bits = 1
    while (most - least) >> span_bits:
        span_bits += 1
    _sort_by_two_digits(ranked, n, least, max(span_bits - 2 * bits, 0), bits, spare, digit_counts)
    moves_left = 2 * n
    for first_place in range(1, n):
        own = ranked[unsigned(first_place)]
        if ranked[unsigned(first_place - 1)] > own:
            place = first_place
            while place and ranked[unsigned(place - 1)] > own:
                ranked[unsigned(place)] = ranked[unsigned(place - 1)]
                place -= 1
            ranked[unsigned(place)] = own
            moves_left -= first_place - place
            if moves_left < 0:  # the keys are clustered, so every bit counts
                for low_bit in (0, 16):
                    _sort_by_two_digits(ranked, n, least, low_bit, 8, spare, digit_counts)
                return
