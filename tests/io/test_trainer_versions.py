"""Exact models from another version of the trainer."""

import pickle

import numpy as np
import pytest
from scipy import sparse

from mumi_gpu import MUMIForestClassifier, audit
from mumi_gpu._engines.exact import trainer as exact
from mumi_gpu._io import container
from tests.helpers import blobs, file_of, fit, write_file

X, y = blobs(400, 4, 2)
WEIGHTS = 1 + np.arange(400) % 3


def fit_rows(rows):
    params = {"ids": np.arange(400)[rows], "sample_weight": WEIGHTS[rows], "n_estimators": 3}
    return fit(X[rows], y[rows], method="exact", **params)


def attach_rows(model, table=np.asarray):
    return model.attach(table(X[:300]), y[:300], ids=range(300), sample_weight=WEIGHTS[:300])


def load(path):
    return MUMIForestClassifier.load(path, device="cpu")


@pytest.fixture
def upgrade(monkeypatch):
    """Return a function after which the trainer has the next version, and grows other trees."""
    tree_seeds = exact.tree_seeds

    def next_release():
        monkeypatch.setattr(exact, "TRAINER_VERSION", exact.TRAINER_VERSION + 1)
        monkeypatch.setattr(exact, "tree_seeds", lambda seed, *span: tree_seeds(seed ^ 1, *span))

    return next_release


@pytest.mark.parametrize("request_", ["unlearn", "learn"])
@pytest.mark.parametrize("kept_as", ["file", "file with rows", "pickle"])
def test_an_older_forest_is_fitted_again_by_its_first_request(upgrade, tmp_path, kept_as, request_):
    old, path = fit_rows(slice(300)), tmp_path / "model"
    old.save(path, with_rows=kept_as == "file with rows")
    content = pickle.dumps(old)
    before = file_of(old)
    upgrade()
    assert not np.array_equal(fit_rows(slice(300)).predict_proba(X), old.predict_proba(X))

    model = pickle.loads(content) if kept_as == "pickle" else load(path)
    if not model.holds_rows_:
        with pytest.raises(ValueError, match="sample_weight is not what"):
            model.attach(X[:300], y[:300], sample_weight=WEIGHTS[1:301])
        attach_rows(model, sparse.csr_array)
    np.testing.assert_array_equal(model.predict_proba(X), old.predict_proba(X))
    assert file_of(model) == before
    with pytest.raises(ValueError, match=r"version 1 of the exact trainer.*next unlearn"):
        model.verify()

    if request_ == "unlearn":
        assert model.unlearn(ids=[299]).guarantee == "exact"
    else:
        model.learn(X[300], y[300], ids=[300], sample_weight=WEIGHTS[300])
    assert model.verify()
    model.unlearn(ids=[0])
    fresh = fit_rows(slice(1, 299 if request_ == "unlearn" else 301))
    assert file_of(model, with_rows=True) == file_of(fresh, with_rows=True)


def test_an_older_forest_is_not_failed_by_a_refit(upgrade, tmp_path):
    model = fit_rows(slice(300))
    model.unlearn(ids=[0])
    model.save(tmp_path / "model", with_rows=True)
    upgrade()
    report = audit(load(tmp_path / "model"), (X[0], y[0]), (X[300:], y[300:]), progress=False)
    assert report.verdict == "inconclusive"
    assert "another version of the exact trainer" in report.reason


def test_a_newer_forest_predicts_and_is_not_fitted_again(tmp_path):
    model, path = fit(X, y, method="exact", n_estimators=3), tmp_path / "model"

    def as_newer(with_rows):
        model.save(tmp_path / "current", with_rows=with_rows)
        header, arrays = container.read(tmp_path / "current")
        assert header["trainer_version"] == exact.TRAINER_VERSION
        write_file(path, header | {"trainer_version": exact.TRAINER_VERSION + 1}, arrays)
        return load(path)

    newer = as_newer(with_rows=False)
    np.testing.assert_array_equal(newer.predict(X), model.predict(X))
    for call in (
        lambda: newer.attach(X, y),
        lambda: newer.unlearn(X[0], y[0], retained=(X[1:], y[1:])),
        lambda: as_newer(with_rows=True),
    ):
        with pytest.raises(ValueError, match=r"exact trainer, newer.*upgrade mumi-gpu"):
            call()
