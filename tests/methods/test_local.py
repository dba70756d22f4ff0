"""What ``"local"`` leaves in the trees."""

import numpy as np
import pytest

from mumi_gpu.kernels import edit
from tests.helpers import assert_same_state, assert_tidy, fit, snapshot


@pytest.mark.parametrize("voting", ["hard", "soft"])
@pytest.mark.parametrize("min_leaf", [1, 4])
def test_local_leaves_no_marker(device, small, voting, min_leaf):
    X, y = small
    model = fit(X, y, device, method="local", voting=voting, min_samples_leaf=min_leaf)
    before = snapshot(model)[1]
    for rows in (slice(0, 25), slice(25, 26), slice(26, 40)):
        model.unlearn(X[rows], y[rows])
    after = snapshot(model)[1]
    assert set(after["threshold"]) <= set(before["threshold"])
    np.testing.assert_array_equal(after["counts"], after["counts"].round())
    assert after["counts"].sum(axis=1).min() >= min_leaf
    assert after["counts"].sum() < before["counts"].sum()
    if min_leaf == 1:
        assert (np.count_nonzero(after["counts"], axis=1) == 1).all()
    for tree in model._model.forest.read_all():
        # No trainer would split a node that holds one class.
        assert (np.count_nonzero(tree.subtree_counts()[tree.left > 0], axis=1) > 1).all()
    assert_tidy(model)


def test_merging_goes_on_when_its_log_is_full(device, monkeypatch, small):
    X, y = small
    expected, model = (fit(X, y, name, method="local") for name in ("cpu", device))
    expected.unlearn(X[:40], y[:40])
    new_log = edit.new_merge_log
    monkeypatch.setattr(edit, "new_merge_log", lambda device, forest, _: new_log(device, forest, 7))
    model.unlearn(X[:40], y[:40])
    assert_same_state(snapshot(model), snapshot(expected))
