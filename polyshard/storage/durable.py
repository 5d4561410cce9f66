"""Files and folders that appear whole or not at all, and survive a loss of power."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from polyshard.core.errors import InputError

_REMEDIES = {
    (errno.ENOSPC, errno.EDQUOT, errno.EFBIG): "make room there",
    (errno.EACCES, errno.EPERM, errno.EROFS): "make the folder writable",
    (errno.ENOENT, errno.ENOTDIR, errno.EEXIST): "restore the folder",
}


def check_free(path: Path) -> None:
    """Refuse `path` unless a new folder can take its place."""
    check_writable(path)
    if path.exists() and any(path.iterdir()):
        raise InputError(f"{path} is not empty; name a new folder")


def check_writable(path: Path) -> None:
    """Refuse `path` unless it, or its nearest existing parent, is a writable folder."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(
            f"{path} cannot be used, as {nearest} is not a writable folder; name another"
        )


def remedy(error: BaseException) -> str:
    """Say why a write failed and what to do, as in "(No space left on device); make room there"."""
    reason = getattr(error, "strerror", None) or str(error)
    for codes, fix in _REMEDIES.items():  # safetensors gives only the text of the cause
        if any(os.strerror(code) in reason for code in codes):
            return f"({reason}); {fix}"
    return f"({reason}); repair that"


def share(path: Path) -> None:
    """Give a file its folder's read and write permissions. safetensors makes files owner-only."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Flush a draft file or folder of files to the disk, and rename it to `path`."""
    if draft.is_dir():
        for file in draft.iterdir():
            sync(file)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def write(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    draft = path.with_name(f".{path.name}.polyshard-draft")
    try:
        draft.write_bytes(content)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def link(path: Path, target: Path) -> None:
    """Make `path` a symbolic link to `target`, in place of any link that it is already."""
    draft = path.with_name(f".{path.name}.polyshard-draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def folder(path: Path, draft: Path) -> Iterator[None]:
    """Create the folder `draft`, and publish it as `path` if the block ends without an error."""
    draft.mkdir(parents=True)
    try:
        yield
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
