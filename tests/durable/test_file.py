"""What the file keeps, and what kills, full disks, forks and damage do to it."""

import contextlib
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mumi_gpu
from mumi_gpu import DurableModel
from mumi_gpu._data.ids import digest_ids
from mumi_gpu._durable.database import Database
from mumi_gpu._durable.listing import HEAD, LOW, SPLIT, list_subtrees
from tests.durable.helpers import Table, assert_in_step, writers_forests
from tests.helpers import blobs, fit

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork, modes and limits"),
    pytest.mark.filterwarnings("ignore:.*fork.*"),
]
X, Y = blobs(1000, 4, 2)
fork = multiprocessing.get_context("fork") if sys.platform == "linux" else None


@pytest.fixture(params=["auto", "exact"])
def live(tmp_path, request):
    model = fit(X, Y, ids=range(1000), n_estimators=3, method=request.param)
    with DurableModel.create(tmp_path / "model.db", model) as handle:
        handle.unlearn(ids=[999])
        yield handle


def _splits(forest):
    """Return each split as the file would have it: its head and its key, as one 64-bit number."""
    nodes = np.concatenate(list_subtrees(forest, forest.offsets[:-1])[0])
    return set(
        nodes[nodes[:, HEAD] >= SPLIT][:, [HEAD, LOW]].copy().view(np.uint64).ravel().tolist()
    )


def _words_in(folder):
    """Return the eight bytes at every offset of every file, as numbers."""
    content = b"".join(file.read_bytes() for file in folder.iterdir())
    return np.concatenate(
        [np.frombuffer(content, np.uint64, (len(content) - 8) // 8, shift) for shift in range(8)]
    )


@pytest.mark.parametrize("n_requests", [60, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["auto", "exact"])
def test_nothing_that_was_erased_is_in_any_file(tmp_path, method, n_requests):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5000, 2)).astype(np.float32)
    table = Table(values, rng.integers(0, 2, 5000), n_trained=3000)
    model = fit(**table.rows(), n_estimators=2, method=method)
    live = DurableModel.create(tmp_path / "model.db", model)
    is_done = threading.Event()

    def read():
        with DurableModel.open(live.path) as reader:
            while not is_done.wait(0.005):
                reader.predict(values[:1])

    all_splits = _splits(model._model.forest)
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for step in range(n_requests):
                table.request(live)
                if step % 10 == 0:
                    all_splits |= _splits(writers_forests(live)[0]._model.forest)
            words = _words_in(tmp_path)
        finally:
            is_done.set()
        for reader in readers:
            reader.result()

    for marks in (values.view(np.uint64).ravel(), digest_ids(np.arange(5000))):
        is_found = np.isin(marks, words)
        assert not is_found[1:][~table.held[1:]].any()  # the digest of the id 0 is a common word
        assert is_found[table.held].mean() > 0.99  # the end of a page may part one
    current = _splits(writers_forests(live)[0]._model.forest)
    replaced = np.array(list(all_splits - current), np.uint64)
    assert len(replaced) > 1000
    assert not np.isin(replaced, words).any()
    assert np.isin(np.array(list(current), np.uint64), words).mean() > 0.99
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]


def _forget_for_ever(live, first, acknowledged):
    for row in range(first, 990):
        live.unlearn(ids=[row], request_id=row)
        acknowledged.value = row


@pytest.mark.slow
def test_a_kill_at_any_moment_loses_nothing_acknowledged(live):
    acknowledged = fork.RawValue("i", -1)
    for delay in np.random.default_rng(0).uniform(0, 0.02, 12):
        first = acknowledged.value + 1
        child = fork.Process(target=_forget_for_ever, args=(live, first, acknowledged))
        child.start()
        while acknowledged.value < first:
            assert child.is_alive()
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        n_gone = (~live.contains(range(999))).sum()
        assert n_gone == len(live.receipts()) - 1
        assert n_gone - (acknowledged.value + 1) in (0, 1)
    live.verify()
    assert_in_step(live)


def _fill_the_disk(live, most_bytes):
    import resource

    before = live.predict_proba(X)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, hard))
    with pytest.raises(OSError, match=r"model\.db"):
        live.unlearn(ids=[0])
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    np.testing.assert_array_equal(live.predict_proba(X), before)
    assert live.contains([0]).all()


@pytest.mark.slow
def test_a_full_disk_changes_nothing(live):
    # The first stops the journal, and the second the file itself, after some of its pages.
    for most_bytes in (5000, live.path.stat().st_size - 8192):
        child = fork.Process(target=_fill_the_disk, args=(live, most_bytes))
        child.start()
        child.join()
        assert child.exitcode == 0
    assert live.unlearn(ids=[0]).n_forgotten == 1
    live.verify()


@pytest.mark.slow
def test_an_interrupt_at_any_statement_leaves_the_handle_with_the_file(live, monkeypatch):
    execute = Database.execute
    n_left = [0]

    def interrupted(self, *args):
        result = execute(self, *args)
        n_left[0] -= 1
        if n_left[0] == 0:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Database, "execute", interrupted)
    for row in range(45):
        n_left[0] = row + 1
        with contextlib.suppress(KeyboardInterrupt):
            live.unlearn(ids=[row], request_id=row)
            live.predict(X[:1])
        n_left[0] = 0
        assert live.unlearn(ids=[row], request_id=row).n_forgotten == 1
    assert len(live.receipts()) == 46
    live.verify()
    assert_in_step(live)


def _forget_and_look(live, rows):
    for row in rows:
        receipt = live.unlearn(ids=[row])
        seen = live.fingerprint_
        ends = [each.fingerprint_after for each in live.receipts()]
        assert ends.index(seen) >= ends.index(receipt.fingerprint_after)


@pytest.mark.slow
def test_threads_and_forked_children_form_one_chain(live):
    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(_forget_and_look, live, range(n, 40, 4)) for n in (0, 1)]
        children = [
            fork.Process(target=_forget_and_look, args=(live, range(n, 40, 4))) for n in (2, 3)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join(60)
        for thread in threads:
            thread.result()
    assert [child.exitcode for child in children] == [0, 0]
    assert not live.contains(range(40)).any()
    live.verify()
    assert_in_step(live)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA application_id = 7", "not a durable model"),
        ("PRAGMA user_version = 99", "version 99, newer"),
        ("PRAGMA journal_mode = WAL", "journal mode"),
        ("CREATE TRIGGER t AFTER INSERT ON chunks BEGIN SELECT 1; END", "tables have been altered"),
        ("DELETE FROM chunks WHERE id = (SELECT max(id) FROM chunks)", "lost or altered"),
        ("UPDATE receipts SET receipt = replace(receipt, '1,', '2,')", "receipt has been altered"),
        ("UPDATE receipts SET generation = 5", "receipt is missing"),
    ],
)
def test_an_altered_file_is_refused(tmp_path, statement, message):
    path = tmp_path / "model.db"
    with DurableModel.create(path, fit(X, Y, n_estimators=1)) as live:
        live.unlearn(X[0], Y[0])
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute(statement)
    with pytest.raises(ValueError, match=message):
        DurableModel.open(path).verify()


@pytest.mark.parametrize("n_requests", [0, 1, 2])
def test_a_handle_follows_a_file_that_takes_the_place_of_its_own(live, tmp_path, n_requests):
    live.predict(X[:1])
    with DurableModel.create(
        tmp_path / "new", fit(X, 1 - Y, ids=range(1000), n_estimators=3)
    ) as new:
        for row in range(n_requests):
            new.unlearn(ids=[row])
        expected = new.predict_proba(X)
    new.path.replace(live.path)
    np.testing.assert_array_equal(live.predict_proba(X), expected)
    assert live.unlearn(ids=[999]).n_forgotten == 1
    assert_in_step(live)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "other"
    fit(X, Y, n_estimators=1).save(path)
    for content in (path.read_bytes(), b"", b"id\n1\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a durable model"):
            DurableModel.open(path)
        assert path.read_bytes() == content


@pytest.mark.slow
def test_a_fuzzed_file_is_refused_or_works_under_a_cap(live):
    command = [sys.executable, "-m", "tests.durable.fuzz", str(live.path)]
    root = Path(mumi_gpu.__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"refused", "works"}
