"""The rows that a model holds: where they are, and that a removed one is nowhere."""

import gc
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

from mumi_gpu import MUMIForestClassifier
from mumi_gpu._data import sources
from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu.kernels import Cpu
from mumi_gpu.kernels.rows import encode_rows
from tests.harness import cudf
from tests.helpers import adopt, assert_same_state, assert_tidy, blobs, fit, snapshot


def _bytes_in_memory(root):
    """Return the contents of every array that can be reached from an object."""
    seen, waiting, found = set(), [root], []
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            found.append(item.tobytes())
            waiting.append(item.base)
        waiting += gc.get_referents(item)
    return b"".join(found)


@pytest.mark.parametrize("method", ["auto", "local"])
@pytest.mark.parametrize("kept_as", ["keys", "a host copy", "sparse"])
def test_a_forgotten_row_is_wiped(monkeypatch, small, method, kept_as):
    X, y = small
    if kept_as != "keys":
        monkeypatch.setattr(sources, "_ALWAYS_FITS", 0)
        monkeypatch.setattr(Cpu, "spare_bytes", lambda _: 0)
    weights = np.where(np.arange(300) == 7, 1.2345678, 1.0)
    table = sparse.csr_array(X) if kept_as == "sparse" else X
    model = fit(table, y, ids=range(300), sample_weight=weights, method=method)
    index = model._model.row_index
    row = encode_rows(Cpu(), X[7:8], False) if kept_as == "keys" else X[7]
    traces = [part.tobytes() for part in (row, index.digests[7], index.ids[7], index.weights[7])]
    assert all(trace in _bytes_in_memory(model) for trace in traces)
    model.unlearn(ids=[7])
    assert not any(trace in _bytes_in_memory(model) for trace in [*traces, weights[7].tobytes()])


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_the_callers_later_edits_do_not_reach_the_model(small, wrap):
    rows = small[0].copy(), small[1].copy(), np.arange(300), 1.0 + np.arange(300) % 2
    table = wrap(rows[0])
    models = [fit(each, rows[1], ids=rows[2], sample_weight=rows[3]) for each in (table, small[0])]
    models[0].unlearn(ids=[0])
    assert (sparse.csr_array(table).toarray() == small[0]).all()
    for part in (*rows, *([table.data] if sparse.issparse(table) else [])):
        part[:] = 1
    models[1].unlearn(ids=[0])
    for model in models:
        model.unlearn(ids=[5])
    assert_same_state(*map(snapshot, models))


def test_a_read_only_map_is_referenced_and_watched(small, tmp_path):
    X, y = small
    np.save(tmp_path / "X", X)
    writable, mapped = (np.load(tmp_path / "X.npy", mmap_mode=mode) for mode in ("r+", "r"))
    expected, model = fit(writable, y, cell_size=20), fit(mapped, y, cell_size=20)
    assert np.shares_memory(model._model.store.source.table, mapped)
    for row in range(2):
        for each in (expected, model):
            each.unlearn(X[row], y[row])
        writable[row] = np.inf  # the caller erases a forgotten row
    assert_same_state(snapshot(model), snapshot(expected))
    writable[100:] += 1
    with pytest.raises(ValueError, match="has changed"):
        model.unlearn(X[2], y[2])
    assert expected.unlearn(X[2], y[2]).n_forgotten == 1


@pytest.mark.parametrize("params", [{}, {"bootstrap": False}, {"max_samples": 0.1}], ids=str)
def test_the_index_takes_at_most_four_bytes_a_row_a_tree(params):
    X, y = blobs(2000, 4, 2)
    model = fit(X, y, **params)
    model.unlearn(X[0], y[0])
    assert model._model.engine.index.nbytes <= 4 * 2000 * 12 * params.get("max_samples", 1)
    assert_tidy(model)


def test_a_row_with_more_draws_than_an_entry_holds(device):
    # With 2**16 rows or more, an entry has at most 15 bits for the draws.
    X, y = blobs(2**16, 1, 2)
    weights = np.append(10.0**7, np.ones(2**16 - 1))
    forest = RandomForestClassifier(2, max_depth=2, random_state=0).fit(X, y, weights)
    model = adopt(forest, X, y, sample_weight=weights, device=device, cell_size=10**6)
    model.unlearn(X[1:200], y[1:200])
    for tree, old in zip(model._model.forest.read_all(), forest.estimators_, strict=True):
        assert tree.counts.sum() == pytest.approx(old.tree_.weighted_n_node_samples[0], rel=0.01)


def test_rows_and_ids_leave_memory_only_when_asked(small, tmp_path):
    X, y = small
    ids = np.array([f"c-{number}" for number in range(300)])
    model = fit(X, y, ids=ids)
    receipt = model.unlearn(ids=["c-0"])
    model.save(tmp_path / "plain")
    model.save(tmp_path / "whole", with_rows=True)
    exports = (
        pickle.dumps((model, model.to_sklearn(), receipt)) + model.to_treelite().serialize_bytes()
    )
    public, whole = exports + (tmp_path / "plain").read_bytes(), (tmp_path / "whole").read_bytes()
    for row in range(20):
        traces = X[row].tobytes(), digest_ids(as_ids(ids[row])).tobytes()
        assert [trace in whole for trace in traces] == [row > 0] * 2
        keys = encode_rows(Cpu(), X[row : row + 1], False).tobytes()
        assert not any(trace in public for trace in (*traces, keys, ids[row].encode()))
    assert (tmp_path / "whole").stat().st_mode & 0o777 == 0o600
    assert not np.array_equal(load_file(tmp_path / "whole")["rows.X"], X[1:])
    assert MUMIForestClassifier.load(tmp_path / "whole").unlearn(ids=["c-1"]).n_forgotten == 1
    with pytest.raises(ValueError, match="call attach first"):
        MUMIForestClassifier.load(tmp_path / "plain").save(tmp_path / "whole", with_rows=True)


def test_large_sparse_rows_are_saved_sparse(monkeypatch, small, tmp_path):
    monkeypatch.setattr(sources, "_DENSE_BYTES", 0)
    model = fit(sparse.csr_array(small[0]), small[1], ids=range(300))
    model.unlearn(ids=[0])
    model.save(tmp_path / "model", with_rows=True)
    assert len(load_file(tmp_path / "model")["rows.data"]) == 299 * 28
    assert MUMIForestClassifier.load(tmp_path / "model").unlearn(ids=[1]).n_forgotten == 1


def test_cudf_tables_and_vectors(emulated):
    X, y = blobs(150, 3, 2, missing=0.1)
    frame = pd.DataFrame(X).add_prefix("x").astype({"x1": "Int64", "x2": "boolean"})
    vectors = {"sample_weight": 1.0 + np.arange(150) % 3, "ids": np.arange(150)}
    on_gpu, labels = cudf.DataFrame(frame), cudf.Series(pd.Series(y))
    expected = fit(frame, y, n_estimators=3, **vectors)
    vectors = {name: cudf.Series(pd.Series(vector)) for name, vector in vectors.items()}
    model = fit(on_gpu, labels, "gpu", n_estimators=3, **vectors)
    row = int(np.flatnonzero(~np.isnan(X).any(axis=1))[0])
    expected.unlearn(X=frame.iloc[[row]], y=y[[row]])
    model.unlearn(on_gpu.iloc[row], y[row])
    expected.unlearn(ids=[140, 141])
    model.unlearn(ids=vectors["ids"].iloc[140:142])
    assert_same_state(snapshot(model), snapshot(expected))
    np.testing.assert_array_equal(model.predict_proba(on_gpu).get(), expected.predict_proba(frame))
    assert model.score(on_gpu, labels, vectors["sample_weight"]) > 0.8
