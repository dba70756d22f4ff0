"""The file around a saved model: safetensors, with a JSON header and a checksum."""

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

from mumi_gpu.kernels import Array

FORMAT_VERSION = 3
Header = dict[str, Any]
Arrays = dict[str, Array]


def write(path: Path, header: Header, arrays: Arrays, private: bool = False) -> None:
    """Replace the file in one step, so that it is always the old model or the new one.

    A `private` file is for its owner alone, and any other keeps the mode of the one it replaces.
    """
    text, path = json.dumps(header, default=_plain), path.resolve()
    content = _in_fixed_order(save(arrays, {"mumi_gpu": text, "sha256": _checksum(text, arrays)}))
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            if path.exists() and not private:
                shutil.copymode(path, draft)
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _in_fixed_order(content: bytes) -> list[bytes | memoryview]:
    """safetensors writes its metadata in a random order, and equal models must give equal files."""
    end = 8 + int.from_bytes(content[:8], "little")
    table = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    return [content[:8], table.ljust(end - 8), memoryview(content)[end:]]


def read(path: Path) -> tuple[Header, Arrays]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            require("mumi_gpu" in metadata, "it was not written by mumi-gpu")
            header = json.loads(metadata["mumi_gpu"])
            check_version(header)
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"it is truncated or not a safetensors file ({error})") from error
    require(
        metadata.get("sha256") == _checksum(metadata["mumi_gpu"], arrays),
        "it is corrupt: its checksum is wrong",
    )
    return header, arrays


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


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def as_count(value: Any) -> int:
    require(isinstance(value, int) and 0 <= value < 2**63, f"{value!r} stands where a count should")
    return int(value)


def check_version(header: Header) -> None:
    require(
        as_count(header["version"]) <= FORMAT_VERSION,
        f"it has format version {header['version']}, newer than this mumi-gpu's {FORMAT_VERSION}; "
        "upgrade mumi-gpu",
    )


def check_array(
    arrays: Arrays, name: str, dtype: Any, shape: tuple[int, ...], least: float = -np.inf
) -> None:
    array = arrays[name]
    require(array.dtype == dtype and array.shape == shape, f"{name} has the wrong type or shape")
    require((np.isfinite(array) & (array >= least)).all(), f"{name} has a value out of range")
