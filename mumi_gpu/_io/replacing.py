"""Replace a file in one step, so that it is always the old content or the new."""

import contextlib
import glob
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Shut out other saves to this path. The lock leaves no file behind."""
    with contextlib.ExitStack() as stack:
        folder = None
        try:
            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            filelock.lock_descriptor(folder)
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError:  # Windows cannot open a folder, and some mounts have no locks
            stack.enter_context(filelock.SoftFileLock(path.with_name(f".{path.name}.lock")))
        yield
        if folder is not None:
            os.fsync(folder)


def last_seen(checksums: dict[str, str], target: Path) -> str | None:
    """Return the latest checksum that was seen under any name which now leads to `target`."""
    for name, checksum in reversed(checksums.items()):
        if os.path.realpath(name) == str(target):
            return checksum
    return None


def with_seen(checksums: dict[str, str], path: Path, target: Path, checksum: str) -> dict[str, str]:
    """Note a checksum, last, under the file's own name and under the `path` that led to it.

    If `path` goes through a link, whoever saves next may move the link to a new file.
    """
    names = [str(path.absolute()), str(target)]
    others = {name: seen for name, seen in checksums.items() if name not in names}
    return others | dict.fromkeys(names, checksum)


def drafts_of(path: Path) -> list[Path]:
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"))


def remove_drafts(path: Path) -> None:
    """While saves are shut out, any draft is that of one that was killed."""
    for draft in drafts_of(path):
        draft.unlink(missing_ok=True)


def replace_file(path: Path, content: Iterable[bytes | memoryview], private: bool) -> None:
    """The file keeps its owner and mode, but a `private` one is for its owner alone."""
    old = path.stat() if path.exists() else None
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.touch(0o600 if private or old else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            file.writelines(content)
            file.flush()
            if old is not None:
                _give_to_owner(draft, old)
                draft.chmod(stat.S_IMODE(old.st_mode) & (0o700 if private else 0o7777))
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _give_to_owner(draft: Path, old: os.stat_result) -> None:
    if sys.platform != "win32":
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.chown(draft, *owner)
