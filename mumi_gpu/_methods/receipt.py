"""The record of one request."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Receipt:
    """What a call to ``unlearn`` or ``compact`` did. It holds no value or digest of any row.

    Attributes
    ----------
    method : {"regrow", "local", "global"}
    n_forgotten, n_skipped : int
        The rows forgotten, and the rows or ids left out by ``errors="ignore"``.
    seconds : float
        The whole call. No work is left for later.
    leaves_edited, leaves_turned : int
        The leaves that ``"local"`` took the rows out of, and those it gave to another class.
    subtrees_regrown, image_trees_added, image_trees_removed : int
    """

    method: str
    n_forgotten: int
    n_skipped: int
    seconds: float
    leaves_edited: int = 0
    leaves_turned: int = 0
    subtrees_regrown: int = 0
    image_trees_added: int = 0
    image_trees_removed: int = 0

    @classmethod
    def total(cls, receipts: Sequence[Self]) -> Self:
        method, *counts = zip(*map(astuple, receipts), strict=True)
        return cls(method[0], *map(sum, counts))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        changes = list(self.to_dict().items())[4:]
        done = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in changes if n)
        rows = f"{self.n_forgotten:,} row{'' if self.n_forgotten == 1 else 's'}"
        skipped = f" and skipped {self.n_skipped:,}" if self.n_skipped else ""
        return (
            f"Forgot {rows}{skipped} by {self.method!r} in {1000 * self.seconds:,.1f} ms: "
            f"{done or 'no tree changed'}."
        )
