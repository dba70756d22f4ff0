"""Own the records of an exact forest's large nodes, which `kernels.cpu.binned_split` describes."""

import numpy as np

from mumi_gpu._data.tables import Encoded
from mumi_gpu._training import growth
from mumi_gpu.kernels import Array, Device
from mumi_gpu.kernels.cpu.binned_split import NO_RECORD, RANGE_AT, TOTALS, Pool, Records
from mumi_gpu.kernels.cpu.targets import HIGH, LOW, mean_of
from mumi_gpu.kernels.grow import Recording, SplitRule, new_records

# Records save time and change no tree, so their memory can be chosen: the larger of these.
_ANY_FOREST_BYTES = 512 << 20
_BYTES_PER_ENTRY = 8
# With fewer, reading a node's rows again is about as quick as reading its record.
_ROWS_PER_CLASS = 20


class RecordPool:
    def __init__(
        self, device: Device, n_trees: int, n_entries: int, n_classes: int, rule: SplitRule
    ) -> None:
        xp, self.device = device.xp, device
        record_bytes = sum(part.nbytes for part in new_records(np, 1, rule.max_features, n_classes))
        budget = max(_ANY_FOREST_BYTES, _BYTES_PER_ENTRY * n_entries)
        worthwhile = max(rule.most_sorted + 1, _ROWS_PER_CLASS * n_classes)
        least_rows = max(worthwhile, 2 * n_entries * record_bytes // budget)
        self.records = new_records(xp, 0, rule.max_features, n_classes)
        links, free = xp.full(n_trees, NO_RECORD, np.int32), xp.zeros(0, np.int32)
        self.pool = Pool(links, n_trees, free, xp.zeros(1, np.int32), least_rows)
        self._n_free = 0
        # One-hot columns make long chains of large nodes. Pages that stay zero cost a CPU nothing.
        most = int(device.spare_bytes()) // (2 * record_bytes)
        self._reserve(min(4 * self._likely_records(n_entries), most))

    def trim(self) -> None:
        """Give up most unused records. After a fit, those are the last ones."""
        pool, n_used = self.pool, len(self.pool.free) - self._n_free
        n_kept = min(len(pool.free), n_used + n_used // 4 + 64)
        self.records = Records(*(part[:n_kept] for part in self.records))
        self.pool = pool._replace(
            links=pool.links[: pool.n_trees + 2 * n_kept], free=pool.free[:n_kept]
        )
        self._n_free = 0
        self._push(self.device.xp.arange(n_used, n_kept, dtype=np.int32))

    def leaf_counts(self, records: Array, regression: bool) -> Array:
        """Return what these records' nodes hold as leaves."""
        heads = self.records.head.take(self.device.to_device(records), axis=0)
        if not regression:
            return heads[:, TOTALS:-1].astype(np.float32)
        low, high, first, second = (
            heads[:, at, None] for at in (RANGE_AT + LOW, RANGE_AT + HIGH, TOTALS, TOTALS + 1)
        )
        return self.device.xp.concatenate(
            [first + second, mean_of(low, high, first, second)], axis=1
        )

    def release(self, links: Array) -> None:
        """Blank and free the records at these links, and all below them."""
        pool, xp, levels = self.pool, self.device.xp, []
        children = pool.links[pool.n_trees :].reshape(-1, 2)
        level = pool.links.take(self.device.to_device(links[links != NO_RECORD]))
        while len(level := level[level != NO_RECORD]):
            levels.append(level)
            level = children.take(level, axis=0)
        if levels:
            freed = xp.concatenate(levels)
            self._blank(freed)
            self._push(freed)

    def grow(
        self,
        row_keys: Array,
        links: Array,
        batch: growth.TreeBatch,
        device: Device,
        table: Encoded,
        rows: Array,
    ) -> growth.Grown:
        """Grow subtrees, and put their records at `links`."""
        wanted = self._likely_records(int(batch.offsets[-1]))
        while True:
            self._reserve(wanted)
            own_links = device.to_device(links.astype(np.int32))
            recording = Recording(row_keys, own_links, self.records, self.pool)
            grown = growth.grow(batch, device, table, rows, recording)
            if (n_left := int(self.pool.n_free[0])) >= 0:
                self._n_free = n_left
                return grown
            self._blank(self.pool.free[: self._n_free])
            wanted = 2 * self._n_free + 1

    def _likely_records(self, n_entries: int) -> int:
        return 3 * n_entries // self.pool.least_rows

    def _blank(self, records: Array) -> None:
        for part in self.records:
            part[records] = 0

    def _push(self, records: Array) -> None:
        self.pool.free[self._n_free : self._n_free + len(records)] = records
        self.pool.n_free[0] = self._n_free = self._n_free + len(records)

    def _reserve(self, n_wanted: int) -> None:
        if n_wanted <= self._n_free:
            return
        xp, n_old = self.device.xp, len(self.pool.free)
        n_new = max(n_wanted - self._n_free, n_old // 4)

        def longer(array: Array, by: int) -> Array:
            copy = xp.zeros((len(array) + by, *array.shape[1:]), array.dtype)
            copy[: len(array)] = array
            return copy

        self.records = Records(*(longer(part, n_new) for part in self.records))
        links, free = longer(self.pool.links, 2 * n_new), longer(self.pool.free, n_new)
        self.pool = self.pool._replace(links=links, free=free)
        # Under the others, so that the lowest numbers are taken first.
        older, self._n_free = free[: self._n_free].copy(), 0
        self._push(xp.arange(n_old + n_new - 1, n_old - 1, -1, dtype=np.int32))
        self._push(older)
