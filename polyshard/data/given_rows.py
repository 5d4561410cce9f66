"""Rows that a program gives as a list or a `datasets.Dataset`, written out as files."""

from __future__ import annotations

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from polyshard.core.errors import InputError
from polyshard.data.columns import CLASS_NAMES, brief, plain_name
from polyshard.data.formats.arrow import class_names, plain_rows
from polyshard.data.layouts import RENAMEABLE
from polyshard.storage import durable

ROWS = "rows"  # the folder in a run that holds such files


@contextmanager
def as_files(
    section: Mapping[str, Any], folder: Path, is_kept: Callable[[Path], bool] = lambda path: False
) -> Iterator[dict[str, Any]]:
    """Yield the [data] `section` with a file in `folder` in place of each collection of rows.

    Afterwards the new files are removed, except those for which `is_kept` returns true.
    """
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    new: list[Path] = []
    names: dict[Path, str] = {}  # the setting that each file stands for, to name in errors
    renames = section.get("columns")  # which has not been checked yet
    renamed = renames.values() if isinstance(renames, Mapping) else ()
    read = {*RENAMEABLE, *(plain_name(str(name)) for name in renamed)}

    def to_path(value: Any, key: str) -> Any:
        if (rows := _rows_of(value, key, folder, read)) is None:
            return [to_path(item, key) for item in value] if isinstance(value, list) else value
        path = _write(rows, folder, f"data.{key}", new)
        names[path] = f"data.{key}"
        return str(path)

    try:
        keys = section.keys() & {"path", "validation"}
        yield {**section, **{key: to_path(section[key], key) for key in sorted(keys)}}
    except InputError as error:
        message = str(error)
        for path, name in names.items():
            message = message.replace(f"{path}, line", f"{name}, row").replace(str(path), name)
        raise InputError(message) from None
    finally:
        for path in new:
            if not is_kept(path):
                path.unlink(missing_ok=True)
        if new:
            for path in made:
                with suppress(OSError):  # the folder is not empty
                    path.rmdir()


def _rows_of(value: Any, key: str, folder: Path, read: Collection[str]) -> Iterable[Any] | None:
    """Return `value` as rows, or None if it is an ordinary path or a list of other things.

    `read` has the columns that a layout may read.
    """
    if isinstance(value, list):
        return value if any(isinstance(item, Mapping) for item in value) else None
    if isinstance(value, str):
        return _rows_of_another_run(Path(value), folder)
    if not isinstance(value, Iterable):
        return None
    if isinstance(value, Mapping) or not isinstance(value, Sized) or hasattr(value, "iloc"):
        raise InputError(
            f"data.{key} is a {type(value).__name__}; give a list of dicts, or one split of a data "
            'set that is not streamed, as in dataset["train"] or frame.to_dict("records")'
        )
    style = getattr(value, "format", None)  # of a `datasets.Dataset`
    if not isinstance(style, dict) or style["type"] == "custom":  # a transform makes its own rows
        return value
    tables = cast(Any, value).with_format("arrow", columns=style["columns"]).iter(1024)
    rows = plain_rows(tables, lambda name: plain_name(name) in read)
    features = cast(Any, value).features
    if names := features and class_names(features.arrow_schema):
        return (row if i else row | {CLASS_NAMES: names} for i, row in enumerate(rows))
    return rows


def _rows_of_another_run(path: Path, folder: Path) -> Iterable[Any] | None:
    """Return the rows at `path` if another run stored them, or else None.

    They are copied because they exist nowhere else, and would be deleted with that run.
    """
    is_ours = path.parent.name == ROWS and re.fullmatch(r"[0-9a-f]{16}\.jsonl", path.name)
    if not is_ours or not path.is_file() or path.parent.resolve() == folder.resolve():
        return None
    return map(json.loads, path.read_bytes().splitlines())


def _write(rows: Iterable[Any], folder: Path, name: str, new: list[Path]) -> Path:
    """Write the rows to a file that is named after its content, so that they are stored once.

    Every file that is created is appended to `new`.
    """
    durable.check_writable(folder)
    digest = hashlib.sha256()
    draft = folder / f".{uuid.uuid4().hex}.partial"
    new.append(draft)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            for number, row in enumerate(rows, 1):
                line = _as_json(row, f"{name}, row {number}")
                file.write(line)
                digest.update(line)
        path = folder / f"{digest.hexdigest()[:16]}.jsonl"
        if not path.exists():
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
        return json.dumps(dict(row), default=_json_default).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{place} cannot be stored ({error}); remove that column") from None


def _json_default(value: Any) -> Any:
    """Convert an array or a tensor to a list, and a date, as in a column of notes, to text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")
