"""Rows that come through a pipe, which can be read only once and has no extension."""

from __future__ import annotations

import csv
import itertools
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.columns import Columns, Renames, plain_name
from polyshard.data.config import DataConfig
from polyshard.data.files import extension
from polyshard.data.formats.text import open_file
from polyshard.data.layouts import LIKELY_PROMPTS, PROMPTS
from polyshard.data.tally import Tally
from polyshard.tools.prompting.prompts import Prompts

_STANDARD_INPUT = ("-", "/dev/stdin")
_JSON = re.compile(r'[\s\[]*\{\s*"')
_LINES = 20  # from which a table is recognised


def with_pipes_copied(
    read: Callable[[DataConfig], Prompts], data: DataConfig, folder: Path
) -> Prompts:
    """Call `read` with a copy in `folder` in place of each pipe, which messages still name."""
    pipes = [x for x in dict.fromkeys(data.path) if x in _STANDARD_INPUT or Path(x).is_fifo()]
    copies = {x: _copied(x, folder / f"pipe-{i}", data.columns) for i, x in enumerate(pipes)}
    paths = [copies.get(path, path) for path in data.path]

    def named(message: str) -> str:
        for path, copy in copies.items():
            message = message.replace(copy, _name(path))
        return message

    try:
        prompts = read(data.model_copy(update={"path": paths}))
    except InputError as error:
        raise InputError(named(str(error))) from None
    return replace(prompts, summary=named(prompts.summary))


def _name(path: str) -> str:
    return "standard input" if path in _STANDARD_INPUT else path


def _copied(path: str, copy: Path, renames: Renames) -> str:
    """Write a pipe's content to `copy`, with an extension added, and return that file's path."""
    if Job.current().size > 1:
        raise InputError(f"each rank reads --data, and {path} is a pipe; save it to a file")
    with (
        nullcontext(sys.stdin.buffer) if path in _STANDARD_INPUT else Path(path).open("rb") as pipe,
        copy.open("wb") as file,
    ):
        shutil.copyfileobj(pipe, file)
    suffix = extension(Path(path)) or _guess(copy, _name(path), renames)
    return str(copy.rename(copy.with_suffix(suffix)))


def _guess(path: Path, name: str, renames: Renames) -> str:
    """Return the extension for rows of JSON, a table whose columns are named, or lines of text."""
    with open_file(path) as file:
        if _JSON.match(next(file.chunks(), "")):
            return ".jsonl"
        if renames:
            return ".csv"
        lines = list(itertools.islice(file.lines(), _LINES))
    if any(_may_be_table(lines, delimiter) for delimiter in ",\t;|"):
        raise InputError(
            f"{name} may be a table or lines of text; for a table name its column, as with "
            "--column prompt=NAME, and for text give a file whose name ends in .txt"
        )
    return ".txt"


def _may_be_table(lines: list[str], delimiter: str) -> bool:
    """Return whether the first line has a column's name, or all have as many cells as it."""
    with suppress(csv.Error, ValueError):  # a broken cell, or no line at all
        header, *rows = filter(None, csv.reader(lines, delimiter=delimiter))
        titles = set(map(plain_name, header))
        if Columns({}, Tally(), PROMPTS).kind(titles) or titles.intersection(LIKELY_PROMPTS):
            return True
        return len(header) > 1 and set(map(len, rows)) == {len(header)}
    return False
