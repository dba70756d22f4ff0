"""The type of an array in a signature."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A NumPy or CuPy array, on the device of the forest."""
