"""Naming a row's place in its file, and counting remarks about rows for the summary."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.files import extension

TOO_DEEP = (
    f"nests deeper than the limit of {sys.getrecursionlimit()} calls that Python sets on recursion "
    "allows; flatten it"
)

_UNITS = {".parquet": "row", ".arrow": "row", ".feather": "row", ".bin": "document"}
_MOST = 200  # the limit on kinds of note, and on names of unused columns


@dataclass
class Tally:
    """The remarks and the column names that reading a data set collects for the summary."""

    file: int = 0  # the index of the file that is being read
    # For each remark: how often it applies, the file and line of the first time, and an example.
    notes: dict[str, list[Any]] = field(default_factory=dict)
    columns: dict[str, bool] = field(default_factory=dict)  # whether any row used each column

    def note(self, number: int, what: str, count: int = 1, example: str = "") -> None:
        """Count a remark on row `number`. `what` follows a count, as "row(s) left out" does."""
        if what in self.notes or len(self.notes) < _MOST:
            self.notes.setdefault(what, [0, self.file, number, example])[0] += count

    def column(self, name: str, is_used: bool) -> None:
        """Record that the data has a column, and whether a row has used it."""
        if is_used or len(self.columns) < _MOST:
            self.columns[name] = self.columns.get(name, False) or is_used


def remarks(notes: dict[str, list[Any]], files: Sequence[Path]) -> list[str]:
    """Return a line of the summary for each of a tally's `notes` on `files`."""
    lines = []
    for what, (count, file, line, example) in notes.items():
        first = f"the first {example}" if example else "the first"
        lines.append(f"{count:,} {what}, {first} at {place(files[file], line)}")
    return lines


def place(path: Path, number: int) -> str:
    """Name a place in a file. Rows of JSON without lines of their own count down from -1."""
    if number < 0:
        return f"{path}, row {-number}"
    return f"{path}, {_UNITS.get(extension(path), 'line')} {number}" if number else str(path)


@contextmanager
def located(path: Path, number: int) -> Iterator[None]:
    """Prefix any error that is raised inside with the file and the line of the row."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{place(path, number)}: {TOO_DEEP}") from None
    except InputError as error:
        raise type(error)(f"{place(path, number)}: {error}") from None
