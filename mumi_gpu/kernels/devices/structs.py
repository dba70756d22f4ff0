"""Describe a C struct in Python, and get from that both its declaration and its bytes.

A field is declared by another `Struct`, or by text::

    "i64"                               a number: i64, int, double or bool
    "float[]"                           a pointer to a contiguous array of any shape
    "const Key[n_rows, n_features]"     likewise, and the struct also gets these two sizes
    "int[_, n_rows]"                    an underscore is a size that the kernel does not need

CuPy checks no argument, so filling a struct checks each array's type and layout, and that arrays
agree on the sizes that they share. An empty array or None becomes a null pointer.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_NUMBERS = {"i64": np.int64, "int": np.int32, "double": np.float64, "bool": np.bool_}
_ITEMS: dict[str, tuple[type, ...]] = {name: (dtype,) for name, dtype in _NUMBERS.items()} | {
    "float": (np.float32,),
    "u32": (np.uint32,),
    "u64": (np.uint64,),
    # `common.cuh` picks these four by the macros in `WIDTHS`.
    "Key": (np.uint32, np.uint64),
    "Node": (np.uint32, np.uint64),
    "Count": (np.float32, np.float64),
    "Value": (np.float32, np.float64),
    # An array of one of these C structs has a row of words for each.
    "Choice": (np.int64,),
    "CloseSplit": (np.int64,),
    "Extent": (np.uint64,),
    "Finding": (np.int64,),
    "Split": (np.uint64,),
    "PendingNode": (np.uint64,),
}
WIDTHS = {"Key": "KEY_BYTES", "Node": "WORD_BYTES", "Count": "COUNT_BYTES", "Value": "VALUE_BYTES"}


class _Pointer(NamedTuple):
    qualifier: str
    item: str
    sizes: list[str]


def _parse(declared: "str | Struct") -> "str | _Pointer | Struct":
    if isinstance(declared, Struct) or declared in _NUMBERS:
        return declared
    found = re.fullmatch(r"(const )?(\w+)\[(.*)\]", declared)
    if found is None or found[2] not in _ITEMS:
        raise ValueError(f"{declared!r} does not declare a number or an array.")
    return _Pointer(found[1] or "", found[2], re.findall(r"\w+", found[3]))


class Struct:
    def __init__(self, name: str, /, **fields: "str | Struct") -> None:
        self.name = name
        self.fields = {field: _parse(declared) for field, declared in fields.items()}
        for pointer in list(self._pointers()):
            self.fields |= {size: "i64" for size in pointer.sizes if size != "_"}
        members = [(field, _dtype_of(kind)) for field, kind in self.fields.items()]
        self.dtype = np.dtype(members, align=True)

    def _pointers(self) -> Iterator[_Pointer]:
        return (kind for kind in self.fields.values() if isinstance(kind, _Pointer))

    def with_nested(self) -> Iterator["Struct"]:
        """Yield the structs within this one and then itself, the order in which C needs them."""
        for kind in self.fields.values():
            if isinstance(kind, Struct):
                yield from kind.with_nested()
        yield self

    def width_macros(self) -> set[str]:
        items = {pointer.item for part in self.with_nested() for pointer in part._pointers()}
        return {macro for item, macro in WIDTHS.items() if item in items}

    def declaration(self) -> str:
        members = "".join(f"    {_c_type(kind)} {field};\n" for field, kind in self.fields.items())
        check = f"static_assert(sizeof({self.name}) == {self.dtype.itemsize});"
        return f"struct {self.name} {{\n{members}}};\n{check}\n"

    def fill(self, packed: np.void, values: Mapping[str, Any], widths: dict[str, int]) -> None:
        """Write `values` into `packed`, an item of this `dtype`, and their macros into `widths`."""
        sizes: dict[str, int] = {}
        for field, value in values.items():
            kind = self.fields[field]
            if isinstance(kind, str):
                packed[field] = value
            elif isinstance(kind, Struct):
                parts = kind._blank() if value is None else value._asdict()
                kind.fill(packed[field], parts, widths)
            elif value is None:
                packed[field] = 0
            else:
                self._check_array(field, kind, value, sizes, widths)
                packed[field] = value.data.ptr if value.size else 0
        for name, size in sizes.items():
            packed[name] = size

    def _blank(self) -> dict[str, Any]:
        return {field: 0 if isinstance(kind, str) else None for field, kind in self.fields.items()}

    def _check_array(
        self, field: str, kind: _Pointer, array: Any, sizes: dict[str, int], widths: dict[str, int]
    ) -> None:
        name = f"{self.name}.{field}"
        if isinstance(array, np.ndarray):
            raise TypeError(f"{name} is a host array.")
        if array.dtype.type not in _ITEMS[kind.item]:
            raise TypeError(f"{name} must hold {kind.item}, got {array.dtype}.")
        if not array.flags.c_contiguous:
            raise TypeError(f"{name} is strided.")
        macro = WIDTHS.get(kind.item)
        if macro and widths.setdefault(macro, array.itemsize) != array.itemsize:
            raise TypeError(f"{name} has another width of {kind.item} than an earlier array.")
        for size, length in zip(kind.sizes, array.shape, strict=bool(kind.sizes)):
            if size != "_" and sizes.setdefault(size, length) != length:
                raise TypeError(
                    f"{name} has {size} = {length}, and an earlier array {sizes[size]}."
                )


def _dtype_of(kind: str | _Pointer | Struct) -> Any:
    if isinstance(kind, Struct):
        return kind.dtype
    return np.uintp if isinstance(kind, _Pointer) else _NUMBERS[kind]


def _c_type(kind: str | _Pointer | Struct) -> str:
    if isinstance(kind, Struct):
        return kind.name
    return f"{kind.qualifier}{kind.item}*" if isinstance(kind, _Pointer) else kind
