"""Save an estimator's settings, names and model, and its rows if asked, and load them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._data.sources import open_table
from mumi_gpu._data.store import RowStore, digest_source
from mumi_gpu._forest.trees import Trees
from mumi_gpu._io import container, row_arrays, state
from mumi_gpu._model import Model
from mumi_gpu._model.saved import Arrays, Header, require
from mumi_gpu.kernels import Device, HostArray

_WIDEST_LABEL = 1 << 12
_MOST_LABEL_BYTES = 1 << 26
# What is raised in making sense of a file whose parts are of the wrong kinds.
SIGNS_OF_DAMAGE = (KeyError, TypeError, IndexError, OverflowError, AttributeError, RecursionError)


class Saved(NamedTuple):
    params: dict[str, Any]
    model: Model
    trainer: str
    feature_names: HostArray | None


def describe(saved: Saved) -> Header:
    """Return the part of a header that is the estimator's, beside the model's own."""
    params = saved.params
    if isinstance(params.get("class_weight"), dict):  # JSON would turn its keys into text
        params = params | {"class_weight": list(params["class_weight"].items())}
    if isinstance(params["random_state"], np.random.RandomState):
        params = params | {"random_state": None}
    if callable(params["oob_score"]):  # a file holds no code
        params = params | {"oob_score": False}
    return {
        "params": params,
        "trainer": saved.trainer,
        "classes": _describe_labels(saved.model.classes),
        "feature_names": _describe_labels(saved.feature_names),
    }


def classes_in(header: Header) -> HostArray:
    return _labels_from(header["classes"])


def params_in(header: Header) -> dict[str, Any]:
    params = dict(header["params"])
    if isinstance(params.get("class_weight"), list):
        params["class_weight"] = dict(params["class_weight"])
    return params


def saved_from(header: Header, model: Model) -> Saved:
    names = None if header["feature_names"] is None else _labels_from(header["feature_names"])
    require(
        names is None or names.shape == (model.forest.n_features,),
        "its feature names do not match its trees",
    )
    return Saved(params_in(header), model, str(header["trainer"]), names)


def pack_model(saved: Saved, with_rows: bool) -> container.Packed:
    model, params = saved.model.engine.for_file(saved.model, saved.params)
    header, arrays = state.flatten(model, with_row_set=not with_rows)
    header |= describe(saved._replace(model=model, params=params))
    arrays |= _row_arrays(model) if with_rows else {}
    return container.pack(header, arrays)


def load_model(
    source: Path | BinaryIO, regression: bool, choose_device: Callable[[dict[str, Any]], Device]
) -> tuple[Saved, str]:
    """Also return the checksum. `choose_device` gets the saved settings, which it must check."""
    name = source if isinstance(source, Path) else "the file"
    try:
        header, arrays = container.read(source)
        params = params_in(header)
        is_regressor = Trees.saved_task(arrays).is_regression
        other = "Regressor" if is_regressor else "Classifier"
        require(
            is_regressor == regression, f"it holds a {other.lower()}; use MUMIForest{other}.load"
        )
        device = choose_device(params)
        model = state.restore(header | {"params": params}, arrays, classes_in(header), device)
        saved = saved_from(header, model)
        if "rows.labels" in arrays:
            with device.active():
                model = model.engine.attached(_with_rows(model, arrays), sample_weight=None)
        return saved._replace(model=model), header["sha256"]
    except ValueError as error:
        raise ValueError(f"Cannot load {name}: {error}") from error
    except SIGNS_OF_DAMAGE as error:
        raise ValueError(f"Cannot load {name}: it is corrupt ({error!r})") from error


def _row_arrays(model: Model) -> Arrays:
    """Return the remaining rows in the order of their digests, which tells nothing."""
    store = model.store
    if store is None:
        raise ValueError("with_rows=True needs a model that holds its rows; call attach first.")
    order = store.index.in_digest_order()
    with store.device.active():
        store.check_unchanged()
        arrays = row_arrays.arrays_of(store, order, store.source.export(order))
    arrays["digests"] = store.index.digests[order]
    return {f"rows.{name}": array for name, array in arrays.items()}


def _with_rows(model: Model, arrays: Arrays) -> Model:
    forest = model.forest
    known = model.row_index
    require(isinstance(known, RowIndex) and len(known.digests), "it has rows and no digests")
    own = {name.removeprefix("rows."): arrays[name] for name in arrays if name.startswith("rows.")}
    table, outcomes, ids, _ = row_arrays.checked_rows(own, len(known.digests), forest)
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
