"""Build, read and update the leaf index, which `_data.leaf_index` describes."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import tiling
from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.task import Task
from mumi_gpu.kernels.cpu import leaf_index as cpu
from mumi_gpu.kernels.cpu.leaf_index import Samples
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel
from mumi_gpu.kernels.devices.launching import GpuCall
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.edit import Slots
from mumi_gpu.kernels.walk import Walkable


class Entries(NamedTuple):
    """An entry is a row's number in its low `row_bits`, and its draws less one above them."""

    entries: DeviceArray
    row_bits: int


class Subtrees(NamedTuple):
    """Nodes, with their ranges of entries. All is on the host."""

    slots: HostArray
    depths: HostArray
    starts: HostArray
    stops: HostArray

    def some(self, chosen: HostArray | slice) -> "Subtrees":
        return Subtrees(*(field[chosen] for field in self))


class Ranges(NamedTuple):
    """The entries of some subtrees, laid end to end on the device."""

    starts: DeviceArray  # in the index
    samples: Samples  # the remaining rows; the rest of a range has row 0 and the label -1
    targets: DeviceArray  # the samples', or empty
    kept: DeviceArray  # the entry of each sample
    old: DeviceArray  # all entries as they were, or empty


_INSERTING_BLOCK = 64


def _launch_survey(call: GpuCall) -> None:
    n_trees, n_rows = call.args.draws.shape
    part_size = tiling.tile_size()
    block = tiling.THREADS // 2
    call.set(part_size=part_size)
    call.launch(n_threads=block * n_trees * -(-n_rows // part_size), block=block)


def _launch_sort(call: GpuCall) -> None:
    call.launch("count_entries")
    call.launch("add_left_sizes", len(call.args.cursors))
    call.launch("place_leaves", len(call.args.cursors))
    call.launch()
    if call.args.vacancy_step:
        call.launch("place_vacancies")


def _launch_read(call: GpuCall) -> None:
    call.set(n_padded=call.gpu.counters(len(call.args.starts), np.int32))
    call.launch(n_threads=len(call.args.kept_entries))


SURVEY_DRAWS = Kernel(
    cpu.survey_draws,
    launch=_launch_survey,
    draws="const int[n_trees, n_rows]",
    row_bits="int",
    vacancy_step="i64",
    n_entries="u64[n_trees]",
    most_draws="int[n_trees]",
    part_size="i64",
)
SORT_BY_LEAF = Kernel(
    cpu.sort_by_leaf,
    launch=_launch_sort,
    nodes="const Node[n_slots, _]",
    parents="const int[n_pairs]",
    left_sizes="int[n_pairs]",
    shift="int",
    roots="const int[n_trees]",
    leaves="const int[n_trees, n_rows]",
    draws="const int[n_trees, n_rows]",
    rows="const int[n_rows]",
    offsets="const i64[]",
    entries="u32[]",
    row_bits="int",
    vacancy_step="i64",
    cursors="int[n_slots]",
)
READ_RANGES = Kernel(
    cpu.read_ranges,
    launch=_launch_read,
    entries="const u32[]",
    row_bits="int",
    labels="const int[n_stored]",
    draw_weights="const float[n_stored]",
    regression="bool",
    targets="const double[]",
    starts="const i64[n_ranges]",
    samples=Struct(
        "Samples",
        rows="int[n_samples]",
        labels="int[n_samples]",
        weights="float[n_samples]",
        offsets="const i64[]",
        sizes="int[]",
    ),
    sample_targets="double[]",
    kept_entries="u32[]",
    old_entries="u32[]",
    n_padded="int[]",
)
WRITE_RANGES = Kernel(
    cpu.write_ranges,
    launch=lambda call: call.launch(n_threads=len(call.args.new_entries)),
    entries="u32[]",
    starts="const i64[n_ranges]",
    offsets="const i64[]",
    sizes="const int[n_ranges]",
    new_entries="const u32[]",
    order="const int[]",
)
INSERT_ENTRIES = Kernel(
    cpu.insert_entries,
    launch=lambda call: call.launch(
        n_threads=_INSERTING_BLOCK * len(call.args.roots), block=_INSERTING_BLOCK, shared_bytes=4
    ),
    nodes="const Node[]",
    left_sizes="int[]",
    shift="int",
    roots="const int[n_trees]",
    offsets="const i64[]",
    entries="u32[]",
    row_bits="int",
    X_encoded="const Key[n_rows, n_features]",
    numbers="const int[n_rows]",
    draws="const int[n_trees, n_rows]",
    is_full="int[]",
)


def survey_draws(
    device: Device, draws: DeviceArray, row_bits: int = 0, vacancy_step: int = 0
) -> tuple[HostArray, int]:
    """Return each tree's number of entries on the host, and the most draws of one row.

    With a `vacancy_step`, every so many columns of `draws` (n_trees, n_rows) bring a vacant entry
    to each tree that draws them. With no `row_bits`, a row that is drawn has one entry.
    """
    n_entries = device.counters(len(draws), np.uint64)
    most_draws = device.counters(len(draws), np.int32)
    device.run(
        SURVEY_DRAWS,
        (*draws.shape, 1),
        draws=draws,
        row_bits=row_bits,
        vacancy_step=vacancy_step,
        n_entries=n_entries,
        most_draws=most_draws,
    )
    sizes, most = device.fetch(n_entries, most_draws)
    return sizes.astype(np.int64), int(most.max())


def sort_by_leaf(
    device: Device,
    forest: Slots,
    trees: Walkable,
    leaves: DeviceArray,
    draws: DeviceArray,
    rows: DeviceArray,
    offsets: DeviceArray,
    entries: Entries,
    vacancy_step: int,
) -> None:
    """Fill in some trees' entries, from their `offsets`, and their splits' left sizes.

    `leaves` and `draws` are (n_trees, len(rows)), and `forest` has these trees alone. A leaf's
    vacant entries, which `survey_draws` describes, follow its rows.
    """
    device.run(
        SORT_BY_LEAF,
        (*draws.shape, 10),
        nodes=forest.nodes,
        parents=forest.parents,
        left_sizes=forest.left_sizes,
        shift=trees.shift,
        roots=trees.roots,
        leaves=leaves,
        draws=draws,
        rows=rows,
        offsets=offsets,
        **entries._asdict(),
        vacancy_step=vacancy_step,
        cursors=device.xp.zeros(len(forest.nodes), np.int32),
    )


def read_ranges(
    device: Device,
    entries: Entries,
    labels: DeviceArray,
    draw_weights: DeviceArray,
    task: Task,
    targets: DeviceArray | None,
    starts: DeviceArray,
    offsets: DeviceArray,
    n_entries: int,
    keeps_old: bool,
) -> Ranges:
    """Take ranges of entries, from `starts`, and lay them end to end at `offsets`."""
    xp = device.xp
    samples = Samples(
        rows=xp.empty(n_entries, np.int32),
        labels=xp.empty(n_entries, np.int32),
        weights=xp.empty(n_entries, np.float32),
        offsets=offsets,
        sizes=device.counters(len(starts), np.int32),
    )
    ranges = Ranges(
        starts,
        samples,
        targets=xp.empty(n_entries if task.is_regression else 0),
        kept=xp.empty(n_entries, np.uint32),
        old=xp.empty(n_entries if keeps_old else 0, np.uint32),
    )
    device.run(
        READ_RANGES,
        (len(starts), 1, 4 * n_entries // len(starts)),
        **entries._asdict(),
        labels=labels,
        draw_weights=draw_weights,
        regression=task.is_regression,
        targets=targets if task.is_regression else xp.empty(0),
        starts=starts,
        samples=samples,
        sample_targets=ranges.targets,
        kept_entries=ranges.kept,
        old_entries=ranges.old,
    )
    return ranges


def write_ranges(
    device: Device,
    entries: DeviceArray,
    starts: DeviceArray,
    offsets: DeviceArray,
    sizes: DeviceArray,
    new_entries: DeviceArray,
    order: DeviceArray | None = None,
) -> None:
    """Spread the first `sizes` of each range's `new_entries` evenly over it, among vacant ones.

    They are taken in `order`, if one is given.
    """
    device.run(
        WRITE_RANGES,
        (len(starts), 1, 2 * len(new_entries) // len(starts)),
        entries=entries,
        starts=starts,
        offsets=offsets,
        sizes=sizes,
        new_entries=new_entries,
        order=device.xp.empty(0, np.int32) if order is None else order,
    )


def insert_entries(
    device: Device,
    forest: Slots,
    trees: Walkable,
    offsets: DeviceArray,
    entries: Entries,
    X_encoded: DeviceArray,
    numbers: DeviceArray,
    draws: DeviceArray,
) -> bool:
    """Put rows into their leaves' ranges, by moving the entries up to the nearest vacant one.

    `draws` is (n_trees, n_rows). Returns whether every tree had room.
    """
    is_full = device.counters(1, np.int32)
    device.run(
        INSERT_ENTRIES,
        (*draws.shape, 1000),
        nodes=forest.nodes,
        left_sizes=forest.left_sizes,
        shift=trees.shift,
        roots=trees.roots,
        offsets=offsets,
        **entries._asdict(),
        X_encoded=X_encoded,
        numbers=numbers,
        draws=draws,
        is_full=is_full,
    )
    return not is_full[0]
