"""Bring a header and arrays of an earlier format version up to the current one."""

import numpy as np

from mumi_gpu._io.container import FORMAT_VERSION, check_version
from mumi_gpu._model.fingerprint import hashed
from mumi_gpu._model.saved import Arrays, Header, require
from mumi_gpu._training.params import Shares
from mumi_gpu.kernels import HostArray

_ARRAY_NAMES_OF_1 = {
    "bounds": "offsets",
    "units": "draw_weights",
    # It did not count removed rows apart, so all that it forgot are taken to be masked.
    "forgotten": "masked",
    "context": "local.class_means",
}
_HEADER_NAMES_OF_1 = {
    "n_local": "local.n_rows",
    "n_imaged": "global.n_rows",
    "image_check": "global.checksum",
}


def migrate(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """For files and pickles alike, ``header["params"]`` has the estimator's settings."""
    check_version(header)
    while (version := header["version"]) < FORMAT_VERSION:
        require(version in _STEPS, f"it has format version {version}, which no release wrote")
        header, arrays = _STEPS[version](header, arrays)
    return header, arrays


def _renamed(fields: Header, names: dict[str, str]) -> Header:
    return {names.get(name, name): value for name, value in fields.items()}


def _from_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    header = _renamed(header, _HEADER_NAMES_OF_1)
    arrays = _renamed(arrays, _ARRAY_NAMES_OF_1)
    sampling = header["sampling"]
    by_sklearn = header["trainer"] == "sklearn"
    lacks_weights = by_sklearn and sampling["basis"] == "unknown" and sampling["has_counts"]
    is_weighted = "row_weights" in arrays or lacks_weights
    new_fields = {
        "version": 4,
        "n_removed": 0,
        "binned": not by_sklearn,
        "n_rows": _n_training_rows(header, arrays) if by_sklearn else 0,
        "sampling": sampling | {"lacks_weights": lacks_weights},
        "max_leaves": 0,
        "rule": header["rule"] | {"most_sorted": 0},
        "fingerprint": hashed(*(arrays[name] for name in sorted(arrays))),
    }
    new_arrays = {
        "weight_scales": np.full(arrays["rates"].shape, float(not is_weighted)),
        "local.relabelled": _estimate_relabelled(header, arrays),
    }
    return header | new_fields, arrays | new_arrays


def _n_training_rows(header: Header, arrays: Arrays) -> int:
    """Return the number of rows, if the model has never seen them and its counts tell it, or 0."""
    n_rows = float(arrays["class_rows"].sum())
    is_certain = (
        header["sampling"]["basis"] == "known"
        and np.ptp(arrays["rates"]) == 0
        and abs(n_rows - round(n_rows)) < 1e-6
    )
    return round(n_rows) if is_certain and not header["knows_rows"] else 0


def _estimate_relabelled(header: Header, arrays: Arrays) -> HostArray:
    """Format 1 only counted the rows that "local" masked. Each took about 1/6 of the votes."""
    share = header["local.n_rows"] / max(arrays["masked"].sum(), 1)
    taken = share * arrays["masked"] * arrays["rates"] * header["n_original"] / 6
    given = (taken.sum() - taken) / max(len(taken) - 1, 1)
    return np.c_[taken, given, np.zeros((len(taken), 2))]


def _from_4(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """The digests and weights of a model without rows serve in memory, until it is saved again."""
    if header["knows_rows"]:
        names = {"digests": "rows.digests", "row_weights": "rows.weights"}
    else:
        names = {"digests": "masked_digests"}
    new_fields = {
        "version": 5,
        "row_set": None,
        "n_guessed_weights": 0,
        "has_lost_ids": False,
        "has_unsure_rows": False,
        "rule": header["rule"] | {"min_weight": 0.0},
        "shares": Shares()._asdict(),
    }
    header = header | new_fields
    arrays = _renamed(arrays, names)
    if header["rule"]["most_sorted"]:
        return header | {"engine": "exact", "trainer_version": 1, "n_removed": None}, arrays
    return _with_limits_of_settings(header | {"engine": "regrow"}, arrays)


def _with_limits_of_settings(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Format 4 kept the limits on growth only as they were for the table at training."""
    settings = header["params"]
    header = header | {"shares": Shares.of_settings(settings)._asdict()}
    limit = int(settings.get("max_leaf_nodes") or 0)
    # A limit that had stopped the trees became a least gain. One that was set later did nothing.
    n_leaves = (np.diff(arrays["offsets"]) + 1) // 2
    if not header["max_leaves"] and (header["rule"]["min_gain"] or np.median(n_leaves) <= limit):
        header["max_leaves"] = limit
    if isinstance(settings.get("class_weight"), str):
        levels = arrays["rates"] * arrays["draw_weights"]
        level = float(np.average(levels, weights=arrays["class_rows"]))
        header["sampling"] = header["sampling"] | {"balanced_level": level}
        arrays = arrays | {"balanced_for": arrays["class_rows"]}
    return header, arrays


# Each released format has a step that leads to the next released one.
_STEPS = {1: _from_1, 4: _from_4}
