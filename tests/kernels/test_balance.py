"""No block's work grows with the size of a node, so a large node can fill a card."""

import numpy as np
import pytest

from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu.kernels import tiling
from tests.helpers import blobs, fit, without

# The larger table has eight times the rows. Searches and the depth of a tree add a logarithm.
SIZES = (1500, 12_000)
MOST_GROWTH = 2
CASES = {
    "exact": (MUMIForestClassifier, {"method": "exact", "max_depth": 4}),
    "exact regressor": (MUMIForestRegressor, {"method": "exact", "max_depth": 4}),
    "whole trees": (MUMIForestClassifier, {"max_depth": 4, "cell_size": 10**6}),
    "large leaves": (MUMIForestClassifier, {"max_depth": 1}),
    # Even the smaller table must give enough nodes to fill a block.
    "many nodes": (MUMIForestClassifier, {"splitter": "random", "cell_size": 10**6}),
}


def _row_at_the_root(model, X):
    """Return the row nearest to the first root's threshold. An exact root depends on that row."""
    return np.abs(X[:, 0] - model.to_sklearn().estimators_[0].tree_.threshold[0]).argmin()


def _busiest_blocks(cupy, n_rows, kind, params):
    """Return the most memory accesses by one block, for each kernel of a fit and some requests."""
    X, y = blobs(n_rows, 1, 2)
    cupy.emulator.busiest.clear()
    model = fit(X, y, "gpu", kind=kind, n_estimators=2, **params)
    for n_others in (0, 0, 0, 15) if model.seed_ is not None else (0, 15):
        rows = [_row_at_the_root(model, X), *range(n_others)]
        model.unlearn(X[rows], y[rows])
        X, y = without(X, y, rows)
    return dict(cupy.emulator.busiest)


@pytest.fixture
def large_card(emulated, monkeypatch):
    """Blocks loop over their work only when the card is full, and this one never is."""
    monkeypatch.setattr(emulated, "n_multiprocessors", 10**4)
    monkeypatch.setattr(tiling, "THREADS", 32)
    return emulated


def _growth(cupy, case):
    small, large = (_busiest_blocks(cupy, n_rows, *CASES[case]) for n_rows in SIZES)
    # A block that does less than one with a tile of rows does not hold up its launch.
    floor = 8 * tiling.tile_size()
    return {name: max(large[name], floor) / max(small.get(name, 0), floor) for name in large}


@pytest.mark.parametrize("case", CASES)
def test_no_blocks_work_grows_with_a_node(large_card, case):
    growth = _growth(large_card, case)
    assert {name: ratio for name, ratio in growth.items() if ratio > MOST_GROWTH} == {}
    if case.startswith("exact"):
        assert {"fill_tiles", "refill_tiles"} <= growth.keys()


def test_a_node_that_is_left_to_one_block_is_noticed(large_card, monkeypatch):
    monkeypatch.setattr(tiling, "BINNED_TILES", 1000)
    growth = _growth(large_card, "exact")
    assert min(growth["grow_trees"], growth["find_stale_nodes"]) > MOST_GROWTH


def test_a_reduction_along_long_rows_is_noticed(emulated):
    emulated.emulator.busiest.clear()
    emulated.ones((2, 5000), np.int32).sum(axis=1)
    assert emulated.emulator.busiest == {"reduction": 5000}
