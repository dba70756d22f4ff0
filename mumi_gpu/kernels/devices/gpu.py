"""Compile and launch the CUDA kernels through CuPy."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device, Work
from mumi_gpu.kernels.devices.threads import Item, run_each

# Fused multiply-adds round differently from the twins, which could change a choice of split.
OPTIONS = ("--std=c++17", "--fmad=false")
DEFAULT_VARIANT = {"WORD": "u32", "KEY": "u32", "VALUE_BYTES": 4, "TILED": 0, "REGISTER_CLASSES": 0}
BLOCK = 256
_DEFAULT_SHARED_BYTES = 48 << 10
_TILE_BYTES = 40 << 10
# Threads in a block, and samples that it holds in shared memory, for small and for large nodes.
GROW_BLOCKS = ((32, 128), (512, 1024))


def kernel_source(file: str, **variant: object) -> str:
    """Return all the text to compile. CuPy's disk cache would not notice a change in an include."""
    defines = "".join(
        f"#define {name} {value}\n" for name, value in (DEFAULT_VARIANT | variant).items()
    )
    folder = resources.files("mumi_gpu.kernels") / "cuda"
    return defines + "".join(
        folder.joinpath(name).read_text() for name in ("common.cuh", f"{file}.cu")
    )


@functools.cache
def _kernel(cupy: Any, device_id: int, twin: Any, **variant: object) -> Any:
    source = kernel_source(twin.__module__.rpartition(".")[2], **variant)
    return cupy.RawKernel(source, twin.__name__, options=OPTIONS)


def _unsigned(array: Array) -> str:
    return f"u{8 * array.itemsize}"


class Gpu(Device):
    """The CUDA device that is current when this object is made."""

    name = "gpu"

    def __init__(self) -> None:
        self.xp = importlib.import_module("cupy")
        self._card = self.xp.cuda.Device()
        self.cache_bytes = self._card.attributes["L2CacheSize"]

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.xp.cuda.Device(self._card.id):
            try:
                yield
            finally:
                # A caller's lock must outlast its kernels.
                self.xp.cuda.get_current_stream().synchronize()

    def spare_bytes(self) -> float:
        return self.xp.cuda.runtime.memGetInfo()[0] / 4

    def batches(self, n_rows: int, row_bytes: int) -> list[slice]:
        budget = 1 << 20
        if n_rows * row_bytes > budget:
            budget = max(budget, min(256 << 20, int(self.spare_bytes()) // 4))
        size = max(1, budget // row_bytes)
        return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]

    def run_each(self, task: Callable[[Item], object], items: Sequence[Item]) -> None:
        def on_own_stream(item: Item) -> None:
            with self.xp.cuda.Device(self._card.id), self.xp.cuda.Stream.ptds, self.active():
                task(item)

        if len(items) == 1:
            task(items[0])
        else:
            # With two streams, one batch is copied while the other is computed.
            self.xp.cuda.get_current_stream().synchronize()
            run_each(on_own_stream, items, 2)

    def _launch(
        self,
        twin: Any,
        n_threads: int,
        args: tuple[Any, ...],
        block: int = BLOCK,
        shared_bytes: int = 0,
        **variant: object,
    ) -> None:
        if n_threads == 0:  # CuPy would run one block
            return
        kernel = _kernel(self.xp, self._card.id, twin, **variant)
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            kernel.max_dynamic_shared_size_bytes = max(
                shared_bytes, kernel.max_dynamic_shared_size_bytes
            )
        arguments = tuple(map(_typed, (n_threads, *args)))
        kernel((-(-n_threads // block),), (block,), arguments, shared_mem=shared_bytes)

    def _run(self, twin: Any, work: Work, args: tuple[Any, ...], sizes: tuple[int, ...]) -> None:
        n_threads, everything = work[0] * work[1], args + sizes
        match twin.__name__:
            case "encode_rows":
                values, _, keys, _ = args
                self._launch(
                    twin, n_threads, everything, KEY=_unsigned(keys), VALUE_BYTES=values.itemsize
                )
            case "store_leaves":
                self._launch(twin, n_threads, everything, WORD=_unsigned(args[0]))
            case "find_leaves":
                self._launch(
                    twin, n_threads, everything, WORD=_unsigned(args[0]), KEY=_unsigned(args[3])
                )
            case "collect_rows":
                self._launch_tiled(twin, everything)
            case "tally_votes":
                self._tally_votes(twin, everything, n_trees=sizes[0], n_classes=sizes[2])
            case "propose_relabels":
                ranks = self.xp.empty(args[2].shape, np.int64)
                self._launch(twin, n_threads, (*everything, ranks))
            case "grow_trees":
                self._grow_trees(twin, args, sizes)
            case _:
                self._launch(twin, n_threads, everything)

    def _launch_tiled(self, twin: Any, args: tuple[Any, ...], **variant: object) -> None:
        nodes, _, _, keys, *_ = args
        row_bytes = keys.shape[1] * keys.itemsize
        block = next((size for size in (BLOCK, 128, 64) if size * row_bytes <= _TILE_BYTES), 0)
        variant |= {"WORD": _unsigned(nodes), "KEY": _unsigned(keys), "TILED": int(block > 0)}
        self._launch(twin, len(keys), args, block or BLOCK, block * row_bytes, **variant)

    def _tally_votes(self, twin: Any, args: tuple[Any, ...], n_trees: int, n_classes: int) -> None:
        nodes, _, _, keys, _, _, _, early_exit, *_ = args
        # Half of L2 is left to the rows. A small batch touches too few nodes to gain from several
        # launches. Trees go in fours, as a thread walks them.
        per_launch = (
            n_trees * self.cache_bytes // (2 * nodes.nbytes) if len(keys) > BLOCK else n_trees
        )
        per_launch = max(4, -(-per_launch // 4) * 4)
        firsts = range(0, n_trees, per_launch)
        compacting = early_exit and len(firsts) > 1
        lists = self.xp.empty((2, len(keys) if compacting else 0), np.int32)
        n_open = self.xp.zeros(len(firsts) + 1, np.int32)
        registers = next((size for size in (2, 8) if n_classes <= size), 0)
        for turn, first in enumerate(firsts):
            open_rows = lists[turn % 2] if turn else None
            extra = (
                first,
                min(first + per_launch, n_trees),
                open_rows,
                lists[1 - turn % 2],
                n_open[turn:],
            )
            self._launch_tiled(twin, args + extra, REGISTER_CLASSES=registers)

    def _grow_trees(self, twin: Any, args: tuple[Any, ...], sizes: tuple[int, ...]) -> None:
        xp, small_size = self.xp, GROW_BLOCKS[0][1]
        keys, labels, rows, weights, bounds, seeds, max_depths, rule, *outputs = args
        args = (keys, labels, rows.copy(), weights.copy(), bounds, seeds, max_depths)
        args += (*rule, *outputs, *sizes)
        roots = xp.zeros((len(bounds) - 1, 4), np.int32)
        roots[:, 0], roots[:, 3] = xp.arange(len(roots)), bounds[1:] - bounds[:-1]
        queues = [roots[roots[:, 3] <= small_size], roots[roots[:, 3] > small_size]]
        overflow, depth = xp.empty(4 * len(rows), np.uint64), 0
        while n_tasks := sum(map(len, queues)):
            children = [xp.empty((2 * n, 4), np.int32) for n in (n_tasks, len(queues[1]))]
            n_children = xp.zeros(2, np.int32)
            for tasks, (block, capacity) in zip(queues, GROW_BLOCKS, strict=True):
                extra = (depth, capacity, small_size, tasks, overflow, *children, n_children)
                shared_bytes = 8 * (sizes[1] + 2 * block + 4 + 4 * capacity)
                self._launch(twin, len(tasks) * block, args + extra, block, shared_bytes)
            queues = [tasks[:n] for tasks, n in zip(children, n_children.tolist(), strict=True)]
            depth += 1


def _typed(argument: Any) -> Any:
    """CuPy does not check arguments against the kernel, so every scalar gets one of two types."""
    if isinstance(argument, int | np.integer | np.bool_):
        return np.int64(argument)
    if isinstance(argument, float):
        return np.float64(argument)
    return argument if argument is not None and argument.size else None
