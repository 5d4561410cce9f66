"""Finding the classes and functions that a config names as `file.py:name`."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from polyshard.core.errors import InputError


def function_of(name: str) -> Callable[..., Any]:
    """Return the function that a `file.py:name` stands for."""
    file, _, member = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    function: Callable[..., Any] = getattr(import_file(path, path.read_bytes()), member)
    return function


@functools.cache
def import_file(path: Path, source: bytes) -> ModuleType:
    """Run a user's file as a module, once for each content. It can import the files beside it."""
    name = f"polyshard_user_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]}"
    if name in sys.modules:
        raise InputError(
            f"importing {path} starts a run that imports it again; put that call under "
            '`if __name__ == "__main__":`, or give the class itself in place of its name'
        )
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(
            f"{path} fails when it is imported ({type(error).__name__}: {error}); correct that file"
        ) from error
    return module
