"""The user's cache folder, which only they can read, and small results that are kept in it."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock

from polyshard.storage.hub import expand

T = TypeVar("T")

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
_LOCK_SECONDS = 1800  # after which a process stops waiting for another's result
_TOKENS = re.compile(r"[0-9a-f]{32}(\.partial)?")
_LOCK = re.compile(r"[0-9a-f]{32}\.lock")
_FACT = re.compile(r"[0-9a-f]{32}\.(json|lock|\w+\.draft)")
# Facts without a version begin like this if they hold a sample's text or a chat template.
_WITH_TEXT = b'{"value": [', b'{"value": {'


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "polyshard")
    return expand(os.environ.get("POLYSHARD_CACHE") or default)


def private_cache() -> Path:
    """Return the cache folder, after creating it and making its entries private where possible."""
    folder = cache_folder()
    with suppress(OSError):  # whoever writes there reports the error
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        _make_private(folder.resolve(), is_named=bool(os.environ.get("POLYSHARD_CACHE")))
    return folder


def remembered(key: Any, compute: Callable[[], T]) -> T:
    """Return `compute()`, which gives JSON and depends on `key` alone. Other processes look it up.

    One process computes at a time, and the others wait for its result. The result stays on the
    disk for good, so it must never hold text from the user's data.
    """
    path = private_cache() / "facts" / f"{digest({'key': key})[:32]}.json"
    with suppress(OSError, ValueError):
        return cast(T, unsealed(path)["value"])
    with ExitStack() as held:
        # The lock and the file only save time. Some file systems have no locks.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock"), _LOCK_SECONDS, mode=PRIVATE_FILE)
            held.enter_context(lock)
        with suppress(OSError, ValueError):  # another process may have held the lock
            return cast(T, unsealed(path)["value"])
        value = compute()
        with suppress(OSError):
            _write_private(path, sealed({"version": 2, "value": value}))
        return value


def _write_private(path: Path, text: str) -> None:
    descriptor, draft = tempfile.mkstemp(".draft", f"{path.stem}.", path.parent)  # mode 0600
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(text)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


@functools.cache
def _make_private(folder: Path, is_named: bool) -> None:
    """Close what earlier releases left open to other users, and remove the text that they kept.

    A folder that `is_named` by the user may hold anything. Our entries are therefore recognised
    by their names and contents, and the folder's own mode changes only if it holds nothing else.
    """
    others = []
    for path in folder.iterdir():
        is_ours = False
        with suppress(OSError):
            is_ours = _restrict_facts(path) if path.name == "facts" else _restrict_tokens(path)
        if not is_ours:
            others.append(path)
    # Refused data leaves a lock without tokens. It counts as ours if nothing foreign is beside it.
    has_only_ours = all(_LOCK.fullmatch(path.name) for path in others)
    is_shared = folder.stat().st_mode & stat.S_ISVTX or folder == expand("~").resolve()
    if not is_named or (has_only_ours and not is_shared):
        _restrict(folder, *(path for path in others if _LOCK.fullmatch(path.name)))


def _restrict_tokens(path: Path) -> bool:
    """Make `path` private if it is a folder of tokens or its lock, and return whether it is."""
    if _LOCK.fullmatch(path.name):
        is_ours = any(_holds_tokens(path.with_suffix(end)) for end in ("", ".partial"))
    else:
        is_ours = _holds_tokens(path)
        if is_ours:
            _restrict(*path.iterdir())
    if is_ours:
        _restrict(path)
    return is_ours


def _holds_tokens(path: Path) -> bool:
    if not _TOKENS.fullmatch(path.name) or path.is_symlink():
        return False
    return (path / "ids").is_file() and (path / "ends").is_file()


def _restrict_facts(folder: Path) -> bool:
    """Make the facts private, remove those with text, and return whether that is all there is."""
    paths = list(folder.iterdir())
    facts = [path for path in paths if _FACT.fullmatch(path.name)]
    for path in facts:
        with suppress(OSError):  # another rank may have removed it
            _restrict(path)
            with path.open("rb") as file:
                has_text = file.read(len(_WITH_TEXT[0])) in _WITH_TEXT
            if has_text:
                path.unlink()
    is_ours = facts == paths
    if is_ours:
        _restrict(folder)
    return is_ours


def _restrict(*paths: Path) -> None:
    """Take away all access but the owner's. Links and other users' files stay as they are."""
    for path in paths:
        with suppress(OSError):
            status = path.lstat()
            if status.st_mode & 0o077 and status.st_uid == os.geteuid() and not path.is_symlink():
                path.chmod(stat.S_IMODE(status.st_mode) & ~0o077)


def digest(document: Mapping[str, Any]) -> str:
    """Return the SHA-256 of a document's canonical JSON."""
    text = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def sealed(document: Mapping[str, Any]) -> str:
    """Return `document` as JSON, with a checksum of itself."""
    return json.dumps({**document, "sha256": digest(document)}) + "\n"


def unsealed(path: Path) -> dict[str, Any]:
    """Read a document that `sealed` made, and raise ValueError if its checksum is wrong."""
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document.pop("sha256") == digest(document):
            return document
    raise ValueError(f"{path} has changed")
