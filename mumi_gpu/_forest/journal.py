"""Make edits all or nothing."""

from collections.abc import Callable
from functools import partial
from operator import setitem

from mumi_gpu.kernels import Array


class Journal:
    """Undo steps, each recorded before the change that it undoes and harmless without it."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def record(self, undo: Callable[[], object]) -> None:
        self._steps.append(undo)

    def keep(self, array: Array, index: Array) -> None:
        """Record these rows of an array."""
        self.record(partial(setitem, array, index, array.take(index, axis=0)))

    def assign(self, owner: object, name: str, value: object) -> None:
        self.record(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def roll_back(self) -> None:
        while self._steps:
            self._steps[-1]()  # a step that is interrupted is tried again by the next call
            self._steps.pop()
