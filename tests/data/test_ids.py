"""An id names the same person in whatever form it comes, and never another."""

import numpy as np
import pandas as pd
import pytest

import mumi_gpu
from tests.helpers import assert_same_state, blobs, fit, snapshot

X, y = blobs(130, 3, 2)


def fit_with(ids):
    return fit(X[: len(ids)], y[: len(ids)], ids=ids, n_estimators=2)


@pytest.mark.parametrize("container", [set, frozenset, dict.fromkeys])
def test_ids_without_an_order_are_not_paired_with_rows(container):
    ids = container(range(130))
    model = fit_with(range(130))
    before = snapshot(model)
    with pytest.raises(ValueError, match="Pass a list"):
        fit_with(ids)
    for call in (model.attach, model.learn):
        with pytest.raises(ValueError, match="Pass a list"):
            call(X, y, ids=ids)
    with pytest.raises(ValueError, match="Pass a list"):
        mumi_gpu.adopt(model, X, y, ids=ids)
    assert_same_state(snapshot(model), before)


def test_a_request_may_be_a_set_but_not_a_dict():
    model = fit_with(dict.fromkeys(range(130)).keys())
    with pytest.raises(ValueError, match="keys or values"):
        model.unlearn(ids={0: 5})
    assert model.unlearn(ids={0, 5}).n_forgotten == 2
    assert model.unlearn(X[[0, 5]], y[[0, 5]], errors="ignore").n_skipped == 2


@pytest.mark.parametrize("buffer", [bytearray, memoryview])
@pytest.mark.parametrize("wrap", [lambda id_: id_, lambda id_: [id_], lambda id_: pd.Series([id_])])
def test_a_buffer_is_one_id(buffer, wrap):
    model = fit_with([b"a", *range(1, 130)])
    assert model.unlearn(ids=wrap(buffer(b"a"))).n_forgotten == 1
    assert model.unlearn(X[0], y[0], errors="ignore").n_skipped == 1
    assert model.unlearn(ids=[ord("a")]).n_forgotten == 1


def test_masked_entries_are_refused():
    model = fit_with(np.ma.array(np.arange(130), mask=False))
    with pytest.raises(ValueError, match="ids has a masked entry at position 1"):
        model.unlearn(ids=np.ma.array([3, 4], mask=[False, True]))
    with pytest.raises(ValueError, match="y has a masked entry at position 1"):
        model.unlearn(X[:2], np.ma.array(y[:2], mask=[False, True]))
    assert model.n_forgotten_ == 0
    masked = np.ma.masked_equal(np.arange(130), 7)
    for name in ("ids", "sample_weight"):
        with pytest.raises(ValueError, match=f"{name} has a masked entry at position 7"):
            fit(X, y, **{name: masked})
