import pickle
import tempfile
from pathlib import Path

import numpy as np

from mumi_gpu import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._estimator.whole.adoption import estimator_for
from mumi_gpu._io import container, state
from mumi_gpu.kernels.core.nodes import FREE


def fit(X, y, device="cpu", ids=None, sample_weight=None, kind=MUMIForestClassifier, **params):
    params = {"n_estimators": 12, "random_state": 0} | params
    return kind(device=device, **params).fit(X, y, sample_weight, ids=ids)


def fit_regressor(X, y, device="cpu", **params):
    return fit(X, y, device, kind=MUMIForestRegressor, **params)


def adopt(forest, *rows, device="cpu", **params):
    return estimator_for(forest).from_forest(forest, *rows, device=device, random_state=0, **params)


def without_rows(model):
    """Return the model as it is after a save and a load."""
    return pickle.loads(pickle.dumps(model))


def without(X, y, rows):
    return np.delete(X, rows, axis=0), np.delete(y, rows)


def blobs(n_rows, n_features, n_classes, seed=0, missing=0.0):
    """Noisy rows with continuous, rounded and binary columns."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n_rows) % n_classes)
    X = rng.normal(size=(n_rows, n_features)) + 0.7 * rng.normal(size=(n_classes, n_features))[y]
    X[:, 1::3], X[:, 2::3] = X[:, 1::3].round(), X[:, 2::3] > 0
    X[rng.random(X.shape) < missing] = np.nan
    return X.astype(np.float32), y


def noisy_targets(n_rows, seed=0, missing=0.0):
    X, labels = blobs(n_rows, 6, 4, seed, missing)
    noise, known = np.random.default_rng(seed).normal(size=n_rows), np.nan_to_num(X)
    return X, known[:, 0] * known[:, 2] + known[:, 1] + labels + noise


def file_of(model, with_rows=False):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model"), with_rows=with_rows)
        return Path(folder, "model").read_bytes()


def snapshot(model):
    """Return the saved state without the hash of the ids, so a model with none can equal it."""
    header, arrays = state.flatten(model._model)
    if header["row_set"] is not None:
        del header["row_set"]["ids_hash"], header["row_set"]["people_hash"]
    return header, arrays


def assert_same_state(first, second):
    assert first[0] == second[0]
    assert first[1].keys() == second[1].keys()
    for name, array in first[1].items():
        np.testing.assert_array_equal(array, second[1][name], err_msg=name)


def assert_tidy(model):
    """Every slot is reachable or blank, and votes and parents agree with counts and children."""
    forest = model._model.forest
    nodes, counts, parents, left_sizes = map(forest.device.to_host, forest.slots)
    reached = np.zeros(len(nodes), bool)
    for index in range(len(forest.weights)):
        tree, slots = forest.read(index)
        reached[slots] = True
        leaves, splits = slots[tree.left == 0], slots[tree.left > 0]
        assert (counts[leaves, : forest.n_classes].sum(axis=1) > 0).all()
        assert not counts[splits].any()
        if not forest.regression:
            np.testing.assert_array_equal(nodes[leaves, 0] & 0xFFFF, counts[leaves].argmax(axis=1))
        np.testing.assert_array_equal(slots[1::2] + parents[slots[1::2] // 2], splits)
    assert not nodes[~reached].any()
    assert not counts[~reached].any()
    assert not left_sizes[~reached[1::2]].any()
    np.testing.assert_array_equal(parents != FREE, reached[::2])
    if index := leaf_index_of(model):
        _assert_index_is_sorted(forest, model._model.store, index, left_sizes)


def leaf_index_of(model):
    engine = model._model.engine
    return getattr(getattr(engine, "trainer", engine), "index", None)


def _assert_index_is_sorted(forest, store, index, left_sizes):
    """Each remaining row's entry lies in the range of the leaf that the row reaches."""
    labels = store.host_labels()
    entries = forest.device.to_host(index.entries.entries)
    rows = np.minimum(entries & ((1 << index._row_bits) - 1), len(labels))
    leaves = forest.device.to_host(store.find_leaves(forest.original))
    for number in range(forest.n_original):
        tree, slots = forest.read(number)
        ranges, leaf_of_entry = (
            {0: tuple(index.offsets[number : number + 2])},
            np.full(len(rows), -1),
        )
        for node, slot in enumerate(slots):
            lo, hi = ranges[node]
            if left := tree.left[node]:
                middle = lo + left_sizes[slots[left] // 2]
                ranges[left], ranges[left + 1] = (lo, middle), (middle, hi)
            else:
                leaf_of_entry[lo:hi] = slot
        own = slice(*ranges[0])
        remains = np.append(labels >= 0, False)[rows[own]]
        np.testing.assert_array_equal(
            leaf_of_entry[own][remains], leaves[number, rows[own][remains]]
        )


def hard_shares(forest, X):
    """The hard vote of a scikit-learn forest, counted tree by tree."""
    votes = np.array([tree.predict_proba(X).argmax(axis=1) for tree in forest.estimators_])
    return (votes[:, :, None] == np.arange(len(forest.classes_))).mean(axis=0)


def write_file(path, header, arrays):
    """Write a model's file with any content, and a right checksum."""
    path.write_bytes(b"".join(container.pack(header, arrays).content))
