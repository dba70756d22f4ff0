"""The ``mumi-gpu`` command, and the example of a service."""

import json
import os
import socket
import sys
import threading
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from mumi_gpu import DurableModel, Receipt
from mumi_gpu._command import main
from tests.helpers import blobs, fit

X, Y = blobs(400, 3, 2)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
IDS = ["zoë", "007", *range(2, 400)]


@pytest.fixture
def live(tmp_path):
    model = fit(FRAME, Y, ids=IDS, n_estimators=3, method="exact")
    return DurableModel.create(tmp_path / "model.db", model)


def test_forget_says_which_ids_it_did_not_find(live, tmp_path, capsys):
    file = tmp_path / "ids.txt"
    file.write_bytes("\ufeffzoë\r\n\r\n 007 \r\nnobody\r\n".encode())
    command = ["forget", str(live.path), "2", "--file", str(file), "--request-id", "t-1"]
    for _ in range(2):
        assert main(command) == 3
        printed = capsys.readouterr()
        assert printed.out.startswith("Forgot 3 rows and skipped 1 by 'exact'")
        assert printed.err == "not found: 'nobody'\n"
    assert live.contains(["zoë", "007", 2, 7]).tolist() == [False, False, False, True]
    assert main(["forget", str(live.path), "3"]) == 0
    capsys.readouterr()
    assert main(["receipts", str(live.path)]) == 0
    assert list(map(Receipt.from_json, capsys.readouterr().out.splitlines())) == live.receipts()
    assert main(["verify", str(live.path)]) == 0
    assert "2 receipts" in capsys.readouterr().out


def test_a_refusal_is_one_line_and_changes_nothing(live, tmp_path, capsys):
    file = tmp_path / "ids.txt"
    file.write_text("zoë\n", encoding="utf-16")
    for command, message in (
        (["forget", live.path, "--file", file], "not UTF-8"),
        (["forget", live.path], "no ids to forget"),
        (["verify", file], "not a durable model"),
        (["receipts", tmp_path / "missing"], "No such file"),
    ):
        assert main(list(map(str, command))) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert live.receipts() == []
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--forget", "0"])


def _call(port, method, address, body=None):
    """Send a request until some worker answers it."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{address}",
        data,
        {"Content-Type": "application/json"},
        method=method,
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    while True:
        try:
            with opener.open(request, timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError:
            raise
        except (OSError, HTTPException):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def _kill_the_worker_that_commits(server, journal, has_killed, is_done):
    """A worker has the journal open only in the middle of a request."""
    while not is_done.is_set():
        for worker in server.children() if journal.exists() else ():
            worker.suspend()
            if str(journal) in [file.path for file in worker.open_files()]:
                worker.kill()
                has_killed.set()
                return
            worker.resume()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs signals")
def test_the_service_loses_no_deletion_when_a_worker_is_killed(live):
    live.unlearn(ids=[399])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    root = Path(__file__).parents[2]
    command = f"-m uvicorn examples.service:app --host 127.0.0.1 --port {port} --workers 2"
    command += " --timeout-worker-healthcheck 120 --log-level error"
    environment = os.environ | {"MODEL_FILE": str(live.path)}
    server = psutil.Popen([sys.executable, *command.split()], cwd=root, env=environment)
    has_killed = threading.Event()
    is_done = threading.Event()
    journal = Path(f"{live.path}-journal")
    killer = threading.Thread(
        target=_kill_the_worker_that_commits, args=(server, journal, has_killed, is_done)
    )
    acknowledged = []
    try:
        for row in range(2, 300):
            if row == 5:
                killer.start()
            was_killed_before = has_killed.is_set()
            acknowledged.append(_call(port, "DELETE", f"/customers/{row}?ticket=t-{row}"))
            served = _call(port, "POST", "/predict", FRAME[:40].to_dict("records"))
            np.testing.assert_array_equal(served["probabilities"], live.predict_proba(FRAME[:40]))
            if was_killed_before:
                break
    finally:
        is_done.set()
        if killer.is_alive():
            killer.join()
        for process in (*server.children(), server):
            process.kill()
        server.wait()
    assert has_killed.is_set()
    assert [receipt.to_dict() for receipt in live.receipts()[1:]] == acknowledged
    assert not live.contains(range(2, 2 + len(acknowledged))).any()
    live.verify()
