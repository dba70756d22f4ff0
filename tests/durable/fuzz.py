"""Damage a durable file in many ways, and use it under a cap on memory and time."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from mumi_gpu import DurableModel
from mumi_gpu._durable.blobs import Kind, Shelf
from mumi_gpu._durable.database import Database

ODD_VALUES = [None, -1, 0, 1, 2**31 - 2, 2**62, 1e300, "text", [], {}, True]
rng = np.random.default_rng(0)


def _pick(items):
    return items[rng.integers(len(items))]


def damage_bytes(path):
    content = bytearray(path.read_bytes())
    if rng.random() < 0.2:
        del content[rng.integers(len(content)) :]
    else:  # at the start of a page, where SQLite's own structure is
        page = rng.integers(len(content) // 4096) if rng.random() < 0.5 else rng.integers(4)
        content[4096 * page + rng.integers(120)] = rng.integers(256)
    path.write_bytes(content)


def _with_odd_value(value):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return _pick(ODD_VALUES)
    key = _pick(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = _with_odd_value(value[key])
    return value


def damage_a_blob(path):
    """Its checksum is right afterwards, so the checks of its content must refuse it."""
    database = Database(path)
    kind = _pick([Kind.PIECES, Kind.PIECES, Kind.HEADER, Kind.HEADER, Kind.ROWS, Kind.CHANGES])
    shelf = Shelf(database, kind)

    def work():
        number = shelf.next_number() - 1
        if kind == Kind.CHANGES:
            shelf.write(json.dumps(_with_odd_value(shelf.read_json(number))).encode(), number)
        elif kind == Kind.HEADER:
            header, arrays = shelf.read_arrays()
            shelf.write_arrays(_with_odd_value(header), arrays)
        else:
            number = int(rng.integers(number + 1))
            words = np.frombuffer(shelf.read(number), np.uint8).copy()
            words[4 * rng.integers(len(words) // 4) + _pick([0, 0, 3])] = _pick([0, 1, 2, 127, 255])
            shelf.write(words.tobytes(), number)

    database.transact(work, exclusive=True)
    database.close()


def use(live):
    live.predict_proba(np.zeros((2, 4)))
    live.unlearn(ids=[5])
    live.learn(np.ones(4), 1, ids=[5])
    live.receipts()


def main(path):
    content = path.read_bytes()
    with DurableModel.open(path, n_jobs=1) as live, DurableModel.open(path, n_jobs=1) as other:
        for each in (live, other, live):  # so that no compiling counts against the caps
            use(each)
    most = psutil.Process().memory_info().vms + (600 << 20)
    n_rounds = int(os.environ.get("MUMI_FUZZ_ROUNDS", 200))
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30 + n_rounds // 5,) * 2)
    for _ in range(n_rounds):
        path.write_bytes(content)
        # One handle meets the damage as it catches up, and another as it opens the file.
        with DurableModel.open(path, n_jobs=1) as behind:
            behind.contains([0])
            with DurableModel.open(path, n_jobs=1) as ahead:
                ahead.unlearn(ids=[7])
            _pick([damage_bytes, damage_a_blob, damage_a_blob])(path)
            try:
                use(behind if rng.random() < 0.5 else DurableModel.open(path, n_jobs=1))
                print("works")
            except (ValueError, OSError):
                print("refused")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
