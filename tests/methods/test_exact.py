"""An exact model's file against that of a fresh fit, after any requests."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import treelite
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from mumi_gpu import CannotForgetError, MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._engines.exact import fitting as exact_fitting
from mumi_gpu._engines.exact import update
from mumi_gpu._forest import editing
from mumi_gpu._sample_data import make_collisions
from mumi_gpu._training import record_pool
from tests.helpers import adopt, assert_tidy, blobs, file_of, fit, without_rows

FOR_CLASSES = {"criterion", "voting", "class_weight"}
SETTINGS = st.fixed_dictionaries(
    {"random_state": st.integers(0, 99)},
    optional={
        "criterion": st.just("entropy"),
        "voting": st.just("soft"),
        "max_depth": st.integers(1, 5),
        "min_samples_leaf": st.integers(2, 9),
        "min_samples_split": st.integers(3, 30),
        "max_features": st.sampled_from([1, 0.5, None]),
        "class_weight": st.just({"b": 0.3, "zz": 7, "a": 2}),
        "max_samples": st.sampled_from([0.6, 1.0]),
    },
)


def fit_exact(X, y, device="cpu", **params):
    return fit(X, y, device, **{"method": "exact", "n_estimators": 4} | params)


def awkward_rows(n_rows, seed):
    """Ties, NaN, duplicates, constant and nearly constant columns, and two rare classes."""
    (X, codes), rng = (
        blobs(n_rows, 9, 3, seed, missing=0.05 * (seed % 3)),
        np.random.default_rng(seed),
    )
    X[:, 5], X[:, 6], X[:, 7] = 3, np.nan, rng.random(n_rows) > 0.02
    X[:, :5] = X[:, :5] * (rng.random((n_rows, 5)) < 0.1) if seed % 4 == 0 else X[:, :5]
    codes[rng.choice(n_rows, 4, replace=False)] = [3, 3, 4, 4]
    rows = np.where(rng.random(n_rows) < 0.3, rng.integers(0, 20, n_rows), np.arange(n_rows))
    return X[rows], np.array(["a", "b", "c", "ab", "zz"])[codes[rows]]


class Stream(RuleBasedStateMachine):
    """Row i has the id i // 2, and is in the model if `present[i]`."""

    device, kind = "cpu", MUMIForestClassifier

    @initialize(seed=st.integers(0, 10**6), params=SETTINGS, weighted=st.booleans())
    def start(self, seed, params, weighted):
        self.rng, self.params = np.random.default_rng(seed), params
        (self.X, self.y), self.ids = awkward_rows(360, seed), np.arange(360) // 2
        self.weights = self.rng.choice([0, 0.1, 1, 1, 3.7], 360) if weighted else np.ones(360)
        self.weights[self.rng.integers(360)] *= 1e9 if weighted else 1
        self.present, self.is_rare = self.ids < 130, np.isin(self.y, ["ab", "zz"])
        if self.kind is MUMIForestRegressor:
            self.params = {name: params[name] for name in params.keys() - FOR_CLASSES}
            # Few values or many, at any scale and offset, with outliers in the rare rows.
            noise = np.nan_to_num(self.X[:, 0]).astype(np.float64) * (seed % 3 > 0)
            self.y = (self.y == "b") + noise + 1e12 * self.is_rare * (-1) ** self.ids
            self.y = self.y * self.rng.choice([1, 1e-9]) + self.rng.choice([0, 1e9])
        self.model = self.fresh(self.device)

    def rows(self, chosen):
        chosen = self.rng.permutation(np.flatnonzero(chosen))
        extras = {"ids": self.ids[chosen], "sample_weight": self.weights[chosen]}
        return (self.X[chosen], self.y[chosen]), extras

    def fresh(self, device):
        rows, extras = self.rows(self.present)
        return fit_exact(*rows, device, n_jobs=1, kind=self.kind, **extras, **self.params)

    def pick(self, present, n_ids, rare):
        among = self.present == present
        rare = among & self.is_rare & rare
        ids = np.unique(self.ids[rare if rare.any() else among])
        return among & np.isin(self.ids, self.rng.permutation(ids)[:n_ids])

    @rule(n_ids=st.sampled_from([1, 1, 2, 8]), rare=st.sampled_from([False] * 5 + [True]))
    def unlearn(self, n_ids, rare):
        chosen = self.pick(True, n_ids, rare)
        assert self.model.unlearn(ids=self.ids[chosen]).n_forgotten == chosen.sum()
        self.present &= ~chosen

    @rule(n_ids=st.sampled_from([1, 1, 2, 8]), rare=st.sampled_from([False] * 5 + [True]))
    def learn(self, n_ids, rare):
        rows, extras = self.rows(chosen := self.pick(False, n_ids, rare))
        assert self.model.learn(*rows, **extras).n_learned == chosen.sum()
        self.present |= chosen

    @rule(with_rows=st.booleans())
    def restart(self, with_rows):
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(Path(folder, "model"), with_rows=with_rows)
            self.model = self.kind.load(Path(folder, "model"), device=self.device)
        if not with_rows:
            rows, extras = self.rows(self.present)
            self.model.attach(*rows, **extras)

    @invariant()
    def has_the_file_of_a_fresh_fit(self):
        assert file_of(self.model, True) == file_of(self.fresh("cpu"), True)
        assert_tidy(self.model)


@pytest.mark.parametrize("record_bytes", [1 << 30, 1 << 15])
@pytest.mark.parametrize("kind", [MUMIForestClassifier, MUMIForestRegressor])
@pytest.mark.slow
def test_any_stream_ends_in_the_file_of_a_fresh_fit(monkeypatch, device, kind, record_bytes):
    # So that small tables have large nodes, with records and without, and are seldom refitted.
    monkeypatch.setattr(exact_fitting, "MOST_SORTED", 12)
    monkeypatch.setattr(update, "_REFIT_SHARE", 4)
    monkeypatch.setattr(record_pool, "_ANY_FOREST_BYTES", record_bytes)
    monkeypatch.setattr(record_pool, "_ROWS_PER_CLASS", 1)
    monkeypatch.setattr(Stream, "device", device)
    monkeypatch.setattr(Stream, "kind", kind)
    n_streams = 30 if device == "cpu" else 4
    run_state_machine_as_test(
        Stream, settings=settings(max_examples=n_streams, stateful_step_count=16)
    )


@pytest.mark.parametrize(
    "params",
    [{}, {"bootstrap": False, "max_depth": 4}, {"max_samples": 0.1}, {"max_leaf_nodes": 20}],
)
def test_rows_one_by_one_at_full_size(params):
    X, y = make_collisions(6000, 0)
    model = fit_exact(X[:5800], y[:5800], **params).set_params(method="auto")
    n_requests = 4 if "max_leaf_nodes" in params else 200
    for row in range(n_requests):
        assert model.unlearn(X[row], y[row]).method == "exact"
        assert model.learn(X[5800 + row], y[5800 + row]).method == "exact"
    rows = np.arange(n_requests, 5800 + n_requests)[::-1]
    assert file_of(model) == file_of(fit_exact(X[rows], y[rows], n_jobs=1, **params))
    assert model.verify()
    assert model.trainer_ == "mumi"


def test_a_request_regrows_little(monkeypatch):
    X, y = make_collisions(20_000, 0)
    model, sizes, replace = fit_exact(X, y, n_estimators=8), [], editing.replace_subtrees
    monkeypatch.setattr(
        editing, "replace_subtrees", lambda *a: sizes.extend(a[1].places.sizes) or replace(*a)
    )
    for row in range(100):
        model.unlearn(X[row], y[row])
    n_nodes = np.mean([len(tree.left) for tree in model._model.forest.read_all()])
    assert 400 < len(sizes) < 600  # the trees that drew each row
    assert np.mean(sizes) < n_nodes / 20


def test_growing_starts_again_when_the_records_run_out(monkeypatch, device):
    monkeypatch.setattr(record_pool.RecordPool, "_likely_records", lambda *_: 1)
    X = np.eye(60, dtype=np.float32).repeat(20, axis=0)
    y = np.arange(1200) // 20 % 2
    model = fit_exact(X, y, device, max_features=1)
    model.unlearn(X[0], y[0])
    assert file_of(model) == file_of(fit_exact(X[1:], y[1:], max_features=1))
    assert model.score(X, y) == 1


@pytest.mark.parametrize("n_classes", [2, 6])
def test_it_is_as_accurate_as_sklearn(n_classes):
    X, y = blobs(9000, 12, n_classes, missing=0.05)
    X[:, 0], X[::50, 3] = np.exp(8 * X[:, 0].clip(-9, 9)), -1e30
    scores = [
        forest.fit(X[:3000], y[:3000]).score(X[3000:], y[3000:])
        for forest in (
            MUMIForestClassifier(method="exact", voting="soft", random_state=0),
            RandomForestClassifier(random_state=0),
        )
    ]
    assert scores[0] > scores[1] - 0.01


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_with_few_values_it_grows_sklearns_tree(device, criterion):
    rng = np.random.default_rng(0)
    X, weights = rng.integers(0, 2, (1500, 8)).astype(np.float32), rng.integers(1, 999, 1500)
    y = (X @ rng.normal(size=8) + rng.normal(size=1500)).round() % 3
    for limit in ({"max_depth": 4}, {"max_leaf_nodes": 9}):
        params = {"criterion": criterion, "min_samples_leaf": 30} | limit
        ours = fit_exact(
            X,
            y,
            device,
            sample_weight=weights,
            n_estimators=1,
            bootstrap=False,
            max_features=None,
            voting="soft",
            **params,
        )
        theirs = DecisionTreeClassifier(**params).fit(X, y, weights)
        np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


def test_the_file_tells_seeds_rows_and_weights_apart_but_not_containers(small, tmp_path):
    X, y = small
    np.save(tmp_path / "X.npy", X)
    expected = file_of(fit_exact(X, y))
    for table in (sparse.csr_array(X), X.astype(np.float64), np.load(tmp_path / "X.npy", "r")):
        assert file_of(fit_exact(table, y, sample_weight=np.ones(300), n_jobs=None)) == expected
    assert file_of(fit_exact(X, y.astype(np.int8))) == expected
    assert file_of(fit_exact(X, y.astype(str))) == file_of(
        fit_exact(X, y.astype(str).astype(object))
    )
    others = [
        fit_exact(X, y, random_state=1),
        fit_exact(X[1:], y[1:]),
        fit_exact(X, y, sample_weight=np.r_[2, np.ones(299)]),
    ]
    assert expected not in map(file_of, others)


def test_a_seed_is_drawn_once_and_kept(small):
    X, y = small
    model, other = (fit_exact(X, y, random_state=None) for _ in range(2))
    assert model.seed_ != other.seed_
    model.unlearn(X[0], y[0])
    assert file_of(model) == file_of(fit_exact(X[1:], y[1:], random_state=model.seed_))


def test_treelite_routes_float64_rows_that_lie_on_thresholds():
    X, y = blobs(2000, 3, 2)
    X = X.astype(np.float64).round(1)
    model = fit_exact(X, y, voting="soft")
    np.testing.assert_allclose(
        treelite.gtil.predict(model.to_treelite(), X)[:, 0], model.predict_proba(X)
    )


def test_retained_rows_serve_a_model_without_its_own(small):
    X, y = small
    model = without_rows(fit_exact(X, y))
    assert model.unlearn(X[:2], y[:2], retained=(X[2:], y[2:])).method == "exact"
    assert file_of(model) == file_of(fit_exact(X[2:], y[2:]))
    with pytest.raises(ValueError, match="attach"):
        model.verify()


def test_a_stream_can_take_all_but_one_row_and_bring_them_back():
    X, y = blobs(20, 3, 2)
    model = fit_exact(X, y, max_samples=0.1)
    whole = file_of(model)
    for row in range(19):
        model.unlearn(X[row], y[row])
        assert file_of(model) == file_of(fit_exact(X[row + 1 :], y[row + 1 :], max_samples=0.1))
    for row in range(19):
        model.learn(X[row], y[row])
    assert file_of(model) == whole


def test_verify_and_attach_notice_a_changed_tree(small):
    model = fit_exact(*small)
    model._model.forest.counts[model._model.forest.read(0)[1][-1]] *= 2
    assert not model.verify()
    with pytest.raises(ValueError, match="does not give the model's trees"):
        without_rows(model).attach(*small)


@pytest.mark.parametrize("call", ["unlearn", "learn"])
def test_a_request_that_fails_changes_nothing(monkeypatch, call):
    X, y = make_collisions(2000, 0)
    X[1], y[1] = X[0], y[0]
    model = fit_exact(X, y, ids=range(2000))
    before, replace = file_of(model, True), editing.replace_subtrees

    def fail_afterwards(*args):
        replace(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(editing, "replace_subtrees", fail_afterwards)
        with pytest.raises(KeyboardInterrupt):
            model.unlearn(ids=[0, 5]) if call == "unlearn" else model.learn(
                X[:2], y[:2], ids=[7, 8]
            )
    assert file_of(model, True) == before
    for each in (model, copy.deepcopy(model)):
        each.unlearn(ids=[0])
        each.unlearn(ids=[1])
        assert file_of(each, True) == file_of(fit_exact(X[2:], y[2:], ids=range(2, 2000)), True)


@pytest.mark.parametrize(
    ("params", "advice"),
    [
        ({"class_weight": "balanced"}, r"Use class_weight=\{0: 0.75, 1: 1.5\}"),
        ({"class_weight": "balanced_subsample"}, r"Use class_weight=\{"),
        ({"min_samples_leaf": 0.01}, "Use min_samples_leaf=3 "),
        ({"min_samples_split": 0.1}, "Use min_samples_split=30 "),
        ({"max_samples": 150}, "Use max_samples=0.5 "),
        ({"max_samples": 2.0}, "at most 1"),
        ({"min_impurity_decrease": 0.01}, "Use min_samples_leaf"),
        ({"splitter": "random"}, "splitter"),
        ({"class_weight": {"0": 2}}, "another kind"),
        ({"sample_weight": np.full(300, 1e40)}, "weight must be"),
    ],
)
def test_settings_that_cannot_be_exact_are_refused(small, params, advice):
    with pytest.raises(ValueError, match=advice):
        fit_exact(small[0], (np.arange(300) % 3 == 0).astype(int), **params)


def test_only_our_own_forest_is_exact_and_only_until_another_method_edits_it(small):
    X, y = small
    forest = RandomForestClassifier(3).fit(X, y)
    with pytest.raises(ValueError, match="adopted forest cannot be exact"):
        adopt(forest, X, y, method="exact")
    models = [adopt(forest, X, y), fit(X, y)]
    for method in ("local", "global", "regrow"):
        models.append(fit_exact(X, y).set_params(method=method))
        models[-1].unlearn(X[0], y[0])
        models.append(pickle.loads(pickle.dumps(models[-1])).attach(X[1:], y[1:]))
    for model in models:
        with pytest.raises(CannotForgetError, match="cannot be exact"):
            model.set_params(method="exact").unlearn(X[1], y[1])
        with pytest.raises(ValueError, match="this one is not"):
            model.verify()
        assert model.set_params(method="auto").unlearn(X[1], y[1]).method == "regrow"


def test_equal_rows_with_different_weights_are_not_guessed(small):
    X, y = np.vstack([small[0], small[0][:1]]), np.append(small[1], small[1][0])
    model = fit_exact(X, y, sample_weight=np.r_[np.ones(300), 5])
    with pytest.raises(ValueError, match="several weights"):
        model.unlearn(X[0], y[0])
    with pytest.raises(ValueError, match="Pass sample_weight"):
        model.attach(X, y, ids=range(301))
    with pytest.raises(ValueError, match="sample_weight is not"):
        model.attach(X, y, sample_weight=np.r_[np.ones(300), 4])
    model.unlearn(X[[0, 0]], y[[0, 0]])
    assert file_of(model) == file_of(fit_exact(X[1:300], y[1:300]))


def test_the_sign_of_a_zero_leaves_no_trace():
    X, codes = blobs(60, 3, 3)
    contents = set()
    for zero in (0.0, -0.0):
        zeros = np.where(np.arange(60) % 2, zero, -zero)
        y = np.where(codes == 0, zeros, codes)
        weights = np.where(np.arange(60) % 5 == 0, zeros, 2)
        params = {"class_weight": {zero: 2, 1: zero}}
        models = [
            fit_exact(X[rows], y[rows], sample_weight=weights[rows], **params)
            for rows in (slice(None), slice(None, None, -1), codes == 2)
        ]
        models[2].learn(X[codes < 2], y[codes < 2], sample_weight=weights[codes < 2])
        contents |= {file_of(model) + file_of(model, with_rows=True) for model in models}
    assert len(contents) == 1
