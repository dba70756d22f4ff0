"""Tell whether rows are a forest's training rows beyond doubt, and not only nearly so."""

import numpy as np

from mumi_gpu._data.replay import Replay
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training.params import Sampling
from mumi_gpu._training.target_check import find_target_mismatch
from mumi_gpu._training.verification import replays
from mumi_gpu.kernels import HostArray


class _EveryRowOnce(Replay):
    def draws(self, tree: int) -> HostArray:
        return np.ones(self.n_rows, np.int64)


def are_certainly_its_rows(forest: Forest, store: RowStore, sampling: Sampling) -> bool:
    """The trainer's draws of them must give every count and mean of every tree."""
    n_rows = len(store.labels)
    replay = store.replay if sampling.bootstrap else _EveryRowOnce([], n_rows, n_rows, None)
    return (
        replay is not None
        and replays(forest, store, sampling, replay, most=None)
        and find_target_mismatch(forest, store, sampling, every_tree=True) is None
    )
