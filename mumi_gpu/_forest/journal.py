"""Make edits all or nothing, and keep readers out while they are under way."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import TypeVar

from mumi_gpu.kernels.cpu.common import Array

Result = TypeVar("Result")


class Journal:
    """Undo steps, each recorded before the change that it undoes and harmless without it."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def record(self, undo: Callable[[], object]) -> None:
        self._steps.append(undo)

    def keep(self, array: Array, index: Array) -> Array:
        """Record these rows of an array, and return them."""
        rows = array.take(index, axis=0)
        self._steps.append(partial(setitem, array, index, rows))
        return rows

    def roll_back(self) -> None:
        while self._steps:
            self._steps.pop()()


class ReadWriteLock:
    """Lets in many readers at once, or one edit.

    A reader holds a seat, which an edit waits for. Every lock is taken by a `with` block, so an
    interrupt cannot leave the gate shut.
    """

    def __init__(self) -> None:
        self._reset()
        _gates.add(self)

    def _reset(self) -> None:
        self.planning = threading.RLock()  # held from the start of a request to its end
        self._entrance = threading.RLock()
        self._seats: list[threading.Lock] = []

    def read(self, task: Callable[[], Result]) -> Result:
        seat = threading.Lock()
        try:
            with seat:
                with self._entrance:
                    self._seats.append(seat)
                return task()
        finally:
            if seat in self._seats:
                self._seats.remove(seat)

    def edit(self, task: Callable[[Journal], object]) -> None:
        """Run `task` alone, and undo its steps if it fails."""
        journal = Journal()
        with self._entrance:
            for seat in self._seats.copy():
                with seat:
                    pass
            try:
                task(journal)
            except BaseException:
                journal.roll_back()
                raise


_gates: weakref.WeakSet[ReadWriteLock] = weakref.WeakSet()
_shut_for_fork: dict[int, list[ReadWriteLock]] = {}


def _before_fork() -> None:
    # A child must not inherit half an edit, nor locks held by threads that it lacks.
    shut = _shut_for_fork[threading.get_ident()] = sorted(_gates, key=id)
    for gate in shut:
        gate._entrance.acquire()


def _after_fork_in_parent() -> None:
    for gate in _shut_for_fork.pop(threading.get_ident()):
        gate._entrance.release()


def _after_fork_in_child() -> None:
    _shut_for_fork.clear()
    for gate in _gates:
        gate._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
