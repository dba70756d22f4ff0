"""Time calls, and name the machine."""

import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count

Row = dict[str, Any]


class Timing(NamedTuple):
    """Seconds: the median and the quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        return cls(*np.percentile(seconds, [50, 25, 75]).tolist())

    def __str__(self) -> str:
        scale, unit = next(
            (s, u)
            for s, u in ((1, "s"), (1e3, "ms"), (1e6, "us"))
            if self.median * s >= 1 or u == "us"
        )
        spread = (
            f" ±{50 * (self.high - self.low) / self.median:.0f}%" if self.high > self.low else ""
        )
        return f"{self.median * scale:.3g} {unit}{spread}"


def row(task: str, ours: Timing, others: dict[str, Timing]) -> Row:
    ratios = ", ".join(f"{name} {time.median / ours.median:,.1f}x" for name, time in others.items())
    print(f"  {task}: {ours}; {ratios}", file=sys.stderr)
    return {"task": task, "ours": ours, "peers": others}


def stream_row(task: str, seconds: list[float], others: dict[str, Timing]) -> Row:
    median, worst = 1000 * np.percentile(seconds, [50, 99])
    spread = f"median {median:.2f} ms, 99th percentile {worst:.1f} ms"
    return row(
        f"{task}, mean of {len(seconds):,} ({spread})", Timing.of([float(np.mean(seconds))]), others
    )


def wall_clock(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def measure(
    call: Callable[..., object],
    setup: Callable[[], tuple[Any, ...]] = tuple,
    clock: Callable[[Callable[[], object]], float] = wall_clock,
    least: int = 3,
    most: int = 300,
) -> Timing:
    """Time ``call(*setup())`` at `least` so often, and for about half a second, after a warm-up."""
    seconds: list[float] = []
    started = time.perf_counter()
    while len(seconds) <= least or (len(seconds) <= most and time.perf_counter() - started < 0.5):
        args = setup()
        seconds.append(clock(lambda: call(*args)))  # noqa: B023
        started = time.perf_counter() if len(seconds) == 1 else started
    return Timing.of(seconds[1:])


def run_and_watch(command: list[Any], folder: str | None = None) -> tuple[str, int]:
    """Return a program's output and its peak memory, on Linux."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output)
        peak = 0
        while process.poll() is None:  # its own resource usage would start from this process's
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = 1024 * int(found[1]) if found else peak
            time.sleep(0.1)
        if process.returncode == -signal.SIGKILL:
            raise MemoryError(f"was killed at {peak / 1e9:.1f} GB")
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return output.read(), peak


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {cpu_count()} cores"


def index_bytes(model: Any) -> int:
    """Return the size of the leaf index that a default model's first request has built."""
    return int(model._model.engine.index.nbytes)
