"""Dask, on a real cluster of processes."""

import os
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from sklearn.ensemble import RandomForestClassifier

from mumi_gpu._data import dask_rows
from mumi_gpu._io import state
from tests.helpers import adopt, blobs, fit, without_rows

pytestmark = pytest.mark.slow

X, y = blobs(3010, 6, 3)
CHUNKS = ((1200, 0, 3, 1797), (4, 2))


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


def _uneven_frame(table):
    edges = np.cumsum([0, *CHUNKS[0]])
    return dd.from_map(lambda a, b: table.iloc[a:b], edges[:-1], edges[1:], meta=table.iloc[:0])


def _count_unpacking():
    dask_rows.n_unpacked, restore = 0, state.restore

    def counted(header, arrays, *args):
        dask_rows.n_unpacked += 1 + (header["row_set"] is not None or "masked_digests" in arrays)
        return restore(header, arrays, *args)

    state.restore = counted


def test_prediction_is_lazy_and_sends_a_bare_model_once(client):
    model = fit(X, y)
    expected = model.predict_proba(X)
    client.run(_count_unpacking)
    lazy = model.predict_proba(da.from_array(X, 100))
    assert isinstance(lazy, da.Array)
    assert set(client.run(lambda: dask_rows.n_unpacked).values()) == {0}
    model.unlearn(X[:50], y[:50])
    np.testing.assert_array_equal(lazy.compute(), expected)
    assert max(client.run(lambda: dask_rows.n_unpacked).values()) == 1


def test_uneven_and_empty_partitions(client):
    table, labels = pd.DataFrame(X[10:]).add_prefix("x"), np.array(["a", "b", "c"])[y[10:]]
    model = fit(X[10:], labels)
    np.testing.assert_array_equal(
        model.predict(da.from_array(X[10:], CHUNKS)).compute(), model.predict(X[10:])
    )
    model = fit(table, labels)
    np.testing.assert_array_equal(
        model.predict_proba(_uneven_frame(table)).compute(), model.predict_proba(table)
    )
    assert model.score(_uneven_frame(table), _uneven_frame(pd.Series(labels))) == model.score(
        table, labels
    )
    with pytest.raises(ValueError, match="same order"):
        model.predict(_uneven_frame(table.iloc[:, ::-1]))


@pytest.mark.parametrize("as_frame", [False, True])
def test_retained_rows_stay_on_the_workers(client, monkeypatch, as_frame):
    expected, model = (without_rows(fit(X, y, cell_size=50)) for _ in range(2))
    expected.unlearn(X[:10], y[:10], retained=(X[10:], y[10:]))
    retained = da.from_array(X[10:], CHUNKS), da.from_array(y[10:], 500)
    if as_frame:
        retained = _uneven_frame(pd.DataFrame(X[10:])), _uneven_frame(pd.Series(y[10:]))
    monkeypatch.setattr(dask_rows, "encode", lambda *_: pytest.fail("the client read a partition"))
    with pytest.raises(ValueError, match="retained holds 1 rows"):
        model.unlearn(X[:11], y[:11], retained=retained)
    model.unlearn(X[:10], y[:10], retained=retained)
    np.testing.assert_array_equal(model.apply(X), expected.apply(X))


def test_a_forest_is_adopted_with_distributed_rows(client):
    model = adopt(RandomForestClassifier(5).fit(X, y), da.from_array(X, 900), da.from_array(y, 900))
    assert model.unlearn(np.vstack([X[:2], X[2] + 1]), y[:3], errors="ignore").n_skipped == 1
    with pytest.raises(RuntimeError, match="needs GPUs and cuML"):
        fit(da.from_array(X), da.from_array(y))


def test_local_does_not_gather_the_rows_to_calibrate(client):
    forest = RandomForestClassifier(5, random_state=0).fit(X, y)
    model = adopt(forest, da.from_array(X, 900), y, method="local")
    expected = without_rows(adopt(forest, X, y)).set_params(method="local")
    for each in (model, expected):
        assert each.unlearn(X[:50], y[:50]).leaves_turned > 0
    np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize("as_frame", [False, True])
def test_held_rows_stay_on_the_workers(client, monkeypatch, tmp_path, as_frame):
    forest, ids = RandomForestClassifier(6, random_state=0).fit(X[10:], y[10:]), np.arange(3000)
    rows = _uneven_frame(pd.DataFrame(X[10:])) if as_frame else da.from_array(X[10:], CHUNKS)
    expected = adopt(forest, X[10:], y[10:], ids=ids, cell_size=50)
    for part in (slice(0, 3), slice(3, 4)):
        expected.unlearn(ids=ids[part])
    monkeypatch.setattr(dask_rows, "encode", lambda *_: pytest.fail("the client read a partition"))
    model = adopt(forest, rows, y[10:], ids=da.from_array(ids), cell_size=50)
    model.unlearn(ids=ids[:3])
    model.unlearn(X[13], y[13])
    np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    model.save(tmp_path / "model", with_rows=True)
    assert type(model).load(tmp_path / "model").unlearn(ids=[4]).n_forgotten == 1


def _die_once(block, marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return block
    time.sleep(0.3)
    os._exit(1)


def test_work_survives_a_killed_worker(client, tmp_path):
    def mortal(marker):
        rows = da.from_array(X[10:], 300)
        return rows.map_blocks(_die_once, tmp_path / marker, meta=X[:0])

    expected, model = (without_rows(fit(X, y, cell_size=50)) for _ in range(2))
    (predicted,) = dask.compute(model.predict(mortal("predict")))
    np.testing.assert_array_equal(predicted, expected.predict(X[10:]))
    client.wait_for_workers(2, timeout=60)
    expected.unlearn(X[:10], y[:10], retained=(X[10:], y[10:]))
    model.unlearn(X[:10], y[:10], retained=(mortal("unlearn"), y[10:]))
    np.testing.assert_array_equal(model.apply(X), expected.apply(X))
    assert {path.name for path in tmp_path.iterdir()} == {"predict", "unlearn"}
