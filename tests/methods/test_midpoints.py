"""No split keeps a threshold from which a removed row's value could be worked out."""

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from mumi_gpu import MUMIForestRegressor
from tests.helpers import adopt, assert_same_state, assert_tidy, fit, snapshot, without_rows

X, y = make_classification(2000, 8, flip_y=0.3, random_state=0)
X = X.astype(np.float32)
# Small subtrees leave many splits standing.
SETTINGS = {"n_estimators": 10, "cell_size": 10}


def recovered(model, removed, remaining):
    """Count the splits that lie halfway between a removed and a remaining value, and no others.

    This is what someone with an export and the remaining rows would try.
    """
    n_found = 0
    for member in model.to_sklearn().estimators_:
        tree = member.tree_
        paths = [member.decision_path(rows).toarray() > 0 for rows in (removed, remaining)]
        for node in np.flatnonzero((tree.feature >= 0) & paths[0].any(axis=0)):
            gone = removed[paths[0][:, node], tree.feature[node]]
            others = remaining[paths[1][:, node], tree.feature[node]]
            threshold = np.float32(tree.threshold[node])
            nearest = others[np.abs(others - threshold).argsort()[:30]]
            everyone = np.append(nearest, gone)
            if _is_midpoint(threshold, gone, everyone):
                n_found += not _is_midpoint(threshold, nearest, nearest)
    return n_found


def _is_midpoint(threshold, first, second):
    above = np.add.outer(first.astype(np.float64), second) / 2 - threshold
    return ((above >= 0) & (above < abs(np.spacing(threshold)))).any()


def _on_disk(table, folder):
    np.save(folder / "rows.npy", table)
    return np.load(folder / "rows.npy", mmap_mode="r")


MODELS = {
    "fitted": lambda _: fit(X, y, **SETTINGS),
    "few draws": lambda _: fit(X, y, max_samples=0.3, **SETTINGS),
    "loaded": lambda _: without_rows(fit(X, y, **SETTINGS)).attach(X, y),
    "memory map": lambda folder: fit(_on_disk(X, folder), y, **SETTINGS),
    "no bootstrap": lambda _: fit(X, y, bootstrap=False, **SETTINGS),
    "regressor": lambda _: fit(X, y, kind=MUMIForestRegressor, max_features=3, **SETTINGS),
    "once exact": lambda _: fit(X, y, method="exact", **SETTINGS).set_params(method="regrow"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_no_removed_value_can_be_mirrored_back(kind, tmp_path):
    model = MODELS[kind](tmp_path)
    assert recovered(model, X[:60], X[60:]) > 20
    for rows in [*range(40), slice(40, 60)]:
        model.unlearn(X[rows], y[rows])
    assert recovered(model, X[:60], X[60:]) == 0
    assert_tidy(model)


def test_learned_rows_do_not_hide_who_defined_a_threshold():
    model = fit(X[:700], y[:700], **SETTINGS)
    for first in range(700, 2000, 10):
        model.learn(X[first : first + 10], y[first : first + 10])
    for row in range(100):
        model.unlearn(X[row], y[row])
    assert recovered(model, X[:100], X[100:]) == 0


@pytest.mark.parametrize("missing", [False, True])
def test_a_threshold_moves_to_where_the_trainer_would_put_it(device, missing):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(1500, 1)).astype(np.float32)
    labels = (table[:, 0] > 0.3).astype(int)
    if missing:
        table[::9] = np.nan
    forest = RandomForestClassifier(1, bootstrap=False, max_depth=1).fit(table, labels)
    model = adopt(forest, table, labels, device=device)
    order = np.abs(table[:, 0] - 0.3).argsort()
    for start, stop in ((0, 1), (1, 2), (2, 3), (3, 6)):
        model.unlearn(table[order[start:stop]], labels[order[start:stop]])
        rest = order[stop:]
        expected = DecisionTreeClassifier(max_depth=1).fit(table[rest], labels[rest]).tree_
        threshold = model.to_sklearn().estimators_[0].tree_.threshold[0]
        assert threshold == pytest.approx(expected.threshold[0], abs=4e-8)


def test_without_the_draws_a_large_split_moves_between_the_nearest_of_all_its_rows(device):
    """The index lacks a third of the rows, and none of those may change sides."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(8000, 2)).astype(np.float32)
    labels = (table[:, 0] > 0) & (table[:, 1] > -0.5)
    forest = RandomForestClassifier(1, max_depth=2, max_features=None, random_state=0)
    member = forest.fit(table, labels).estimators_[0]
    (node,) = 1 + np.flatnonzero(member.tree_.feature[1:] == 1)
    values = np.where(member.decision_path(table)[:, node].toarray()[:, 0], table[:, 1], np.inf)
    model = without_rows(adopt(forest, table, labels, device=device)).attach(table, labels)
    leaves = model.apply(table)
    thresholds = [np.float32(member.tree_.threshold[node])]
    for _ in range(8):
        row = np.abs(values - member.tree_.threshold[node]).argmin()
        model.unlearn(table[row], labels[row])
        values[row] = np.inf
        tree = model.to_sklearn().estimators_[0].tree_
        (threshold,) = tree.threshold[tree.feature == 1]
        expected = values[values <= threshold].max() / 2 + values[values > threshold].min() / 2
        if abs(threshold - thresholds[-1]) > 1e-7:  # an out-of-bag row moves nothing
            assert threshold == pytest.approx(expected, abs=1e-7)
            thresholds.append(threshold)
        remains = np.isfinite(values)
        np.testing.assert_array_equal(model.apply(table)[remains], leaves[remains])
    assert len(thresholds) > 2


@pytest.mark.parametrize("kind", ["fitted", "loaded"])
def test_the_result_does_not_depend_on_where_the_rows_are(cupy, kind, tmp_path):
    models = []
    for device, table in (("cpu", X), ("cpu", _on_disk(X, tmp_path)), ("gpu", X)):
        model = fit(table, y, device, n_estimators=3, cell_size=10)
        models.append(without_rows(model).attach(table, y) if kind == "loaded" else model)
        for rows in (0, slice(1, 30), 30):
            models[-1].unlearn(X[rows], y[rows])
    for other in models[1:]:
        assert_same_state(snapshot(models[0]), snapshot(other))
