"""Supplied rows are checked against the forest: its own pass in any order, and others do not."""

import copy
import functools

import numpy as np
import pytest
import treelite
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from tests.helpers import adopt, assert_same_state, blobs, fit, snapshot, without_rows

A, b = make_classification(6000, weights=[0.85], flip_y=0.2, random_state=0)
(X, X_other), (y, y_other) = np.split(A.astype(np.float32), 2), np.split(b, 2)
ORDER = np.random.default_rng(0).permutation(3000)


@functools.cache
def _forest(max_depth):
    return RandomForestClassifier(64, max_depth=max_depth, random_state=0).fit(X, y)


WRONG = {
    "the other half": ((X_other, y_other), "other rows"),
    "shifted labels": ((X, np.roll(y, 1)), "another order"),
    "other units": ((X * 2.54, y), "scaled"),
    "other columns": ((X[:, ::-1], y), "by column"),
}


@pytest.mark.parametrize("max_depth", [None, 6, 3])
@pytest.mark.parametrize("case", WRONG)
def test_other_rows_are_refused(case, max_depth):
    rows, cause = WRONG[case]
    for supply in (
        lambda: adopt(_forest(max_depth), *rows),
        lambda: adopt(_forest(max_depth)).attach(*rows),
    ):
        with pytest.raises(
            ValueError, match=f"cannot be the forest's.*{'' if max_depth else cause}"
        ):
            supply()


@pytest.mark.parametrize("max_depth", [None, 3])
@pytest.mark.parametrize("rows_are", ["unknown", "known", "held"])
def test_retained_must_be_exactly_the_other_rows(rows_are, max_depth):
    model = adopt(_forest(max_depth), *(() if rows_are == "unknown" else (X, y)))
    model = without_rows(model) if rows_are == "known" else model
    before = snapshot(model)
    for n_rows, retained, cause in (
        (99, slice(0, -99), "holds 99 rows that are forgotten"),
        (1, slice(0, -1), "holds 1 rows that are forgotten"),
        (99, 99 + np.flatnonzero(y[99:] == 0), "2,901"),
        (99, slice(100, None), "2,901"),
    ):
        with pytest.raises(ValueError, match=cause):
            model.unlearn(X[:n_rows], y[:n_rows], retained=(X[retained], y[retained]))
    assert_same_state(snapshot(model), before)
    model.unlearn(X[:99], y[:99], retained=(X[:98:-1], y[:98:-1]))
    assert model.holds_rows_ == (rows_are == "held")
    fresh = fit(X[99:], y[99:], n_estimators=1)
    assert snapshot(model)[0]["row_set"] == snapshot(fresh)[0]["row_set"] is not None


def test_a_treelite_model_does_not_know_its_size_but_its_leaves_tell():
    model, ones = adopt(treelite.sklearn.import_model(_forest(None))), y == 1
    for rows, cause in ((~ones, r"classes_\[1\]"), (slice(0, 2900), "missing")):
        with pytest.raises(ValueError, match=cause):
            model.attach(X[rows], y[rows])


@settings(max_examples=80)
@given(st.integers(0, 10**6))
@pytest.mark.slow
def test_a_forests_own_rows_pass_in_any_order(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    X, y = blobs(pick(30, 300, 3000), pick(2, 30), pick(2, 3, 10), seed, pick(0, 0, 0.1))
    y = pick(y, rng.permutation(y), (y == 0) & (rng.random(len(y)) < 0.3))
    params = {"bootstrap": pick(True, True, False), "max_depth": pick(1, 3, 8, None)}
    params |= {"max_features": pick("sqrt", None), "min_samples_leaf": pick(1, 10)}
    params |= {"max_samples": pick(None, 20, 0.5)} if params["bootstrap"] else {}
    params |= {"class_weight": pick(None, None, "balanced", "balanced_subsample")}
    weights = pick(None, rng.integers(len(y) < 3000, 4, size=len(y)), rng.lognormal(size=len(y)))
    forest = pick(RandomForestClassifier, ExtraTreesClassifier)(
        pick(1, 8, 40), random_state=0, **params
    )
    forest.fit(X, y, weights)
    for order in (np.arange(len(y)), rng.permutation(len(y))):
        rows = {
            "X": X[order],
            "y": y[order],
            "sample_weight": None if weights is None else weights[order],
        }
        for model in (adopt(forest, **rows), adopt(forest).attach(**rows)):
            assert model.unlearn(X[0], y[0]).n_forgotten == 1


@pytest.mark.parametrize("keeps_weights", [True, False])
def test_weights_follow_their_rows_or_are_asked_for(keeps_weights):
    weights, region = np.where((y == 1) & (X[:, 0] > 0), 20.0, 1.0), X_other[X_other[:, 0] > 0]
    forest = RandomForestClassifier(40, max_depth=6, random_state=0).fit(X, y, weights)
    keeps_weights &= hasattr(forest, "_sample_weight")
    if not keeps_weights:
        vars(forest).pop("_sample_weight", None)
    shuffled = X[ORDER], y[ORDER]
    for refused in (
        lambda: adopt(forest, *shuffled),
        lambda: adopt(forest, *shuffled, sample_weight=weights),
        lambda: adopt(forest, X, y, sample_weight=weights[ORDER]),
        lambda: adopt(forest).attach(X, y),
        lambda: adopt(forest).unlearn(X[:300], y[:300], retained=(X[300:], y[300:])),
        *([] if keeps_weights else [lambda: adopt(forest, X, y)]),
    ):
        with pytest.raises(ValueError, match="sample_weight"):
            refused()
    given = adopt(forest, *shuffled, sample_weight=weights[ORDER])
    with pytest.raises(ValueError, match="sample_weight is not what"):
        without_rows(given).attach(X, y, sample_weight=weights[ORDER])
    models = [
        given,
        without_rows(given).attach(X, y, sample_weight=weights),
        adopt(forest).attach(X, y, sample_weight=weights),
    ]
    expected = RandomForestClassifier(40, max_depth=6, random_state=1).fit(
        X[300:], y[300:], weights[300:]
    )
    for model in models + ([adopt(forest, X, y)] if keeps_weights else []):
        model.unlearn(X[:300], y[:300])
        assert model.predict(region).mean() == pytest.approx(
            expected.predict(region).mean(), abs=0.06
        )


def test_attach_takes_exactly_the_remaining_rows_in_any_order(device, small):
    X, y = small
    model = fit(X, y, device, cell_size=10)
    model.unlearn(X[:5], y[:5])
    loaded, changed = without_rows(model), X[5:] + np.eye(295, 28, dtype=np.float32)
    for rows, cause in (
        ((X, y), "300 rows, but 295"),
        ((X[6:], y[6:]), "294 of the 295"),
        ((changed, y[5:]), "as many rows as remain, but other rows"),
    ):
        with pytest.raises(ValueError, match=cause):
            loaded.attach(*rows)
    assert not loaded.holds_rows_
    models = [
        without_rows(model).attach(X[rows], y[rows], ids=rows)
        for rows in (np.arange(5, 300), np.arange(299, 4, -1))
    ]
    for each in models:
        each.unlearn(ids=[9, 10])
    assert_same_state(*map(snapshot, models))


def test_weights_by_row_and_by_subsample_both_carry_over():
    weights = np.where(y == 1, 3.0, 1.0) * (1 + (X[:, 0] > 0))
    forest = RandomForestClassifier(10, class_weight="balanced_subsample", random_state=0).fit(
        X, y, weights
    )
    for rows in (np.arange(3000), ORDER):
        model = adopt(forest, X[rows], y[rows], sample_weight=weights[rows])
        totals = [sum(tree.counts.sum(axis=0) for tree in model._model.forest.read_all())]
        model.unlearn(X[:60], y[:60])
        totals.append(sum(tree.counts.sum(axis=0) for tree in model._model.forest.read_all()))
        np.testing.assert_allclose(totals[1], 0.98 * totals[0], rtol=0.04)


@pytest.mark.parametrize("method", ["local", "global"])
@pytest.mark.parametrize(("max_depth", "n_masked"), [(6, 10), (None, 300)])
def test_masked_rows_do_not_blind_the_check(method, max_depth, n_masked):
    model = adopt(_forest(max_depth), method=method, n_image_trees=3)
    model.unlearn(X[:n_masked], y[:n_masked])
    for case, ((rows, labels), _) in WRONG.items():
        if max_depth and case == "the other half":
            continue  # it differs in fewer leaves than the masked rows could account for
        with pytest.raises(ValueError, match="cannot be the forest's"):
            model.attach(rows[n_masked:], labels[n_masked:])
    assert model.attach(X[n_masked:], y[n_masked:]).holds_rows_


@pytest.mark.parametrize("method", ["local", "global"])
@pytest.mark.parametrize("max_depth", [3, None])
def test_the_right_rows_pass_after_most_of_a_class_or_region_is_masked(method, max_depth):
    for rows in (np.flatnonzero(y)[50:], np.flatnonzero(X[:, 0] > 0.5), np.arange(1500)):
        model = adopt(_forest(max_depth), method=method, n_image_trees=3)
        for part in np.array_split(rows, 4):
            model.unlearn(X[part], y[part])
        assert model.attach(np.delete(X, rows, axis=0), np.delete(y, rows)).holds_rows_


def test_one_changed_label_is_found():
    leaves = (
        _forest(None).apply(X).T
    )  # a row that is never alone, so that every leaf is still reached
    sizes = [
        tree.tree_.n_node_samples[own] for tree, own in zip(_forest(None), leaves, strict=True)
    ]
    easy = np.min(sizes, axis=0).argmax()
    with pytest.raises(ValueError, match=rf"any sign of 1 of them, first at positions \[{easy}\]"):
        adopt(_forest(None), X, y ^ (np.arange(3000) == easy))


def test_a_few_foreign_trees_are_found():
    forest = copy.deepcopy(_forest(6))
    forest.estimators_[21] = RandomForestClassifier(1, max_depth=6, random_state=0).fit(
        X_other, y_other
    )[0]
    with pytest.raises(ValueError, match="tree 21"):
        adopt(forest, X, y)


def test_mild_weights_are_asked_for_beside_imbalanced_learns_draws(imblearn):
    _check_that_mild_weights_are_asked_for(imblearn.ensemble.BalancedRandomForestClassifier(5))


def test_mild_weights_are_asked_for_beside_class_weights():
    forest = RandomForestClassifier(5, class_weight="balanced_subsample")
    _check_that_mild_weights_are_asked_for(forest)


def _check_that_mild_weights_are_asked_for(forest):
    weights = np.where((y == 1) & (X[:, 0] > 0), 3.0, 1.0)
    forest.set_params(max_depth=6, random_state=0).fit(X, y, weights)
    if hasattr(forest, "_sample_weight") or forest.class_weight is None:
        with pytest.raises(ValueError, match="sample_weight"):
            adopt(forest, X[ORDER], y[ORDER])
    assert adopt(forest, X[ORDER], y[ORDER], sample_weight=weights[ORDER]).holds_rows_


def test_a_treelite_model_with_balanced_subsamples_has_a_bootstrap():
    forest = RandomForestClassifier(6, class_weight="balanced_subsample", random_state=0).fit(X, y)
    assert adopt(treelite.sklearn.import_model(forest), X, y).bootstrap
