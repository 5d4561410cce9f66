"""Rows of JSON and Parquet files, each with its line or its number."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.errors import InputError
from polyshard.data import columns
from polyshard.data.columns import Renames, Row
from polyshard.data.files import extension
from polyshard.data.text import LONGEST_LINE, TextFile

DEEPEST = 100  # brackets within brackets

_EXAMPLE = 'write one row a line, like {"text": "..."} or {"input_ids": [1, 2, 3]}'


def place(path: Path, number: int) -> str:
    unit = {".parquet": "row", ".bin": "document"}.get(extension(path), "line")
    return f"{path}, {unit} {number}" if number else str(path)


@contextmanager
def located(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place(path, number)}: {error}") from None


def json_rows(file: TextFile, renames: Renames) -> Iterator[tuple[int, Row]]:
    """One a line, or all in one array."""
    lines = enumerate(file.lines(), 1)
    values: Iterator[tuple[int, Any]] = (
        (n, text) for n, line in lines if (text := line.lstrip("\ufeff").strip())
    )
    first = list(itertools.islice(values, 1))
    is_array = bool(first and re.match(r"\[\s*(\{|$)", first[0][1]))
    for number, value in _elements(file) if is_array else itertools.chain(first, values):
        with located(file.path, number):
            row = value if is_array else parse(value)
            if not isinstance(row, dict):
                raise InputError(f"is not a JSON object; {_EXAMPLE}")
            row = columns.tidy(row, renames)
        yield number, row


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
                f"{file.path} is one JSON array of over {LONGEST_LINE:,} characters; {_EXAMPLE}"
            )
    with located(file.path, 0):
        check_depth(text)
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[^\s,]|\Z")
    at, counted, line = text.index("[") + 1, 0, 1
    while (found := gap.search(text, at)) and found[0] != "]":
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, at = decoder.raw_decode(text, found.start())
        except ValueError as error:
            where = place(file.path, getattr(error, "lineno", line))
            raise InputError(f"{where}: is not JSON; {_EXAMPLE}") from None
        yield line, value
    if found and text[found.end() :].strip():
        raise InputError(f"{file.path} goes on after its array; {_EXAMPLE}")


def parquet_rows(file: TextFile, renames: Renames) -> Iterator[tuple[int, Row]]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise InputError(
            f"{file.path} needs pyarrow; run: pip install 'polyshard[parquet]'"
        ) from None
    try:
        table = parquet.ParquetFile(file.raw, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        wanted = [name for name in names if columns.rename(name, renames) in columns.NAMES]
        if columns.kind_of([columns.rename(name, renames) for name in wanted]) is None:
            raise InputError(f"{file.path} {columns.missing(names)}")
        batches = (batch.to_pylist() for batch in table.iter_batches(256, columns=wanted))
        for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
            with located(file.path, number):
                row = columns.tidy(row, renames)
            yield number, row
    except pyarrow.ArrowException as error:
        raise InputError(f"{file.path} is not a Parquet file ({error}); copy it again") from None
