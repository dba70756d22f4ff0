"""One pool of threads for all models.

Numba's own thread pools are either unsafe across `fork` or unsafe when called from several threads,
so the kernels release the GIL and run here instead.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from joblib import cpu_count

_thread = threading.local()


@functools.cache
def count_threads(n_jobs: int | None) -> int:
    """Read ``n_jobs`` as scikit-learn does."""
    if n_jobs is None:
        return 1
    return n_jobs if n_jobs > 0 else max(1, cpu_count() + 1 + n_jobs)


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    # A forked child inherits the pool without its threads, so each process has its own.
    return ThreadPoolExecutor(max(2, os.cpu_count() or 1), "mumi-gpu")


def run_each[Item](task: Callable[[Item], object], items: Sequence[Item], n_threads: int) -> None:
    """Call `task` on every item, and return only when no thread is still at work."""
    if n_threads == 1 or len(items) == 1 or getattr(_thread, "busy", False):
        for item in items:
            task(item)
        return
    waiting = list(reversed(items))

    def drain() -> None:
        _thread.busy = True
        try:
            while True:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                task(item)
        finally:
            _thread.busy = False
            waiting.clear()

    helpers = []
    try:
        for _ in range(min(n_threads, len(items)) - 1):
            helpers.append(_pool(os.getpid()).submit(drain))
        drain()
    finally:
        waiting.clear()
        failures = [helper.exception() for helper in helpers if not helper.cancel()]
    for failure in failures:
        if failure is not None:
            raise failure
