"""What ``"regrow"`` does to the trees, checked by counting rows down them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from mumi_gpu import CannotForgetError
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot, without_rows


@given(st.integers(0, 10**6), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.booleans())
def test_the_leaves_count_exactly_the_remaining_draws(device, seed, sizes, weighted):
    X, y = blobs(150, 4, 3, seed)
    X[100:], y[100:] = X[:50], y[:50]
    params = {"min_samples_leaf": 1 + seed % 3, "max_samples": (None, 90)[seed % 2]}
    weights = 1.0 + np.arange(150) % 4 if weighted else None
    forest = RandomForestClassifier(4, random_state=seed, **params).fit(X, y, weights)
    model, gone = (
        adopt(forest, X, y, ids=range(150), sample_weight=weights, device=device, cell_size=6),
        0,
    )
    for size in sizes:
        model.unlearn(ids=range(gone, gone := gone + size))
        assert_tidy(model)
    leaves = model.apply(X).T
    for tree, own, drawn, old in zip(
        model._model.forest.read_all(),
        leaves,
        forest.estimators_samples_,
        forest.estimators_,
        strict=True,
    ):
        # Before 1.9, scikit-learn's weights multiply the counts.
        per_draw = (
            np.ones(150)
            if old.tree_.weighted_n_node_samples[0] == len(drawn) or not weighted
            else weights
        )
        expected, drawn = np.zeros_like(tree.counts), drawn[drawn >= gone]
        np.add.at(expected, (own[drawn], y[drawn]), per_draw[drawn])
        np.testing.assert_allclose(tree.counts, expected, rtol=0 if per_draw.max() == 1 else 0.15)
        assert (
            np.bincount(own[np.unique(drawn)])[np.unique(own[drawn])].min()
            >= params["min_samples_leaf"]
        )


def test_a_tree_that_never_drew_the_row_is_left_alone(small):
    X, y = small
    forest = RandomForestClassifier(30, random_state=0).fit(X, y)
    model = adopt(forest, X, y, cell_size=10)
    before = model._model.forest.read_all()
    drew = [7 in drawn for drawn in forest.estimators_samples_]
    assert model.unlearn(X[7], y[7]).subtrees_regrown == sum(drew)
    after = model._model.forest.read_all()
    assert [
        not np.array_equal(old.counts, new.counts) for old, new in zip(before, after, strict=True)
    ] == drew


def test_no_split_is_left_between_two_leaves_of_one_class():
    X, y = np.random.default_rng(0).normal(size=(3000, 3)), (np.arange(3000) < 12).astype(int)
    model = fit(X, y, n_estimators=30, cell_size=4)
    for rows in (slice(0, 5), slice(5, 6), slice(6, 9)):
        model.unlearn(X[rows], y[rows])
        for tree in model._model.forest.read_all():
            assert (np.count_nonzero(tree.subtree_counts()[tree.left > 0], axis=1) > 1).all()


def test_without_rows_the_default_names_the_ways_on(small):
    X, y = small
    for model in (without_rows(fit(X, y)), adopt(RandomForestClassifier(3).fit(X, y))):
        before = snapshot(model)
        with pytest.raises(CannotForgetError, match=r"attach.*retained=.*method='local'"):
            model.unlearn(X[0], y[0])
        with pytest.raises(CannotForgetError, match="attach"):
            model.unlearn(ids=[0])
        assert_same_state(snapshot(model), before)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("gone", ["ash", "a very rare one"])
def test_a_class_goes_with_its_last_row(device, tmp_path, held, gone):
    X, codes = blobs(240, 6, 2)
    y = np.array(["elm", "oak", gone])[np.append([2, 2, 2], codes[3:])]
    model = fit(X, y, device, cell_size=20, class_weight={gone: 3, "elm": 2}, n_image_trees=2)
    model = model if held else without_rows(model)
    for row, method in enumerate(("global", "local", "auto")):
        model.set_params(method=method).unlearn(
            X[row], y[row], retained=(X[row + 1 :], y[row + 1 :])
        )
    assert (model.classes_.tolist(), model.classes_.dtype, model.n_classes_) == (
        ["elm", "oak"],
        "U3",
        2,
    )
    assert (model.n_forgotten_, model.n_image_trees_) == (3, 0)
    assert model.class_weight == {gone: 3, "elm": 2}
    assert model.predict_proba(X).shape == (240, 2)
    assert model.score(X[3:], y[3:]) > 0.95
    model.save(tmp_path / "model")
    assert f'"{gone}'.encode() not in (tmp_path / "model").read_bytes()
    receipt = model.unlearn(X[2:5], y[2:5], retained=(X[5:], y[5:]), errors="ignore")
    assert (receipt.n_forgotten, receipt.n_skipped) == (2, 1)
    assert_tidy(model)


def test_a_stream_can_take_all_but_one_row(device):
    X, y = blobs(24, 3, 2)
    model = fit(X, y, device, n_estimators=5, max_samples=4, voting="soft")
    for row in range(23):
        model.unlearn(X[row], y[row])
        np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)
        assert_tidy(model)
    assert model.classes_.tolist() == [y[23]]


def test_the_cell_size_runs_from_a_few_leaves_to_retraining(small, probe):
    X, y = small
    changed = []
    for cell_size in (4, 64, 10**6):
        model = fit(X, y, cell_size=cell_size, voting="soft", bootstrap=False)
        before = model.predict_proba(probe)
        assert model.unlearn(X[0], y[0], retained=(X[1:], y[1:])).subtrees_regrown == 12
        changed.append(np.abs(model.predict_proba(probe) - before).mean())
        assert all(tree.counts.sum() == 299 for tree in model._model.forest.read_all())
    assert changed == sorted(changed)
    # At full size, nothing of the old trees is left: another forest regrows to the same one.
    other = adopt(
        RandomForestClassifier(12, bootstrap=False, random_state=9).fit(X, y), X, y, cell_size=10**6
    )
    other.unlearn(X[0], y[0], retained=(X[1:], y[1:]))
    np.testing.assert_array_equal(other.predict_proba(probe), model.predict_proba(probe))


def test_regrowing_respects_the_forests_limits(small):
    X, y = small
    model = fit(X, y, max_depth=4, min_samples_leaf=6, cell_size=40)
    model.unlearn(X[:9], y[:9], retained=(X[9:], y[9:]))
    for tree in model.to_sklearn().estimators_:
        assert tree.get_depth() <= 4
        assert tree.tree_.weighted_n_node_samples.min() >= 6
    model = fit(X, y, max_leaf_nodes=10, cell_size=300)
    model.unlearn(X[:9], y[:9], retained=(X[9:], y[9:]))
    assert 6 < np.mean([tree.get_n_leaves() for tree in model.to_sklearn().estimators_]) < 16
