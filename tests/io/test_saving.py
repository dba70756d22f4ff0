"""Saves and copies that meet rows, interrupts, buckets, odd mounts and other threads."""

import copy
import errno
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mumi_gpu import MUMIForestClassifier, SaveConflictError, audit
from mumi_gpu._io import replacing
from tests.helpers import assert_same_state, assert_tidy, blobs, file_of, fit, snapshot

load = MUMIForestClassifier.load


def test_rows_in_a_file_are_dropped_only_on_purpose(small, tmp_path):
    model = fit(*small, n_estimators=2)
    path = tmp_path / "model"
    model.save(path, with_rows=True)
    with pytest.raises(ValueError, match="with_rows=False"):
        model.save(path)
    assert load(path).holds_rows_
    model.save(path, with_rows=False)
    model.save(path)
    assert not load(path).holds_rows_


def test_a_save_that_was_interrupted_is_no_conflict(small, tmp_path, monkeypatch):
    model = fit(*small, ids=range(300), n_estimators=2)
    path = tmp_path / "model"
    model.save(path)
    replace_file = replacing.replace_file

    def interrupted(*args, **kwargs):
        replace_file(*args, **kwargs)
        raise KeyboardInterrupt

    model.unlearn(ids=[0])
    stale = copy.deepcopy(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(replacing, "replace_file", interrupted)
        model.save(path)
    model.unlearn(ids=[1])
    model.save(path)
    assert load(path).n_forgotten_ == 2
    with pytest.raises(SaveConflictError):
        stale.save(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs flock")
def test_saves_take_turns_on_a_mount_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    path = tmp_path / "count"
    path.write_text("0")

    def add_one(_):
        with replacing.taking_turns(path):
            count = int(path.read_text())
            threading.Event().wait(0.01)
            path.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(4)))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("4", [path])


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_file_object_takes_the_same_bytes(small, method):
    model = fit(*small, ids=range(300), n_estimators=2, method=method)
    file = io.BytesIO()
    model.save(file, with_rows=True)
    assert file.getvalue() == file_of(model, with_rows=True)
    loaded = load(io.BytesIO(file.getvalue()), n_jobs=1)
    assert_same_state(snapshot(loaded), snapshot(model))
    assert loaded.n_jobs == loaded._model.forest.device.n_jobs == 1
    assert loaded.unlearn(ids=[0]).n_forgotten == 1
    with pytest.raises(ValueError, match="truncated"):
        load(io.BytesIO(file.getvalue()[:-9]))


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_copies_and_audits_during_requests_see_one_state(method):
    X, y = blobs(500, 5, 2)
    model = fit(X[:400], y[:400], ids=range(400), n_estimators=3, method=method)
    model.unlearn(ids=range(30))
    is_done = threading.Event()

    def churn():
        row = 0
        while not is_done.is_set():
            row = 30 + (row + 1) % 300
            model.learn(X[row], y[row], ids=[row], replace=True)
            model.predict(X[:2])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        requests = pool.submit(churn)
        try:
            for _ in range(20):
                twin = copy.deepcopy(model)
                assert_tidy(twin)
                assert twin.contains(range(400)).sum() == 370
                pickle.loads(pickle.dumps(model)).attach(X[30:400], y[30:400])
            for _ in range(3):
                report = audit(model, (X[:30], y[:30]), (X[400:], y[400:]), progress=False)
                assert np.isfinite(report.membership_auc)
        finally:
            is_done.set()
            sys.setswitchinterval(interval)
        requests.result()
