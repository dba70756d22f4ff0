"""The other libraries, each given the same forest, or its settings, and the same threads."""

import functools
import importlib.util
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_regressor
from sklearn.ensemble import RandomForestClassifier

from bench.datasets import Split
from bench.timing import Timing, run_and_watch
from mumi_gpu._estimator.whole.adoption import estimator_for


class Predictor(NamedTuple):
    predict: Callable[[Any], Any]
    predict_proba: Callable[[Any], Any]
    same_forest: bool = True


@functools.cache
def installed(package: str) -> bool:
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"Skipped: {package} is not installed.")
    return found


def _intelex(forest: Any, X: Any, y: Any) -> Predictor:
    from sklearnex.ensemble import RandomForestClassifier as Accelerated

    # It accelerates only forests that it trained.
    own = Accelerated(
        forest.n_estimators, max_depth=forest.max_depth, n_jobs=forest.n_jobs, random_state=0
    ).fit(X, y)
    return Predictor(own.predict, own.predict_proba, same_forest=False)


def _onnx(forest: Any, X: Any, y: Any) -> Predictor:
    import onnxruntime
    from skl2onnx import to_onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = forest.n_jobs
    # Spinning threads would slow whoever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph = to_onnx(
        forest, X[:1], options=None if is_regressor(forest) else {"zipmap": False}
    ).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options)

    def run(output: str, rows: Any) -> Any:
        return session.run([output], {"X": np.ascontiguousarray(rows, np.float32)})[0]

    first = session.get_outputs()[0].name
    return Predictor(functools.partial(run, first), functools.partial(run, "probabilities"))


def _nvforest(forest: Any, X: Any, y: Any) -> Predictor:
    import nvforest

    # A classifier's export has float32 thresholds that route exactly, which is nvForest's fastest
    # form.
    exported = estimator_for(forest).from_forest(forest, device="cpu").to_treelite()
    served = nvforest.load_from_treelite_model(exported, device="cpu")
    served = served.optimize(data=X[:4096], timeout=0.5) or served
    return Predictor(
        lambda rows: served.predict(np.asarray(rows)),
        lambda rows: served.predict_proba(np.asarray(rows)),
    )


_PREDICTORS = {
    "intelex": ("sklearnex", _intelex),
    "ONNX Runtime": ("skl2onnx", _onnx),
    "nvForest": ("nvforest", _nvforest),
}


def predictors(forest: Any, X: Any, y: Any) -> dict[str, Predictor]:
    others = {
        name: make(forest, X, y)
        for name, (package, make) in _PREDICTORS.items()
        if installed(package)
    }
    return {"scikit-learn": Predictor(forest.predict, forest.predict_proba)} | others


def regressors(trained: dict[str, Any], X: Any) -> dict[str, Callable[[Any], Any]]:
    """Return each library's ``predict``, given the fitted forests of `trainers`."""
    forest = trained["scikit-learn"]
    found = {name: own.predict for name, own in trained.items()}
    for name, (package, make) in _PREDICTORS.items():
        if name not in found and installed(package):
            found[name] = make(forest, X, None).predict
    return found


def trainers(n_jobs: int, regression: bool = False, **settings: Any) -> dict[str, Any]:
    """Return unfitted forests from each library that could retrain."""
    libraries = {"scikit-learn": "sklearn"} | (
        {"intelex": "sklearnex"} if installed("sklearnex") else {}
    )
    kind = "RandomForestRegressor" if regression else "RandomForestClassifier"
    return {
        name: getattr(importlib.import_module(f"{library}.ensemble"), kind)(
            n_jobs=n_jobs, random_state=0, **settings
        )
        for name, library in libraries.items()
    }


class DynFrsRun(NamedTuple):
    seconds: float  # the mean for one row; it takes a batch row by row too
    auc: float  # held out
    peak_bytes: int


def dynfrs(
    binary: Path | None, data: Split, n_requests: int, trees_per_row: int = 63
) -> DynFrsRun | None:
    """Run 100 trees of depth 20. It has one thread, and is told to put off no rebuilding."""
    if binary is None:
        print("Skipped: DynFrs needs --dynfrs.")
        return None
    with tempfile.TemporaryDirectory() as folder:
        (files := Path(folder, "Datasets", "rows")).mkdir(parents=True)
        for name, table in (("train", np.c_[data[0], data[1]]), ("test", np.c_[data[2], data[3]])):
            np.savetxt(
                files / f"{name}.txt",
                table,
                "%.9g",
                header="{} {}".format(*table.shape),
                comments="",
            )
        options = f"-data rows -T 100 -k {trees_per_row} -d 20 -s 20 -dly 0".split()
        options += ["-unl_cnt", str(n_requests), "-auc"]
        output, peak_bytes = run_and_watch([binary.resolve(), *options], folder)
    milliseconds, auc = re.findall(r"(?:Unlearned|AUROC):\s*([\d.]+)", output)
    return DynFrsRun(float(milliseconds) / 1000 / n_requests, float(auc), peak_bytes)


def algorithm_1(forest: Any, X: Any, y: Any, k: int, n_jobs: int) -> list[Any]:
    """The paper's algorithm on scikit-learn, for labels 0 and 1."""
    images = RandomForestClassifier(k, max_depth=forest.max_depth, n_jobs=n_jobs).fit(X, 1 - y)
    return [*forest.estimators_, *images.estimators_]


def dare(python: Path | None, X: Any, y: Any, sizes: list[int]) -> dict[int, Timing]:
    """Time DaRE's deletions in its own environment. It has one thread."""
    if python is None:
        print("Skipped: DaRE needs --dare-python.")
        return {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "rows.npz"), X=X, y=y, sizes=sizes)
        command = [python, Path(__file__).with_name("dare_peer.py"), Path(folder, "rows.npz")]
        seconds = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {size: Timing.of(times) for size, times in zip(sizes, seconds, strict=True)}
