"""Put newly grown subtrees in the place of old ones."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.core.nodes import FREE
from mumi_gpu.kernels.cpu import edit as cpu
from mumi_gpu.kernels.cpu.edit import Claims, NewTrees, Places, SlotLog
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import BLOCK, GpuCall
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.edit import NEW_TREES, SLOTS, Slots

__all__ = ["NewSubtrees", "NewTrees", "Places", "Replacement"]


class NewSubtrees(NamedTuple):
    """Subtrees from the grower, with where they go. The arrays are on the device."""

    places: Places
    trees: NewTrees  # a subtree may leave some of its range unused
    thresholds: DeviceArray  # float32 values, or with a `grid` numbers of its edges
    left_sizes: DeviceArray
    grid: DeviceArray | None
    largest: int  # the most entries of the leaf index that one has


def _launch(call: GpuCall) -> None:
    args = call.args
    n_subtrees = len(args.subtrees.tops)
    part_size = tiling.tile_size()
    n_parts = -(-args.most_pairs // part_size)
    first_pairs = call.gpu.xp.empty(n_subtrees, np.int32)
    call.set(first_pairs=first_pairs, n_parts=n_parts, part_size=part_size)
    tiling.sweep(call, "take_out_subtrees", n_subtrees, args.largest, len(args.log.slots))
    block = min(BLOCK, tiling.THREADS)
    call.launch("claim_pairs", block * n_parts * len(args.cursors), block)
    call.launch(n_threads=len(args.trees.left))


REPLACE_SUBTREES = Kernel(
    cpu.replace_subtrees,
    launch=_launch,
    forest=SLOTS,
    shift="int",
    is_double="bool",
    tree_offsets="const i64[]",
    most_pairs="i64",
    cursors="i64[]",
    subtrees=Struct(
        "Places", tops="const int[n_subtrees]", sizes="const int[n_subtrees]", firsts="const i64[]"
    ),
    largest="i64",
    trees=NEW_TREES,
    thresholds="const float[n_nodes]",
    left_sizes="const int[n_nodes]",
    grid="const Key[_, n_edges]",
    log=Struct(
        "SlotLog",
        slots="int[capacity]",
        nodes="Node[capacity, _]",
        counts="Count[capacity, _]",
        parents="int[capacity]",
        left_sizes="int[capacity]",
        n_slots="u64[]",
    ),
    claims=Struct("Claims", pairs="int[]", n_wanted="int[n_trees]", n_found="int[n_trees]"),
    leaves="int[]",
    first_pairs="int[]",
    n_parts="i64",
    part_size="i64",
    rounds=tiling.ROUNDS,
)


class Replacement:
    """One attempt to replace subtrees, which does not wait for the device and can be undone.

    It fails if the old subtrees have more than `capacity` slots, or if a tree lacks free pairs for
    its new ones. The caller learns that from `counters`, and must then undo it.
    """

    def __init__(
        self, device: Device, forest: Slots, n_trees: int, new: NewSubtrees, capacity: int
    ) -> None:
        self._device = device
        self._forest = forest
        self._new = new
        xp = device.xp
        of_pairs = xp.empty(2 * capacity, np.int32)  # two arrays share one allocation
        self._log = SlotLog(
            slots=xp.empty(capacity, np.int32),
            nodes=xp.empty((capacity, 2), forest.nodes.dtype),
            counts=xp.empty((capacity, forest.counts.shape[1]), forest.counts.dtype),
            parents=of_pairs[:capacity],
            left_sizes=of_pairs[capacity:],
            n_slots=device.counters(1, np.uint64),
        )
        self._claims = Claims(
            pairs=xp.empty(len(new.trees.left) // 2 + 1, np.int32),
            n_wanted=device.counters(n_trees, np.int32),
            n_found=device.counters(n_trees, np.int32),
        )

    @property
    def counters(self) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """The old slots that it met, and the pairs that each tree wanted and found."""
        return self._log.n_slots, self._claims.n_wanted, self._claims.n_found

    def run(
        self,
        shift: int,
        is_double: bool,
        tree_offsets: DeviceArray,
        most_pairs: int,
        cursors: DeviceArray,
    ) -> DeviceArray:
        """Return the top of each new subtree that is one leaf, and -1 for the others.

        No tree has more than `most_pairs`. The CPU's search for free ones goes on from each tree's
        cursor, so that it does not pass over the whole tree; a GPU looks at them all at once.
        """
        new = self._new
        xp = self._device.xp
        leaves = xp.empty(len(new.places.tops), np.int32)
        no_grid = xp.empty((0, 0), np.uint64 if is_double else np.uint32)
        self._device.run(
            REPLACE_SUBTREES,
            (len(cursors), 1, 5 * len(new.trees.left) // len(cursors)),
            forest=self._forest,
            shift=shift,
            is_double=is_double,
            tree_offsets=tree_offsets,
            most_pairs=most_pairs,
            cursors=cursors,
            subtrees=new.places,
            largest=new.largest,
            trees=new.trees,
            thresholds=new.thresholds,
            left_sizes=new.left_sizes,
            grid=no_grid if new.grid is None else new.grid,
            log=self._log,
            claims=self._claims,
            leaves=leaves,
        )
        return leaves

    def undo(self) -> None:
        """Blank the pairs that were claimed, and put back the slots that were taken out."""
        device = self._device
        forest = self._forest
        log = self._log
        starts = self._new.trees.offsets.take(self._new.places.firsts[:-1]) // 2
        n_slots, n_wanted, n_found, first_pairs = device.fetch(*self.counters, starts)
        n_claimed = np.minimum(n_wanted, n_found)
        within = np.arange(n_claimed.sum()) - (n_claimed.cumsum() - n_claimed).repeat(n_claimed)
        claimed = self._claims.pairs.take(device.to_device(first_pairs.repeat(n_claimed) + within))
        for array in forest:
            array.reshape(len(forest.parents), -1)[claimed] = 0
        logged = device.xp.flatnonzero(log.slots[: int(n_slots[0])] >= 0)
        forest.nodes[log.slots[logged]] = log.nodes[logged]
        forest.counts[log.slots[logged]] = log.counts[logged]
        freed = logged[log.parents[logged] != FREE]
        pairs = log.slots[freed] >> 1
        forest.parents[pairs] = log.parents[freed]
        forest.left_sizes[pairs] = log.left_sizes[freed]
