"""Everything that a fitted estimator knows about its forest."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mumi_gpu._data.row_index import MaskedRows, RowIndex
from mumi_gpu._data.row_set import RowSet
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training.params import Sampling, TreeParams
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.hashing import scramble

if TYPE_CHECKING:
    from mumi_gpu._model.engine import Engine


class LocalState(NamedTuple):
    """What ``"local"`` keeps between requests."""

    n_votes: int  # the out-of-bag votes behind the calibration; 0 if there is none
    adjustments: HostArray  # for each class, what the calibration adds to the default weights
    relabelled: HostArray  # (n_classes, 4) the sums of what `leaves.relabel_leaves` has returned


class ImageState(NamedTuple):
    """What ``"global"`` keeps between requests."""

    n_rows: int = 0  # those that the image trees stand for
    checksum: int = 0  # the low bits of the sum of their digests


class Model(NamedTuple):
    engine: "Engine"
    forest: Forest
    tree_params: TreeParams
    classes: HostArray
    row_index: RowIndex | MaskedRows
    store: RowStore | None  # the rows, if the model holds them; it then shares `row_index`
    seed: int
    masked: HostArray  # (n_classes,) the forgotten rows that the trees may still show
    n_removed: int = 0
    knows_earlier_removals: bool = True  # or else `n_removed` counts only those since its load
    fingerprint: str = ""
    # For a model that was loaded without its rows, until it is given them.
    row_set: RowSet | None = None
    # The rows whose held weights may not be in proportion to the user's.
    n_guessed_weights: int = 0
    # Whether its rows had ids, and it can no longer check which row had which.
    has_lost_ids: bool = False
    # Whether it was once given rows that differed from its hash, on the grounds of rounding.
    has_unsure_rows: bool = False
    local: LocalState | None = None
    images: ImageState = ImageState()

    @property
    def is_unlisted(self) -> bool:
        """Whether the model can check all its rows at once, but knows none of them singly."""
        return self.row_set is not None and isinstance(self.row_index, MaskedRows)

    @property
    def can_tell_its_rows(self) -> bool:
        """Whether it can say for certain that a table is its remaining rows."""
        return self.row_set is not None or isinstance(self.row_index, RowIndex)

    @property
    def may_show_other_rows(self) -> bool:
        """Whether its trees may show a person who is not among its remaining rows."""
        return self.has_unsure_rows or bool(self.masked.any())

    @property
    def has_weights(self) -> bool:
        """Whether its rows are known to have had sample weights that were not all the same."""
        sampling = self.tree_params.sampling
        own = self.row_index.weights
        return (
            sampling.lacks_weights
            or not np.allclose(sampling.weight_scales, sampling.weight_scales[0])
            or (self.row_set is not None and self.row_set.has_weights)
            or (own is not None and bool((own[self.row_index.digests != 0] != 1).any()))
        )

    @property
    def n_rows(self) -> int:
        """The rows that remain. It is an estimate if the model never saw them."""
        if isinstance(self.row_index, RowIndex):
            return self.row_index.n_remaining
        return round(self.tree_params.sampling.class_rows.sum() - self.masked.sum())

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

    def with_store(self, store: RowStore) -> "Model":
        """Return the model with its own rows in a store that may be larger or relabelled."""
        if store is self.store:
            return self
        return self._replace(engine=self.engine.carried_over(), store=store, row_index=store.index)

    def with_sampling(self, sampling: Sampling) -> "Model":
        return self._replace(tree_params=self.tree_params._replace(sampling=sampling))

    def without_rows(self) -> "Model":
        return self._replace(engine=self.engine.emptied(), store=None)
