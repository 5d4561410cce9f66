"""Rows that a program gives as a list or a `datasets.Dataset`, written out as files."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.columns import brief
from polyshard.weights import durable


@contextmanager
def as_files(
    section: Mapping[str, Any], folder: Path, is_kept: Callable[[Path], bool] = lambda path: False
) -> Iterator[dict[str, Any]]:
    """Yield the [data] `section` with a file in `folder` in place of each collection of rows.

    Afterwards the new files are removed, but for those that are `is_kept`.
    """
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    new: list[Path] = []

    def to_path(value: Any, key: str) -> Any:
        if not _are_rows(value, key):
            return [to_path(item, key) for item in value] if isinstance(value, list) else value
        return str(_write(value, folder, f"data.{key}", new))

    try:
        keys = section.keys() & {"path", "validation"}
        yield {**section, **{key: to_path(section[key], key) for key in sorted(keys)}}
    finally:
        for path in new:
            if not is_kept(path):
                path.unlink(missing_ok=True)
        for path in made if new else ():
            with suppress(OSError):  # it is not empty
                path.rmdir()


def _are_rows(value: Any, key: str) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Mapping) for item in value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        return False
    if isinstance(value, Mapping) or not isinstance(value, Sized) or hasattr(value, "iloc"):
        raise InputError(
            f"data.{key} is a {type(value).__name__}; give a list of dicts, or one split of a data "
            'set that is not streamed, as in dataset["train"] or frame.to_dict("records")'
        )
    return True


def _write(rows: Iterable[Any], folder: Path, name: str, new: list[Path]) -> Path:
    """The file is named after its content, so that the same rows are stored once."""
    durable.check_writable(folder)
    digest, draft = hashlib.sha256(), folder / f".{uuid.uuid4().hex}.partial"
    new.append(draft)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            for number, row in enumerate(rows, 1):
                file.write(line := _as_json(row, f"{name}, row {number}"))
                digest.update(line)
        if not (path := folder / f"{digest.hexdigest()[:16]}.jsonl").exists():
            new.append(path)
            durable.publish(draft, path)
    except OSError as error:
        raise InputError(f"{name} cannot be written to {folder} {durable.remedy(error)}") from None
    draft.unlink(missing_ok=True)
    return path


def _as_json(row: Any, place: str) -> bytes:
    if not isinstance(row, Mapping):
        raise InputError(f"{place} is {brief(row)}; give a dict, such as {{'text': ...}}")
    try:
        return json.dumps(dict(row), default=_plain).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} cannot be stored ({error}); remove that column") from None


def _plain(value: Any) -> Any:
    """Arrays and tensors become lists, and a date, as a column of notes may hold, becomes text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")
