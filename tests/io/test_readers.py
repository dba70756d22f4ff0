"""An adopted forest routes and votes exactly as its source does."""

import pickle

import numpy as np
import pytest
import treelite
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.ensemble import (
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.pipeline import make_pipeline

from bench.cuml_like import new_builder
from mumi_gpu import CannotForgetError, MUMIForestClassifier
from mumi_gpu._training.trainers import SKLEARN_VERSION
from tests.helpers import adopt, assert_tidy, blobs, hard_shares

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
KINDS = [RandomForestClassifier, ExtraTreesClassifier]
TINY = np.float32(1e-45)


def _assert_matches(forest, X, device):
    model = adopt(forest, device=device)
    np.testing.assert_array_equal(model.predict_proba(X), forest.predict_proba(X))
    np.testing.assert_array_equal(model.predict(X), forest.predict(X))
    model.set_params(voting="hard")
    np.testing.assert_array_equal(model.predict_proba(X), hard_shares(forest, X))
    np.testing.assert_array_equal(
        model.predict(X), forest.classes_[hard_shares(forest, X).argmax(axis=1)]
    )


def _around_thresholds(forest):
    cuts = np.concatenate(
        [e.tree_.threshold[e.tree_.children_left >= 0] for e in forest.estimators_]
    )
    cuts = cuts[np.isfinite(cuts)][:150]
    single = cuts.astype(np.float32)
    values = [
        cuts,
        np.nextafter(cuts, 9),
        single,
        *(np.nextafter(single, np.float32(x)) for x in (-9, 9)),
    ]
    return np.repeat(np.concatenate(values)[:, None], forest.n_features_in_, axis=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((200, 5, 2), {}),
        ((200, 5, 3, 0, 0.2), {"min_samples_leaf": 3}),
        ((200, 5, 12), {"max_leaf_nodes": 20}),
    ],
)
def test_sklearn_forests_predict_bit_for_bit(device, kind, shape, params):
    X, y = blobs(*shape)
    forest = kind(10, random_state=0, **params).fit(X, y)
    before = pickle.dumps(forest)
    _assert_matches(
        forest, np.vstack([blobs(100, 5, 2, 1, 0.2)[0], _around_thresholds(forest)]), device
    )
    adopt(forest, X, y, method="local").unlearn(X[:5], y[:5])
    assert pickle.dumps(forest) == before


@given(
    arrays(
        np.float32, (24, 2), elements=st.floats(-(2.0**100), 2.0**100, width=32) | st.just(np.nan)
    ),
    arrays(np.float64, (16, 2), elements=st.floats(-1e38, 1e38) | st.just(np.nan)),
)
def test_any_floats_route_as_in_sklearn(device, X, others):
    forest = RandomForestClassifier(3, random_state=0).fit(X, np.arange(24) % 3)
    _assert_matches(forest, np.vstack([X, others, _around_thresholds(forest)]), device)


def test_subnormals_and_zeros(device):
    forest = RandomForestClassifier(5, random_state=0).fit(
        np.repeat([[-1.0], [1.0]], 9, 0), [0] * 9 + [1] * 9
    )
    for tree, steps in zip(forest.estimators_, (-2.5, -1, 0, 1, 2.5), strict=True):
        tree.tree_.threshold[0] = steps * float(TINY)
    X = np.append(np.arange(-8, 9) / 2 * float(TINY), -0.0)[:, None]
    assert len(np.unique(forest.predict_proba(X), axis=0)) == 6
    _assert_matches(forest, X, device)
    _assert_matches(forest, X.astype(np.float32), device)


def test_one_leaf_trees_and_very_deep_trees(device):
    X, y = np.arange(1500.0)[:, None], np.arange(1500) % 2
    _assert_matches(RandomForestClassifier(3, min_samples_split=2000).fit(X, y), X[:50], device)
    deep = RandomForestClassifier(2, bootstrap=False).fit(X, y)
    assert deep.estimators_[0].get_depth() > 1000
    _assert_matches(deep, X[::7], device)
    model = adopt(deep, X, y, device=device, cell_size=8)
    model.unlearn(X[700], y[700], retained=(np.delete(X, 700, 0), np.delete(y, 700)))
    assert model.predict(X[699:702]).tolist() == [1, 1, 1]
    assert_tidy(model)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("operator", ["<", "<=", ">", ">="])
@pytest.mark.slow
def test_treelite_comparisons(device, dtype, operator):
    cuts = np.array([0.1, 0, -1e-40, 7, np.inf], dtype)
    builder = new_builder(len(cuts), 1, 2, dtype)
    for index, cut in enumerate(cuts):
        builder.start_tree()
        builder.start_node(0)
        builder.numerical_test(
            0,
            float(cut),
            default_left=index % 2 == 0,
            opname=operator,
            left_child_key=1,
            right_child_key=2,
        )
        builder.end_node()
        for key, leaf in ((1, [1.0, 0.0]), (2, [0.25, 0.75])):
            builder.start_node(key)
            builder.leaf(leaf)
            builder.end_node()
        builder.end_tree()
    source, cuts = builder.commit(), cuts[:-1]
    X = np.concatenate([cuts, np.nextafter(cuts, 9), np.nextafter(cuts, -9), [np.nan, 0.1, -0.0]])[
        :, None
    ]
    model = adopt(source, device=device)
    np.testing.assert_allclose(
        model.predict_proba(X), treelite.gtil.predict(source, X)[:, 0], atol=1e-7
    )
    with pytest.raises(CannotForgetError, match="retained="):
        model.unlearn(X[0], 0)


@pytest.mark.parametrize("knows_rows", [True, False])
@pytest.mark.parametrize("through_treelite", [True, False])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"max_samples": 0.4},
        {"class_weight": "balanced"},
        {"class_weight": {0: 1, 1: 3}, "max_depth": 8},
    ],
)
def test_sampling_is_measured_from_the_trees(params, through_treelite, knows_rows):
    X, y = blobs(1500, 6, 4)
    y = (y == 0).astype(int)
    forest = RandomForestClassifier(30, random_state=0, **params).fit(X, y)
    source = treelite.sklearn.import_model(forest) if through_treelite else forest
    sampling = adopt(source, *((X, y) if knows_rows else ()))._model.tree_params.sampling
    draws = np.bincount(y[np.concatenate(forest.estimators_samples_)]) / np.bincount(y) / 30
    np.testing.assert_allclose(sampling.rates, draws, rtol=0.15)
    roots = np.mean(
        [m.tree_.value[0, 0] * m.tree_.weighted_n_node_samples[0] for m in forest.estimators_],
        axis=0,
    )
    np.testing.assert_allclose(sampling.draw_weights, roots / np.bincount(y) / draws, rtol=0.15)
    np.testing.assert_allclose(sampling.class_rows, np.bincount(y), rtol=0.15)


def test_other_models_are_refused(small):
    X, y = small
    boosted = GradientBoostingClassifier(n_estimators=2).fit(X, y)
    for model, message in (
        (boosted, "Boosted"),
        (RandomForestRegressor(2).fit(X, y), "a regressor"),
    ):
        with pytest.raises(TypeError, match=message):
            MUMIForestClassifier.from_forest(model)
        with pytest.raises((TypeError, ValueError), match=message):
            MUMIForestClassifier.from_forest(treelite.sklearn.import_model(model))
    with pytest.raises(ValueError, match="not fitted"):
        adopt(RandomForestClassifier())
    with pytest.raises(ValueError, match="2 outputs"):
        adopt(RandomForestClassifier(2).fit(X, np.c_[y, y]))
    with pytest.raises(ValueError, match="trained on 300"):
        adopt(RandomForestClassifier(2).fit(X, y), X[:100], y[:100])


def test_a_treelite_model_with_a_cycle_is_refused(small):
    source = treelite.sklearn.import_model(RandomForestClassifier(1, random_state=0).fit(*small))
    tree = source.get_tree_accessor(0)
    right = tree.get_field("cright").copy()
    right[1] = 1
    tree.set_field("cright", right)
    with pytest.raises(ValueError, match="cycle"):
        adopt(source)


@pytest.mark.skipif(SKLEARN_VERSION < (1, 10), reason="its forests have no categorical splits")
def test_a_forest_with_categorical_splits_is_refused():
    X, y = blobs(200, 3, 2)
    forest = RandomForestClassifier(2, categorical_features=[2]).fit(X, y)
    with pytest.raises(ValueError, match="categorical_features"):
        adopt(forest, X, y)


def test_importances_match_sklearn(small):
    forest = RandomForestClassifier(5, criterion="entropy", max_depth=5, random_state=0).fit(*small)
    np.testing.assert_allclose(
        adopt(forest).feature_importances_, forest.feature_importances_, atol=1e-12
    )


def test_what_cannot_be_regrown_is_refused_by_name(small):
    X, y = small

    class Resampling(RandomForestClassifier):
        pass

    with pytest.raises(TypeError, match=r"Resampling.*subclass"):
        adopt(Resampling(2).fit(X, y))
    with pytest.raises(TypeError, match="BaggingClassifier: bagging") as refusal:
        adopt(BaggingClassifier(n_estimators=2).fit(X, y))
    assert "oosted" not in str(refusal.value)
    with pytest.raises(TypeError, match=r"mumi_gpu\.adopt"):
        adopt(make_pipeline(RandomForestClassifier(2)).fit(X, y))
    merged = RandomForestClassifier(2).fit(X, y)
    merged.estimators_ += RandomForestClassifier(2).fit(X, np.arange(300) % 3).estimators_
    with pytest.raises(ValueError, match="tree 2 has 3 classes and the forest 2"):
        adopt(merged)


def test_a_balanced_forest_that_draws_without_replacement_is_refused(imblearn):
    forest = imblearn.ensemble.BalancedRandomForestClassifier(2, replacement=False)
    with pytest.raises(ValueError, match="sampling_strategy='all'"):
        adopt(forest.fit(*blobs(300, 4, 2)))


@pytest.mark.parametrize("same_rows", [True, False])
def test_a_warm_start_forest_needs_rows_that_every_tree_saw(small, same_rows):
    forest = RandomForestClassifier(60, warm_start=True, random_state=0).fit(*small)
    forest.set_params(n_estimators=61).fit(*(small if same_rows else blobs(300, 28, 2)))
    with pytest.raises(ValueError, match="warm_start"):
        adopt(forest)
    if same_rows:
        assert adopt(forest, *small).unlearn(small[0][0], small[1][0]).n_forgotten == 1
    else:
        with pytest.raises(ValueError, match="warm_start"):
            adopt(forest, *small)


@pytest.mark.parametrize("count", [np.nan, np.inf, 1e39, 0, -1])
def test_no_model_is_built_on_a_count_that_is_not_finite(small, count):
    forest = RandomForestClassifier(2, random_state=0).fit(*small)
    forest.estimators_[1].tree_.weighted_n_node_samples[-1] = count
    with pytest.raises(ValueError, match="Tree 1 has a leaf whose counts"):
        adopt(forest)
    if count > 0:
        with pytest.raises(ValueError, match="Tree 1 has a leaf whose counts"):
            adopt(treelite.sklearn.import_model(forest))
