"""Emit LLVM code that works on vectors."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils


def spread(builder: Any, value: Any, n_lanes: int) -> Any:
    """Emit a vector with this value in every lane."""
    empty, lanes = ir.VectorType(value.type, n_lanes)(None), ir.VectorType(cgutils.int32_t, n_lanes)
    return builder.shuffle_vector(
        builder.insert_element(empty, value, lanes.element(0)), empty, lanes(None)
    )


def add_where(builder: Any, mask: Any, total: Any, values: Any, index: Any) -> None:
    """Emit the addition of ``values[index]`` to the lanes in `mask` of the vector at `total`."""
    old, value = builder.load(total), builder.load(builder.gep(values, [index]))
    add = builder.fadd if value.type == ir.DoubleType() else builder.add
    builder.store(
        builder.select(mask, add(old, spread(builder, value, old.type.count)), old), total
    )
