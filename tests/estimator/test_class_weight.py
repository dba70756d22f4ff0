"""A class that goes with its last row, and is named in `class_weight`."""

import copy
import pickle

import numpy as np
import pytest
from sklearn.base import clone

from mumi_gpu import audit
from tests.helpers import blobs, file_of, fit

A, codes = blobs(300, 4, 2)
LABELS = np.array(["elm", "oak", "wych hazel"])[np.r_[2, 2, 2, codes[3:-3], 2, 2, 2]]
X, y = A[:200], LABELS[:200]
WEIGHTS = {"wych hazel": 30, "elm": 2}


@pytest.fixture
def model():
    model = fit(X, y, class_weight=dict(WEIGHTS), n_estimators=3)
    model.unlearn(X[:3], y[:3])
    return model


@pytest.mark.parametrize("copier", [lambda model: model, copy.copy, copy.deepcopy])
def test_the_setting_stays_in_memory_and_leaves_files(model, copier):
    model = copier(model)
    assert model.class_weight == WEIGHTS
    expected = fit(X, y, class_weight=WEIGHTS, n_estimators=3).predict_proba(X)
    np.testing.assert_array_equal(clone(model).fit(X, y).predict_proba(X), expected)
    assert b"hazel" not in file_of(model) + file_of(model, with_rows=True) + pickle.dumps(model)
    assert pickle.loads(pickle.dumps(model)).class_weight == {"elm": 2}


def test_a_class_that_comes_back_has_its_weight(model):
    model.learn(X[:3], y[:3])
    assert pickle.loads(pickle.dumps(model)).class_weight == WEIGHTS


def test_the_audit_trains_references_without_the_class(model):
    report = audit(model, (X[:3], y[:3]), (A[200:], LABELS[200:]), progress=False)
    assert "bias" in report.measures
