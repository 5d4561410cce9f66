"""Rows of CSV and TSV files, as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial

from polyshard.core.errors import InputError
from polyshard.data.columns import Columns, Row, brief
from polyshard.data.files import extension
from polyshard.data.formats.text import LONGEST_LINE, TextFile
from polyshard.data.layouts import PROMPTS
from polyshard.data.tally import located

_DELIMITERS = ",\t;|"
_PREAMBLE = 100  # lines that may stand above the header
EMPTY_CELLS = "row(s) of empty cells skipped"


def table_rows(file: TextFile, columns: Columns) -> Iterator[tuple[int, Row]]:
    """Yield the rows of a CSV or TSV file, each with its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines = [line[: 1 << 16].rstrip("\n") for line in itertools.islice(file.lines(), _PREAMBLE)]
    skipped, delimiter, titles = _header(file, lines, columns)
    titles = [title.strip() for title in titles]
    header = [columns.rename(title) for title in titles]
    with located(file.path, skipped):
        columns.check_objective(titles)
        used = columns.used(header)
        ours = [name for name in header if name in used]
        wanted = [title for title in titles if columns.wants(title, used)]
        if len(ours) > len(set(ours)) or len(wanted) > len(set(wanted)):
            raise InputError("names a column twice; keep one")
    if skipped > 1:
        columns.tally.note(1, "line(s) above the header skipped", skipped - 1)
    for title in filter(None, titles):
        columns.tally.column(title, is_used=False)
    needed = max(i for i, name in enumerate(header, 1) if name in (columns.kind(header) or ()))
    # A completion may begin with a space. That is padding only if the header has it too.
    is_padded = skipped > 0 and f"{delimiter} " in lines[skipped - 1]
    records = partial(_records, file, skipped, delimiter, is_padded)
    # Scripts write tabs without quoting, and then a sentence may well begin with a quotation mark.
    quoted = delimiter != "\t" or _is_quoted(records, needed)
    empty: list[int] = []  # the rows of empty cells since the last that had any content
    is_list_of_prompts = columns.layouts is PROMPTS and len(header) == 1

    def on_blank(line: int, cells: list[str]) -> None:
        if len(cells) > 1 or cells == [""] or is_list_of_prompts:
            empty.append(line)

    for number, cells in records(quoted=quoted, on_blank=on_blank):
        if empty:
            columns.tally.note(empty[0], EMPTY_CELLS, len(empty))
            empty.clear()
        if skipped and len(header) > 1 and list(map(columns.rename, cells)) == header:
            columns.tally.note(number, "repeat(s) of the header skipped")  # files were joined
            continue
        with located(file.path, number):
            if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"has {len(cells)} cell(s) where the first line has {len(header)}; "
                    f"put a cell that holds {delimiter!r} in double quotes"
                )
            named = itertools.zip_longest(titles, cells, fillvalue="")
            row = columns.pick({title: cell for title, cell in named if title in wanted})
        yield number, row


def _header(file: TextFile, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Find how many lines stand before the rows, the delimiter, and each column's title."""
    delimiters = dict.fromkeys(("\t" if extension(file.path) == ".tsv" else ",") + _DELIMITERS)
    if any(isinstance(theirs, int) for theirs in columns.renames.values()):
        delimiter, width = _headerless_format(file, lines, list(delimiters))
        return 0, delimiter, [str(i + 1) for i in range(width)]
    number, first = next(((i, x.strip()) for i, x in enumerate(lines, 1) if x.strip()), (1, ""))
    if columns.layouts is PROMPTS:  # a line above the header might be a prompt
        lines = lines[:number]
    for (skipped, line), delimiter in itertools.product(enumerate(lines, 1), delimiters):
        header = _cells(line, delimiter)
        if kind := columns.kind([columns.rename(title) for title in header]):
            above = _cells(lines[skipped - 2], delimiter) if skipped > 1 else []
            if len(kind) == 1 and len(header) > 1 and len(above) == len(header) and all(above):
                break  # a row that happens to hold that one word, under a header of other names
            return skipped, delimiter, header
    with located(file.path, number):
        titles = max((_cells(first, d) for d in delimiters), key=len)
        columns.check_objective(titles)
        if columns.layouts is PROMPTS:
            raise InputError(
                f"{columns.missing(titles)}, or remove any lines above the header, or without a "
                "header number the column, as with data.columns.prompt=1"
            )
    raise InputError(
        f"{file.path} has no header that names source and target, prompt and completion, or text "
        f"(it begins {brief(first)}); name the columns, as with data.columns.source=NAME, "
        "or without a header number them, as with data.columns.source=1 data.columns.target=2"
    )


def _headerless_format(file: TextFile, lines: list[str], delimiters: list[str]) -> tuple[str, int]:
    """Find the delimiter of a table without a header, which every line has, and its width."""
    lines = [line for line in lines if line.strip()] or [""]
    fitting = [d for d in delimiters if all(d in line for line in lines)]
    if "\t" in fitting:
        return "\t", lines[0].count("\t") + 1
    fitting = [d for d in fitting if len(_cells(lines[0], d)) > 1]
    fitting = fitting or [d for d in delimiters if d in lines[0]] or delimiters[:1]
    if len(fitting) > 1:
        raise InputError(f"{file.path} may be divided by any of {fitting}; give it a header line")
    return fitting[0], len(_cells(lines[0], fitting[0]))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _is_quoted(records: Callable[..., Iterator[tuple[int, list[str]]]], needed: int) -> bool:
    """Return whether the file quotes cells: yes, unless that reading fails or joins whole rows."""
    shortest = sys.maxsize
    joins = False  # whether a quoted cell spans lines
    try:
        for _, cells in records(quoted=True):
            shortest = min(shortest, len(cells))
            joins = joins or "\n" in "".join(cells)
    except InputError:
        return False
    are_whole = (len(cells) >= shortest > 1 for _, cells in records(quoted=False))
    return shortest >= needed and not (joins and all(are_whole))


def _records(
    file: TextFile,
    skipped: int,
    delimiter: str,
    is_padded: bool,
    *,
    quoted: bool,
    on_blank: Callable[[int, list[str]], None] = lambda line, cells: None,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the records that are not blank, each with its first line.

    `on_blank` is given each of the others.
    """
    reader = csv.reader(
        itertools.islice(file.lines(), skipped, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=quoted and is_padded,
        strict=True,
    )
    number = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            else:
                on_blank(number, cells)
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.path}, line {number}: has a broken cell ({error}); close its quotation marks, "
            "and double those inside it"
        ) from None
