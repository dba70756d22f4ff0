"""Exports predict as the model does, in the libraries that consume them."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import treelite
from skl2onnx import to_onnx

from tests.helpers import adopt, blobs, fit


@pytest.fixture(params=[("hard", 1.0), ("soft", 1.0), ("hard", 0.5), ("soft", 1.5)], ids=str)
def unlearned(request):
    X, y = blobs(400, 6, 3)
    y = np.array(["ash", "elm", "oak"])[y]
    voting, weight = request.param
    model = fit(
        X, y, voting=voting, image_weight=weight, n_image_trees=3, min_samples_leaf=2, cell_size=30
    )
    for start, method in ((0, "local"), (10, "regrow"), (20, "global")):
        rows, rest = slice(start, start + 10), slice(start + 10, None)
        model.set_params(method=method).unlearn(X[rows], y[rows], retained=(X[rest], y[rest]))
    return model, np.vstack([X, blobs(100, 6, 3, 1, missing=0.2)[0]])


def test_sklearn(unlearned):
    model, X = unlearned
    exported = pickle.loads(pickle.dumps(model.to_sklearn()))
    np.testing.assert_allclose(exported.predict_proba(X), model.predict_proba(X), atol=1e-12)
    if model.voting == "soft" and model.image_weight != 1:  # rounding decides an exact tie
        X = X[np.diff(np.sort(model.predict_proba(X)))[:, -1] > 1e-12]
        assert len(X) > 490
    np.testing.assert_array_equal(exported.predict(X), model.predict(X))
    np.testing.assert_array_equal(adopt(exported).predict(X), model.predict(X))
    if model.image_weight == 1:
        np.testing.assert_array_equal(exported.apply(X), model.apply(X))


def test_treelite(unlearned):
    model, X = unlearned
    exported = treelite.Model.deserialize_bytes(model.to_treelite().serialize_bytes())
    np.testing.assert_allclose(
        treelite.gtil.predict(exported, X)[:, 0], model.predict_proba(X), atol=1e-6
    )


def test_onnx_runtime(unlearned):
    model, X = unlearned[0], unlearned[1][:400]
    converted = to_onnx(model.to_sklearn(), X[:1], options={"zipmap": False})
    labels, shares = onnxruntime.InferenceSession(converted.SerializeToString()).run(None, {"X": X})
    np.testing.assert_allclose(shares, model.predict_proba(X), atol=1e-5)
    untied = np.diff(np.sort(shares))[:, -1] > 1e-4
    np.testing.assert_array_equal(labels[untied], model.predict(X)[untied])


def test_nvforest(unlearned):
    nvforest = pytest.importorskip("nvforest", reason="nvForest is not installed")
    model, X = unlearned
    served = nvforest.load_from_treelite_model(model.to_treelite(), device="cpu")
    np.testing.assert_allclose(served.predict_proba(X), model.predict_proba(X), atol=1e-5)


def test_exports_carry_no_digests(unlearned):
    model, _ = unlearned
    content = pickle.dumps(model.to_sklearn()) + model.to_treelite().serialize_bytes()
    index = model._model.row_index
    digests = [digest.tobytes() for digest in index.digests[index.in_digest_order()[:50]]]
    assert len(digests) == 50
    assert not any(digest in content for digest in digests)


def test_any_image_weight_and_feature_names_survive(small):
    X, y = pd.DataFrame(small[0]).add_prefix("x"), small[1]
    model = fit(X, y, method="global", n_image_trees=3, image_weight=0.377)
    model.unlearn(X[:9], y[:9])
    with pytest.warns(UserWarning, match="skl2onnx"):
        exported = model.to_sklearn()
    assert exported.feature_names_in_.tolist() == list(X.columns)
    np.testing.assert_allclose(exported.predict_proba(X), model.predict_proba(X), atol=1e-12)
    np.testing.assert_allclose(
        treelite.gtil.predict(model.to_treelite(), small[0])[:, 0],
        model.predict_proba(X),
        atol=1e-6,
    )
