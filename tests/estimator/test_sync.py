"""`sync`, `learn(replace=True)` and `contains` on a bare forest."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor

import mumi_gpu
from bench.measures import compare, recalls
from bench.shadow import shadow_test
from mumi_gpu._audit.records import held_rows
from mumi_gpu._data.ids import digest_ids
from mumi_gpu._forest import editing
from mumi_gpu._sample_data import make_collisions
from tests.harness import cuml
from tests.helpers import (
    adopt,
    assert_same_state,
    assert_tidy,
    blobs,
    file_of,
    fit,
    fit_regressor,
    snapshot,
    without_rows,
)

X, y = blobs(900, 5, 3)
X = X.astype(np.float32)
IDS = np.array([f"c-{row // 2}" for row in range(900)])


def _sorted_rows(table, labels):
    rows = np.c_[np.asarray(table), labels]
    return rows[np.lexsort(rows.T)]


def assert_holds(model, table, labels):
    np.testing.assert_array_equal(_sorted_rows(*held_rows(model)[:2]), _sorted_rows(table, labels))
    assert_tidy(model)


@pytest.mark.parametrize("method", ["auto", "exact", "local"])
@pytest.mark.parametrize("by_id", [True, False])
def test_removed_changed_and_added_rows_are_one_request(device, method, by_id):
    model = fit(X[:600], y[:600], device, IDS[:600] if by_id else None, method=method, max_depth=5)
    before = model.fingerprint_
    rows = np.random.default_rng(0).permutation(np.r_[4:603])
    labels = np.where(np.arange(900) == 9, (y + 1) % 3, y)
    table = {"X": X[rows], "y": labels[rows], "ids": IDS[rows] if by_id else None}

    receipt = model.sync(**table, request_id="night-1")
    assert (receipt.n_forgotten, receipt.n_learned, receipt.rebuilt) == (5, 4, False)
    assert receipt.guarantee == ("exact" if method == "exact" else "removed")
    assert (receipt.fingerprint_before, receipt.fingerprint_after) == (before, model.fingerprint_)
    assert receipt.request_id == "night-1"
    assert str(receipt).startswith("Forgot 5 rows and learned 4 by")
    assert_holds(model, X[rows], labels[rows])

    state = snapshot(model)
    again = model.sync(**table)
    assert (again.n_forgotten, again.n_learned, again.guarantee) == (0, 0, None)
    assert_same_state(snapshot(model), state)


@given(st.integers(0, 10**6), st.sampled_from([0.002, 0.01, 0.3, 1]), st.booleans(), st.booleans())
def test_an_exact_model_ends_as_a_fresh_fit(seed, share, regression, is_loaded):
    """The table has equal rows and weights, and a class may come or go."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 900, 800)
    labels = np.where(rows < 3, 7, y[rows])
    weights = rng.integers(1, 3, 800).astype(float)
    ids = np.arange(800)
    settings = {"method": "exact", "n_estimators": 3, "max_depth": 5}
    fitting = fit_regressor if regression else fit
    model = fitting(X[rows], labels, ids=ids, sample_weight=weights, **settings)
    model = without_rows(model) if is_loaded else model

    def some():
        return rng.random(800) < share / 2

    rows = np.where(some(), rng.integers(0, 900, 800), rows)
    labels = np.where(some(), rng.integers(0, 5, 800), labels)
    weights = np.where(some(), 2.5, weights)
    ids = np.where(some(), ids + 1000, ids)
    kept = rng.permutation(np.flatnonzero(~some()))
    table = {"ids": ids[kept], "sample_weight": weights[kept]}
    model.sync(X[rows[kept]], labels[kept], **table)
    assert file_of(model) == file_of(fitting(X[rows[kept]], labels[kept], **table, **settings))
    assert model.contains(ids[kept]).all()


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_loaded_model_takes_its_own_rows_and_changes_no_tree(method):
    model = without_rows(fit(X, y, ids=IDS, method=method))
    before = model.predict_proba(X)
    receipt = model.sync(X[::-1], y[::-1], ids=IDS[::-1])
    assert (receipt.rebuilt, receipt.guarantee) == (False, None)
    assert receipt.fingerprint_after == receipt.fingerprint_before
    np.testing.assert_array_equal(model.predict_proba(X), before)
    assert model.unlearn(ids=["c-3"]).n_forgotten == 2


@pytest.mark.parametrize("origin", ["loaded", "never saw them"])
def test_a_model_without_rows_regrows_every_tree_for_another_table(device, origin):
    forest = RandomForestClassifier(4, max_depth=4, min_samples_leaf=9, random_state=0).fit(X, y)
    model = adopt(forest, *((X, y) if origin == "loaded" else ()), device=device)
    model = without_rows(model)
    receipt = model.sync(X[1:], y[1:], ids=IDS[1:])
    assert (receipt.rebuilt, receipt.guarantee, receipt.subtrees_regrown) == (True, "removed", 4)
    assert receipt.n_forgotten == model.n_forgotten_ == 1
    assert "every tree was grown again" in str(receipt)
    assert_holds(model, X[1:], y[1:])
    for tree in model.to_sklearn().estimators_:
        assert tree.get_depth() == 4
        assert tree.tree_.weighted_n_node_samples.min() >= 9
    assert model.unlearn(ids=["c-3"]).n_forgotten == 2


KINDS = {
    "plain": (RandomForestClassifier, {}),
    "extra trees": (ExtraTreesClassifier, {"min_samples_leaf": 3}),
    "half the samples": (RandomForestClassifier, {"max_samples": 0.5}),
    "class weights": (RandomForestClassifier, {"class_weight": {0: 1, 1: 4}, "max_depth": 6}),
    "balanced": (RandomForestClassifier, {"class_weight": "balanced", "max_depth": 6}),
    "by subsample": (
        RandomForestClassifier,
        {"class_weight": "balanced_subsample", "max_depth": 6},
    ),
    "weights": (RandomForestClassifier, {"max_depth": 6}),
    "pruned": (RandomForestClassifier, {"ccp_alpha": 0.002}),
    "cuML": (cuml.RandomForestClassifier, {"max_depth": 8}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_rebuilt_forest_is_like_a_retrained_one(kind):
    trainer, settings = KINDS[kind]
    table, labels = make_collisions(4000, 0)
    labels = labels * (table[:, 1] > -0.3)
    held_out = table[1500:], labels[1500:]
    weights = np.where(table[:, 2] > 0, 3.0, 1.0) * (1 + labels) if kind == "weights" else None

    def rows(part):
        return table[part], labels[part], None if weights is None else weights[part]

    def trained(part, seed):
        return trainer(n_estimators=60, random_state=seed, **settings).fit(*rows(part))

    *now, own_weights = rows(slice(150, 1500))
    found = []
    for seed in range(0, 40 if kind == "weights" else 10, 10):  # that kind is the noisiest
        old = trained(slice(1300), seed)
        model = mumi_gpu.adopt(old, *now, sample_weight=own_weights, sync=True, random_state=seed)
        references = [adopt(trained(slice(150, 1500), seed + k)) for k in (1, 2, 3)]
        measures = compare(model, references, (table[:150], labels[:150]), held_out)
        ours, theirs = (each.predict_proba(held_out[0])[:, 1] for each in (model, references[0]))
        found.append([measures["bias"], measures["distance"], np.mean(ours - theirs)])
    bias, distance, shift = np.mean(found, axis=0)
    assert max(abs(bias), abs(shift)) < 0.015
    assert distance < 1.2


def test_a_balanced_forest_is_rebuilt_balanced(imblearn):
    table, labels = blobs(4000, 8, 6)
    labels = (labels == 0).astype(int)
    kind = imblearn.ensemble.BalancedRandomForestClassifier
    trained = kind(random_state=0).fit(table[:2000], labels[:2000])
    model = mumi_gpu.adopt(trained, table[50:2000], labels[50:2000], sync=True)
    found = [recalls(each, (table[2000:], labels[2000:])) for each in (model, trained)]
    np.testing.assert_allclose(*found, atol=0.04)


@pytest.mark.slow
def test_people_who_were_erased_from_the_table_leave_no_trace():
    def forget(training, rows, seed):
        trained = RandomForestClassifier(40, random_state=seed).fit(*training)
        table = [np.delete(part, rows, axis=0) for part in training]
        synced = mumi_gpu.adopt(trained, *table, sync=True, random_state=seed)
        return {"synced": synced, "untouched": adopt(trained)}

    aucs = shadow_test(*make_collisions(3000, 0), forget, n_models=20, n_candidates=60)
    assert aucs["untouched"]["trees"] > 0.9
    assert max(aucs["synced"].values()) < 0.55


@pytest.mark.parametrize(
    "kind", [RandomForestClassifier, ExtraTreesClassifier, RandomForestRegressor]
)
def test_adoption_keeps_the_trees_only_if_the_table_is_certain_to_be_theirs(kind):
    trained = kind(20, random_state=0).fit(X, y)
    same = mumi_gpu.adopt(trained, X, y, sync=True)
    np.testing.assert_allclose(same.predict(X + 0.1), trained.predict(X + 0.1))
    # One person has taken another's place, or has another label.
    for table, labels in ((np.r_[X[:1] + 0.5, X[1:]], y), (X, np.r_[(y[:1] + 1) % 3, y[1:]])):
        model = mumi_gpu.adopt(trained, table, labels, sync=True)
        assert model.fingerprint_ != same.fingerprint_
        assert_holds(model, table.astype(np.float32), labels)


def test_every_refusal_of_other_rows_names_the_way_forward():
    trained = RandomForestClassifier(8, random_state=0).fit(X, y)
    model = adopt(trained, X, y)
    for call in (
        lambda *rows: adopt(trained, *rows),
        lambda *rows: mumi_gpu.adopt(trained, *rows),
        adopt(trained).attach,
        model.attach,
        without_rows(model).attach,
    ):
        for rows in ((X[1:], y[1:]), (X, y[::-1])):
            with pytest.raises(ValueError, match=r"sync\(X, y\).*adopt\(\.\.\., sync=True\)"):
                call(*rows)


def test_a_table_gives_ids_to_a_model_that_had_none():
    model = fit(X, y)
    assert model.sync(X[2:], y[2:], ids=IDS[2:]).n_forgotten == 2
    assert model.contains(["c-0", "c-1", "nobody"]).tolist() == [False, True, False]
    assert model.unlearn(ids=["c-1"]).n_forgotten == 2


def test_a_weight_that_has_changed_is_a_change():
    weights = 1.0 + np.arange(900) % 3
    model = fit(X, y, ids=IDS, sample_weight=weights)
    assert model.sync(X, y, ids=IDS, sample_weight=weights).n_forgotten == 0
    weights[5] = 9
    receipt = model.sync(X, y, ids=IDS, sample_weight=weights)
    assert (receipt.n_forgotten, receipt.n_learned) == (1, 1)
    assert model.sync(X, y, ids=IDS, sample_weight=weights).n_forgotten == 0


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample_weight": None}, "sample_weight"),
        ({"y": y[2:].astype(str)}, "unknown label"),
        ({"X": X[2:, :4]}, "features"),
        ({"X": X[2:] + np.inf}, "infinity"),
        ({"ids": IDS}, "one id for each"),
        ({"X": X[:0], "y": y[:0], "ids": IDS[:0], "sample_weight": None}, "empty"),
    ],
)
def test_a_bad_table_changes_nothing(is_loaded, change, message):
    weights = 1.0 + np.arange(900) % 3
    model = fit(X[:898], y[:898], ids=IDS[:898], sample_weight=weights[:898])
    model = without_rows(model) if is_loaded else model
    before = snapshot(model)
    table = {"X": X[2:], "y": y[2:], "ids": IDS[2:], "sample_weight": weights[2:]}
    with pytest.raises(ValueError, match=message):
        model.sync(**table | change)
    assert_same_state(snapshot(model), before)


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_failure_in_the_second_half_undoes_the_first(monkeypatch, method):
    model = fit(X[:800], y[:800], ids=IDS[:800], method=method)
    untouched = copy.deepcopy(model)
    replace_subtrees = editing.replace_subtrees
    outcomes = [lambda *_, **__: 1 / 0, replace_subtrees]
    with monkeypatch.context() as patch:
        patch.setattr(editing, "replace_subtrees", lambda *a, **k: outcomes.pop()(*a, **k))
        with pytest.raises(ZeroDivisionError):
            model.sync(X[2:802], y[2:802], ids=IDS[2:802])
    assert_same_state(snapshot(model), snapshot(untouched))
    assert_holds(model, X[:800], y[:800])
    model.sync(X[2:802], y[2:802], ids=IDS[2:802])
    assert_holds(model, X[2:802], y[2:802])


@pytest.mark.parametrize("method", ["auto", "exact", "local"])
def test_a_correction_is_one_request_that_can_be_sent_again(method):
    model = fit(X[:800], y[:800], ids=IDS[:800], method=method)
    rows = np.r_[:6, 8:803]
    for n_old in (2, 3):
        receipt = model.learn(X[800:803], y[800:803], ids=["c-3", "c-3", "new"], replace=True)
        assert (receipt.n_forgotten, receipt.n_learned) == (n_old, 3)
        assert_holds(model, X[rows], y[rows])
    before = snapshot(model)
    with pytest.raises(ValueError, match="infinity"):
        model.learn(np.full(5, np.inf), 0, ids=["c-4"], replace=True)
    with pytest.raises(ValueError, match="needs ids"):
        model.learn(X[0], y[0], replace=True)
    assert_same_state(snapshot(model), before)
    assert model.contains("c-4").all()


@pytest.mark.parametrize(
    "odd", ["0", "-7", "07", "c-1", "", " 7", "7 ", "é", "1.5", "+7", "1_0", "1\u0662", "9" * 19]
)
def test_many_ids_get_the_digests_that_single_ones_do(odd):
    ids = np.array([odd, "word", *map(str, range(95, 135))], object)
    singly = [digest_ids(ids[place : place + 1])[0] for place in range(len(ids))]
    assert digest_ids(ids).tolist() == digest_ids(ids.astype(str)).tolist() == singly
