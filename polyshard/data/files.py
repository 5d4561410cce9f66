"""Which files a path, a folder or a glob means, and what each holds."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.weights.hub import expand

_CLUTTER = {"__macosx", "desktop.ini", "thumbs.db"}


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Each once, in the order of the patterns and then of their names."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        path = expand(pattern)
        if path.exists():
            matches = [path]
        elif (tokens := Path(f"{path}.bin")).exists():  # Megatron names the pair by its prefix
            matches = [tokens]
        else:
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise InputError(f"{pattern} does not exist; paths are relative to {Path.cwd()}")
        files = [file for match in matches for file in _walk(match)]
        if not files:
            raise InputError(f"{pattern} holds no files; name a file, or a folder with some")
        for file in files:
            file = beside(file, ".bin") if extension(file) == ".idx" else file
            found.setdefault(file.resolve(), file)
    return list(found.values())


def extension(path: Path) -> str:
    """In lower case, and without that of a compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in (".gz", ".bz2", ".xz") else name.suffix


def beside(path: Path, suffix: str) -> Path:
    """The other file of a Megatron pair."""
    for other in (path.with_suffix(suffix), path.with_suffix(suffix.upper())):
        if other.is_file():
            return other
    raise InputError(f"{path} has no {path.stem}{suffix} beside it; Megatron data needs both")


def _walk(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"{path} cannot be read as a file or a folder; save the data to a file")
    elif path.resolve() not in parents:  # a link may lead back up
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "~$")) and child.name.lower() not in _CLUTTER:
                yield from _walk(child, (*parents, path.resolve()))
