"""Own the records of an exact forest's large nodes, which `kernels.cpu.records` describes."""

import numpy as np

from mumi_gpu._data.tables import Encoded
from mumi_gpu._training import growth
from mumi_gpu.kernels import Device, DeviceArray, HostArray
from mumi_gpu.kernels.exact import release_records
from mumi_gpu.kernels.grow import Recording, SplitRule
from mumi_gpu.kernels.records import NO_RECORD, Pool, Records, new_records, record_bytes

# Records save time and change no tree, so their memory can be chosen: the larger of these.
_ANY_FOREST_BYTES = 512 << 20
_BYTES_PER_ENTRY = 8
# With fewer, reading a node's rows again is about as quick as reading its record.
_ROWS_PER_CLASS = 20


class RecordPool:
    """Kernels take and release records without the host, which learns of that when it `settles`."""

    def __init__(
        self, device: Device, n_trees: int, n_entries: int, n_classes: int, rule: SplitRule
    ) -> None:
        xp = device.xp
        self.device = device
        size = record_bytes(rule.max_features, n_classes)
        budget = max(_ANY_FOREST_BYTES, _BYTES_PER_ENTRY * n_entries)
        worthwhile = max(rule.most_sorted + 1, _ROWS_PER_CLASS * n_classes)
        self.records = new_records(xp.zeros, 0, rule.max_features, n_classes)
        self.pool = Pool(
            links=xp.full(n_trees, NO_RECORD, np.int32),
            n_trees=n_trees,
            free=xp.zeros(0, np.int32),
            n_free=0,
            balance=device.counters(1, np.int32),
            least_rows=max(worthwhile, 2 * n_entries * size // budget),
        )
        # One-hot columns make long chains of large nodes, so ask for more where that costs nothing.
        wanted = (4 if device.has_lazy_pages else 1) * self._likely_records(n_entries)
        self._reserve(min(wanted, int(device.spare_bytes()) // (2 * size)))

    def trim(self) -> None:
        """Give up most unused records. After a fit, those are the last ones."""
        pool = self.pool
        n_used = len(self.pool.free) - self.pool.n_free
        n_kept = min(len(pool.free), n_used + n_used // 4 + 64)

        def shorter(array: DeviceArray, length: int) -> DeviceArray:
            return array[:length] if self.device.has_lazy_pages else array[:length].copy()

        self.records = Records(*(shorter(part, n_kept) for part in self.records))
        links = shorter(pool.links, pool.n_trees + 2 * n_kept)
        free = shorter(pool.free, n_kept)
        free[: n_kept - n_used] = self.device.xp.arange(n_used, n_kept, dtype=np.int32)
        self.pool = pool._replace(links=links, free=free, n_free=n_kept - n_used)

    def release(self, links: DeviceArray, largest: int) -> None:
        """Blank and free the records at these links, and all below them. The pool must be settled.

        The `largest` of their nodes has so many entries.
        """
        # A new counter lies beside the request's others, and can be read with them.
        self._restart(self.pool.n_free)
        release_records(self.device, links, largest, self.records, self.pool)

    def settle(self, balance: HostArray | None = None) -> None:
        """Count the free records, from the pool's `balance` if the caller has fetched it."""
        n_gained = int(self.pool.balance[0] if balance is None else balance[0])
        self._restart(max(self.pool.n_free + n_gained, 0))

    def grow(
        self,
        row_keys: DeviceArray,
        links: DeviceArray,
        batch: growth.TreeBatch,
        device: Device,
        table: Encoded,
        rows: DeviceArray,
    ) -> growth.Grown:
        """Grow subtrees, and put their records at `links`.

        A batch that the host waits for anyway is grown again if the records run out. In any other,
        some nodes then have none, and get one when a request next reaches them.
        """
        wanted = self._likely_records(int(batch.offsets[-1]))
        if batch.is_packed or wanted > self.pool.n_free:
            self.settle()
        while True:
            self._reserve(wanted)
            recording = Recording(row_keys, links, self.records, self.pool)
            grown = growth.grow(batch, device, table, rows, recording)
            if not batch.is_packed:
                return grown
            n_free = self.pool.n_free
            n_taken = -int(self.pool.balance[0])
            if n_taken <= n_free:
                self._restart(n_free - n_taken)
                return grown
            for part in self.records:
                part[self.pool.free[:n_free]] = 0
            self._restart(n_free)
            wanted = 2 * n_free + 1

    def _restart(self, n_free: int) -> None:
        """Note how many records are free, and give the kernels a new counter of changes to that."""
        self.pool = self.pool._replace(n_free=n_free, balance=self.device.counters(1, np.int32))

    def _likely_records(self, n_entries: int) -> int:
        return 3 * n_entries // self.pool.least_rows

    def _reserve(self, n_wanted: int) -> None:
        """Make the pool larger if it has too few free records. It must then be settled."""
        xp = self.device.xp
        pool = self.pool
        n_old = len(self.pool.free)
        if n_wanted <= pool.n_free:
            return
        n_new = max(n_wanted - pool.n_free, n_old // 4)

        def longer(array: DeviceArray, by: int) -> DeviceArray:
            copy = xp.zeros((len(array) + by, *array.shape[1:]), array.dtype)
            copy[: len(array)] = array
            return copy

        self.records = Records(*(longer(part, n_new) for part in self.records))
        # The new ones go under the others, so that the lowest numbers are taken first.
        free = xp.zeros(n_old + n_new, np.int32)
        n_free = pool.n_free + n_new
        free[:n_new] = xp.arange(n_old + n_new - 1, n_old - 1, -1, dtype=np.int32)
        free[n_new:n_free] = pool.free[: pool.n_free]
        self.pool = pool._replace(links=longer(pool.links, 2 * n_new), free=free, n_free=n_free)
