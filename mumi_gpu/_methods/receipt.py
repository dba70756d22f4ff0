"""The record of one request."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Receipt:
    """What a call to ``unlearn``, ``learn`` or ``compact`` did. It holds nothing of any row.

    Attributes
    ----------
    method : {"exact", "regrow", "local", "global"}
    n_forgotten, n_skipped : int
        The rows forgotten, and the rows or ids left out by ``errors="ignore"``.
    seconds : float
        The whole call. No work is left for later.
    leaves_edited, leaves_turned : int
        The leaves whose counts were changed in place, and those that ``"local"`` gave to another
        class.
    subtrees_regrown, image_trees_added, image_trees_removed : int
    n_learned : int
        The rows added.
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
    n_learned: int = 0

    @classmethod
    def total(cls, receipts: Sequence[Self]) -> Self:
        method, *counts = zip(*map(astuple, receipts), strict=True)
        return cls(method[0], *map(sum, counts))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        changes = list(self.to_dict().items())[4:-1]
        done = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in changes if n)
        verb, n_rows = (
            ("Learned", self.n_learned) if self.n_learned else ("Forgot", self.n_forgotten)
        )
        rows = f"{n_rows:,} row{'' if n_rows == 1 else 's'}"
        skipped = f" and skipped {self.n_skipped:,}" if self.n_skipped else ""
        return (
            f"{verb} {rows}{skipped} by {self.method!r} in {1000 * self.seconds:,.1f} ms: "
            f"{done or 'no tree changed'}."
        )
