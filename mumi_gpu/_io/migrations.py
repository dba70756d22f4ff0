"""Bring a header and arrays of an earlier format version up to the current one."""

import numpy as np

from mumi_gpu._fingerprint import hashed
from mumi_gpu._io.container import Arrays, Header, check_version, require


def migrate(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    check_version(header)
    require(header["version"] >= 1, "it has no format version")
    for step in _STEPS[header["version"] - 1 :]:
        header, arrays = step(header, arrays)
    return header, arrays


def _renamed(fields: Header, names: dict[str, str]) -> Header:
    return {names.get(name, name): value for name, value in fields.items()}


def _from_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    # It did not count removed rows apart, so all that it forgot are taken to be masked.
    arrays = _renamed(
        arrays,
        {
            "bounds": "offsets",
            "units": "draw_weights",
            "forgotten": "masked",
            "context": "local.class_means",
        },
    )
    header = _renamed(
        header,
        {"n_local": "local.n_rows", "n_imaged": "global.n_rows", "image_check": "global.checksum"},
    )
    sampling, trainer, has_rows = header["sampling"], header["trainer"], header["knows_rows"]
    lacks_weights = (
        trainer == "sklearn" and sampling["basis"] == "unknown" and sampling["has_counts"]
    )
    n_rows = float(arrays["class_rows"].sum())
    is_exact = (
        sampling["basis"] == "known"
        and np.ptp(arrays["rates"]) == 0
        and abs(n_rows - round(n_rows)) < 1e-6
    )
    return header | {
        "version": 2,
        "n_removed": 0,
        "binned": trainer != "sklearn",
        "n_rows": round(n_rows) if is_exact and trainer == "sklearn" and not has_rows else 0,
        "sampling": sampling | {"lacks_weights": lacks_weights},
    }, arrays


def _from_2(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    is_weighted = "row_weights" in arrays or header["sampling"]["lacks_weights"]
    scales = np.full(arrays["rates"].shape, float(not is_weighted))
    changes = {"version": 3, "max_leaves": 0, "rule": header["rule"] | {"most_sorted": 0}}
    changes["fingerprint"] = hashed(*(arrays[name] for name in sorted(arrays)))
    return header | changes, arrays | {"weight_scales": scales}


def _from_3(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    # It had only the number of rows that "local" had masked. Each took about a sixth of the votes.
    share = header["local.n_rows"] / max(arrays["masked"].sum(), 1)
    taken = share * arrays["masked"] * arrays["rates"] * header["n_original"] / 6
    relabelled = np.c_[taken, (taken.sum() - taken) / max(len(taken) - 1, 1), 0 * taken, 0 * taken]
    return header | {"version": 4}, arrays | {"local.relabelled": relabelled}


_STEPS = [_from_1, _from_2, _from_3]
