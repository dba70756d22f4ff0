"""Keep a benchmark's results as they arrive, so that a stopped run can resume."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd


class ResultLog:
    """One JSON file for each finished job, in a folder."""

    def __init__(self, folder: Path, resume: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.resume = resume
        self._rows = list[dict[str, Any]]()

    def run(self, key: dict[str, Any], job: Callable[[], Iterable[dict[str, Any]]]) -> None:
        """Take the job's rows from an earlier run with the same key, or else run it."""
        path = self.folder / ("_".join(map(str, key.values())) + ".json")
        if not (self.resume and path.exists()):
            draft = path.with_suffix(".tmp")
            draft.write_text(json.dumps([key | row for row in job()]))
            draft.replace(path)
        self._rows += json.loads(path.read_text())

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows)
