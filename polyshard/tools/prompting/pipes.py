"""Rows that come through a pipe, which can be read only once and has no extension."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.columns import Columns, Renames
from polyshard.data.config import DataConfig
from polyshard.data.files import extension
from polyshard.data.formats.text import open_file
from polyshard.data.layouts import PROMPTS
from polyshard.data.tally import Tally
from polyshard.tools.prompting.prompts import Prompts

_STANDARD_INPUT = ("-", "/dev/stdin")
_JSON = re.compile(r'[\s\[]*\{\s*"')


def with_pipes_copied(
    read: Callable[[DataConfig], Prompts], data: DataConfig, folder: Path
) -> Prompts:
    """Call `read` with a copy in `folder` in place of each pipe, which messages still name."""
    paths, names = [], {}
    for number, path in enumerate(data.path):
        if path in _STANDARD_INPUT or Path(path).is_fifo():
            copy = _copied(path, folder / f"pipe-{number}", data.columns)
            names[copy] = "standard input" if path in _STANDARD_INPUT else path
            path = copy
        paths.append(path)

    def named(message: str) -> str:
        for copy, name in names.items():
            message = message.replace(copy, name)
        return message

    try:
        prompts = read(data.model_copy(update={"path": paths}))
    except InputError as error:
        raise InputError(named(str(error))) from None
    return replace(prompts, summary=named(prompts.summary))


def _copied(path: str, copy: Path, renames: Renames) -> str:
    """Write a pipe's content to `copy`, with an extension added, and return that file's path."""
    if Job.current().size > 1:
        raise InputError(f"each rank reads --data, and {path} is a pipe; save it to a file")
    with (
        nullcontext(sys.stdin.buffer) if path in _STANDARD_INPUT else Path(path).open("rb") as pipe,
        copy.open("wb") as file,
    ):
        shutil.copyfileobj(pipe, file)
    return str(copy.rename(copy.with_suffix(extension(Path(path)) or _guess(copy, renames))))


def _guess(path: Path, renames: Renames) -> str:
    """Return the extension for rows of JSON, a table with its header first, or lines of text."""
    with open_file(path) as file:
        start = next(file.chunks(), "")
    if _JSON.match(start):
        return ".jsonl"
    columns = Columns(renames, Tally(), PROMPTS)
    titles = re.split("[,\t;|]", start.partition("\n")[0].replace('"', ""))
    return ".csv" if renames or columns.kind(list(map(columns.rename, titles))) else ".txt"
