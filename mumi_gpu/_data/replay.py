"""Draw again the bootstrap samples that scikit-learn drew."""

from typing import NamedTuple

import numpy as np

from mumi_gpu.kernels import HostArray


class Replay(NamedTuple):
    """Valid only for the rows in their training order, which `_training.verification` checks."""

    seeds: list[int]
    n_rows: int
    n_draws: int
    chances: HostArray | None  # in proportion, if the rows were drawn by weight

    def draws(self, tree: int) -> HostArray:
        """Return how often a tree drew each row."""
        rng = np.random.RandomState(self.seeds[tree])
        if self.chances is None:
            rows = rng.randint(0, self.n_rows, self.n_draws)
        else:  # as `choice` does, but in order, which is many times faster on large tables
            cumulative = np.cumsum(self.chances / self.chances.sum())
            cumulative /= cumulative[-1]
            rows = cumulative.searchsorted(np.sort(rng.random_sample(self.n_draws)), "right")
        return np.bincount(rows, minlength=self.n_rows)
