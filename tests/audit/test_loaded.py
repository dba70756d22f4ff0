"""Audits of models that were loaded without rows, and have only a hash of them."""

from functools import partial

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

import mumi_gpu
from tests.helpers import fit, without_rows

audit = partial(mumi_gpu.audit, progress=False)
A, b = make_classification(1400, 8, flip_y=0.3, random_state=0)
X, y = A[:800], b[:800]
ROWS = (X[:200], y[:200]), (A[800:], b[800:])
RETAINED = X[200:], y[200:]
METHODS = pytest.mark.parametrize("method", ["auto", "exact"])


@METHODS
def test_only_the_models_own_rows_give_a_pass(method):
    model = fit(X, y, method=method, max_depth=2, n_estimators=3)
    report = audit(without_rows(model), *ROWS, retained=RETAINED)
    assert report.reason == "200 of these rows are still among the model's"
    model.unlearn(X[-3:], y[-3:])  # as many, but others
    report = audit(without_rows(model), (X[:3], y[:3]), ROWS[1], retained=(X[3:], y[3:]))
    assert report.verdict == "inconclusive"
    assert "does not match its hash" in report.reason


@METHODS
def test_a_weighted_model_needs_its_weights(method):
    weights = 1 + np.arange(800) % 3
    model = fit(X, y, method=method, sample_weight=weights)
    model.unlearn(*ROWS[0])
    loaded = without_rows(model)
    with pytest.raises(ValueError, match="Pass sample_weight="):
        audit(loaded, *ROWS, retained=RETAINED)
    assert audit(loaded, *ROWS, retained=RETAINED, sample_weight=weights[200:]).passed


def test_each_forest_of_a_calibrated_classifier_is_checked():
    trained = CalibratedClassifierCV(RandomForestClassifier(2, random_state=0), cv=2).fit(X, y)
    model = mumi_gpu.adopt(trained, X, y, ids=range(800), random_state=0)
    model.unlearn(ids=range(199))
    assert not audit(without_rows(model), *ROWS, retained=RETAINED).passed
    model.unlearn(ids=[199])
    assert "hash" not in audit(without_rows(model), *ROWS, retained=RETAINED).reason
