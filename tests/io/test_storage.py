"""Saved models: round trips, the released format, and files that cannot be trusted."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from safetensors.numpy import save_file
from sklearn.base import clone

from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._io import container
from tests.helpers import (
    assert_same_state,
    assert_tidy,
    blobs,
    fit,
    fit_regressor,
    snapshot,
    without_rows,
    write_file,
)

DATA = Path(__file__).with_name("released")


def load(path):
    return MUMIForestClassifier.load(path, device="cpu")


@pytest.fixture
def saved(small, tmp_path):
    X, y = small
    model = fit(X, y, n_estimators=4, max_depth=4, method="global", n_image_trees=1)
    model.unlearn(X[:9], y[:9])
    model.save(tmp_path / "model", with_rows=True)
    return tmp_path / "model"


def _through_joblib(model, _):
    joblib.dump(model, buffer := io.BytesIO())
    return joblib.load(io.BytesIO(buffer.getvalue()))


COPIERS = {
    "file": lambda model, path: model.save(path) or load(path),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "joblib": _through_joblib,
    "deepcopy": lambda model, _: copy.deepcopy(model),
}


@pytest.mark.parametrize("how", COPIERS)
def test_a_copy_is_whole_and_independent(small, tmp_path, how):
    X, y = pd.DataFrame(small[0]).add_prefix("é"), np.array(["no", "yes"], object)[small[1]]
    model = fit(X, y, class_weight={"no": 2, "yes": np.float32(1)}).fit(
        X, y, 1 + np.arange(300) % 3
    )
    model.unlearn(X[:5], y[:5])
    before, other = snapshot(model), COPIERS[how](model, tmp_path / "model")
    assert other.get_params() == model.get_params() == clone(model).get_params()
    assert other.feature_names_in_.tolist() == list(X.columns)
    assert other.holds_rows_ == (how == "deepcopy")
    remaining = {"X": X[5:], "y": y[5:], "sample_weight": 1 + np.arange(5, 300) % 3}
    if not other.holds_rows_:
        other.attach(**remaining)
    with pytest.raises(ValueError, match="already forgotten"):
        other.unlearn(X[:1], y[:1])
    other.unlearn(X[5:9], y[5:9])
    assert_same_state(snapshot(model), before)
    model = model if how == "deepcopy" else without_rows(model).attach(**remaining)
    model.unlearn(X[5:9], y[5:9])
    assert_same_state(snapshot(other), snapshot(model))
    np.testing.assert_array_equal(other.predict(X), model.predict(X), strict=True)


def test_format_version_1_still_opens():
    model, expected = (
        load(DATA / "format_1.safetensors"),
        json.loads((DATA / "format_1.json").read_text()),
    )
    X, y = pd.DataFrame(expected["X"], columns=["a", "b", "c"], dtype=float), expected["y"]
    np.testing.assert_array_equal(model.predict_proba(X), expected["shares"])
    assert (model.n_forgotten_, model.n_image_trees_, model.image_weight) == (6, 2, 0.5)
    assert model.compact(X[3:6], y[3:6]).image_trees_removed == 2
    receipt = model.set_params(method="local").unlearn(X, y, errors="ignore")
    assert (receipt.n_skipped, receipt.n_forgotten) == (6, 4)


@pytest.mark.parametrize("name", ["weighted", "without_rows"])
def test_format_version_1_keeps_its_guards_and_can_remove_rows(name):
    expected = json.loads((DATA / "format_1_rows.json").read_text())
    X, y, weights = (np.array(expected[part]) for part in ("X", "y", "sample_weight"))
    if name == "weighted":
        model = pickle.loads((DATA / "format_1_weighted.pickle").read_bytes())
    else:
        model = load(DATA / "format_1_without_rows.safetensors")
    np.testing.assert_array_equal(model.predict_proba(X)[:, 1], expected[name])
    with pytest.raises(ValueError, match="already forgotten"):
        model.unlearn(X[3], y[3], retained=(X[4:], y[4:]))
    with pytest.raises(ValueError, match="holds 1 rows that are forgotten"):
        model.attach(X[3:], y[3:])
    model.attach(
        X[4:], y[4:], ids=range(4, 80), sample_weight=weights[4:] if name == "weighted" else None
    )
    assert (model.unlearn(ids=[4, 5]).method, model.n_forgotten_) == ("regrow", 6)
    assert_tidy(model)


def test_a_loaded_model_works_at_its_first_use_in_a_new_process(saved, small):
    np.savez(saved.with_name("rows"), *small)
    script = (
        "import sys, numpy, mumi_gpu\n"
        "X, y = numpy.load(sys.argv[1] + '/rows.npz').values()\n"
        "model = mumi_gpu.MUMIForestClassifier.load(sys.argv[1] + '/model')\n"
        "print(model.predict(X).sum(), model.unlearn(X[20], y[20]).n_forgotten)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, saved.parent], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == [str(load(saved).predict(small[0]).sum()), "1"]


def test_a_full_disk_leaves_the_old_file(saved, small, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    saved.chmod(0o600)
    before, model = saved.read_bytes(), fit(*small)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            model.save(saved, with_rows=False)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
    model.save(saved, with_rows=False)
    assert saved.stat().st_mode & 0o777 == 0o600


def test_a_killed_save_leaves_the_old_file(saved):
    script = (
        "import os, sys, mumi_gpu\n"
        "os.fsync = lambda _: os._exit(9)\n"
        "model = mumi_gpu.MUMIForestClassifier.load(sys.argv[1])\n"
        "model.set_params(voting='soft').save(sys.argv[1], with_rows=False)"
    )
    assert subprocess.run([sys.executable, "-c", script, saved]).returncode == 9
    assert load(saved).voting == "hard"


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("left", 0, 10**6, "child index out of range"),
        ("left", 0, -3, "child index out of range"),
        ("left", 1, 1, "cycle"),
        ("left", 0, 0, "cycle"),
        ("feature", 0, 28, "feature index"),
        ("threshold", 0, np.nan, "threshold"),
        ("counts", 0, 0, "leaf is empty"),
        ("counts", 0, -1, "counts has a value out of range"),
        ("offsets", 1, 10**9, "offsets"),
        ("tree_weights", 0, np.inf, "tree_weights"),
    ],
)
def test_bad_trees_are_refused_even_with_a_right_checksum(saved, name, index, value, message):
    header, arrays = container.read(saved)
    arrays[name][index] = value
    write_file(saved, header, arrays)
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_other_files_are_refused(saved):
    header, arrays = container.read(saved)
    content = saved.read_bytes()
    for broken, message in (
        (content[:-9], "truncated"),
        (b"", "truncated"),
        (content[:-1] + b"\x07", "checksum"),
    ):
        saved.write_bytes(broken)
        with pytest.raises(ValueError, match=message):
            load(saved)
    write_file(saved, header | {"version": 99}, arrays)
    with pytest.raises(ValueError, match="version 99, newer"):
        load(saved)
    write_file(saved, header | {"params": header["params"] | {"novelty": 1}}, arrays)
    with pytest.raises(ValueError, match="setting 'novelty', which this mumi-gpu lacks"):
        load(saved)
    for version in (0, 2, 3):
        write_file(saved, header | {"version": version}, arrays)
        with pytest.raises(ValueError, match=f"version {version}, which no release wrote"):
            load(saved)
    save_file({"weights": np.ones(2)}, saved)
    with pytest.raises(ValueError, match="not written by mumi-gpu"):
        load(saved)


@pytest.mark.parametrize("method", [None, "auto", "exact"])
def test_a_fuzzed_file_is_refused_or_works(saved, small, method):
    rng, (X, y), n_refused = np.random.default_rng(0), small, 0
    load = MUMIForestClassifier.load if method is None else MUMIForestRegressor.load
    if method is not None:
        model = fit_regressor(X, y, method=method, n_estimators=2, max_depth=4, ids=range(300))
        model.save(saved, with_rows=True)
    original = container.read(saved)
    n_rounds = int(os.environ.get("MUMI_FUZZ_ROUNDS", 400))
    for _ in range(n_rounds):
        header, arrays = copy.deepcopy(original)
        name, kind = rng.choice(sorted(arrays)), rng.integers(4)
        if kind == 0:
            section = [header, header["rule"], header["sampling"], header["classes"]][
                rng.integers(4)
            ]
            section[rng.choice(sorted(section))] = [None, -1, 0, 3, 2**70, 0.5, "x", [], {}][
                rng.integers(9)
            ]
        elif kind == 1:
            arrays[name] = [arrays[name][1:], arrays[name][None], arrays[name].astype(np.float16)][
                rng.integers(3)
            ]
        else:
            raw = arrays[name].reshape(-1).view(np.uint8)
            raw[rng.integers(len(raw))] = rng.integers(256)
        write_file(saved, header, arrays)
        try:
            model = load(saved)
        except ValueError:
            n_refused += 1
            continue
        if method is not None:
            assert np.isfinite(model.predict(X[:20])).all()
        elif model.n_features_in_ == 28 and model.classes_.tolist() == [0, 1]:
            np.testing.assert_allclose(model.predict_proba(X[:20]).sum(axis=1), 1)
            for row, method in enumerate(("local", "regrow"), 20):
                model.set_params(method=method).unlearn(X[row], y[row], errors="ignore")
    assert n_rounds / 4 < n_refused < n_rounds


class Lifecycle(RuleBasedStateMachine):
    """A model that is saved and loaded along the way stays equal to one that never is."""

    @initialize(seed=st.integers(0, 99))
    def start(self, seed):
        self.refit(seed)

    @rule(seed=st.integers(0, 99))
    def refit(self, seed):
        self.X, self.y = blobs(90, 4, 2 + seed % 3, seed, missing=0.05)
        params = {
            "voting": ("hard", "soft")[seed % 2],
            "n_image_trees": 1,
            "image_weight": 0.25,
            "cell_size": 9,
        }
        self.models = [
            without_rows(fit(self.X, self.y, n_estimators=6, random_state=seed, **params))
            for _ in range(2)
        ]
        self.left = set(range(90))

    @precondition(lambda self: len(self.left) > 20)
    @rule(
        rows=st.sets(st.integers(0, 89), max_size=5),
        method=st.sampled_from(["local", "regrow", "global"]),
    )
    def unlearn(self, rows, method):
        # Without its rows, a model can skip those that have gone only when it is given the rest.
        asked = sorted(rows if method == "regrow" else rows & self.left)
        rest = sorted(self.left - rows)
        for model in self.models:
            receipt = model.set_params(method=method).unlearn(
                self.X[asked], self.y[asked], retained=(self.X[rest], self.y[rest]), errors="ignore"
            )
            assert receipt.n_forgotten == len(rows & self.left)
        self.left -= rows

    @rule(how=st.sampled_from(sorted(COPIERS)))
    def reload(self, how):
        with tempfile.TemporaryDirectory() as folder:
            self.models[1] = COPIERS[how](self.models[1], Path(folder, "model"))

    @invariant()
    def both_agree_with_sklearns_reading(self):
        states = [snapshot(model) for model in self.models]
        for header, arrays in states:
            # A model that has been given its rows lists them until it is saved, and only then
            # starts to list the masked ones instead.
            del header["row_set"], header["fingerprint"]
            arrays.pop("masked_digests", None)
        assert_same_state(*states)
        assert self.models[1].n_forgotten_ == 90 - len(self.left)
        for model in self.models:
            assert_tidy(model)
            np.testing.assert_allclose(
                model.predict_proba(self.X), model.to_sklearn().predict_proba(self.X), atol=1e-12
            )


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=12, stateful_step_count=15)
