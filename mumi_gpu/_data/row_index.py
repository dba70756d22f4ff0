"""Which rows a model may still forget, told by 64-bit digests kept on the host."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtrc

from mumi_gpu._forest.journal import Journal
from mumi_gpu.kernels import HostArray
from mumi_gpu.kernels.core.hashing import scramble
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned

_END = -1
_UNCHAINED = -2


class _Lookup:
    """Finds rows by a 64-bit value that several may share: a hash table with chaining."""

    def __init__(self, values: HostArray) -> None:
        self.values = values  # 0 for a row that has gone
        self._chains = _chain(values)

    def match(self, wanted: HostArray) -> HostArray:
        """Return a different row for each wanted value, or -1 when there is none left."""
        return _match(*self._chains, self.values, wanted, wanted.argsort(kind="stable"))

    def find_all(self, wanted: HostArray) -> HostArray:
        """Return the rows that have any of these values, in order."""
        return np.sort(_find_all(*self._chains, self.values, np.unique(wanted)))

    def remove(self, rows: HostArray, journal: Journal) -> None:
        journal.record(partial(self._restore, rows, self.values[rows]))
        _unchain(*self._chains, self.values, rows)

    def add(self, rows: HostArray, values: HostArray, journal: Journal) -> None:
        journal.record(partial(self._restore, rows, 0))
        self.values[rows] = values
        _link(*self._chains, self.values, rows)

    def _restore(self, rows: HostArray, values: HostArray | int) -> None:
        self.values[rows] = values
        self._chains = _chain(self.values)


class RowIndex:
    """The training rows that remain: each one's digest and, if it has them, its weight and id."""

    def __init__(
        self, digests: HostArray, weights: HostArray | None = None, ids: HostArray | None = None
    ) -> None:
        self._by_digest = _Lookup(digests)
        self._by_id = None if ids is None else _Lookup(ids)
        self.digests = digests
        self.weights = weights
        self.ids = ids
        self.n_remaining = int(np.count_nonzero(digests))
        self.total = self._sum(np.flatnonzero(digests))  # over the remaining rows, modulo 2**64

    def find(self, digests: HostArray) -> HostArray:
        """Return a different remaining row for each digest, or -1."""
        return self._by_digest.match(digests)

    def without(self, rows: HostArray) -> "RowIndex":
        """Return an index of the other rows' digests."""
        return RowIndex(np.delete(self.digests, rows))

    def converted(self, convert: Callable[[HostArray], HostArray]) -> "RowIndex":
        """Return an index with each of the columns that this one has converted."""
        weights = None if self.weights is None else convert(self.weights)
        ids = None if self.ids is None else convert(self.ids)
        return RowIndex(convert(self.digests), weights, ids)

    def find_ids(self, ids: HostArray) -> tuple[HostArray, HostArray]:
        """Return the remaining rows with these ids, and which of the ids have none."""
        assert self._by_id is not None and self.ids is not None
        rows = self._by_id.find_all(ids)
        return rows, ~np.isin(ids, self.ids[rows])

    def give_ids(self, rows: HostArray, ids: HostArray, journal: Journal) -> None:
        """Give ids to some rows of an index that has none."""
        column = np.zeros(len(self.digests), np.uint64)
        column[self.digests != 0] = 1
        column[rows] = ids
        journal.assign(self, "ids", column)
        journal.assign(self, "_by_id", _Lookup(column))

    def replace_ids(self, rows: HostArray, ids: HostArray, journal: Journal) -> None:
        assert self._by_id is not None
        differs = self._by_id.values[rows] != ids
        if differs.any():
            self._by_id.remove(rows[differs], journal)
            self._by_id.add(rows[differs], ids[differs], journal)

    def has_copies_of(self, digests: HostArray) -> bool:
        """Say whether any of these digests, of remaining rows, belongs to more than one."""
        return len(digests) > 0 and len(self._by_digest.find_all(digests)) > len(np.unique(digests))

    def holds_ids(self, ids: HostArray) -> HostArray:
        """Say which of these ids some remaining row has."""
        return ~self.find_ids(ids)[1]

    def differ_from_copies(self, rows: HostArray, column: HostArray | None) -> HostArray:
        """Say which rows have a copy that is not among them, and copies that differ in `column`."""
        if column is None:
            return np.zeros(len(rows), bool)
        duplicates = self._by_digest.find_all(self.digests[rows])
        if len(duplicates) == len(rows):
            return np.zeros(len(rows), bool)
        owners = np.unique(
            np.c_[self.digests[duplicates], column[duplicates].view(f"u{column.itemsize}")], axis=0
        )[:, 0]
        shared = owners[1:][owners[1:] == owners[:-1]]
        staying = np.setdiff1d(duplicates, rows)
        return np.isin(self.digests[rows], np.intersect1d(shared, self.digests[staying]))

    def in_digest_order(self) -> HostArray:
        """Return the remaining rows, sorted so that their order tells nothing."""
        columns = [column for column in (self.ids, self.weights) if column is not None]
        order = np.lexsort([*columns, self.digests]) if columns else self.digests.argsort()
        return order[len(order) - self.n_remaining :]

    def row_keys(self, rows: HostArray | None = None) -> HostArray:
        """Return a hash of each row, or of some, that tells copies apart by their order."""
        if rows is None:
            return self._keys(slice(None))
        if 8 * len(rows) >= len(self.digests):
            return self.row_keys()[rows]
        among = np.union1d(self._by_digest.find_all(self.digests[rows]), rows)
        return self._keys(among)[among.searchsorted(rows)]

    def _keys(self, rows: HostArray | slice) -> HostArray:
        """`rows` are in order, and have all copies of each other."""
        identities = self._identities(rows)
        return digests_of(identities, copy_numbers(identities)) * (self.digests[rows] != 0)

    def last_copies(self, rows: HostArray, journal: Journal) -> HostArray:
        """Return as many of each row's last copies, having swapped ids with them."""
        copies = self._by_digest.find_all(self.digests[rows])[::-1]
        if len(copies) == len(rows):
            return rows
        last = copies[_Lookup(self._identities(copies)).match(self._identities(rows))]
        if self._by_id is not None:
            staying = np.setdiff1d(rows, last)
            going = np.setdiff1d(last, rows)
            by_identity = [part[self._identities(part).argsort()] for part in (staying, going)]
            swapped = np.concatenate(by_identity)
            self.replace_ids(
                swapped, self._by_id.values[np.concatenate(by_identity[::-1])], journal
            )
        return last.astype(np.int32)

    def _sum(self, rows: HostArray) -> int:
        return int(self._identities(rows).sum())

    def _identities(self, rows: HostArray | slice) -> HostArray:
        digests = self.digests[rows]
        weights = np.ones(len(digests), np.float32) if self.weights is None else self.weights[rows]
        return digests_of(digests, weights.view(np.uint32).astype(np.int64))

    def add(
        self,
        rows: HostArray,
        digests: HostArray,
        weights: HostArray | None,
        ids: HostArray | None,
        journal: Journal,
    ) -> None:
        """Give unused numbers to new rows."""
        if weights is not None and self.weights is None:
            journal.assign(self, "weights", (self.digests != 0).astype(np.float32))
        journal.assign(self, "n_remaining", self.n_remaining + len(rows))
        self._by_digest.add(rows, digests, journal)
        if self._by_id is not None:
            assert ids is not None
            self._by_id.add(rows, ids, journal)
        if self.weights is not None:
            journal.keep(self.weights, rows)
            self.weights[rows] = 1 if weights is None else weights
        journal.assign(self, "total", (self.total + self._sum(rows)) % 2**64)

    def forget(self, rows: HostArray, digests: HostArray, journal: Journal) -> None:
        journal.assign(self, "n_remaining", self.n_remaining - len(rows))
        journal.assign(self, "total", (self.total - self._sum(rows)) % 2**64)
        self._by_digest.remove(rows, journal)
        if self._by_id is not None:
            self._by_id.remove(rows, journal)
        if self.weights is not None:
            journal.keep(self.weights, rows)
            self.weights[rows] = 0


class MaskedRows:
    """For a model with no list of its rows: those it has masked, so that none is masked twice."""

    weights = ids = None

    def __init__(self, digests: ArrayLike = ()) -> None:
        self._digests = set(np.asarray(digests, np.uint64).tolist())
        self.total = sum(self._digests)

    @property
    def digests(self) -> HostArray:
        return np.sort(np.fromiter(self._digests, np.uint64))

    def find(self, digests: HostArray) -> HostArray:
        """Return 0 for each row that can be forgotten, and -1 for a repeat."""
        masked = np.array([digest in self._digests for digest in digests.tolist()], bool)
        return -(masked | (copy_numbers(digests) > 0)).astype(np.int32)

    def forget(self, rows: HostArray, digests: HostArray, journal: Journal) -> None:
        journal.record(partial(self._digests.difference_update, digests.tolist()))
        self._digests.update(digests.tolist())
        journal.assign(self, "total", self.total + sum(digests.tolist()))


class Overlap(NamedTuple):
    """How many of some rows equal a training row, beside how many of those equal each other."""

    n_shared: int
    n_rows: int
    duplicated: float

    @classmethod
    def of(cls, hashes: HostArray, training: HostArray) -> "Overlap":
        copies = copy_numbers(training)
        hashes = np.unique(hashes)
        n_duplicated = np.count_nonzero(copies) + np.count_nonzero(copies == 1)
        return cls(
            int(np.isin(hashes, training).sum()), len(hashes), n_duplicated / max(len(training), 1)
        )

    def beyond_duplicates(self, allowance: float = 0.0) -> bool:
        """Say whether there are too many to be other people's equal rows."""
        rate = min(self.duplicated + allowance, 1)
        return bool(self.n_shared and bdtrc(self.n_shared - 1, self.n_rows, rate) < 1e-3)


@compiled
def digests_of(hashes: HostArray, labels: HostArray) -> HostArray:
    """Return an odd digest of each row's hash and label. Saved models hold these."""
    digests = np.empty(len(hashes), np.uint64)
    for row in range(len(hashes)):
        digests[row] = scramble(hashes[row], labels[row]) | np.uint64(1)
    return digests


def copy_numbers(digests: HostArray) -> HostArray:
    """Number the copies of each digest from 0."""
    ordered = np.sort(digests)  # many times quicker than an argsort, and copies are usually few
    return _number_copies(digests, ordered[1:][ordered[1:] == ordered[:-1]])


@compiled
def _number_copies(digests: HostArray, repeated: HostArray) -> HostArray:
    """Count the sightings of the `repeated` digests, in a hash table with linear probing."""
    numbers = np.zeros(len(digests), np.int64)
    if not len(repeated):
        return numbers
    size = 2 * len(repeated)
    values = np.empty(size, np.uint64)
    n_seen = np.full(size, _END, np.int64)
    for value in repeated:
        place = _probe(value, values, n_seen)
        values[place] = value
        n_seen[place] = 0
    for row, value in enumerate(digests):
        place = _probe(value, values, n_seen)
        if n_seen[place] != _END:
            numbers[row] = n_seen[place]
            n_seen[place] += 1
    return numbers


@inlined
def _probe(value: int, values: HostArray, n_seen: HostArray) -> int:
    """Return the place of a value, or the free one where it would go."""
    place = _bucket(value, values)
    while n_seen[place] != _END and values[place] != value:
        place = place + 1 if place + 1 < len(values) else 0
    return place


@inlined
def _bucket(value: int, heads: HostArray) -> int:
    return integer(((scramble(value, 0) >> unsigned(32)) * unsigned(len(heads))) >> unsigned(32))


@compiled
def _chain(values: HostArray) -> tuple[HostArray, HostArray]:
    """Return each bucket's first row and each row's next, in ascending order."""
    heads = np.full(len(values) + 1, _END, np.int32)
    following = np.full(len(values), _END, np.int32)
    for row in range(len(values) - 1, -1, -1):
        if values[row]:
            bucket = _bucket(values[row], heads)
            following[row] = heads[bucket]
            heads[bucket] = row
    return heads, following


@compiled
def _match(
    heads: HostArray, following: HostArray, values: HostArray, wanted: HostArray, order: HostArray
) -> HostArray:
    rows = np.empty(len(wanted), np.int32)
    row = _END
    for step, place in enumerate(order):
        if not step or wanted[place] != wanted[order[step - 1]]:
            row = heads[_bucket(wanted[place], heads)]
        elif row != _END:
            row = following[row]
        while row != _END and values[row] != wanted[place]:
            row = following[row]
        rows[place] = row
    return rows


@compiled
def _find_all(
    heads: HostArray, following: HostArray, values: HostArray, wanted: HostArray
) -> HostArray:
    rows = np.empty(0, np.int32)
    n_found = 0
    for _ in range(2):  # the first pass counts
        rows = np.empty(n_found, np.int32)
        n_found = 0
        for value in wanted:
            row = heads[_bucket(value, heads)]
            while row != _END:
                if values[row] == value:
                    if len(rows):
                        rows[n_found] = row
                    n_found += 1
                row = following[row]
    return rows


@compiled
def _link(heads: HostArray, following: HostArray, values: HostArray, rows: HostArray) -> None:
    for row in rows:
        bucket = _bucket(values[row], heads)
        following[row] = heads[bucket]
        heads[bucket] = row


@compiled
def _unchain(heads: HostArray, following: HostArray, values: HostArray, rows: HostArray) -> None:
    """Sweep each chain once, however many of its rows go."""
    buckets = np.empty(len(rows), np.int64)
    for place, row in enumerate(rows):
        buckets[place] = _bucket(values[row], heads)
        values[row] = 0
    for place, bucket in enumerate(buckets):
        last = _END
        row = _END if following[rows[place]] == _UNCHAINED else heads[bucket]
        while row != _END:
            after = following[row]
            if values[row]:
                last = row
            elif last == _END:
                heads[bucket] = after
                following[row] = _UNCHAINED
            else:
                following[last] = after
                following[row] = _UNCHAINED
            row = after
