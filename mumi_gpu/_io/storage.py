"""The saved model: arrays in a safetensors file, with a JSON header and a checksum.

Pickles hold the same header and arrays, so they too are free of the device and of past edits.
"""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._estimator.settings import check
from mumi_gpu._forest.forest import Forest, check_limits
from mumi_gpu._forest.trees import Trees
from mumi_gpu._methods.local.out_of_bag import blank_class_means
from mumi_gpu._model import Fitted, Model
from mumi_gpu._training.params import NO_DEPTH_LIMIT, Sampling, TreeParams
from mumi_gpu.kernels import Cpu, Device, SplitRule, select_device
from mumi_gpu.kernels.cpu.common import Array

FORMAT_VERSION = 1
Header = dict[str, Any]
Arrays = dict[str, Array]

_COUNTERS = ("seed", "n_local", "n_imaged", "image_check")
_PER_CLASS = ("rates", "units", "class_rows")


def save_model(path: Path, params: dict[str, Any], fitted: Fitted) -> None:
    if isinstance(params["class_weight"], dict):  # JSON would turn its keys into text
        params = params | {"class_weight": list(params["class_weight"].items())}
    if isinstance(params["random_state"], np.random.RandomState):
        params = params | {"random_state": None}
    header, arrays = flatten(fitted.model)
    header |= {
        "params": params,
        "trainer": fitted.trainer,
        "classes": _describe_labels(fitted.classes),
        "feature_names": _describe_labels(fitted.feature_names),
    }
    write(path, header, arrays)


def load_model(path: Path, device: str) -> tuple[dict[str, Any], Fitted]:
    try:
        header, arrays = read(path)
        params = header["params"] | {"device": device}
        if isinstance(params["class_weight"], list):
            params["class_weight"] = dict(params["class_weight"])
        for name, value in params.items():
            check(name, value)
        model = restore(
            header, arrays, select_device(device, params["n_jobs"]), Cpu(params["n_jobs"])
        )
        classes = _labels_from(dict(header["classes"]), model.forest.n_classes)
        names = _labels_from(header["feature_names"], model.forest.n_features)
        return params, Fitted(model, str(header["trainer"]), classes, names)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error
    except (KeyError, TypeError, IndexError, OverflowError, AttributeError) as error:
        raise ValueError(f"Cannot load {path}: it is corrupt ({error!r})") from error


def flatten(model: Model) -> tuple[Header, Arrays]:
    forest, sampling = model.forest, model.tree_params.sampling._asdict()
    with forest.device.active():
        trees = Trees.join(forest.read_all())
    digests, weights = model.row_index.contents()
    arrays = trees._replace(counts=trees.counts[trees.left == 0])._asdict()
    arrays |= {name: sampling.pop(name) for name in _PER_CLASS}
    arrays |= {
        "tree_weights": forest.weights,
        "forgotten": model.forgotten,
        "context": model.class_means,
    }
    arrays |= {"digests": digests} | ({} if weights is None else {"row_weights": weights})
    header = {name: getattr(model, name) for name in _COUNTERS} | {
        "version": FORMAT_VERSION,
        "n_features": forest.n_features,
        "n_original": forest.n_original,
        "knows_rows": model.row_index.knows_rows,
        "max_depth": model.tree_params.max_depth,
        "rule": model.tree_params.rule._asdict(),
        "sampling": sampling,
    }
    return header, {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def restore(header: Header, arrays: Arrays, device: Device, host: Cpu) -> Model:
    """Rebuild a model, after checking everything on which a kernel relies."""
    _check_version(header)
    trees = _checked_trees(header, arrays)
    n_trees, n_classes, digests = len(trees.bounds) - 1, trees.counts.shape[1], arrays["digests"]
    _require(
        0 < _integer(header["n_original"]) <= n_trees,
        "the number of original trees is out of range",
    )
    for name in (*_PER_CLASS, "forgotten"):
        _check_array(
            arrays, name, np.int64 if name == "forgotten" else np.float64, (n_classes,), least=0
        )
    _check_array(arrays, "units", np.float64, (n_classes,), least=1e-30)
    _check_array(arrays, "tree_weights", np.float64, (n_trees,), least=1e-300)
    _check_array(arrays, "context", np.float64, blank_class_means(n_classes).shape)
    _check_array(arrays, "digests", np.uint64, (digests.size,), least=1)
    if "row_weights" in arrays:
        _check_array(arrays, "row_weights", np.float32, digests.shape, least=0)
    rule = SplitRule(
        **{name: kind(header["rule"][name]) for name, kind in SplitRule.__annotations__.items()}
    )
    sizes = (*rule[:3], _integer(header["max_depth"]))
    _require(
        all(0 < size <= NO_DEPTH_LIMIT for size in sizes), "a setting of the trees is out of range"
    )

    sampling = Sampling(**header["sampling"], **{name: arrays[name] for name in _PER_CLASS})
    forest = Forest.build(
        list(trees.one_by_one()),
        arrays["tree_weights"],
        header["n_original"],
        header["n_features"],
        host,
    )
    with device.active():
        forest = forest.on(device)
    return Model(
        forest,
        TreeParams(rule, header["max_depth"], sampling),
        RowIndex(bool(header["knows_rows"]), digests, arrays.get("row_weights")),
        forgotten=arrays["forgotten"],
        class_means=arrays["context"],
        **{name: _integer(header[name]) for name in _COUNTERS},
    )


def write(path: Path, header: Header, arrays: Arrays) -> None:
    """Replace the file in one step, so that it is always the old model or the new one."""
    text, path = json.dumps(header, default=_plain), path.resolve()
    content = save(arrays, {"mumi_gpu": text, "sha256": _checksum(text, arrays)})
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[Header, Arrays]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require("mumi_gpu" in metadata, "it was not written by mumi-gpu")
            header = json.loads(metadata["mumi_gpu"])
            _check_version(header)
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"it is truncated or not a safetensors file ({error})") from error
    _require(
        metadata.get("sha256") == _checksum(metadata["mumi_gpu"], arrays),
        "it is corrupt: its checksum is wrong",
    )
    return header, arrays


def _describe_labels(labels: Array | None) -> dict[str, Any] | None:
    if labels is None:
        return None
    values = labels.astype(str) if labels.dtype.kind in "MS" else labels
    return {"dtype": labels.dtype.str, "values": values.tolist()}


def _labels_from(description: dict[str, Any] | None, size: int) -> Array | None:
    if description is None:
        return None
    labels = np.array(description["values"], description["dtype"])
    _require(labels.shape == (size,), "its class or feature names do not match its trees")
    return labels


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"Cannot save a label or setting of type {type(value).__name__}.")


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.hexdigest()


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _integer(value: Any) -> int:
    _require(
        isinstance(value, int) and 0 <= value < 2**63, f"{value!r} stands where a count should"
    )
    return int(value)


def _check_version(header: Header) -> None:
    _require(
        _integer(header["version"]) <= FORMAT_VERSION,
        f"it has format version {header['version']}, newer than this mumi-gpu's {FORMAT_VERSION}; "
        "upgrade mumi-gpu",
    )


def _check_array(
    arrays: Arrays, name: str, dtype: Any, shape: tuple[int, ...], least: float = -np.inf
) -> None:
    array = arrays[name]
    _require(array.dtype == dtype and array.shape == shape, f"{name} has the wrong type or shape")
    _require((np.isfinite(array) & (array >= least)).all(), f"{name} has a value out of range")


def _checked_trees(header: Header, arrays: Arrays) -> Trees:
    trees = Trees(**{name: arrays[name] for name in Trees._fields})
    n_nodes, n_classes, n_features = (
        trees.left.size,
        trees.counts.shape[-1],
        _integer(header["n_features"]),
    )
    check_limits(n_features, n_classes, n_nodes)
    _check_array(arrays, "bounds", np.int64, (trees.bounds.size,), least=0)
    _require(
        len(trees.bounds) > 1
        and (trees.bounds[0], trees.bounds[-1]) == (0, n_nodes)
        and np.diff(trees.bounds).min() > 0,
        "the trees' bounds do not match their nodes",
    )
    _check_array(arrays, "left", np.int32, (n_nodes,))
    _check_array(arrays, "feature", np.int32, (n_nodes,), least=0)
    _check_array(arrays, "missing_right", np.bool_, (n_nodes,))
    _require(trees.feature.max() < n_features, "a feature index is out of range")
    _require(
        trees.threshold.shape == (n_nodes,)
        and trees.threshold.dtype in (np.float32, np.float64)
        and not np.isnan(trees.threshold).any(),
        "a threshold is not a number",
    )
    for start, stop in zip(trees.bounds[:-1], trees.bounds[1:], strict=True):
        # In level order the k-th split's children are 2k + 1 and 2k + 2, and come after it.
        splits = np.flatnonzero(trees.left[start:stop])
        left = trees.left[start:stop][splits]
        _require(
            np.array_equal(left, np.arange(1, stop - start, 2))
            and (stop - start) % 2
            and (left > splits).all(),
            "a tree has a cycle or a child index out of range",
        )
    is_leaf = trees.left == 0
    _check_array(arrays, "counts", np.float32, (int(is_leaf.sum()), n_classes), least=0)
    _require(trees.counts.any(axis=1).all(), "a leaf is empty")
    counts = np.zeros((n_nodes, n_classes), np.float32)
    counts[is_leaf] = trees.counts
    return trees._replace(counts=counts, missing_right=trees.missing_right.view(np.uint8) > 0)
