"""Save an estimator's settings, names and model, and its rows if asked, and load them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.sources import open_table
from mumi_gpu._data.store import RowStore, digest_source
from mumi_gpu._data.vectors import Outcomes, as_targets
from mumi_gpu._forest.trees import Trees
from mumi_gpu._io import container, state
from mumi_gpu._model import Model
from mumi_gpu._model.saved import Arrays, check_array, require
from mumi_gpu.kernels import Device, HostArray

_WIDEST_LABEL = 1 << 12
_MOST_LABEL_BYTES = 1 << 26
_SPARSE_PARTS = ("data", "indices", "indptr")


class Saved(NamedTuple):
    params: dict[str, Any]
    model: Model
    trainer: str
    feature_names: HostArray | None


def save_model(path: Path, saved: Saved, with_rows: bool, expected: str | None) -> str:
    """Return the file's new checksum. If it exists, it must have any `expected` one."""
    model, params = saved.model.engine.for_file(saved.model, saved.params)
    if isinstance(params.get("class_weight"), dict):  # JSON would turn its keys into text
        params = params | {"class_weight": list(params["class_weight"].items())}
    if isinstance(params["random_state"], np.random.RandomState):
        params = params | {"random_state": None}
    if callable(params["oob_score"]):  # a file holds no code
        params = params | {"oob_score": False}
    header, arrays = state.flatten(model, with_row_set=not with_rows)
    header |= {
        "params": params,
        "trainer": saved.trainer,
        "classes": _describe_labels(model.classes),
        "feature_names": _describe_labels(saved.feature_names),
    }
    arrays |= _row_arrays(model) if with_rows else {}
    return container.write(path, header, arrays, with_rows, expected)


def load_model(
    path: Path, regression: bool, choose_device: Callable[[dict[str, Any]], Device]
) -> tuple[Saved, str]:
    """Also return the checksum. `choose_device` gets the saved settings, which it must check."""
    try:
        header, arrays = container.read(path)
        params = dict(header["params"])
        is_regressor = Trees.saved_task(arrays).is_regression
        other = "Regressor" if is_regressor else "Classifier"
        require(
            is_regressor == regression, f"it holds a {other.lower()}; use MUMIForest{other}.load"
        )
        if isinstance(params.get("class_weight"), list):
            params["class_weight"] = dict(params["class_weight"])
        classes = _labels_from(header["classes"])
        model = state.restore(header | {"params": params}, arrays, classes, choose_device(params))
        names = None if header["feature_names"] is None else _labels_from(header["feature_names"])
        require(
            names is None or names.shape == (model.forest.n_features,),
            "its feature names do not match its trees",
        )
        if "rows.labels" in arrays:
            with model.forest.device.active():
                model = model.engine.attached(_with_rows(model, arrays), sample_weight=None)
        return Saved(params, model, str(header["trainer"]), names), header["sha256"]
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error
    except (
        KeyError,
        TypeError,
        IndexError,
        OverflowError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ValueError(f"Cannot load {path}: it is corrupt ({error!r})") from error


def _row_arrays(model: Model) -> Arrays:
    """Return the remaining rows in the order of their digests, which tells nothing."""
    store = model.store
    if store is None:
        raise ValueError("with_rows=True needs a model that holds its rows; call attach first.")
    order = store.index.in_digest_order()
    with store.device.active():
        store.check_unchanged()
        table = store.source.export(order)
        outcomes = store.host_outcomes(order)
    arrays = {name: part for name, part in outcomes._asdict().items() if part is not None}
    index = store.index
    arrays["digests"] = index.digests[order]
    if index.ids is not None:
        arrays["ids"] = index.ids[order]
    if index.weights is not None and (index.weights[order] != 1).any():
        arrays["weights"] = index.weights[order]
    if sparse.issparse(table):
        arrays |= {part: getattr(table, part) for part in _SPARSE_PARTS}
    else:
        arrays["X"] = table
    return {f"rows.{name}": np.ascontiguousarray(array) for name, array in arrays.items()}


def _with_rows(model: Model, arrays: Arrays) -> Model:
    forest = model.forest
    known = model.row_index
    require(isinstance(known, RowIndex) and len(known.digests), "it has rows and no digests")
    shape = (len(known.digests), forest.n_features)
    ids = arrays.get("rows.ids")
    check_array(arrays, "rows.labels", np.int32, shape[:1], least=0)
    if ids is not None:
        check_array(arrays, "rows.ids", np.uint64, shape[:1], least=1)
    if "rows.X" in arrays:
        table = arrays["rows.X"]
    else:
        table = sparse.csr_array(tuple(arrays[f"rows.{part}"] for part in _SPARSE_PARTS), shape)
        table.check_format()
    labels = arrays["rows.labels"]
    require(
        table.shape == shape and labels.max() < forest.n_classes, "its rows do not fit its trees"
    )
    outcomes = Outcomes(labels)
    if forest.regression:
        check_array(arrays, "rows.targets", np.float64, shape[:1])
        outcomes = Outcomes(labels, as_targets(arrays["rows.targets"]))
    source = open_table(forest.device, table, forest.double, hold=True)
    require(
        np.array_equal(digest_source(source, outcomes), known.digests),
        "its rows do not match their digests",
    )
    index = RowIndex(known.digests, known.weights, None if ids is None else ids.copy())
    return model._replace(
        row_index=index, store=RowStore(source, outcomes, index, forest.n_classes)
    )


def _describe_labels(labels: HostArray | None) -> dict[str, Any] | None:
    if labels is None:
        return None
    values = labels.astype(str) if labels.dtype.kind in "MS" else labels
    return {"dtype": labels.dtype.str, "values": values.tolist()}


def _labels_from(description: dict[str, Any]) -> HostArray:
    """A few bytes can declare any width, so that of text is not taken on trust."""
    values = description["values"]
    dtype = np.dtype(str(description["dtype"]))
    is_flat = isinstance(values, list) and not any(
        isinstance(value, list | dict) for value in values
    )
    require(is_flat and dtype.kind in "biufmMOSU", f"it has labels of the type {dtype}")
    if dtype.kind in "SU":
        longest = max(len(str(value)) for value in ["", *values])
        dtype = np.dtype(f"{dtype.kind}{longest}") if dtype.itemsize > _WIDEST_LABEL else dtype
        require(
            max(dtype.itemsize, 4) * len(values) <= _MOST_LABEL_BYTES, "its labels are too long"
        )
    return np.array(values, dtype)
