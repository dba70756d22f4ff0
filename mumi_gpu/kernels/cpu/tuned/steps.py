"""`nodes.next_slot` for `LANES` walks at once.

Each step moves `slots` in place from `walk` on, and returns a bit for each walk that moved. `rows`
has, for each walk, where its row begins in `cells`.
"""

from typing import Any

from numba import types

from mumi_gpu.kernels.core.intrinsics import INT64
from mumi_gpu.kernels.core.jit import intrinsic
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.cpu.tuned import register_rows
from mumi_gpu.kernels.cpu.tuned.vectors import (
    INDICES,
    LANES,
    arguments,
    gather,
    load_vector,
    mask_bits,
    shuffle,
    spread,
    store_vector,
)


class _Nodes:
    """Emits code for the nodes of `LANES` walks, given all their first words and then all links."""

    def __init__(self, builder: Any, shift: Any, words: Any) -> None:
        self.builder = builder
        self.words = words
        self.first = shuffle(builder, words, range(LANES))
        self.link = shuffle(builder, words, range(LANES, 2 * LANES))
        self.shift = spread(builder, builder.trunc(shift, words.type.element))
        self.flag = builder.shl(self._all(1), builder.sub(self.shift, self._all(1)))

    @classmethod
    def read(cls, builder: Any, shift: Any, words: Any, slots: Any) -> "_Nodes":
        order = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
        return cls(builder, shift, shuffle(builder, gather(builder, words, slots, LANES, 2), order))

    def _all(self, value: int) -> Any:
        return self.link.type([value] * LANES)

    def features(self) -> Any:
        mask = self.builder.sub(self.flag, self._all(1))
        return self.builder.trunc(self.builder.and_(self.link, mask), INDICES)

    def move(self, slots: Any, keys: Any) -> Any:
        """Step the `slots` by the walks' keys, and return a bit for each walk that moved."""
        builder = self.builder
        keys = builder.zext(keys, self.link.type)
        missing_right = builder.and_(
            builder.icmp_unsigned("==", keys, self._all(MISSING)),
            builder.icmp_unsigned("!=", builder.and_(self.link, self.flag), self._all(0)),
        )
        right = builder.or_(builder.icmp_unsigned(">", keys, self.first), missing_right)
        to_left = builder.trunc(builder.ashr(self.link, self.shift), INDICES)
        left = builder.add(load_vector(builder, slots), to_left)
        store_vector(builder, builder.add(left, builder.zext(right, INDICES)), slots)
        is_split = builder.icmp_unsigned("!=", self.link, self._all(0))
        return mask_bits(builder, is_split)


@intrinsic
def step_one_row(
    _: Any, walk: Any, shift: Any, words: Any, slots: Any, rows: Any, cells: Any, length: Any
) -> Any:
    """Step for walks of one row, which is padded to `length`. It needs `fits_registers`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not register_rows.can_pick(context, cells):
            return INT64(0)
        walk, shift, words, slots, rows, keys, length = arguments(context, builder, signature, args)
        own_slots = builder.gep(slots, [walk])
        nodes = _Nodes.read(builder, shift, words, own_slots)
        row = builder.gep(keys, [builder.zext(builder.load(builder.gep(rows, [walk])), INT64)])
        return nodes.move(own_slots, register_rows.pick(builder, row, length, nodes.features()))

    return types.intp(types.intp, types.intp, words, slots, rows, cells, types.intp), generate


@intrinsic
def read_nodes(
    _: Any, walk: Any, shift: Any, words: Any, slots: Any, rows: Any, tested: Any, read: Any
) -> Any:
    """Copy the walks' nodes to `read`, and list the cells that they test."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        walk, shift, words, slots, rows, tested, read = arguments(context, builder, signature, args)
        nodes = _Nodes.read(builder, shift, words, builder.gep(slots, [walk]))
        store_vector(builder, nodes.words, builder.gep(read, [builder.add(walk, walk)]))
        starts = load_vector(builder, builder.gep(rows, [walk]))
        store_vector(builder, builder.add(starts, nodes.features()), builder.gep(tested, [walk]))

    return types.void(types.intp, types.intp, words, slots, rows, tested, read), generate


@intrinsic
def step_any_rows(
    _: Any, walk: Any, shift: Any, read: Any, slots: Any, tested: Any, cells: Any
) -> Any:
    """Step after `read_nodes`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        walk, shift, read, slots, tested, cells = arguments(context, builder, signature, args)
        words = load_vector(builder, builder.gep(read, [builder.add(walk, walk)]), 2 * LANES)
        nodes = _Nodes(builder, shift, words)
        keys = gather(builder, cells, builder.gep(tested, [walk]))
        return nodes.move(builder.gep(slots, [walk]), keys)

    return types.intp(types.intp, types.intp, read, slots, tested, cells), generate
