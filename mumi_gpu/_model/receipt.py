"""The record of one request."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from mumi_gpu._version import __version__

_CHANGES = (
    "leaves_edited",
    "leaves_turned",
    "subtrees_regrown",
    "image_trees_added",
    "image_trees_removed",
)
# A forest that had none of the rows does not weaken what the others did.
_BY_WEAKNESS = (None, "exact", "removed", "masked")


@dataclass(frozen=True, repr=False)
class Receipt:
    """What a call to ``unlearn``, ``learn``, ``sync`` or ``compact`` did. It has no row's data.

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
    guarantee : {"exact", "removed", "masked", None}
        What the method does to the rows that it forgets. None if no row was forgotten or learned.
    time : str
        When the request ended, in UTC and ISO 8601.
    request_id : str, int or None
        The caller's.
    version : str
        That of mumi-gpu.
    fingerprint_before, fingerprint_after : str
        The model's ``fingerprint_``. Each receipt starts where the one before it ended.
    skipped : tuple of int
        The positions in the request of the rows or ids left out. No guarantee covers them.
    rebuilt : bool
        Whether ``sync`` grew every tree again on the table. If the model did not hold its rows, it
        cannot know which went and came, and the two counts tell only the change in their number.
    unchanged_steps : tuple of str
        The fitted steps and wrappers around the forests that still hold a share of the rows that
        they were fitted on, such as a scaler's mean. No guarantee covers them.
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
    guarantee: str | None = None
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    request_id: str | int | None = None
    version: str = __version__
    fingerprint_before: str = ""
    fingerprint_after: str = ""
    skipped: tuple[int, ...] = ()
    rebuilt: bool = False
    unchanged_steps: tuple[str, ...] = ()

    @classmethod
    def total(cls, receipts: Sequence[Self], **fields: Any) -> Self:
        """Add up the receipts of several edits, and claim what the weakest does."""
        weakest = max(receipts, key=lambda each: _BY_WEAKNESS.index(each.guarantee))
        sums: dict[str, Any] = {
            name: sum(getattr(each, name) for each in receipts)
            for name in ("n_forgotten", "n_learned", *_CHANGES)
        }
        return cls(
            weakest.method,
            guarantee=weakest.guarantee,
            rebuilt=any(each.rebuilt for each in receipts),
            **sums,
            **fields,
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "skipped": list(self.skipped),
            "unchanged_steps": list(self.unchanged_steps),
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote, in this release or an earlier one."""
        try:
            fields = json.loads(text)
            lists = {name: tuple(fields.get(name, ())) for name in ("skipped", "unchanged_steps")}
            receipt = cls(**fields | lists)
        except (AttributeError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"This is not the JSON of a receipt: {error}") from error
        if missing := {"time", "fingerprint_before", "fingerprint_after"} - fields.keys():
            raise ValueError(f"This is not the JSON of a receipt: it lacks {sorted(missing)}.")
        return receipt

    def __repr__(self) -> str:
        changes = ((name, getattr(self, name)) for name in _CHANGES)
        done = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in changes if n)
        if self.rebuilt:
            done = "every tree was grown again on the table"
        skipped = f" and skipped {self.n_skipped:,}" if self.n_skipped else ""
        text = (
            f"{self._describe_rows()}{skipped} by {self.method!r} in "
            f"{1000 * self.seconds:,.1f} ms: {done or 'no tree changed'}."
        )
        if self.unchanged_steps and (self.n_forgotten or self.rebuilt):
            text += f" These still hold a share of the rows: {', '.join(self.unchanged_steps)}."
        return text

    def _describe_rows(self) -> str:
        def rows(n_rows: int) -> str:
            return f"{n_rows:,} row{'' if n_rows == 1 else 's'}"

        if self.rebuilt:
            return "Forgot every row that is not in the table"
        if self.n_learned and self.n_forgotten:
            return f"Forgot {rows(self.n_forgotten)} and learned {self.n_learned:,}"
        if self.n_learned:
            return f"Learned {rows(self.n_learned)}"
        return f"Forgot {rows(self.n_forgotten)}"
