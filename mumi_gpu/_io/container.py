"""The file around a saved model: safetensors, with a JSON header and a checksum."""

import contextlib
import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from mumi_gpu._io import replacing
from mumi_gpu._model.saved import Arrays, Header, as_count, require

FORMAT_VERSION = 5
_DURABLE_START = b"SQLite format 3"


class SaveConflictError(FileExistsError):
    """Another model was saved to the file since this one read or wrote it. Nothing was written."""


class Packed(NamedTuple):
    checksum: str
    content: list[bytes | memoryview]


def to_json(header: Header) -> str:
    return json.dumps(header, default=_plain)


def pack(header: Header, arrays: Arrays) -> Packed:
    text = to_json(header)
    checksum = _checksum(text, arrays)
    return Packed(checksum, _in_fixed_order(save(arrays, {"mumi_gpu": text, "sha256": checksum})))


def write(path: Path, packed: Packed, with_rows: bool | None, expected: Collection[str]) -> None:
    """If any checksums are `expected`, a model that is already there must have one of them."""
    with replacing.taking_turns(path):
        replacing.remove_drafts(path)
        checksum, has_rows = _survey(path)
        if expected and checksum not in (None, packed.checksum, *expected):
            raise SaveConflictError(
                f"Another model was saved to {path} since this one was loaded from it or saved to "
                "it, and saving over that could bring its forgotten rows back. Load the file "
                "again, repeat your requests on it, and save that."
            )
        if has_rows and with_rows is None:
            raise ValueError(
                f"{path} has training rows, which this save would drop. Pass with_rows=True to "
                "save the remaining ones, or with_rows=False to leave them out."
            )
        replacing.replace_file(path, packed.content, private=bool(with_rows))


def _survey(path: Path) -> tuple[str | None, bool]:
    """Return the checksum of any model that is there to lose, and whether it has rows."""
    with contextlib.suppress(FileNotFoundError, SafetensorError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("sha256"), "rows.labels" in list(file.keys())
    with contextlib.suppress(FileNotFoundError), path.open("rb") as other:
        return None, other.read(len(_DURABLE_START)) == _DURABLE_START
    return None, False


def _in_fixed_order(content: bytes) -> list[bytes | memoryview]:
    """safetensors writes its metadata in a random order, and equal models must give equal files."""
    end = _end_of_table(content)
    table = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    return [content[:8], table.ljust(end - 8), memoryview(content)[end:]]


def read(source: Path | BinaryIO) -> tuple[Header, Arrays]:
    """The header gains the file's checksum, as "sha256"."""
    try:
        metadata, arrays = _read_path(source) if isinstance(source, Path) else _read_file(source)
    except SafetensorError as error:
        raise ValueError(f"it is truncated or not a safetensors file ({error})") from error
    require("mumi_gpu" in metadata, "it was not written by mumi-gpu")
    header = json.loads(metadata["mumi_gpu"])
    check_version(header)
    require(
        metadata.get("sha256") == _checksum(metadata["mumi_gpu"], arrays),
        "it is corrupt: its checksum is wrong",
    )
    return header | {"sha256": metadata["sha256"]}, arrays


def _read_path(path: Path) -> tuple[dict[str, str], Arrays]:
    with contextlib.suppress(OSError):  # a reader may not be allowed to
        if replacing.drafts_of(target := path.resolve()):
            with replacing.taking_turns(target):
                replacing.remove_drafts(target)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        names = file.keys() if "mumi_gpu" in metadata else []  # a foreign file may be huge
        return metadata, {name: file.get_tensor(name) for name in names}


def _read_file(file: BinaryIO) -> tuple[dict[str, str], Arrays]:
    content = bytes(file.read())
    arrays = load(content)
    return json.loads(content[8 : _end_of_table(content)]).get("__metadata__", {}), arrays


def _end_of_table(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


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
