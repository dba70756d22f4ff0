"""What a deletion service relies on: receipts, saves from several processes, hostile files."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier

import mumi_gpu
from mumi_gpu import MUMIForestClassifier, SaveConflictError
from mumi_gpu._forest.forest import Forest
from mumi_gpu._io import container
from tests.helpers import fit, without_rows, write_file

pytestmark = pytest.mark.slow

load = MUMIForestClassifier.load
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, modes and limits")


def _python(script, *args, **options):
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@pytest.mark.parametrize("first", ["auto", "exact"])
def test_receipts_chain_across_a_restart_and_match_the_file(small, tmp_path, first):
    (X, y), started, key = small, datetime.now(UTC), uuid.uuid4()
    model = fit(X, y, ids=range(300), method=first, n_image_trees=1)
    start, receipts = model.fingerprint_, [model.unlearn(ids=[0], request_id=key)]
    receipts.append(model.learn(X[0] + 1, y[0], ids=[0], request_id=np.int64(7)))
    model.save(tmp_path / "model", with_rows=True)
    model = load(tmp_path / "model")
    for row, method in enumerate(("regrow", "local", "global"), 1):
        receipts.append(model.set_params(method=method).unlearn(ids=[row], request_id="é-1"))
    model.save(tmp_path / "model", with_rows=False)
    records = [json.loads(receipt.to_json()) for receipt in receipts]
    chain = [start, *(record["fingerprint_after"] for record in records)]
    assert [(r["fingerprint_before"], r["fingerprint_after"]) for r in records] == list(
        pairwise(chain)
    )
    assert len(set(chain)) == 6
    assert load(tmp_path / "model").fingerprint_ == without_rows(model).fingerprint_ == chain[-1]
    own = "exact" if first == "exact" else "removed"
    assert [r["guarantee"] for r in records] == [own, own, "removed", "masked", "masked"]
    assert [r["request_id"] for r in records[:3]] == [str(key), 7, "é-1"]
    assert started <= datetime.fromisoformat(records[0]["time"]) <= datetime.now(UTC)
    assert records[0]["version"] == mumi_gpu.__version__
    assert model.unlearn(ids=[1], errors="ignore").fingerprint_after == chain[-1]
    with pytest.raises(ValueError, match="request_id"):
        model.unlearn(ids=[9], request_id=object())
    assert model.fingerprint_ == chain[-1]


@pytest.mark.parametrize("method", ["auto", "exact", "local"])
def test_different_requests_give_different_fingerprints_without_reading_the_trees(
    monkeypatch, small, method
):
    X, y = small
    models = [fit(X, y, method=method, random_state=seed) for seed in (0, 0, 0, 1)]
    monkeypatch.setattr(Forest, "read", None)
    found = [
        model.unlearn(X[row], y[row]).fingerprint_after
        for model, row in zip(models, (0, 0, 1, 0), strict=True)
    ]
    assert found[0] == found[1]
    assert len(set(found)) == 3


def test_a_calibrated_classifier_has_one_chain(small):
    trained = CalibratedClassifierCV(RandomForestClassifier(3), cv=3).fit(*small)
    model = mumi_gpu.adopt(trained, *small, ids=range(300))
    before, receipt = model.fingerprint_, model.unlearn(ids=[0], request_id="r")
    assert (receipt.fingerprint_before, receipt.request_id, receipt.guarantee) == (
        before,
        "r",
        "removed",
    )
    assert before != receipt.fingerprint_after == pickle.loads(pickle.dumps(model)).fingerprint_


def _forget_and_save(path, row, barrier):
    model = load(path)
    model.unlearn(ids=[row])
    barrier.wait()
    while True:
        try:
            return model.save(path, with_rows=True)
        except SaveConflictError:
            model = load(path)
            model.unlearn(ids=[row])


@posix
def test_processes_that_save_at_once_bring_nobody_back(small, tmp_path):
    model, path = fit(*small, ids=range(300)), tmp_path / "model"
    model.unlearn(ids=[299])
    model.save(path, with_rows=True)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(6)
    workers = [
        context.Process(target=_forget_and_save, args=(path, row, barrier)) for row in range(6)
    ]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    assert load(path).unlearn(ids=range(6), errors="ignore").n_skipped == 6
    content = path.read_bytes()
    (tmp_path / "link").symlink_to(path)
    for stale, name in ((model, "model"), (without_rows(model), "link")):
        with pytest.raises(SaveConflictError, match="Load the file again"):
            stale.save(tmp_path / name)
    assert path.read_bytes() == content
    model.fit(*small).save(path, with_rows=False)  # a newly trained model has no past to lose


@posix
def test_a_file_keeps_its_owner_and_mode_unless_it_gains_rows(small, tmp_path):
    model, path = fit(*small), tmp_path / "model"
    model.save(path)
    owner = (123, 456) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    for with_rows, mode in ((False, 0o640), (True, 0o600)):
        model.save(path, with_rows=with_rows)
        found = path.stat()
        assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (*owner, mode)


def _die_while_saving(model, path):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    model.save(path, with_rows=True)


@posix
@pytest.mark.parametrize("then", ["save", "load"])
def test_the_draft_of_a_killed_save_is_private_and_soon_gone(small, tmp_path, then):
    model, path = fit(*small), tmp_path / "model[1]"
    model.save(path)
    (other := tmp_path / ".model[1].notes.tmp").touch()
    child = multiprocessing.get_context("fork").Process(
        target=_die_while_saving, args=(model, path)
    )
    child.start()
    child.join()
    (draft,) = set(tmp_path.iterdir()) - {path, other}
    assert draft.stat().st_mode & 0o077 == 0
    getattr(model, then)(path)
    assert set(tmp_path.iterdir()) == {path, other}


HOSTILE = """
import resource, sys, time, psutil
from mumi_gpu import MUMIForestClassifier as M
M.load(sys.argv[1], device="cpu")
most = psutil.Process().memory_info().vms + (400 << 20)
resource.setrlimit(resource.RLIMIT_AS, (most, most))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
for path in sys.argv[2:]:
    try:
        print(M.load(path, device="cpu").classes_.nbytes < 1000)
    except ValueError:
        print("refused")
"""


@posix
def test_small_hostile_files_load_or_are_refused_under_a_cap(small, tmp_path):
    fit(small[0], small[1].astype(str)).save(tmp_path / "plain")
    header, arrays = container.read(tmp_path / "plain")
    many = np.arange(1, 10**6, dtype=np.uint64)
    cases = [
        ({"classes": {"dtype": "<U400000000", "values": ["0", "1"]}}, {}, "True"),
        ({"feature_names": {"dtype": "S900000000", "values": ["a"] * 28}}, {}, "True"),
        ({"classes": {"dtype": "<U99999", "values": ["a" * 99999] + [""] * 9999}}, {}, "refused"),
        ({"classes": {"dtype": "V900000000", "values": [0, 1]}}, {}, "refused"),
        ({"classes": {"dtype": "(90000000,)f8", "values": [0, 1]}}, {}, "refused"),
        ({"row_set": None}, {"rows.digests": many}, "True"),
        ({"row_set": None}, {"rows.digests": many << np.uint64(40)}, "True"),
        ({"row_set": None}, {"rows.digests": many * 0 + 1}, "True"),
        ({}, {"masked_digests": many << np.uint64(32)}, "True"),
    ]
    for number, (fields, replaced, _) in enumerate(cases):
        write_file(tmp_path / str(number), header | fields, arrays | replaced)
    done = _python(HOSTILE, tmp_path / "plain", *(tmp_path / str(n) for n in range(len(cases))))
    assert done.stdout.split() == [expected for _, _, expected in cases], done.stderr


READ_ONLY = """
import errno, os, sys
def refuse_writes(event, args):
    if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        if not str(args[0]).startswith("/dev"):
            raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse_writes)
import numpy as np
from mumi_gpu.kernels.core import jit
from mumi_gpu._data.row_index import digests_of
digests_of(np.ones(1, np.uint64), np.ones(1, np.int32))
print(jit.__file__.startswith(os.getcwd()), len(digests_of.stats.cache_hits))
"""


def test_a_read_only_install_compiles_or_reads_what_was_compiled_ahead(tmp_path):
    package = Path(mumi_gpu.__file__).parent
    shutil.copytree(package, tmp_path / "mumi_gpu", ignore=shutil.ignore_patterns("__pycache__"))
    names = set(os.environ) - {"NUMBA_CACHE_DIR", "XDG_CACHE_HOME"}
    options = {
        "cwd": tmp_path,
        "env": {name: os.environ[name] for name in names} | {"HOME": "/none"},
    }
    scripts = READ_ONLY, READ_ONLY.replace("sys.addaudithook", ""), READ_ONLY
    runs = [_python(script, **options) for script in scripts]
    assert [run.stdout.strip() for run in runs] == ["True 0", "True 0", "True 1"], runs[0].stderr


AFTER_COMPILING = """
import numpy as np, pandas as pd
from numba.core.registry import CPUDispatcher
from sklearn.ensemble import RandomForestClassifier
import mumi_gpu, mumi_gpu.compile
mumi_gpu.compile.main()
compile_ = CPUDispatcher._compile_for_args
def report(self, *args):
    print(self, *map(self.typeof_pyval, args))
    return compile_(self, *args)
CPUDispatcher._compile_for_args = report
X = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 5))).add_prefix("x")
y, ids = (X.x0 + X.x1).round().clip(-1, 1).astype(str), [f"c{row // 2}" for row in range(900)]
for model, y in (
    (mumi_gpu.adopt(RandomForestClassifier(5).fit(X, y), X, y, ids=ids), y),
    (mumi_gpu.MUMIForestClassifier(5, method="exact").fit(X, y, ids=ids), y),
    (mumi_gpu.MUMIForestRegressor(5).fit(X, X.x0, ids=ids), X.x0),
):
    model.unlearn(ids=["c1"]), model.unlearn(X[9:99], y[9:99])
    model.learn(X[:2], y[:2], ids=[1, 2])
    model.predict(X), model.feature_importances_
"""


def test_nothing_is_left_to_compile_after_the_command():
    done = _python(AFTER_COMPILING, cwd=Path(mumi_gpu.__file__).parents[1])
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[1:] == []


@posix
@pytest.mark.parametrize("linked", ["file", "folder"])
@pytest.mark.parametrize("by_link", [True, False])
def test_a_link_that_has_moved_brings_nobody_back(small, tmp_path, linked, by_link):
    old, new = (tmp_path / name / "model" for name in ("old", "new"))
    link = tmp_path / "current"
    path = link if linked == "file" else link / "model"

    def publish(model, file):
        file.parent.mkdir()
        model.save(file, with_rows=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file if linked == "file" else file.parent)

    publish(fit(*small, ids=range(300), n_estimators=2), old)
    first = load(path)
    second = load(path)
    first.unlearn(ids=[0])
    publish(first, new)
    second.unlearn(ids=[1])
    with pytest.raises(SaveConflictError):
        second.save(path if by_link else new, with_rows=True)
    first.unlearn(ids=[2])
    first.save(path, with_rows=True)
    assert load(path).unlearn(ids=range(3), errors="ignore").skipped == (0, 2)


@pytest.mark.parametrize("method", ["auto", "exact", "local"])
def test_a_receipt_promises_nothing_about_what_it_skipped(small, method):
    X, y = small
    model = fit(X, y, ids=range(300), method=method, n_estimators=2)
    receipt = model.unlearn(ids=[900, 1, 900, 901], errors="ignore")
    assert (receipt.skipped, receipt.n_skipped) == ((0, 2, 3), 2)
    assert receipt.guarantee is not None
    assert model.unlearn(X[[2, 1, 2]], y[[2, 1, 2]], errors="ignore").skipped == (1, 2)
    assert model.unlearn(ids=[3]).skipped == ()
    for receipt, skipped in (
        (model.unlearn(ids=[1], errors="ignore"), [0]),
        (model.unlearn(X[1:3], y[1:3], errors="ignore"), [0, 1]),
        (model.unlearn(ids=[]), []),
        (model.learn(X[:0], y[:0]), []),
    ):
        record = json.loads(receipt.to_json())
        assert (record["guarantee"], record["skipped"]) == (None, skipped)
        assert record == receipt.to_dict()


def test_a_calibrated_classifier_skips_only_what_no_forest_has(small):
    trained = CalibratedClassifierCV(RandomForestClassifier(2), cv=3).fit(*small)
    model = mumi_gpu.adopt(trained, *small, ids=range(300))
    for guarantee, skipped in (("removed", (1,)), (None, (0, 1))):
        receipt = model.unlearn(ids=[0, 900], errors="ignore")
        assert (receipt.guarantee, receipt.skipped) == (guarantee, skipped)
