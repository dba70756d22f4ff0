"""The exact trainer's output is part of the saved format.

`load` and `attach` fit an exact model again and compare its trees. If a checksum here changes,
files that users have saved no longer open.
"""

import hashlib

import numpy as np
import pytest

from tests.helpers import fit, fit_regressor, snapshot

N_ROWS = 1500  # the upper nodes have more than 128 rows, and are split in another way
TREE_ARRAYS = ("offsets", "left", "feature", "missing_right", "threshold", "counts")


def _table(missing):
    """Use only integers from RandomState, which are the same in every release of NumPy."""
    rng = np.random.RandomState(0)
    X = rng.randint(-(10**6), 10**6, (N_ROWS, 6)) / 2**18
    X[:, 1] = X[:, 1].round()
    X[:, 2] = X[:, 2] > 0
    targets = X[:, 0] * X[:, 2] + X[:, 1] - X[:, 3] + rng.randint(-3000, 3000, N_ROWS) / 1000
    weights = rng.randint(0, 40, N_ROWS) / 7
    if missing:
        X[rng.randint(10, size=X.shape) == 0] = np.nan
    # Equal rows are drawn by their number among the copies.
    X[-60:] = X[:60]
    targets[-60:] = targets[:60]
    return X, targets, weights


def checksum_of_trees(n_classes=None, missing=False, weighted=False, **settings):
    X, targets, weights = _table(missing)
    settings |= {"method": "exact", "n_estimators": 4}
    settings["sample_weight"] = weights if weighted else None
    if n_classes is None:
        model = fit_regressor(X, targets, **settings)
    else:
        model = fit(X, (targets // 3).astype(int) % n_classes, **settings)
    arrays = snapshot(model)[1]
    return hashlib.sha256(b"".join(arrays[name].tobytes() for name in TREE_ARRAYS)).hexdigest()[:16]


CASES = {
    "two classes": {"n_classes": 2},
    "five classes": {"n_classes": 5},
    "missing values": {"n_classes": 2, "missing": True},
    "weights": {"n_classes": 2, "weighted": True},
    "class weights": {"n_classes": 3, "class_weight": {0: 0.3, 1: 1, 2: 4}},
    "entropy": {"n_classes": 2, "criterion": "entropy"},
    "all at once": {"n_classes": 5, "criterion": "entropy", "missing": True, "weighted": True},
    "large leaves": {"n_classes": 3, "max_depth": 3, "max_features": None},
    "least sizes": {"n_classes": 3, "min_samples_leaf": 7, "min_samples_split": 30},
    "few leaves": {"n_classes": 3, "max_leaf_nodes": 20},
    "half the rows": {"n_classes": 2, "max_samples": 0.5, "random_state": 1},
    "no bootstrap": {"n_classes": 2, "bootstrap": False},
    "regressor": {},
    "regressor, missing values": {"missing": True},
    "regressor, weights": {"weighted": True, "max_features": 2},
    "regressor, large leaves": {"missing": True, "weighted": True, "max_depth": 3},
    "regressor, few leaves": {"max_leaf_nodes": 20, "min_samples_leaf": 7},
}
RELEASED = {
    "two classes": "6bda23c30f75d2f0",
    "five classes": "f56824c52e465916",
    "missing values": "9c8c15919cf1ffe9",
    "weights": "9b6ff900b3f4a070",
    "class weights": "50ca516aceb93385",
    "entropy": "138b133f53a2940a",
    "all at once": "06cd76253d43d947",
    "large leaves": "90b362c29b1f0319",
    "least sizes": "8c5c795d9d18f95e",
    "few leaves": "2f28f826c693e907",
    "half the rows": "3f0ac1a7c7191d6b",
    "no bootstrap": "d5de89567d642548",
    "regressor": "4f417328d68f65ef",
    "regressor, missing values": "2175c5cd533bc655",
    "regressor, weights": "e4f21e71dd910a35",
    "regressor, large leaves": "fe36e55261ecd4a6",
    "regressor, few leaves": "30627dcabe3d86a8",
}


@pytest.mark.parametrize("case", CASES)
def test_the_exact_trainer_grows_the_released_trees(case):
    assert checksum_of_trees(**CASES[case]) == RELEASED[case]
