"""The walk against scikit-learn, at the edges of its vectors, tiles and registers."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier

from tests.helpers import adopt


@pytest.mark.parametrize("n_trees", [1, 16, 37, 130])
@pytest.mark.parametrize("n_features", [1, 17, 32, 33, 64, 65, 128, 129])
def test_every_shape_gives_sklearns_leaves_and_votes(n_features, n_trees):
    rng = np.random.default_rng(n_features)
    X = (rng.normal(size=(1400, n_features)) ** 3).astype(np.float32)  # for uneven depths
    X[rng.random(X.shape) < 0.05] = np.nan
    y = rng.integers(2 + n_features % 3 // 2, size=150)
    forest = ExtraTreesClassifier(n_trees, min_samples_split=5, random_state=0).fit(X[:150], y)
    soft, hard = adopt(forest, n_jobs=1), adopt(forest, voting="hard", n_jobs=1)
    votes = np.array([tree.predict(X) for tree in forest.estimators_])
    votes = (votes[:, :, None] == forest.classes_).mean(axis=0)
    expected, leaves = forest.predict_proba(X), forest.apply(X)
    for rows in (slice(-1, None), slice(3), slice(7, 72), slice(None)):
        np.testing.assert_allclose(soft.predict_proba(X[rows]), expected[rows], atol=1e-12)
        np.testing.assert_array_equal(hard.predict_proba(X[rows]), votes[rows])
        np.testing.assert_array_equal(hard.predict(X[rows]), votes[rows].argmax(axis=1))
    for ours, theirs in zip(soft.apply(X).T, leaves.T, strict=True):
        assert len(set(zip(ours, theirs, strict=True))) == len(set(theirs)) == len(set(ours))
