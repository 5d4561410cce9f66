"""Rows that come through a pipe, which can be read only once and has no extension."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.columns import Columns, Renames
from polyshard.data.config import DataConfig
from polyshard.data.formats.text import open_file
from polyshard.data.layouts import PROMPTS
from polyshard.data.tally import Tally

_STANDARD_INPUT = ("-", "/dev/stdin")
_JSON = re.compile(r'[\s\[]*\{\s*"')


@contextmanager
def without_pipes(data: DataConfig, folder: Path) -> Iterator[DataConfig]:
    """Yield `data` with a copy in `folder` in place of each pipe. Errors name the pipe."""
    names: dict[str, str] = {}  # by its copy, the name of each pipe

    def as_file(path: str) -> str:
        is_input = path in _STANDARD_INPUT
        if not (is_input or Path(path).is_fifo()):
            return path
        if Job.current().size > 1:
            raise InputError(f"each rank reads --data, and {path} is a pipe; save it to a file")
        copy = folder / f"pipe-{len(names)}{''.join(Path(path).suffixes)}"
        names[str(copy)] = "standard input" if is_input else path
        with (
            nullcontext(sys.stdin.buffer) if is_input else Path(path).open("rb") as pipe,
            copy.open("wb") as file,
        ):
            shutil.copyfileobj(pipe, file)
        if not copy.suffix:
            named = copy.rename(copy.with_suffix(_extension(copy, data.columns)))
            names[str(named)], copy = names.pop(str(copy)), named
        return str(copy)

    try:
        yield data.model_copy(update={"path": list(map(as_file, data.path))})
    except InputError as error:
        message = str(error)
        for copy, name in names.items():
            message = message.replace(copy, name)
        raise InputError(message) from None


def _extension(path: Path, renames: Renames) -> str:
    """Tell rows of JSON, and a table with its header first, from lines of text."""
    with open_file(path) as file:
        start = next(file.chunks(), "")
    if _JSON.match(start):
        return ".jsonl"
    columns = Columns(renames, Tally(), PROMPTS)
    titles = re.split("[,\t;|]", start.partition("\n")[0].replace('"', ""))
    return ".csv" if renames or columns.kind(list(map(columns.rename, titles))) else ".txt"
