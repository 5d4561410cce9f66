"""Choosing the reader of a file by its extension."""

from __future__ import annotations

import re
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.data.files import extension
from polyshard.data.formats.arrow import arrow_rows
from polyshard.data.formats.json_rows import json_rows
from polyshard.data.formats.tables import table_rows

READERS = dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows)
READERS |= dict.fromkeys([".csv", ".tsv"], table_rows)
READERS |= dict.fromkeys([".parquet", ".arrow", ".feather"], arrow_rows)
_LOOKS_LIKE_ROWS = re.compile(
    r'[\s\[]*\{[^\n]{0,999}"(input_ids|messages|conversations|instruction|prompt|text|source)"\s*:'
)


def is_plain_text(path: Path) -> bool:
    return extension(path) not in (".bin", *READERS)


def refuse_rows_as_text(start: str) -> None:
    """Refuse a file of plain text whose `start` looks like JSON."""
    if _LOOKS_LIKE_ROWS.match(start):
        raise InputError("seems to hold rows of JSON; give its name the extension .jsonl")
