"""Each tuned CPU path gives exactly what the plain code gives, alone and with all the others."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest.forest import Forest
from mumi_gpu._training import growth
from mumi_gpu.kernels import Cpu, Task
from mumi_gpu.kernels.cpu import sorted_scan, split
from mumi_gpu.kernels.cpu.samples import new_node_scratch, new_samples
from mumi_gpu.kernels.cpu.tuned import paths, radix_sort, rank_sort, small_nodes
from mumi_gpu.kernels.cpu.tuned.vectors import LANES
from mumi_gpu.kernels.grow import Samples, SplitRule
from mumi_gpu.kernels.rows import encode_rows
from tests.helpers import assert_same_state, fit, fit_regressor, snapshot

CPU = Cpu(1)
SEEDS = st.integers(0, 2**32 - 1)
REGRESSION = 0  # in place of a number of classes
SEARCHES = ["two_values", "few_values", "rank_sort", "radix_sort", "two_classes"]
GROWTH = ["small_nodes", *SEARCHES, "column_copy"]
BINS = ["edge_vectors", "packed_bins"]
WALK = ["vector_walk", "register_rows", "two_class_votes"]


def _choices(names, also=0):
    """Return each of these paths alone, and then all paths together."""
    return {name: paths.BY_NAME[name] | also for name in names} | {"all": paths.ALL}


def _table(rng, n_rows, n_classes, missing, n_features=8):
    """Return columns that are continuous, small integers, binary and clustered, and outcomes."""
    X = rng.normal(size=(n_rows, n_features))
    signal = X[:, :4].sum(axis=1) + rng.normal(size=n_rows)
    X[:, 1::4] = (X[:, 1::4] * rng.choice([1, 12])).round()
    X[:, 2::4] = X[:, 2::4] > 0.5
    X[:, 3::4] = np.where(X[:, 3::4] > 2, 1e30, 1 + X[:, 3::4] / 1e4)
    X[rng.random(X.shape) < missing] = np.nan
    y = signal if n_classes == REGRESSION else signal.argsort().argsort() * n_classes // n_rows
    return X.astype(np.float32), y


def _weights(rng, n_rows):
    """Small whole weights can be packed into words, and heavy or fractional ones cannot."""
    return (rng.integers(1, 4, n_rows) * rng.choice([1, 1, 1, 700, 0.125])).astype(np.float32)


def _rule(rng, n_classes):
    return SplitRule(
        max_features=int(rng.integers(1, 4)),
        min_split=2,
        min_leaf=int(rng.choice([1, 1, 5])),
        min_gain=0.0,
        entropy=bool(n_classes != REGRESSION and rng.random() < 0.2),
        random_splits=bool(rng.random() < 0.1),
        min_weight=float(rng.choice([0, 0, 0, 6])),
    )


class _Node:
    """One node's rows, as the searches take them."""

    def __init__(self, X, y, weights, n_classes, rule):
        self.n_rows, self.n_features = X.shape
        self.rule = rule
        regression = n_classes == REGRESSION
        cells = encode_rows(CPU, X, double=False).ravel()
        self.samples = new_samples(cells, self.n_rows, self.n_features, rule, regression)
        self.samples.starts[:] = np.arange(self.n_rows) * self.n_features
        self.samples.weights[:] = weights
        self.samples.labels[:] = 0 if regression else y
        if regression:
            self.samples.targets[:] = y
        task = Task.of(regression)
        self.counts = np.zeros(task.n_counts(n_classes), task.count_type)
        self.scratch = new_node_scratch(self.n_rows, len(self.counts))

    def best_split(self, seed, enabled):
        self.samples.constant[:] = 0
        n_classes = split.open_node(
            self.samples, 0, self.n_rows, self.scratch, self.counts, enabled
        )
        tuning = split.new_tuning(enabled, self.n_rows, len(self.counts))
        return split.best_split(
            self.samples,
            0,
            self.n_rows,
            self.scratch,
            tuning,
            n_classes,
            self.n_features,
            self.rule,
            np.uint64(seed),
        )

    def best_small_split(self, seed):
        self.samples.constant[:] = 0
        scratch = small_nodes.new_small_scratch()
        return small_nodes.best_small_split(
            self.samples,
            0,
            self.n_rows,
            self.scratch.totals,
            scratch,
            self.n_features,
            self.rule,
            np.uint64(seed),
        )


def test_every_path_is_compared_here():
    assert sorted(GROWTH + BINS + WALK) == sorted(paths.BY_NAME)
    assert paths.enabled == paths.ALL


@given(SEEDS, st.sampled_from([2, 17, 192, 193, 600, 5000]), st.sampled_from([1, 4, 20, 32]))
def test_every_sort_agrees_with_numpy(seed, n, bits):
    rng = np.random.default_rng(seed)
    keys = rng.integers(2**bits, size=n + LANES).astype(np.uint32)
    keys[0] = rng.choice([2**32 - 1, keys[1] ^ 1])  # an outlier leaves the others in one cluster
    expected = np.sort(keys[:n].astype(np.uint64) << 32 | np.arange(n, dtype=np.uint64))
    plain, tuned, spare = np.zeros((3, n), np.uint64)
    sorted_scan.sort_column(keys, n, plain, spare)
    if n <= rank_sort.MOST_KEYS:
        rank_sort.sort_column(keys, n, tuned, np.empty(rank_sort.SCRATCH_SHAPE, np.uint32))
    else:
        span = int(keys[:n].min()), int(keys[:n].max())
        radix_sort.sort_column(
            keys, n, *span, tuned, spare, np.empty(radix_sort.SCRATCH_SHAPE, np.uint32)
        )
    np.testing.assert_array_equal(plain, expected)
    np.testing.assert_array_equal(tuned, expected)


@pytest.mark.parametrize("n_classes", [REGRESSION, 2, 5])
@given(seed=SEEDS)
def test_each_search_finds_the_plain_split_and_score(n_classes, seed):
    rng = np.random.default_rng(seed)
    for n_rows in (5, 12, 40, 192, 193, 700):
        X, y = _table(rng, n_rows, n_classes, missing=rng.choice([0, 0, 0.2]))
        node = _Node(X, y, _weights(rng, n_rows), n_classes, _rule(rng, n_classes))
        plain = node.best_split(seed, 0)
        for name, enabled in _choices(SEARCHES).items():
            assert node.best_split(seed, enabled) == plain, name


@pytest.mark.parametrize("n_classes", [REGRESSION, 2])
@given(seed=SEEDS, min_leaf=st.sampled_from([1, 1, 4]))
def test_a_small_node_finds_the_plain_split_and_score(n_classes, seed, min_leaf):
    rng = np.random.default_rng(seed)
    for n_rows in (2, 3, 7, 8, 16, 17, 33, 100, 208):
        X, y = _table(rng, n_rows, n_classes, missing=0)
        rule = SplitRule(int(rng.integers(1, 4)), 2, min_leaf, 0.0, False, False)
        node = _Node(X, y, rng.integers(1, 9, n_rows), n_classes, rule)
        plain = node.best_split(seed, 0)
        assert node.best_small_split(seed) == plain


def _grow(rng, X, y, n_classes, n_trees):
    """Return a function that grows the same trees each time, each on all the rows."""
    task = Task.of(n_classes == REGRESSION)
    rows = np.tile(np.arange(len(y), dtype=np.int32), n_trees)
    offsets = np.arange(n_trees + 1) * len(y)
    labels = np.zeros_like(rows) if task.is_regression else y[rows].astype(np.int32)
    batch = growth.TreeBatch(
        task=task,
        samples=Samples(
            rows, labels, _weights(rng, len(rows)), offsets, np.diff(offsets).astype(np.int32)
        ),
        offsets=offsets,
        seeds=rng.integers(2**63, size=n_trees, dtype=np.uint64),
        max_depths=np.full(n_trees, 99, np.int32),
        n_classes=n_classes,
        rule=_rule(rng, n_classes),
        targets=y[rows] if task.is_regression else None,
    )
    keys = encode_rows(CPU, X, double=False)
    return lambda: growth.grow(batch, CPU, Encoded(keys, keys), rows).trees


@pytest.mark.parametrize("n_classes", [REGRESSION, 2, 5])
@given(seed=SEEDS, n_rows=st.sampled_from([9, 150, 500]), missing=st.sampled_from([0, 0, 0.1]))
def test_each_path_grows_the_plain_trees(n_classes, seed, n_rows, missing):
    rng = np.random.default_rng(seed)
    grow = _grow(rng, *_table(rng, n_rows, n_classes, missing), n_classes, n_trees=2)
    with paths.only(0):
        plain = grow()
    for name, enabled in _choices(GROWTH).items():
        with paths.only(enabled):
            for tuned, expected in zip(grow(), plain, strict=True):
                np.testing.assert_array_equal(tuned, expected, name)


@pytest.mark.parametrize("n_classes", [REGRESSION, 2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_each_path_keeps_the_plain_records_of_an_exact_forest(n_classes, seed):
    rng = np.random.default_rng(seed)
    X, y = _table(rng, 2500, n_classes, missing=0.1 * (seed == 1))
    weights = rng.integers(1, 40, len(y)) / 8 if seed == 2 else None
    train = fit_regressor if n_classes == REGRESSION else fit

    def state_after_requests():
        model = train(X, y, sample_weight=weights, method="exact", n_estimators=2, max_depth=5)
        for row in range(5):
            model.unlearn(X[row], y[row])
        return snapshot(model)

    with paths.only(0):
        plain = state_after_requests()
    for enabled in _choices(BINS).values():
        with paths.only(enabled):
            assert_same_state(state_after_requests(), plain)


@pytest.mark.parametrize("n_classes", [REGRESSION, 2, 5])
@given(seed=SEEDS)
def test_each_path_gives_the_plain_leaves_and_votes(n_classes, seed):
    rng = np.random.default_rng(seed)
    n_features = int(rng.choice([4, 32, 33, 128, 129]))
    n_trees = int(rng.choice([1, 16, 37]))
    X, y = _table(rng, 200, n_classes, 0.05, n_features)
    trees = _grow(rng, X[:60], y[:60], n_classes, n_trees)()
    weights = rng.random(n_trees) + 0.1 if rng.random() < 0.3 else np.ones(n_trees)
    forest = Forest.build(trees, weights, n_trees, n_features, CPU)
    keys = encode_rows(CPU, X[-rng.choice([1, 3, 200]) :], double=False)

    def results():
        _, early_winners = forest.tally(keys, soft=False, early_exit=True)
        hard = forest.tally(keys, soft=False)
        soft = forest.tally(keys, soft=True)
        return forest.find_leaves(keys), early_winners, *hard, *soft

    with paths.only(0):
        plain = results()
    for name, enabled in _choices(WALK, also=paths.VECTOR_WALK).items():
        with paths.only(enabled):
            for tuned, expected in zip(results(), plain, strict=True):
                np.testing.assert_array_equal(tuned, expected, name)
