"""On a GPU: say where a fit, a request and a prediction spend their time, by kernel and function.

Events around each launch and Python's profiler both add time, so take figures from `bench.gpu`.
"""

import argparse
import contextlib
import cProfile
import importlib
import pstats
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

from bench import datasets
from bench.timing import wall_clock
from mumi_gpu import MUMIForestClassifier
from mumi_gpu.kernels.devices.launching import GpuCall

# Launches of one kernel that differ in one of these do unlike work.
_STAGE_FIELDS = {"fill_tiles": "step", "refill_tiles": "step"}


@contextlib.contextmanager
def _timed_launches() -> Iterator[dict[str, list[Any]]]:
    """Yield, by the name of each kernel, the events before and after each of its launches."""
    cuda = importlib.import_module("cupy").cuda
    events = defaultdict(list)
    compile_kernel = GpuCall._compiled

    class Timed:
        def __init__(self, call: GpuCall, name: str) -> None:
            self.kernel = compile_kernel(call, name)
            self.label = f"{name} {getattr(call.args, _STAGE_FIELDS.get(name, ''), '')}"
            self.max_dynamic_shared_size_bytes = 0

        def __call__(self, grid: Any, block: Any, *args: Any, **options: Any) -> None:
            if self.max_dynamic_shared_size_bytes:
                self.kernel.max_dynamic_shared_size_bytes = self.max_dynamic_shared_size_bytes
            before = cuda.Event()
            after = cuda.Event()
            before.record()
            self.kernel(grid, block, *args, **options)
            after.record()
            events[f"{self.label} x{block[0]}"].append((before, after))

    with mock.patch.object(GpuCall, "_compiled", lambda call, name: Timed(call, name)):
        yield events


def by_kernel(title: str, call: Callable[[], object], n_calls: int = 1) -> None:
    elapsed = importlib.import_module("cupy").cuda.get_elapsed_time
    with _timed_launches() as events:
        seconds = sum(wall_clock(call) for _ in range(n_calls))
    times = {name: sum(elapsed(*pair) for pair in pairs) for name, pairs in events.items()}
    in_kernels = sum(times.values()) / n_calls
    print(f"\n## {title}: {1000 * seconds / n_calls:.3f} ms, {in_kernels:.3f} in our kernels")
    for name in sorted(times, key=times.__getitem__, reverse=True)[:24]:
        n_launches = len(events[name]) / n_calls
        print(f"{times[name] / n_calls:11.3f} ms {n_launches:8.1f} launches  {name}", flush=True)


def by_function(call: Callable[[], object], n_calls: int = 1) -> None:
    """A wait for the card counts towards the function that waits."""
    with cProfile.Profile() as profile:
        for _ in range(n_calls):
            call()
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(25)
    pstats.Stats(profile).strip_dirs().sort_stats("cumtime").print_stats(60)


def profile_requests(model: MUMIForestClassifier, X: Any, y: Any) -> None:
    n_gone = 0

    def remove(n_rows: int) -> None:
        nonlocal n_gone
        rows = slice(n_gone, n_gone + n_rows)
        n_gone += n_rows
        model.unlearn(X[rows], y[rows])

    by_function(partial(remove, 1))
    for n_rows, n_calls in ((1, 100), (1000, 2)):
        remove(n_rows)
        milliseconds = [1000 * wall_clock(partial(remove, n_rows)) for _ in range(n_calls)]
        deciles = sorted(milliseconds)[:: max(1, n_calls // 10)]
        print(f"\nRemoving {n_rows}, in ms:", *(f"{each:.2f}" for each in deciles))
        by_kernel(f"Remove {n_rows}", partial(remove, n_rows), n_calls)
        by_function(partial(remove, n_rows), n_calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=11_000_000)
    parser.add_argument("--trees", type=int, default=100)
    args = parser.parse_args()
    cupy = importlib.import_module("cupy")
    X, y, _, _ = datasets.higgs_shaped(args.rows)
    on_card = cupy.asarray(X)
    model = MUMIForestClassifier(args.trees, max_depth=20, method="exact", random_state=0)
    model.fit(X[:100_000], y[:100_000]).predict(on_card)
    by_kernel("Fit", partial(model.fit, on_card, y))
    by_function(partial(model.fit, on_card, y))
    by_kernel("Predict", partial(model.predict, on_card), 3)
    profile_requests(model, X, y)


if __name__ == "__main__":
    main()
