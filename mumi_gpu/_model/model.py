"""Everything that a fitted estimator knows about its forest."""

from typing import Any, NamedTuple

from mumi_gpu._data.row_index import MaskedRows, RowIndex
from mumi_gpu._data.row_set import RowSet
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import Array
from mumi_gpu.kernels.cpu.common import scramble


class Model(NamedTuple):
    forest: Forest
    tree_params: TreeParams
    classes: Array
    row_index: RowIndex | MaskedRows
    store: RowStore | None  # the rows, if the model holds them; it then shares `row_index`
    seed: int
    n_removed: int
    masked: Array  # (n_classes,) the forgotten rows that the trees may still show
    states: dict[str, Any]  # each method's own, by its name
    fingerprint: str = ""
    # For a model that was loaded without its rows, until it is given them.
    row_set: RowSet | None = None
    # The rows whose held weights may not be in proportion to the user's.
    n_guessed_weights: int = 0
    # Of the trainer that grew an exact forest, unless that is today's.
    trainer_version: int | None = None

    @property
    def is_unlisted(self) -> bool:
        """Whether the model can check all its rows at once, but knows none of them singly."""
        return self.row_set is not None and isinstance(self.row_index, MaskedRows)

    @property
    def rows(self) -> RowStore:
        """The store of a model that is known to have one."""
        assert self.store is not None
        return self.store

    @property
    def n_forgotten(self) -> int:
        return self.n_removed + int(self.masked.sum())

    @property
    def next_seed(self) -> int:
        """Return 63 random bits for the next request."""
        return int(scramble(self.seed, self.n_forgotten)) >> 1

    def with_state(self, method: str, state: Any) -> "Model":
        return self._replace(states=self.states | {method: state})
