"""`nodes.next_slot` for `LANES` walks at once.

Each step moves `slots` in place from `walk` on, and returns a bit for each walk that moved. `rows`
has, for each walk, where its row begins in `cells`.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from mumi_gpu.kernels.core.jit import intrinsic
from mumi_gpu.kernels.core.keys import MISSING
from mumi_gpu.kernels.core.numba_internals import data_of
from mumi_gpu.kernels.cpu.tuned import lanes
from mumi_gpu.kernels.cpu.tuned.lanes import INDICES, LANES, load_vector, shuffle, store_vector
from mumi_gpu.kernels.cpu.tuned.vectors import spread


class _Nodes:
    """Emits code for the nodes of `LANES` walks, given all their first words and then all links."""

    def __init__(self, builder: Any, shift: Any, words: Any) -> None:
        self.builder, self.words, self.word = builder, words, words.type.element
        self.first, self.link = (shuffle(builder, words, range(k, k + LANES)) for k in (0, LANES))
        self.shift = spread(builder, builder.trunc(shift, self.word), LANES)
        self.flag = builder.shl(self._all(1), builder.sub(self.shift, self._all(1)))

    @classmethod
    def at(cls, builder: Any, shift: Any, words: Any, slots: Any) -> "_Nodes":
        order = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
        return cls(
            builder, shift, shuffle(builder, lanes.gather(builder, words, slots, LANES, 2), order)
        )

    def _all(self, value: int) -> Any:
        return self.link.type([value] * LANES)

    def features(self) -> Any:
        mask = self.builder.sub(self.flag, self._all(1))
        return self.builder.trunc(self.builder.and_(self.link, mask), INDICES)

    def move(self, slots: Any, keys: Any) -> Any:
        builder, keys = self.builder, self.builder.zext(keys, self.link.type)
        missing_right = builder.and_(
            builder.icmp_unsigned("==", keys, self._all(MISSING)),
            builder.icmp_unsigned("!=", builder.and_(self.link, self.flag), self._all(0)),
        )
        right = builder.or_(builder.icmp_unsigned(">", keys, self.first), missing_right)
        to_left = builder.trunc(builder.ashr(self.link, self.shift), INDICES)
        left = builder.add(load_vector(builder, slots), to_left)
        store_vector(builder, builder.add(left, builder.zext(right, INDICES)), slots)
        is_split = builder.icmp_unsigned("!=", self.link, self._all(0))
        return builder.zext(builder.bitcast(is_split, ir.IntType(LANES)), cgutils.intp_t)


def _pointers(context: Any, builder: Any, signature: Any, args: Any, *widths: int) -> list[Any]:
    """Point into the arrays after `walk` and `shift`, which have so many items for each walk."""
    return [
        builder.gep(data_of(context, builder, kind, array), [builder.mul(args[0], args[0].type(n))])
        for kind, array, n in zip(signature.args[2:], args[2:], widths, strict=False)
    ]


@intrinsic
def step_one_row(
    _: Any, walk: Any, shift: Any, words: Any, slots: Any, rows: Any, cells: Any, length: Any
) -> Any:
    """Step for walks of one row, which is padded to `length`. It needs `lanes.fits_registers`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not lanes.can_permute(context, cells):
            return cgutils.intp_t(0)
        tree, places, starts, keys = _pointers(context, builder, signature, args, 0, 1, 1, 0)
        nodes = _Nodes.at(builder, args[1], tree, places)
        row = builder.gep(keys, [builder.zext(builder.load(starts), cgutils.intp_t)])
        return nodes.move(places, lanes.pick(builder, row, args[-1], nodes.features()))

    return types.intp(types.intp, types.intp, words, slots, rows, cells, types.intp), generate


@intrinsic
def read_nodes(
    _: Any, walk: Any, shift: Any, words: Any, slots: Any, rows: Any, tested: Any, read: Any
) -> Any:
    """Copy the walks' nodes to `read`, and list the cells that they test."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _pointers(context, builder, signature, args, 0, 1, 1, 1, 2)
        tree, places, starts, indices, copies = pointers
        nodes = _Nodes.at(builder, args[1], tree, places)
        store_vector(builder, nodes.words, copies)
        store_vector(builder, builder.add(load_vector(builder, starts), nodes.features()), indices)

    return types.void(types.intp, types.intp, words, slots, rows, tested, read), generate


@intrinsic
def step_any_rows(
    _: Any, walk: Any, shift: Any, read: Any, slots: Any, tested: Any, cells: Any
) -> Any:
    """Step after `read_nodes`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        copies, places, indices, keys = _pointers(context, builder, signature, args, 2, 1, 1, 0)
        nodes = _Nodes(builder, args[1], load_vector(builder, copies, 2 * LANES))
        return nodes.move(places, lanes.gather(builder, keys, indices))

    return types.intp(types.intp, types.intp, read, slots, tested, cells), generate
