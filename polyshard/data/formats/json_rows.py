"""Rows of JSON files, each with its line."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from polyshard.core.errors import InputError
from polyshard.data.columns import Columns, Row
from polyshard.data.formats.text import LONGEST_LINE, TextFile
from polyshard.data.tally import located, place

DEEPEST = 100  # brackets within brackets

_EXAMPLE = 'write one row a line, like {"text": "..."} or {"input_ids": [1, 2, 3]}'
_SPANS_LINES = re.compile(r"\[\s*(\{|$)|\{(.*[,\[{])?$")  # an array, or an indented object


def json_rows(file: TextFile, columns: Columns) -> Iterator[tuple[int, Row]]:
    """One a line, all in one array, or indented objects one after another."""
    lines = enumerate(file.lines(), 1)
    texts = ((n, text) for n, line in lines if (text := line.lstrip("\ufeff").strip()))
    first = list(itertools.islice(texts, 1))
    if first and _SPANS_LINES.match(first[0][1]):
        values = _elements(file)
    else:
        values = (_parsed(file, *each) for each in itertools.chain(first, texts))
    opening = list(itertools.islice(values, 2))
    for number, value in itertools.chain(opening, values):
        with located(file.path, number):
            if not isinstance(value, dict):
                raise InputError(f"is not a JSON object; {_EXAMPLE}")
            if value is opening[0][1]:
                _refuse_nested(value, columns, is_alone=len(opening) == 1)
            row = columns.pick(value)
        yield number, row


def _parsed(file: TextFile, number: int, text: str) -> tuple[int, Any]:
    with located(file.path, number):
        return number, parse(text)


def _refuse_nested(value: Row, columns: Columns, is_alone: bool) -> None:
    """An object that holds the rows may look like one itself, if it has a title."""

    def nested(table: Row, path: str) -> Iterator[str]:
        for key, inner in table.items():
            here = f"{path}.{key if key.isidentifier() else json.dumps(key)}"
            if isinstance(inner, dict):
                yield from nested(inner, here)
            first = inner[0] if isinstance(inner, list) and inner else None
            if isinstance(first, dict) and columns.kind([columns.rename(name) for name in first]):
                yield here

    kind = columns.kind([columns.rename(key) for key in value])
    for path in nested(value, "") if not kind or (is_alone and kind == ("text",)) else ():
        raise InputError(
            f"has its rows nested in {path[1:]}; write them one a line, as with "
            f"jq -c '{path}[]' FILE > rows.jsonl"
        )


def parse(text: str) -> Any:
    check_depth(text)
    try:
        return json.loads(text, strict=False)  # a raw tab in a string can mean only itself
    except ValueError as error:
        why = getattr(error, "msg", "a number is too long")
        raise InputError(f"is not JSON ({why}); {_EXAMPLE}") from None


def check_depth(text: str) -> None:
    if text.count("[") + text.count("{") <= DEEPEST:
        return
    outside = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    codes = np.frombuffer(outside.encode(), np.uint8) | 0x20  # which makes [ ] into { }
    steps = (codes == ord("{")).view(np.int8) - (codes == ord("}")).view(np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > DEEPEST:
        raise InputError(f"nests deeper than the limit of {DEEPEST}; flatten it")


def _elements(file: TextFile) -> Iterator[tuple[int, Any]]:
    text = ""
    for chunk in file.chunks():
        if len(text := text + chunk) > LONGEST_LINE:
            raise InputError(
                f"{file.path} is one JSON document of over {LONGEST_LINE:,} characters; {_EXAMPLE}"
            )
    with located(file.path, 0):
        check_depth(text)
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[^\s,\ufeff]|\Z")
    is_array = text.lstrip("\ufeff").lstrip().startswith("[")
    at, counted, line = text.index("[") + 1 if is_array else 0, 0, 1
    while (found := gap.search(text, at)) and found[0] != ("]" if is_array else ""):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, at = decoder.raw_decode(text, found.start())
        except ValueError as error:
            where = place(file.path, getattr(error, "lineno", line) if is_array else line)
            raise InputError(f"{where}: is not JSON; {_EXAMPLE}") from None
        yield line, value
    if found and text[found.end() :].strip():
        raise InputError(f"{file.path} goes on after its array; {_EXAMPLE}")
