"""Our grower against scikit-learn's trees, brute force and the laws of its random choices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

from mumi_gpu._data.tables import encode
from mumi_gpu._forest.trees import Trees, split_gains
from mumi_gpu._training import growth
from mumi_gpu._training.bags import PoissonBags, most_weight, rounded, step_for
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import select_device
from mumi_gpu.kernels.cpu.scoring import portable_log2
from mumi_gpu.kernels.grow import SplitRule
from tests.helpers import blobs


def _grow(X, y, rule, n_trees=1, max_depth=99, weights=None, device="cpu"):
    device = select_device(device, 1)
    weights = np.tile(np.ones(len(y)) if weights is None else weights, (n_trees, 1))
    table, rows = encode(device, X, slice(None), False), (y.astype(np.int32), weights)
    params, seeds = TreeParams(rule, max_depth, None, False, 0), growth.tree_seeds(5, 0, n_trees)
    batch = growth.whole_trees(device, *map(device.to_device, rows), seeds, y.max() + 1, params)
    grown = growth.grow(batch, device, table, batch.samples.rows).trees.map_arrays(device.to_host)
    return [
        Trees.from_links(
            np.where(t.left, t.left, -1),
            t.left + 1,
            t.feature,
            t.missing_right,
            t.threshold,
            t.counts,
        )[0]
        for t in grown.one_by_one()
    ]


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize(
    ("n_classes", "min_leaf", "decrease"), [(2, 12, 0), (4, 20, 0), (3, 8, 0.01)]
)
def test_trees_equal_sklearns_when_nothing_is_random(
    device, entropy, n_classes, min_leaf, decrease
):
    X, y = blobs(400, 5, n_classes)
    weights = np.random.default_rng(0).integers(1, 1000, 400).astype(float)  # so that no scores tie
    rule = SplitRule(5, 2, min_leaf, decrease * weights.sum(), entropy, False)
    (ours,) = _grow(X, y, rule, max_depth=4, weights=weights, device=device)
    theirs = (
        DecisionTreeClassifier(
            criterion="entropy" if entropy else "gini",
            max_depth=4,
            min_samples_leaf=min_leaf,
            min_impurity_decrease=decrease,
        )
        .fit(X, y, weights)
        .tree_
    )
    splits = theirs.children_left >= 0
    assert splits.sum() > 3
    np.testing.assert_allclose(
        np.sort(ours.threshold[ours.left > 0]), np.sort(theirs.threshold[splits]), atol=1e-6
    )
    np.testing.assert_array_equal(
        np.sort(ours.counts[ours.left == 0].sum(1)),
        np.sort(theirs.weighted_n_node_samples[~splits]),
    )


@given(st.integers(0, 10**6), st.integers(2, 40))
def test_the_first_split_is_the_best_one_with_missing_values(seed, n_rows):
    X, y = blobs(n_rows, 3, 2, seed, missing=0.3)

    def weighted_gini(rows):
        return rows.sum() - (np.bincount(y[rows]) ** 2).sum() / rows.sum()

    sides = [
        (x <= cut) | (np.isnan(x) & left)
        for x in X.T
        for cut in x[~np.isnan(x)]
        for left in (False, True)
    ]
    gains = [
        weighted_gini(s | ~s) - weighted_gini(s) - weighted_gini(~s)
        for s in sides
        if 0 < s.sum() < n_rows
    ]
    (tree,) = _grow(X, y, SplitRule(3, 2, 1, 0.0, False, False), max_depth=1)
    assert split_gains(tree, False).tolist() == pytest.approx(
        [max(gains)] if gains else [], abs=1e-9
    )


@pytest.mark.parametrize("n_features", [3, 7, 28])
def test_features_are_sampled_uniformly(n_features):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    X = y[:, None] + rng.normal(size=(200, 1)) * np.geomspace(0.3, 3, n_features)
    gains = [
        split_gains(_grow(x[:, None], y, SplitRule(1, 2, 1, 0.0, False, False), 1, 1)[0], False)[0]
        for x in X.T
    ]
    X = X[:, np.argsort(gains)][:, np.diff(np.sort(gains), prepend=0) > 0]
    roots = [
        tree.feature[0] for tree in _grow(X, y, SplitRule(2, 2, 1, 0.0, False, False), 2000, 1)
    ]
    # The better of two distinct features is the one of rank r with a chance in proportion to r.
    ranks = np.arange(X.shape[1])
    seen = np.bincount(roots, minlength=len(ranks))
    assert seen[0] == 0
    assert stats.chisquare(seen[1:], 2000 * ranks[1:] / ranks.sum()).pvalue > 0.001


def test_random_thresholds_are_uniform():
    X, y = np.array([[2.0], [6.0]]), np.array([0, 1])
    cuts = [tree.threshold[0] for tree in _grow(X, y, SplitRule(1, 2, 1, 0.0, False, True), 500)]
    assert stats.kstest(cuts, stats.uniform(2, 4).cdf).pvalue > 0.001


@pytest.mark.parametrize("rate", [0.1, 1.0, 30.0])
def test_draws_are_poisson_and_independent_between_trees(device, rate):
    device = select_device(device, 1)
    bags = PoissonBags(device, np.arange(20_000, dtype=np.uint64), np.full(20_000, rate), True)
    draws = device.to_host(bags.draws(growth.tree_seeds(1, 0, 2))).ravel()
    values = np.arange(draws.max() + 1)
    observed = np.cumsum(np.bincount(draws.astype(int))) / len(draws)
    np.testing.assert_allclose(observed, stats.poisson(rate).cdf(values), atol=0.01)
    assert abs(np.corrcoef(draws.reshape(2, -1))[0, 1]) < 0.03


@given(st.integers(0, 10**6), st.integers(2, 500), st.integers(1, 6))
def test_small_nodes_split_as_sorted_ones_do(seed, n_rows, min_leaf):
    # Halved weights give the same scores, halved exactly, but are not whole and so must be sorted.
    (X, y), weights = blobs(n_rows, 7, 2, seed), np.random.default_rng(seed).choice([1, 3], n_rows)
    rule = SplitRule(3, 2, min_leaf, 0.0, False, False)
    (whole,), (halved,) = (_grow(X, y, rule, weights=weights * scale) for scale in (1, 0.5))
    for first, second in zip(whole, halved._replace(counts=2 * halved.counts), strict=True):
        np.testing.assert_array_equal(first, second)


@given(st.floats(1e-300, 1e300))
def test_our_log2_is_accurate(value):
    assert portable_log2(value) == pytest.approx(np.log2(value), rel=1e-15, abs=1e-15)


@given(st.integers(0, 10**6))
def test_weights_add_up_alike_in_any_order(seed):
    rng = np.random.default_rng(seed)
    wanted = np.exp(rng.normal(size=500) * 12)
    weights = rounded(wanted, step_for(most_weight(wanted, np.ones(500)))).astype(float)
    assert weights.min() > 0
    np.testing.assert_allclose(weights, wanted, rtol=1e-7, atol=1e-13 * wanted.sum())
    assert len({rng.permutation(weights).cumsum()[-1] for _ in range(20)}) == 1
