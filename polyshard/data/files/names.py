"""Telling a file's content from its name."""

from __future__ import annotations

from pathlib import Path

from polyshard.core.errors import InputError

TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".bin")
SCRIPTS = (".py", ".pyc", ".sh", ".ipynb", ".toml", ".yaml", ".yml")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def extension(path: Path) -> str:
    """Return the extension in lower case, and without that of a compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


def megatron_sibling(path: Path, suffix: str) -> Path:
    """Return the other file of a Megatron pair."""
    for other in (path.with_suffix(suffix), path.with_suffix(suffix.upper())):
        if other.is_file():
            return other
    raise InputError(f"{path} has no {path.stem}{suffix} beside it; Megatron data needs both")
