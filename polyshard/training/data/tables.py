"""Rows of CSV and TSV files, as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator

from polyshard.core.errors import InputError
from polyshard.training.data import columns
from polyshard.training.data.columns import Renames, Row
from polyshard.training.data.files import extension
from polyshard.training.data.rows import located, parse
from polyshard.training.text import LONGEST_LINE, TextFile

_DELIMITERS = ",\t;|"
_PREAMBLE = 100  # lines that may stand above the header


def table_rows(file: TextFile, renames: Renames) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    skipped, delimiter, header = _header(file, renames)
    # Scripts write tabs without quoting, and then a sentence may well begin with a quotation mark.
    quoted = delimiter != "\t" or _is_quoted(file, skipped, len(header))
    for number, cells in _records(file, skipped, delimiter, quoted):
        if skipped and [columns.rename(cell, renames) for cell in cells] == header:
            continue  # as where files were joined
        with located(file.path, number):
            needed = max(i for i, name in enumerate(header, 1) if name in columns.NAMES)
            if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"has {len(cells)} cell(s) where the first line has {len(header)}; "
                    f"put a cell that holds {delimiter!r} in double quotes"
                )
            row = {
                name: parse(cell) if name in columns.LISTS else cell
                for name, cell in zip(header, cells, strict=False)
                if name in columns.NAMES and (cell or name not in columns.LISTS)
            }
            row = columns.tidy(row, {})
        yield number, row


def _header(file: TextFile, renames: Renames) -> tuple[int, str, list[str]]:
    """How many lines stand before the rows, the delimiter, and our name for each column."""
    lines = [line[: 1 << 16] for line in itertools.islice(file.lines(), _PREAMBLE)]
    usual = "\t" if extension(file.path) == ".tsv" else ","
    numbered = any(isinstance(theirs, int) for theirs in renames.values())
    for skipped, line in enumerate(lines, 1):
        for delimiter in usual + _DELIMITERS:
            cells = next(
                csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []
            )
            cells = [str(i + 1) for i in range(len(cells))] if numbered else cells
            header = [columns.rename(cell, renames) for cell in cells]
            if columns.kind_of(header):
                ours = [name for name in header if name in columns.NAMES]
                if len(set(ours)) < len(ours):
                    raise InputError(f"{file.path}, line {skipped}: names a column twice; keep one")
                return 0 if numbered else skipped, delimiter, header
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"{file.path} has no header that names source and target, prompt and completion, or text "
        f"(it begins {columns.brief(first)}); name the columns, as with data.columns.source=NAME, "
        "or without a header number them, as with data.columns.source=1 data.columns.target=2"
    )


def _is_quoted(file: TextFile, skipped: int, width: int) -> bool:
    try:
        return all(len(cells) >= width for _, cells in _records(file, skipped, "\t", True))
    except InputError:
        return False


def _records(
    file: TextFile, skipped: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its first line."""
    reader = csv.reader(
        itertools.islice(file.lines(), skipped, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=quoted and _pads(file, skipped, delimiter),
        strict=True,
    )
    number = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.path}, line {number}: has a broken cell ({error}); close its quotation marks, "
            "and double those inside it"
        ) from None


def _pads(file: TextFile, skipped: int, delimiter: str) -> bool:
    """A completion may begin with a space. It is padding only if the header has it too."""
    header = list(itertools.islice(file.lines(), skipped))[-1:]
    return any(f"{delimiter} " in line for line in header)
