"""A verdict with its reason."""

from typing import NamedTuple


class Finding(NamedTuple):
    verdict: str
    reason: str

    @property
    def fails(self) -> bool:
        return self.verdict == "fail"
