"""Keep readers out while an edit is under way."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable


class ReadWriteLock:
    """Lets in many readers at once, or one writer.

    Each reader holds a lock of its own, which a writer waits for. A reader takes its locks in
    `with` blocks, so an interrupt cannot leave one held. A writer must call `end_request`.
    """

    def __init__(self) -> None:
        self._reset()
        _locks.add(self)

    def _reset(self) -> None:
        self.planning = threading.RLock()  # held from the start of a request to its end
        self._entrance = threading.RLock()
        self._readers: list[threading.Lock] = []

    def read[Result](self, task: Callable[[], Result]) -> Result:
        reading = threading.Lock()
        try:
            with reading:
                with self._entrance:
                    self._readers.append(reading)
                return task()
        finally:
            if reading in self._readers:
                self._readers.remove(reading)

    def begin_request(self) -> None:
        """Wait for other requests, and keep them out until `end_request`."""
        self.planning.acquire()

    def shut_out_readers(self) -> None:
        """Wait for the readers, and keep new ones out until `end_request`."""
        self._entrance.acquire()
        for reading in self._readers.copy():
            with reading:
                pass

    def end_request(self) -> None:
        """Release all that this thread holds, so it is safe after an interrupt at any point."""
        for lock in (self._entrance, self.planning):
            with contextlib.suppress(RuntimeError):  # which says that the thread holds it no more
                while True:
                    lock.release()


_locks: weakref.WeakSet[ReadWriteLock] = weakref.WeakSet()
_held_for_fork: dict[int, list[ReadWriteLock]] = {}


def _before_fork() -> None:
    # A child must not inherit half a request, nor locks held by threads that it lacks.
    held = _held_for_fork[threading.get_ident()] = sorted(_locks, key=id)
    for lock in held:
        lock.planning.acquire()
        lock._entrance.acquire()


def _after_fork_in_parent() -> None:
    for lock in _held_for_fork.pop(threading.get_ident()):
        lock._entrance.release()
        lock.planning.release()


def _after_fork_in_child() -> None:
    _held_for_fork.clear()
    for lock in _locks:
        lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
