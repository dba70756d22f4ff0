"""Time each public call on generated rows, at a usual size and at ten times that."""

import copy
import functools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import mumi_gpu
from bench import datasets, peers
from bench.timing import Row, Timing, measure, row, wall_clock
from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor

SIZES = (15_000, 150_000)
_STREAM = 200


def _once(call: Callable[[], object]) -> Timing:
    return Timing.of([wall_clock(call)])


def _stream(call: Callable[[int], object], first: int = 0) -> tuple[Timing, Timing]:
    """Return the time of the first request, and the mean of those after it."""
    seconds = [wall_clock(functools.partial(call, first + step)) for step in range(1 + _STREAM)]
    return Timing.of(seconds[:1]), Timing.of([float(np.mean(seconds[1:]))])


class Calls:
    """Forests of 100 trees of depth 20, each library's trained once."""

    def __init__(self, n_rows: int, n_jobs: int, regression: bool) -> None:
        self.X, self.y, self.X_test, self.y_test = datasets.higgs_shaped(n_rows, n_rows)
        if regression:
            self.y = self.y + self.X[:, 1] * self.X[:, 2]
        self.size = f"{n_rows:,} rows"
        self.ids = np.arange(n_rows)
        self.n_jobs = n_jobs
        self.trained = peers.trainers(n_jobs, regression, max_depth=20, max_features="sqrt")
        self.retraining = {
            f"retraining on {name}": _once(functools.partial(forest.fit, self.X, self.y))
            for name, forest in self.trained.items()
        }
        self.forest = self.trained["scikit-learn"]
        self.kind: Any = MUMIForestRegressor if regression else MUMIForestClassifier

    def adopt(self, X: Any = None, **params: Any) -> Any:
        rows = (self.X if X is None else X, self.y)
        params = params | {"n_jobs": self.n_jobs}
        return self.kind.from_forest(self.forest, *rows, ids=self.ids, device="cpu", **params)

    def against_retraining(self, task: str, ours: Timing) -> Row:
        return row(f"{task}, {self.size}", ours, self.retraining)

    def requests(self, name: str, model: Any, learning: bool = True) -> Iterator[Row]:
        X = self.X
        y = self.y
        calls = {"unlearn by id": lambda i: model.unlearn(ids=[i])}
        if learning:
            calls["learn"] = lambda i: model.learn(X[i], y[i], ids=[i])
        for call, request in calls.items():
            first, later = _stream(request)
            yield self.against_retraining(f"{name}{call}, first", first)
            yield self.against_retraining(f"{name}{call}, later", later)

    def classifier(self) -> Iterator[Row]:
        X = self.X
        y = self.y
        scaler = StandardScaler(with_mean=False, with_std=False).fit(X)
        pipeline = Pipeline([("scale", scaler), ("forest", self.forest)])
        adopt = functools.partial(mumi_gpu.adopt, pipeline, X, y, ids=self.ids, n_jobs=self.n_jobs)
        yield self.against_retraining("adopt a pipeline", measure(adopt, least=2))
        calibrate = functools.partial(self.adopt, method="local")
        yield self.against_retraining('adopt for "local"', measure(calibrate, least=2))
        model = self.adopt()
        bare = pickle.dumps(model)
        attach = measure(lambda new: new.attach(X, y, ids=self.ids), lambda: (pickle.loads(bare),))
        yield self.against_retraining("attach", attach)
        yield from self.files(model)
        yield from self.whole_pipeline(adopt(), pipeline)
        yield from self.requests("", copy.deepcopy(model))
        model.unlearn(X[:300], y[:300])
        rows = (X[:300], y[:300]), (self.X_test[:3000], self.y_test[:3000])
        audit = functools.partial(mumi_gpu.audit, model, *rows, progress=False)
        yield self.against_retraining("audit 300 rows", _once(audit))

    def whole_pipeline(self, whole: Any, trained: Any) -> Iterator[Row]:
        X = self.X
        y = self.y
        ids = self.ids

        def sync(rows: slice, estimator: Any = whole) -> object:
            return mumi_gpu.sync(estimator, X[rows], y[rows], ids=ids[rows])

        def correct(row: int) -> object:
            return mumi_gpu.learn(whole, X[row], y[row], ids=[row], replace=True)

        times = {"sync, nothing changed": measure(lambda: sync(slice(None)))}
        times["pipeline: unlearn, later"] = _stream(lambda i: mumi_gpu.unlearn(whole, ids=[i]))[1]
        times["pipeline: correct a row, later"] = _stream(correct, first=1000)[1]
        # The rows that the first stream removed come back.
        times["sync, 201 rows new and 10 gone"] = _once(lambda: sync(slice(-10)))
        loaded = pickle.loads(pickle.dumps(whole))
        times["sync after a load, a row gone"] = _once(lambda: sync(slice(1, -10), loaded))
        adopt = functools.partial(mumi_gpu.adopt, trained, sync=True, n_jobs=self.n_jobs)
        times["adopt with sync, nothing changed"] = _once(lambda: adopt(X, y))
        for task, time in times.items():
            yield self.against_retraining(task, time)

    def files(self, model: Any) -> Iterator[Row]:
        """The peer is a pickle of the forest and its rows, which checks and flushes nothing."""
        with tempfile.TemporaryDirectory() as folder:
            ours = Path(folder, "ours")
            theirs = Path(folder, "theirs")
            content = self.forest, self.X, self.y, self.ids
            for task, call, peer in (
                (
                    "save",
                    lambda: model.save(ours, with_rows=True),
                    lambda: theirs.write_bytes(pickle.dumps(content)),
                ),
                (
                    "load",
                    lambda: self.kind.load(ours, device="cpu"),
                    lambda: pickle.loads(theirs.read_bytes()),
                ),
            ):
                times = measure(call, least=2), {"pickle": measure(peer, least=2)}
                yield row(f"{task} with rows, {self.size}", *times)

    def dask(self) -> Iterator[Row]:
        import dask.array

        lazy, test = (dask.array.from_array(X, (len(X) // 8, -1)) for X in (self.X, self.X_test))
        yield self.against_retraining("adopt, Dask", measure(lambda: self.adopt(lazy), least=2))
        model = self.adopt(lazy)
        others = {}
        for name, forest in self.trained.items():
            blocks = test.map_blocks(forest.predict_proba, dtype=float, chunks=(test.chunks[0], 2))
            others[name] = measure(blocks.compute, least=2)
        ours = measure(lambda: model.predict_proba(test).compute(), least=2)
        yield row(f"predict_proba, Dask, {self.size}", ours, others)
        yield from self.requests("Dask, ", model, learning=False)

    def regressor(self) -> Iterator[Row]:
        yield self.against_retraining("adopt a regressor", measure(self.adopt, least=2))
        model = self.adopt()
        others = {
            name: measure(functools.partial(predict, self.X_test), least=2)
            for name, predict in peers.regressors(self.trained, self.X).items()
        }
        ours = measure(functools.partial(model.predict, self.X_test))
        yield row(f"regressor's predict, {self.size}", ours, others)
        yield from self.requests("regressor's ", model)


def run(n_jobs: int) -> Iterator[Row]:
    for n_rows in SIZES:
        calls = Calls(n_rows, n_jobs, regression=False)
        yield from calls.classifier()
        if peers.installed("dask"):
            yield from calls.dask()
        yield from Calls(n_rows, n_jobs, regression=True).regressor()
