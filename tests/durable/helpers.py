import numpy as np

from mumi_gpu import DurableModel
from mumi_gpu._estimator.whole.wrappers import forests_in
from tests.helpers import assert_same_state, assert_tidy, snapshot


def writers_forests(live):
    return live._writer.use(forests_in)


def assert_in_step(*handles):
    """Each handle's two replicas have the file's trees, and any leaf index is in order."""
    path = handles[0].path
    with DurableModel.open(path, device="cpu") as fresh:
        expected = forests_in(fresh.snapshot())
    for live in handles:
        served = live._reader.use(forests_in)
        for own, working, wanted in zip(served, writers_forests(live), expected, strict=True):
            assert_same_state(snapshot(working), snapshot(wanted))
            assert own._model.forest.has_same_trees(wanted._model.forest)
            assert own.fingerprint_ == wanted.fingerprint_
            assert_tidy(own)
            assert_tidy(working)


class Table:
    """Makes random requests, and keeps the rows that a model should then have."""

    def __init__(self, X, y, n_trained, weights=None, seed=0):
        self.X = X
        self.y = y
        self.weights = weights
        self.held = np.arange(len(y)) < n_trained
        self.rng = np.random.default_rng(seed)

    def rows(self, numbers=None):
        numbers = np.flatnonzero(self.held) if numbers is None else numbers
        weights = None if self.weights is None else self.weights[numbers]
        return {
            "X": self.X[numbers],
            "y": self.y[numbers],
            "ids": numbers,
            "sample_weight": weights,
        }

    def pick(self, held, most=2):
        size = self.rng.integers(1, most + 1)
        return self.rng.choice(np.flatnonzero(self.held == held), size, replace=False)

    def request(self, live):
        kind = self.rng.choice(["unlearn", "learn", "replace", "sync"], p=[0.5, 0.3, 0.1, 0.1])
        if kind == "replace":
            return live.learn(**self.rows(self.pick(True)), replace=True)
        gone = self.pick(True)
        new = self.pick(False)
        self.held[gone] = kind == "learn"
        self.held[new] = kind != "unlearn"
        if kind == "unlearn":
            return live.unlearn(ids=gone)
        return live.learn(**self.rows(new)) if kind == "learn" else live.sync(**self.rows())
