"""The paper's Algorithm 1, its two theorems and its section 6."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from mumi_gpu import CannotForgetError
from mumi_gpu._sample_data import make_collisions
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, hard_shares, snapshot


def _own_share(model, X, y):
    return model.predict_proba(X)[np.arange(len(y)), y]


@pytest.mark.parametrize(("k", "weight"), [(1, 1.0), (7, 1.0), (19, 1.0), (5, 2.5)])
def test_theorem_2(device, small, k, weight):
    # Its assumptions: every original tree fits the rows, and every image tree their images.
    X, y = small[0][:80], small[1][:80]
    model = fit(
        X,
        y,
        device,
        n_estimators=20,
        bootstrap=False,
        method="global",
        n_image_trees=k,
        image_weight=weight,
    )
    assert model.unlearn(X[:12], y[:12]).image_trees_added == model.n_image_trees_ == k
    vote, label = model.predict_proba(X[:12]) @ [-1, 1], 2 * y[:12] - 1
    assert np.abs(vote - label).mean() == pytest.approx(2 * k * weight / (20 + k * weight))
    assert_tidy(model)


def test_theorem_1_the_error_stays_near_retrainings():
    # The theorem rests on image trees that mirror trees grown on the forgotten rows.
    (X, y), held_out = make_collisions(3000, 0), make_collisions(5000, 1)
    model = fit(X, y, n_estimators=100, method="global", n_image_trees=20)
    before = model.predict_proba(held_out[0])[:, 1]
    model.unlearn(X[:300], y[:300])
    images = (120 * model.predict_proba(held_out[0])[:, 1] - 100 * before) / 20
    originals = hard_shares(
        RandomForestClassifier(random_state=0).fit(X[:300], y[:300]), held_out[0]
    )
    assert np.corrcoef(images, originals[:, 1])[0, 1] < -0.7
    assert np.mean(images + originals[:, 1]) == pytest.approx(1, abs=0.03)
    retrained_error = 1 - fit(X[300:], y[300:], n_estimators=100).score(*held_out)
    assert abs(1 - model.score(*held_out) - retrained_error) < 0.05 * retrained_error


def test_it_matches_algorithm_1_written_on_sklearn(probe):
    X, y = make_collisions(500, 0)
    forest = RandomForestClassifier(400, random_state=0).fit(X, y)
    model = adopt(forest, voting="hard", method="global", n_image_trees=300)
    model.unlearn(X[:60], y[:60])
    images = RandomForestClassifier(300, random_state=1).fit(X[:60], 1 - y[:60])
    rows = np.vstack([X[:60], probe])
    expected = (400 * hard_shares(forest, rows) + 300 * hard_shares(images, rows)) / 700
    assert np.abs(model.predict_proba(rows) - expected).mean() < 0.02


def test_the_image_of_a_label_is_the_strongest_other_class(device):
    X, y = blobs(200, 6, 5)
    model = fit(X, y, device, n_estimators=30, method="global", n_image_trees=3)
    row = int(_own_share(model, X, y).argmin())
    before = model.predict_proba(X[[row]])[0]
    model.unlearn(X[row], y[row])
    image = np.where(np.arange(5) == y[row], -1, before).argmax()
    np.testing.assert_allclose(
        33 * model.predict_proba(X[[row]])[0] - 30 * before, 3 * np.eye(5)[image], atol=1e-9
    )


@pytest.mark.parametrize("voting", ["hard", "soft"])
def test_auto_meets_the_boundary_condition(voting):
    X, y = make_collisions(3000, 0)
    params = {"n_estimators": 100, "max_depth": 10, "voting": voting}
    model, rows = fit(X, y, method="global", **params), (X[:200], y[:200])
    unseen = _own_share(fit(X[200:], y[200:], **params), *rows).mean()
    assert _own_share(model, *rows).mean() > unseen + 0.1
    model.unlearn(*rows)
    assert _own_share(model, *rows).mean() == pytest.approx(unseen, abs=0.02)


def test_auto_needs_a_bootstrap(small):
    with pytest.raises(CannotForgetError, match="n_image_trees='auto'"):
        fit(*small, bootstrap=False, method="global").unlearn(small[0][0], small[1][0])


@pytest.mark.parametrize("knows_rows", [True, False])
def test_a_refused_request_goes_through_compact(device, small, knows_rows):
    X, y = small
    forest = RandomForestClassifier(12, random_state=0).fit(X, y)
    model = adopt(
        forest, *(small if knows_rows else ()), device=device, method="global", n_image_trees=4
    )
    model.unlearn(X[:10], y[:10])
    model.unlearn(X[10:20], y[10:20])
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"12 votes against.*12.*compact\(X, y\)"):
        model.unlearn(X[20:30], y[20:30])
    for wrong in (slice(0, 19), slice(1, 21)):
        with pytest.raises(ValueError, match="all 20 rows"):
            model.compact(X[wrong], y[wrong])
    assert_same_state(snapshot(model), before)

    receipt = model.compact(X[29::-1], y[29::-1])
    assert (receipt.n_forgotten, receipt.image_trees_removed, receipt.image_trees_added) == (
        10,
        8,
        4,
    )
    assert (model.n_image_trees_, model.n_forgotten_) == (4, 30)
    assert (_own_share(model, X[:30], y[:30]) < _own_share(forest, X[:30], y[:30])).mean() > 0.8
    assert model.compact(X[:30], y[:30]).n_forgotten == 0
    assert_tidy(model)


def test_image_trees_can_outgrow_the_spare_room():
    X, y = make_collisions(4000, 0)
    model = fit(X, y, n_estimators=3, method="global", n_image_trees=25, image_weight=0.1)
    leaves = model.apply(X[:50])
    model.unlearn(X[:3000], y[:3000])
    np.testing.assert_array_equal(model.apply(X[:50])[:, :3], leaves)
    assert_tidy(model)
