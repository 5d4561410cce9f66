"""The user's cache folder, and small results that are kept in it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from polyshard.weights.hub import expand

T = TypeVar("T")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "polyshard")
    return expand(os.environ.get("POLYSHARD_CACHE") or default)


def remembered(key: Any, compute: Callable[[], T]) -> T:
    """`compute()`, which gives JSON and depends on `key` alone. Later processes look it up."""
    path = cache_folder() / "facts" / f"{digest({'key': key})[:32]}.json"
    with suppress(OSError, ValueError):
        found: T = unsealed(path)["value"]
        return found
    value = compute()
    with suppress(OSError):  # it only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sealed({"value": value}))
    return value


def digest(document: Mapping[str, Any]) -> str:
    text = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def sealed(document: Mapping[str, Any]) -> str:
    """`document` as JSON, with a checksum of itself."""
    return json.dumps({**document, "sha256": digest(document)}) + "\n"


def unsealed(path: Path) -> dict[str, Any]:
    """Raises ValueError unless the file holds what `sealed` gave."""
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document.pop("sha256") == digest(document):
            return document
    raise ValueError(f"{path} has changed")
