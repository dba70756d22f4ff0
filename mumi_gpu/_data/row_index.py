"""Which rows a model may still forget, told by 64-bit digests kept on the host."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels.cpu.common import Array, compiled, inlined, integer

_MAX_LOAD = 0.7


class Table(NamedTuple):
    """A hash table with linear probing. A removed entry leaves nothing behind."""

    digests: Array  # 0 in a free slot
    copies: Array
    weights: Array  # each row's sample weight, or empty
    totals: Array  # the number of rows and the sum of their digests

    @classmethod
    def empty(cls, n_rows: int, weighted: bool = False) -> Self:
        size = int(n_rows / _MAX_LOAD) + 16
        weights = np.zeros(size if weighted else 0, np.float32)
        return cls(
            np.zeros(size, np.uint64), np.zeros(size, np.int32), weights, np.zeros(2, np.uint64)
        )


class RowIndex:
    """The training rows that remain or, for a model that never saw them, those it has forgotten."""

    def __init__(self, knows_rows: bool, digests: Array, weights: Array | None = None) -> None:
        self.knows_rows = knows_rows
        self._table = _tabulate(digests, weights, len(digests))[0]

    def __len__(self) -> int:
        return int(self._table.totals[0])

    @property
    def has_weights(self) -> bool:
        return len(self._table.weights) > 0

    def contents(self) -> tuple[Array, Array | None]:
        """Return each row's digest and weight, sorted so that their order tells nothing."""
        digests = np.sort(np.repeat(self._table.digests, self._table.copies))
        return digests, self.weights_of(digests)

    def weights_of(self, digests: Array) -> Array | None:
        if not self.has_weights:
            return None
        return self._table.weights[_find(self._table.digests, digests)]

    def copies_of(self, digests: Array) -> Array:
        return self._table.copies[_find(self._table.digests, digests)]

    def can_forget(self, digests: Array) -> Array:
        """Say, row by row, whether a copy of it is left after those earlier in the request."""
        copies = self.copies_of(digests)
        return _occurrences(digests) <= (copies if self.knows_rows else 1 - copies)

    def forget(self, digests: Array, journal: Journal) -> None:
        if not self.knows_rows and len(self) + len(digests) > _MAX_LOAD * len(self._table.digests):
            self._table = _tabulate(self.contents()[0], None, 2 * (len(self) + len(digests)))[0]
        copies, weights = self.copies_of(digests), _or_empty(self.weights_of(digests))
        journal.record(partial(_assign, *self._table, digests, copies, weights))
        changed = copies - _occurrences(digests) if self.knows_rows else copies + 1
        _assign(*self._table, digests, changed, weights)

    def is_exactly(self, n_rows: int, checksum: int) -> bool:
        """Say whether the remaining training rows have this number and this sum of digests."""
        return self.knows_rows and self._table.totals.tolist() == [n_rows, checksum % 2**64]

    def strays(self, retained: Array, forgetting: Array) -> Array:
        """Return the positions of `retained` rows that must not be taught after `forgetting`."""
        leaving = RowIndex(False, forgetting).copies_of(retained)
        if self.knows_rows:
            return np.flatnonzero(_occurrences(retained) > self.copies_of(retained) - leaving)
        return np.flatnonzero(self.copies_of(retained) + leaving)


def _or_empty(weights: Array | None) -> Array:
    return np.zeros(0, np.float32) if weights is None else weights.astype(np.float32, copy=False)


def _tabulate(digests: Array, weights: Array | None, room: int) -> tuple[Table, Array]:
    table = Table.empty(room, weights is not None)
    return table, _insert(*table, digests, _or_empty(weights))


def _occurrences(digests: Array) -> Array:
    """Number the copies of each digest from 1."""
    if len(digests) == 1:
        return np.ones(1, np.int32)
    return _tabulate(digests, None, len(digests))[1]


@inlined
def _home(digest: int, size: int) -> int:
    return integer(((digest >> np.uint64(32)) * np.uint64(size)) >> np.uint64(32))


@inlined
def _slot(table: Array, digest: int) -> int:
    slot = _home(digest, len(table))
    while table[slot] and table[slot] != digest:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@compiled
def _find(table: Array, digests: Array) -> Array:
    slots = np.empty(len(digests), np.int64)
    for row in range(len(digests)):
        slots[row] = _slot(table, digests[row])
    return slots


@compiled
def _insert(
    table: Array, copies: Array, weights: Array, totals: Array, new: Array, new_weights: Array
) -> Array:
    occurrences = np.empty(len(new), np.int32)
    for row in range(len(new)):
        slot = _slot(table, new[row])
        table[slot] = new[row]
        copies[slot] += 1
        occurrences[row] = copies[slot]
        totals[0] += np.uint64(1)
        totals[1] += new[row]
        if len(weights):  # equal rows cannot be told apart, so they share their mean weight
            weights[slot] += (new_weights[row] - weights[slot]) / copies[slot]
    return occurrences


@compiled
def _assign(
    table: Array,
    copies: Array,
    weights: Array,
    totals: Array,
    new: Array,
    new_copies: Array,
    new_weights: Array,
) -> None:
    size = len(table)
    for row in range(len(new)):
        slot = _slot(table, new[row])
        change = np.uint64(integer(new_copies[row]) - copies[slot])
        totals[0] += change
        totals[1] += change * new[row]
        if new_copies[row]:
            table[slot], copies[slot] = new[row], new_copies[row]
            if len(weights):
                weights[slot] = new_weights[row]
            continue
        # Close the gap with later entries that had been pushed past it.
        later = (slot + 1) % size
        while table[slot] and table[later]:
            if (later - _home(table[later], size)) % size >= (later - slot) % size:
                table[slot], copies[slot] = table[later], copies[later]
                if len(weights):
                    weights[slot] = weights[later]
                slot = later
            later = (later + 1) % size
        table[slot] = copies[slot] = 0
        if len(weights):
            weights[slot] = 0
