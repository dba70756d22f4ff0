"""Files and pickles that 0.2.0 wrote, each of a model that had forgotten its first three rows."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor
from tests.helpers import assert_tidy, file_of

FOLDER = Path(__file__).with_name("released") / "format_4"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
X = EXPECTED["X"]
IDS = [f"c-{row}" if row % 2 else row for row in range(len(X))]
ESTIMATORS = {"classifier": MUMIForestClassifier, "regressor": MUMIForestRegressor}


def _open(name, kind, ending):
    path = FOLDER / f"{name}{ending}"
    if ending == ".pickle":
        return pickle.loads(path.read_bytes())
    return ESTIMATORS[kind].load(path, device="cpu")


def _rows(kind, extras, rows):
    """Return the arguments with which `fit` or `attach` takes a slice of the rows."""
    arguments = {"X": X[rows], "y": EXPECTED[kind][rows]}
    if extras == "weights_ids":
        arguments |= {"sample_weight": EXPECTED["sample_weight"][rows], "ids": IDS[rows]}
    return arguments


@pytest.mark.parametrize("ending", [".safetensors", "_rows.safetensors", ".pickle"])
@pytest.mark.parametrize("extras", ["plain", "weights_ids"])
@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_released_model_predicts_the_same_and_goes_on_forgetting(method, kind, extras, ending):
    name = f"{method}_{kind}_{extras}"
    model = _open(name, kind, ending)
    y = EXPECTED[kind]
    predict = model.predict_proba if kind == "classifier" else model.predict
    np.testing.assert_array_equal(predict(X[:40]), EXPECTED[f"{name}.predictions"])
    assert model.fingerprint_ == EXPECTED[f"{name}.fingerprint"]
    assert model.holds_rows_ == ending.startswith("_rows")

    if not model.holds_rows_:
        with pytest.raises(ValueError, match="holds 1 rows that are forgotten"):
            model.attach(X[2:], y[2:])
        # The file knows the weights, so they need not be given again.
        model.attach(X[3:], y[3:], ids=IDS[3:] if extras == "weights_ids" else None)
    with pytest.raises(ValueError, match="already forgotten"):
        model.unlearn(X[2], y[2])
    if extras == "weights_ids":
        receipt = model.unlearn(ids=IDS[3:5])
    else:
        receipt = model.unlearn(X[3:5], y[3:5])
    assert receipt.n_forgotten == 2
    assert receipt.guarantee == ("exact" if method == "exact" else "removed")
    assert_tidy(model)

    if method == "exact":
        fresh = clone(model).fit(**_rows(kind, extras, slice(5, None)))
        assert file_of(model, with_rows=True) == file_of(fresh, with_rows=True)
    else:
        assert model.n_forgotten_ == 5
        # It accepts only the rows that remain, with the weights that they had.
        assert model.attach(**_rows(kind, extras, slice(5, None))).holds_rows_


@pytest.mark.parametrize("ending", [".safetensors", ".pickle"])
def test_a_released_model_keeps_the_limits_in_its_settings(ending):
    """It has max_leaf_nodes=6 and balanced classes, and had outgrown the limit by 20 removals."""
    model = _open("limits", "classifier", ending)
    y = EXPECTED["classifier"]

    def trees():
        return [member.tree_ for member in model.to_sklearn().estimators_]

    assert max(tree.n_leaves for tree in trees()) > 6
    model.attach(X[20:], y[20:]).unlearn(X[20], y[20])
    assert max(tree.n_leaves for tree in trees()) == 6
    first_class = 21 + np.flatnonzero(y[21:] == "ash")
    for row in first_class[: len(first_class) * 2 // 3]:
        model.unlearn(X[row], y[row])
    share = np.mean([tree.value[0, 0, 0] for tree in trees()])
    assert share == pytest.approx(1 / model.n_classes_, abs=0.05)
    assert clone(model).get_params()["ccp_alpha"] == 0
