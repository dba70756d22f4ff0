"""Time fitting, removal and prediction at scale. Each method yields the lines of a table."""

import importlib
import importlib.util
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import Timing, measure, wall_clock
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._training import trainers
from mumi_gpu.kernels.rows import encode_rows

_DEPTH = 20
_MOST_SKLEARN_DRAWS = 100_000
_N_CHECKED = 20_000
_N_TREES_CHECKED = 12


def _finished(call: Callable[[], object]) -> None:
    """Our own calls wait for the card, and those of others may not."""
    call()
    importlib.import_module("cupy").cuda.get_current_stream().synchronize()


def _once(call: Callable[[], object]) -> str:
    return f"{Timing.of([wall_clock(call)])}, one run"


def _checksum(model: MUMIForestClassifier) -> str:
    """Hash some trees from first to last. A fingerprint would not do, as it is of the rows."""
    forest = model._model.forest
    sample = np.unique(np.linspace(0, forest.n_original - 1, _N_TREES_CHECKED).astype(int))
    return model._read(
        lambda _: hashed(
            *(part for tree in sample for part in forest.read(tree)[0].arrays().values())
        )
    )


def _note_on_draws(model: MUMIForestClassifier) -> Iterator[str]:
    if model.max_samples:
        yield f"scikit-learn trains, so each tree has only {model.max_samples:,} draws.\n"


@dataclass
class Job:
    X: Any
    y: Any
    n_trees: int
    repeats: int
    checksums: Path  # where a step on the GPU leaves those of its exact trees, for the CPU's step

    def _on(self, device: str) -> tuple[Any, Any]:
        xp = importlib.import_module("cupy") if device == "gpu" else np
        return xp.asarray(self.X), xp.asarray(self.y)

    def _new_model(self, device: str, method: str) -> MUMIForestClassifier:
        model = MUMIForestClassifier(
            self.n_trees, max_depth=_DEPTH, random_state=0, device=device, method=method
        )
        if method != "exact" and not (device == "gpu" and trainers.has_cuml()):
            model.set_params(max_samples=min(len(self.y), _MOST_SKLEARN_DRAWS))
        return model

    def _warm_up(self, device: str, method: str) -> None:
        """Compile the kernels, which the main job has timed already."""
        X = self.X[:200]
        y = self.y[:200]
        model = MUMIForestClassifier(2, device=device, method=method).fit(X, y)
        model.unlearn(X[0], y[0])

    def removal(self, device: str, method: str) -> Iterator[str]:
        """Successive requests go to one model, since copying it would take longer than they do."""
        self._warm_up(device, method)
        model = self._new_model(device, method)
        X, y = self._on(device)
        yield from _note_on_draws(model)
        yield "| task | time |\n| --- | ---: |"
        seconds = _once(partial(model.fit, X, y))
        yield f"| fit by {model.trainer_}, with our checks and set-up | {seconds} |"
        fitted = _checksum(model)
        if device == "gpu":
            pool = model._model.forest.device.card.pool  # type: ignore[attr-defined]
            used, held = (n_bytes / 1e6 for n_bytes in (pool.used_bytes(), pool.total_bytes()))
            yield f"| our memory on the card, in use / held | {used:,.0f} / {held:,.0f} MB |"
        n_gone = 0

        def next_rows(size: int) -> tuple[Any, Any]:
            nonlocal n_gone
            rows = slice(n_gone, n_gone + size)
            n_gone += size
            return self.X[rows], self.y[rows]

        def timed(size: int, n_runs: int) -> Timing:
            return measure(model.unlearn, partial(next_rows, size), least=n_runs, most=n_runs)

        yield f"| the first request | {_once(partial(model.unlearn, *next_rows(1)))} |"
        yield f"| remove 1 row | {timed(1, self.repeats)} |"
        n_many = min(1000, max(2, len(self.y) // 1000))
        yield f"| remove {n_many:,} rows | {timed(n_many, 3)} |"
        if method == "exact":
            yield self._compare(device, f"{fitted} {_checksum(model)}")
            return
        # Light image votes let every repeat through; the weight does not change the work.
        model.set_params(n_image_trees=max(1, self.n_trees // 2), image_weight=0.01)
        for masking in ("local", "global"):
            model.set_params(method=masking)
            yield f"| mask {n_many:,} rows by {masking!r} | {timed(n_many, 3)} |"

    def _compare(self, device: str, checksums: str) -> str:
        """Both devices have the same rows, seed and requests, so they must have the same trees."""
        if device == "gpu":
            self.checksums.write_text(checksums)
            return "\nThe step on the CPU checks these trees."
        if not self.checksums.exists():
            return "\nThe trees are not compared, since the step on the GPU did not finish."
        np.testing.assert_equal(self.checksums.read_text(), checksums, "the devices' trees differ")
        return "\nAfter the fit and after the removals, the sampled trees equal the GPU's."

    def retraining(self) -> Iterator[str]:
        """cuML alone, on rows that are on the card already."""
        if not trainers.has_cuml():
            yield "cuML is not installed."
            return
        ensemble = importlib.import_module("cuml.ensemble")
        X, y = self._on("gpu")
        forest = ensemble.RandomForestClassifier(
            n_estimators=self.n_trees, max_depth=_DEPTH, random_state=0
        )
        forest.fit(X[:1000], y[:1000])
        yield f"cuML's fit: {_once(partial(_finished, partial(forest.fit, X, y)))}."

    def prediction(self, method: str, with_peer: bool) -> Iterator[str]:
        cupy = importlib.import_module("cupy")
        X, y = self._on("gpu")
        model = self._new_model("gpu", method).fit(X, y)
        labels = model.predict(X).get()
        ours = measure(partial(model.predict, X), most=self.repeats)

        def row(task: str, call: Callable[[], object]) -> str:
            timing = measure(partial(_finished, call), most=self.repeats)
            return f"| {task} | {timing} | {timing.median / ours.median:.2f}x |"

        # A pickle opens on the device that the setting names.
        on_cpu = pickle.loads(pickle.dumps(model.set_params(device="cpu")))
        model.set_params(device="gpu")
        np.testing.assert_array_equal(labels[:_N_CHECKED], on_cpu.predict(self.X[:_N_CHECKED]))
        yield from _note_on_draws(model)
        yield "| task | time | over our predict |\n| --- | ---: | ---: |"
        yield f"| predict | {ours} | |"
        yield row("predict_proba", partial(model.predict_proba, X))
        yield row("predict from host memory", partial(model.predict, self.X))
        yield row("copying the rows to the card", partial(cupy.asarray, self.X))
        yield row("a plain kernel, one thread a row", _plain_vote(model, X, labels))
        if with_peer and importlib.util.find_spec("nvforest"):
            yield row("nvForest predict, after optimize()", _nvforest_predict(model, X))
        else:
            yield "| nvForest | skipped: it is not installed, or --no-peers | |"
        yield f"| predict on the CPU | {_once(partial(on_cpu.predict, self.X))} | |"


def _plain_vote(model: MUMIForestClassifier, X: Any, labels: Any) -> Callable[[], object]:
    cupy = importlib.import_module("cupy")
    forest = model._model.forest
    kernel = cupy.RawKernel(Path(__file__).with_name("plain_vote.cu").read_text(), "plain_vote")
    keys = encode_rows(forest.device, X, False)
    winners = cupy.empty(len(X), np.int32)
    arguments = (len(X), *forest.everything, len(forest.weights), keys, X.shape[1], winners)
    typed = tuple(np.int64(each) if isinstance(each, int) else each for each in arguments)
    call = partial(kernel, (-(-len(X) // 256),), (256,), typed)
    call()
    np.testing.assert_array_equal(winners.get(), labels)
    return call


def _nvforest_predict(model: MUMIForestClassifier, X: Any) -> Callable[[], object]:
    nvforest = importlib.import_module("nvforest")
    served = nvforest.load_from_treelite_model(model.to_treelite(), device="gpu")
    served = served.optimize(data=X[:1_000_000], timeout=2) or served
    theirs, ours = (each.predict_proba(X[:_N_CHECKED]).get() for each in (served, model))
    np.testing.assert_allclose(theirs, ours, atol=1e-5)
    return partial(served.predict, X)
