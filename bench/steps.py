"""Run each step of a benchmark in its own process, so that a failure or hang stops no other."""

import faulthandler
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

_SECONDS_TO_DIE = 5
_RESERVED = 0.75  # of the time, which is shared out among the steps in advance


class Step(NamedTuple):
    title: str
    lines: Callable[[], Iterable[str]]  # does the work, and yields its results in Markdown
    share: float  # the most that it may take of the whole run's time


class Report:
    """A Markdown file that is written as the results come."""

    def __init__(self, path: Path, seconds: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self._path = path
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self.unfinished: list[str] = []

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self._path.open("a") as file:
            print(line, file=file)

    def run_all(self, steps: Sequence[Step]) -> None:
        """Run steps in turn. However many hang, each of the others gets a part of its share."""
        all_shares = sum(step.share for step in steps)
        per_share = _RESERVED * (self._deadline - time.monotonic()) / all_shares
        for place, step in enumerate(steps):
            self.run(step, reserved=per_share * sum(later.share for later in steps[place + 1 :]))

    def run(self, step: Step, reserved: float = 0.0) -> bool:
        """Run a step, leaving so many seconds for later ones, and say whether it finished."""
        self.say(f"\n## {step.title}\n")
        seconds = min(step.share * self._seconds, self._deadline - reserved - time.monotonic())
        problem = self._follow(step, seconds) if seconds > 0 else "SKIPPED: no time was left."
        if problem:
            self.say(f"\n{problem}")
            self.unfinished.append(step.title)
        return not problem

    def _follow(self, step: Step, seconds: float) -> str:
        """Pass a step's lines on, and return what went wrong, if anything did."""
        # A forked child shares our data, and may use CUDA because this process never has.
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(step, sender, seconds))
        deadline = time.monotonic() + seconds
        child.start()
        sender.close()
        try:
            while (left := deadline - time.monotonic()) > 0 and receiver.poll(left):
                is_last, text = receiver.recv()
                if is_last:
                    return str(text)
                self.say(text)
            return f"STOPPED: it had not finished after {seconds:.0f} s."
        except EOFError:
            child.join(_SECONDS_TO_DIE)
            return f"FAILED: its process died with exit code {child.exitcode}."
        finally:
            child.kill()
            child.join(_SECONDS_TO_DIE)


def _work(step: Step, sender: Connection, seconds: float) -> None:
    # If the step hangs, the log shows where.
    faulthandler.dump_traceback_later(0.95 * seconds, file=sys.__stderr__ or sys.stderr)
    try:
        for line in step.lines():
            sender.send((False, line))
    except Exception:
        sender.send((True, f"FAILED:\n\n```\n{traceback.format_exc(limit=-8)}```"))
    else:
        sender.send((True, ""))
