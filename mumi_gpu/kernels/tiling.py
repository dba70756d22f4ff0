"""Cut work into pieces for a card's blocks, so that no block's share grows with a node."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct

WARP = 32
THREADS = 512  # in the largest block
RUN = 4  # the samples that a thread takes at a time; a block's share is a *tile*
# The most tiles in a node that one block takes whole. A sorted column must fit in shared memory.
SORTED_TILES = 4
BINNED_TILES = 16
SWEPT_LEVELS = 8  # of a large subtree, by one block
ANY_DEPTH = np.iinfo(np.int32).max

# The layout of `Block` in block.cuh, in words of 8 bytes.
_FIXED_WORDS = 96 + 32
_SCRATCH_WORDS = 4
_GROUP = 16


def tile_size() -> int:
    return RUN * THREADS


def binned_limit() -> int:
    """Return the most rows that one block counts into histograms, or sweeps the nodes of."""
    return BINNED_TILES * tile_size()


def shared_bytes(block: int, n_classes: int, room: int = 0) -> int:
    """Return the size of a `Block` that has `room` words for a column or for histograms."""
    scratch = _SCRATCH_WORDS * (block + block // _GROUP)
    return 8 * (_FIXED_WORDS + 2 * n_classes + scratch + room)


def most_room(call: GpuCall, n_classes: int) -> int:
    """Return the words of `room` that the largest block may have."""
    on_card = call.gpu.card.attributes["MaxSharedMemoryPerBlockOptin"]
    return int(min(SORTED_TILES * tile_size(), (on_card - shared_bytes(THREADS, n_classes)) // 8))


def launch_blocks(
    call: GpuCall, stage: str | None, n_items: int, block: int, n_classes: int, room: int = 0
) -> None:
    """Launch a kernel whose blocks loop over items, and share memory through a `Block`."""
    n_threads = block * call.count_blocks(n_items, block)
    call.launch(stage, n_threads, block, shared_bytes(block, n_classes, room))


def first_tiles(sizes: HostArray) -> HostArray:
    """Number the tiles of some ranges. Return each range's first, and then the total."""
    return np.append(0, np.cumsum(-(-sizes // tile_size())))


class Rounds(NamedTuple):
    """One launch of `sweep.cuh`. The first has no `tops`, since the kernel knows its own."""

    n_tops: int
    tops: DeviceArray | None
    n_levels: int
    next_tops: DeviceArray | None
    n_next: DeviceArray | None


ROUNDS = Struct(
    "Rounds",
    n_tops="i64",
    tops="const int[]",
    n_levels="int",
    next_tops="int[capacity]",
    n_next="u64[]",
)


def sweep(call: GpuCall, stage: str | None, n_tops: int, largest: int, most_items: int) -> None:
    """Launch a kernel that takes subtrees out, the `largest` of which has so many entries.

    Small subtrees take one launch. Large ones take a launch and a wait for every few levels.
    """
    block = min(THREADS, 8 * WARP)

    def launch(rounds: Rounds) -> None:
        call.set(rounds=rounds)
        call.launch(stage, block * call.count_blocks(rounds.n_tops, block), block, shared_bytes=8)

    if largest <= binned_limit():
        launch(Rounds(n_tops, None, ANY_DEPTH, None, None))
        return
    tops = None
    while n_tops:
        next_tops = call.gpu.xp.empty(min(n_tops << SWEPT_LEVELS, most_items), np.int32)
        n_next = call.gpu.counters(1, np.uint64)
        launch(Rounds(n_tops, tops, SWEPT_LEVELS, next_tops, n_next))
        tops = next_tops
        n_tops = min(int(n_next[0]), len(tops))
