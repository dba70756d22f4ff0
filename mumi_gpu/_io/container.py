"""The file around a saved model: safetensors, with a JSON header and a checksum."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mumi_gpu._io import replacing
from mumi_gpu._model.saved import Arrays, Header, as_count, require

FORMAT_VERSION = 5


class SaveConflictError(FileExistsError):
    """Another model was saved to the file since this one read or wrote it. Nothing was written."""


def write(
    path: Path, header: Header, arrays: Arrays, private: bool = False, expected: str | None = None
) -> str:
    """Return the new checksum. The file, if there is one, must have the `expected` one."""
    text = json.dumps(header, default=_plain)
    path = path.resolve()
    checksum = _checksum(text, arrays)
    content = _in_fixed_order(save(arrays, {"mumi_gpu": text, "sha256": checksum}))
    with replacing.taking_turns(path):
        replacing.remove_drafts(path)
        if expected is not None and _stated_checksum(path) not in (None, expected, checksum):
            raise SaveConflictError(
                f"Another model was saved to {path} since this one was loaded from it or saved to "
                "it, and saving over that could bring its forgotten rows back. Load the file "
                "again, repeat your requests on it, and save that."
            )
        replacing.replace_file(path, content, private)
    return checksum


def _stated_checksum(path: Path) -> str | None:
    """Return None if there is no model there to lose."""
    with contextlib.suppress(FileNotFoundError, SafetensorError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("sha256")
    return None


def _in_fixed_order(content: bytes) -> list[bytes | memoryview]:
    """safetensors writes its metadata in a random order, and equal models must give equal files."""
    end = 8 + int.from_bytes(content[:8], "little")
    table = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    return [content[:8], table.ljust(end - 8), memoryview(content)[end:]]


def read(path: Path) -> tuple[Header, Arrays]:
    """The header gains the file's checksum, as "sha256"."""
    with contextlib.suppress(OSError):  # a reader may not be allowed to
        if replacing.drafts_of(target := path.resolve()):
            with replacing.taking_turns(target):
                replacing.remove_drafts(target)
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
    return header | {"sha256": metadata["sha256"]}, arrays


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


def check_version(header: Header) -> None:
    require(
        as_count(header["version"]) <= FORMAT_VERSION,
        f"it has format version {header['version']}, newer than this mumi-gpu's {FORMAT_VERSION}; "
        "upgrade mumi-gpu",
    )
