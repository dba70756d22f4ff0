"""What a forest tells of its edits to one who keeps a copy of it, such as a durable file."""

from typing import Protocol

from mumi_gpu.kernels import Array, HostArray


class EditLog[Forest](Protocol):
    """Each call comes before the change, while the slots still hold the old nodes."""

    def note_subtrees(self, forest: Forest, tops: Array) -> None:
        """These subtrees are replaced. One that becomes a leaf may then merge with its sibling."""

    def note_thresholds(self, forest: Forest, splits: Array) -> None: ...

    def note_rows(self, numbers: HostArray) -> None:
        """These of the model's rows are removed, or get other ids."""
