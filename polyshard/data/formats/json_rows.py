"""Rows of JSON files, each with its place."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.columns import CLASS_NAMES, Columns, Row
from polyshard.data.formats.text import LONGEST_LINE, TOO_LONG, TextFile
from polyshard.data.tally import TOO_DEEP, located, place

_VALUE = 64  # characters that each streamed value counts for, since each takes time to parse
_EXAMPLE = 'write one row a line, like {"text": "..."}, as pandas does with orient="records"'
_SPANS_LINES = re.compile(r"\s*(\[\s*[{\n]|\{(.*([\[{]|[^}],))?[ \t]*\n)")
_LAST_COMMA = re.compile(r",(?=\s*\]\s*\Z)")  # as an array that was edited by hand has
_PIECES = re.compile(r"\n*.{1,8192}|\n+")  # no piece has text from two lines


def json_rows(file: TextFile, columns: Columns) -> Iterator[tuple[int, Row]]:
    """Read one row a line, an array of rows, indented objects, or a table that pandas saved."""
    values = _streamed(file) if _SPANS_LINES.match(next(file.chunks(), "")) else _one_a_line(file)
    opening = list(itertools.islice(values, 2))
    if opening and isinstance(opening[0][1], dict):
        number, first = opening[0]
        columns.name_classes(first.pop(CLASS_NAMES, None))
        is_alone = len(opening) == 1
        with located(file.path, number):
            rows = _from_pandas(first, columns) if is_alone else []
            kind = _kind(first, columns)
            if rows:
                opening = [(-count, row) for count, row in enumerate(rows, 1)]
            elif not kind or (is_alone and kind in (("text",), ("source",))):
                _refuse_nested(first, columns)  # either may be a note on the rows
    for number, value in itertools.chain(opening, values):
        with located(file.path, number):
            if not isinstance(value, dict):
                raise InputError(f"is not a JSON object; {_EXAMPLE}")
            row = columns.pick(value)
        yield number, row


def _one_a_line(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.lstrip("\ufeff").strip().removesuffix(","):
            with located(file.path, number):
                try:
                    value = json.loads(text, strict=False)  # a raw tab can mean only itself
                except ValueError as error:
                    why = getattr(error, "msg", "a number is too long")
                    raise InputError(f"is not JSON ({why}); {_EXAMPLE}") from None
            yield number, value


def _streamed(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the elements of an array, or objects that span lines, and hold one at a time."""
    from json_stream import load_many
    from json_stream.base import StreamingJSONList, StreamingJSONObject

    line = 1  # the line that the parser has reached
    count = 1  # the row that it has reached
    size = 0  # the characters that it has read of that row
    failures: list[str] = []  # an exception would not pass through the parser

    def feed() -> Iterator[str]:
        nonlocal line, size
        held = ""  # No row ends before a brace, so an endless one is refused without being parsed.
        try:
            for chunk, following in itertools.pairwise(itertools.chain(file.chunks(), [""])):
                held += chunk if following else _LAST_COMMA.sub("", chunk)
                size += len(chunk)
                if size > LONGEST_LINE:
                    where = place(file.path, line)
                    raise InputError(f"{where}: {TOO_LONG} (a value counts for {_VALUE} more here)")
                if "}" in chunk or not following:
                    for piece in _PIECES.finditer(held.replace("\n\ufeff", "\n")):  # joined files
                        line += piece[0].count("\n")
                        yield piece[0]
                    held = ""
        except InputError as error:
            failures.append(str(error))

    def loaded(value: Any) -> Any:
        nonlocal size
        size += _VALUE
        if isinstance(value, StreamingJSONObject):
            return {key: loaded(inner) for key, inner in value.items()}
        return list(map(loaded, value)) if isinstance(value, StreamingJSONList) else value

    try:
        for top in load_many(feed()):
            values = top if isinstance(top, StreamingJSONList) else [top]
            for value in values:
                number = line if line > 1 else -count
                yield number, loaded(value)
                count += 1
                size = 0
    except (ValueError, RecursionError) as error:
        why = f"is not JSON ({error}); {_EXAMPLE}" if isinstance(error, ValueError) else TOO_DEEP
        failures.append(f"{place(file.path, line if line > 1 else -count)}: {why}")
    if failures:
        raise InputError(failures[0])


def _kind(value: Any, columns: Columns) -> tuple[str, ...] | None:
    return columns.kind([columns.rename(key) for key in value]) if isinstance(value, dict) else None


def _from_pandas(table: Row, columns: Columns) -> list[Any]:
    """Return the rows of a data frame that was saved as one object, or none if this is not one."""
    parts = list(table.values())
    match table:
        case {"schema": {"fields": _}, "data": list(rows)}:
            return rows
        case {"columns": list(names), "data": [list(), *_] as rows}:
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if not parts or not all(isinstance(x, dict) and x.keys() == parts[0].keys() for x in parts):
        return []
    is_one_row = parts[0].keys() & {"content", "value", "messages"}  # of a message or a request
    if _kind(table, columns) and not is_one_row:
        return [{name: column[index] for name, column in table.items()} for index in parts[0]]
    return parts if _kind(parts[0], columns) else []


def _refuse_nested(table: Row, columns: Columns, path: str = "") -> None:
    """Refuse an object that has a list of rows nested in it, and say how to extract them."""
    for key, inner in table.items():
        here = f"{path}.{key if key.isidentifier() else json.dumps(key)}"
        if isinstance(inner, dict):
            _refuse_nested(inner, columns, here)
        elif isinstance(inner, list) and inner and _kind(inner[0], columns):
            raise InputError(
                f"has its rows nested in {here[1:]}; write them one a line, as with "
                f"jq -c '{here}[]' FILE > rows.jsonl"
            )
