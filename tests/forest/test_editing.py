"""Trees that outgrow their room or their links."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

from tests.helpers import adopt, assert_tidy, blobs

pytestmark = pytest.mark.slow


def test_links_widen_when_a_tree_outgrows_them(device):
    # With this many features a 32-bit link spans only 2,048 nodes.
    X, y = blobs(60, 3, 2)
    X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((60, 2**18 + 1))], format="csr")
    forest = RandomForestClassifier(2, max_features=None, random_state=0).fit(X, y)
    model = adopt(forest, device=device)
    narrow = model._model.forest
    wide = narrow.relocated(np.array([4096, 64]))
    assert (narrow.slots.nodes.itemsize, wide.slots.nodes.itemsize) == (4, 8)
    model._model = model._model._replace(forest=wide)
    np.testing.assert_array_equal(model.predict_proba(X[:3]), forest.predict_proba(X[:3]))
    model.set_params(method="local").unlearn(X[:2], y[:2])
    assert_tidy(model)


def test_a_tree_that_outgrows_its_room_is_moved(device):
    X, y = blobs(400, 4, 2)
    model = adopt(
        RandomForestClassifier(4, max_depth=1, random_state=0).fit(X, y), X, y, device=device
    )
    model._model = model._model._replace(
        tree_params=model._model.tree_params._replace(max_depth=30)
    )
    room = model._model.forest.offsets[-1]
    model.unlearn(X[:5], y[:5])
    assert model._model.forest.offsets[-1] > 2 * room
    assert model.score(X[5:], y[5:]) > 0.9
    assert_tidy(model)
