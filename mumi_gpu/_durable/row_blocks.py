"""A forest's rows in the file, in blocks of neighbouring numbers.

Rows keep their numbers, and so their training order, from which scikit-learn's draws are replayed.
A block has only the rows that remain.
"""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.sources import open_table
from mumi_gpu._data.store import RowStore, digest_source
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._durable.blobs import Shelf
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._io import row_arrays
from mumi_gpu._model.saved import as_count, check_array, require
from mumi_gpu.kernels import HostArray

_BLOCK_BYTES = 1 << 16
_OTHER_BYTES = 24  # of a row, beside its values
_SPARSE_BLOCK_ROWS = 256
_BLOCKS_PER_READ = 512  # a Dask collection is computed for each read


class RowLayout(NamedTuple):
    n_numbers: int  # those that have been given out, also to rows that have gone
    block_rows: int
    is_sparse: bool
    has_ids: bool

    @classmethod
    def of(cls, store: RowStore) -> Self:
        is_sparse = sparse.issparse(store.source.export(np.zeros(1, np.int32)))
        dense_rows = _BLOCK_BYTES // (4 * store.source.shape[1] + _OTHER_BYTES)
        block_rows = _SPARSE_BLOCK_ROWS if is_sparse else max(dense_rows, 1)
        return cls(store.n_used, block_rows, is_sparse, store.index.ids is not None)

    def checked(self) -> Self:
        require(0 < as_count(self.n_numbers) < 2**31, "its number of rows is out of range")
        require(0 < as_count(self.block_rows) <= _BLOCK_BYTES, "its blocks' size is out of range")
        return self

    @property
    def blocks(self) -> range:
        return range(-(-self.n_numbers // self.block_rows))

    def span(self, block: int) -> slice:
        return slice(block * self.block_rows, min((block + 1) * self.block_rows, self.n_numbers))


class Block(NamedTuple):
    span: slice
    numbers: HostArray
    rows: row_arrays.SavedRows


def write_blocks(shelf: Shelf, layout: RowLayout, store: RowStore, blocks: Iterable[int]) -> None:
    for some in batched(blocks, _BLOCKS_PER_READ):
        each_numbers = [remaining_in(store, layout.span(block)) for block in some]
        table = store.source.export(np.concatenate(each_numbers))
        table = sparse.csr_array(table) if layout.is_sparse else table
        first = 0
        for block, numbers in zip(some, each_numbers, strict=True):
            arrays = row_arrays.arrays_of(store, numbers, table[first : first + len(numbers)])
            shelf.write_arrays({}, arrays | {"numbers": numbers}, block)
            first += len(numbers)


def remaining_in(store: RowStore, span: slice) -> HostArray:
    return (span.start + np.flatnonzero(store.index.digests[span])).astype(np.int32)


def read_block(shelf: Shelf, layout: RowLayout, forest: Forest, block: int) -> Block:
    _, arrays = shelf.read_arrays(block)
    span = layout.span(block)
    numbers = arrays["numbers"]
    check_array(arrays, "numbers", np.int32, (numbers.size,))
    require(
        (np.diff(numbers, prepend=span.start - 1, append=span.stop) > 0).all(),
        "its rows are out of order",
    )
    rows = row_arrays.checked_rows(arrays, len(numbers), forest)
    require((rows.ids is not None) == layout.has_ids, "only some of its rows have ids")
    require(sparse.issparse(rows.table) == layout.is_sparse, "only some of its rows are sparse")
    return Block(span, numbers, rows)


def read_store(shelf: Shelf, layout: RowLayout, forest: Forest) -> RowStore:
    blocks = [read_block(shelf, layout, forest, block) for block in layout.blocks]
    numbers = np.concatenate([block.numbers for block in blocks])
    require(len(numbers), "it has no rows")

    def spread(parts: Sequence[Any], blank: int = 0) -> HostArray:
        column = np.full(layout.n_numbers, blank, parts[0].dtype)
        column[numbers] = np.concatenate(parts)
        return column

    rows = [block.rows for block in blocks]
    labels = spread([each.outcomes.labels for each in rows], -1)
    targets = spread([each.outcomes.targets for each in rows]) if forest.regression else None
    ids = spread([each.ids for each in rows]) if layout.has_ids else None
    has_weights = any(each.weights is not None for each in rows)
    weights = spread([each.weights_or_ones() for each in rows]) if has_weights else None
    table = _table_of(blocks, numbers, (layout.n_numbers, forest.n_features))
    del blocks, rows  # so that the values are never held three times
    source = open_table(forest.device, table, forest.double, hold=True)
    outcomes = Outcomes(labels, targets)
    index = RowIndex(digest_source(source, outcomes) * (labels >= 0), weights, ids)
    store = RowStore(source, outcomes, index, forest.n_classes)
    source.wipe(np.flatnonzero(labels < 0), Journal())
    return store


def _table_of(blocks: list[Block], numbers: HostArray, shape: tuple[int, int]) -> Any:
    """A row that has gone is all zeros."""
    first = blocks[0].rows.table
    if not sparse.issparse(first):
        table = np.zeros(shape, first.dtype)
        for block in blocks:
            table[block.numbers] = block.rows.table
        return table
    remaining = sparse.vstack([block.rows.table for block in blocks], "csr")
    starts = remaining.indptr[numbers.searchsorted(np.arange(shape[0] + 1))]
    return sparse.csr_array((remaining.data, remaining.indices, starts), shape)
