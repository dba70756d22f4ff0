"""Compile the kernels ahead, as when building an image: ``python -m mumi_gpu.compile``.

It makes every kind of call on small generated rows, on the CPU and on a GPU if there is one.
"""

import copy
import pickle
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mumi_gpu import DurableModel, MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees
from mumi_gpu._sample_data import make_collisions
from mumi_gpu.kernels import gpu_problem


def _as_from_cuml(model: Any, X: Any, y: Any, real: type) -> Any:
    """Return a copy with thresholds of this type that are training values, as cuML's are."""
    model = pickle.loads(pickle.dumps(model.set_params(method="regrow")))
    old = model._model.forest
    params = model._model.tree_params
    trees = Trees.join(old.read_all())
    trees = trees._replace(threshold=np.floor(trees.threshold).astype(real))
    with old.device.active():
        forest = Forest.build(trees, old.weights, old.n_original, old.n_features, old.device)
    model._model = model._model._replace(forest=forest, tree_params=params._replace(binned=True))
    return model.attach(X, y, ids=range(len(y)))


def _use(model: Any, X: Any, y: Any, methods: list[str]) -> None:
    for real in (np.float32, np.float64):
        for ordered in (np.ascontiguousarray, np.asfortranarray):
            for writeable in (True, False):  # pandas and memory maps give read-only arrays
                table = ordered(X[:9].astype(real))
                table.flags.writeable = writeable
                model.predict(table)
    model.apply(X[:9])
    model.to_sklearn()
    for row, method in enumerate(methods):
        model.set_params(method=method).unlearn(ids=[row, 10 + row])
        model.unlearn(X[20 + row], y[20 + row])
        model.learn(X[row], y[row], ids=[row], sample_weight=[2])
    pickle.loads(pickle.dumps(model))


def _use_durably(model: Any, X: Any, y: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.db")
        with (
            DurableModel.create(path, model, device=model.device) as first,
            copy.copy(first) as second,
        ):
            for row, live in enumerate((first, second, first)):
                live.unlearn(ids=[row])
                live.learn(X[row], y[row], ids=[row])
                live.predict(X[:9])


def main() -> None:
    started = time.perf_counter()
    X, labels = make_collisions(2000, seed=0)
    X = (8 * X).round()
    ids = range(len(X))
    estimators = {
        MUMIForestClassifier: (labels, ["regrow", "local", "global"], {"n_image_trees": 1}),
        MUMIForestRegressor: (labels + X[:, 0], ["regrow"], {}),
    }
    jobs = [
        (device, kind)
        for device in ["cpu", "gpu"][: 2 - bool(gpu_problem())]
        for kind in estimators
    ]
    for device, kind in tqdm(jobs, "compiling", leave=False):
        y, methods, own = estimators[kind]
        model: Any = kind(4, random_state=0, device=device).set_params(**own).fit(X, y, ids=ids)
        for each in (
            *(_as_from_cuml(model, X, y, real) for real in (np.float32, np.float64)),
            model,
        ):
            _use(each, X, y, methods)
        _use_durably(model.set_params(method="regrow").fit(X, y, ids=ids), X, y)
        pruned = kind(2, max_leaf_nodes=20, ccp_alpha=1e-4, device=device).fit(X, y)
        pruned.unlearn(X[0], y[0])
        _use(model.set_params(method="exact").fit(X, y, ids=ids), X, y, ["exact"])
    print(f"The kernels are compiled, after {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
