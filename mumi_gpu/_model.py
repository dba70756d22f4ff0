"""Everything that a fitted estimator knows, and a request to change it."""

from collections.abc import Callable
from typing import NamedTuple

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.tables import Rows
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels.cpu.common import Array, scramble


class Model(NamedTuple):
    forest: Forest
    tree_params: TreeParams
    row_index: RowIndex
    seed: int
    forgotten: Array  # (n_classes,) the rows forgotten so far
    class_means: Array  # see `out_of_bag.blank_class_means`
    n_local: int = 0  # the rows forgotten by "local"
    n_imaged: int = 0  # the rows that the image trees stand for
    image_check: int = 0  # the low bits of the sum of their digests

    @property
    def next_seed(self) -> int:
        """Return 63 random bits for the next request."""
        return int(scramble(self.seed, int(self.forgotten.sum()))) >> 1


class Fitted(NamedTuple):
    model: Model
    trainer: str
    classes: Array
    feature_names: Array | None


class Request(NamedTuple):
    rows: Rows
    digests: Array  # on the host, as are the next two
    weights: Array | None
    class_rows: Array  # (n_classes,)


class Changes(NamedTuple):
    leaves_edited: int = 0
    leaves_turned: int = 0
    subtrees_regrown: int = 0
    image_trees_added: int = 0
    image_trees_removed: int = 0


class Edit(NamedTuple):
    apply: Callable[[Journal], Model]
    changes: Changes
