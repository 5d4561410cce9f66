"""Rows of Parquet and Arrow files, each with its number."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.columns import Columns, Row
from polyshard.data.files import extension
from polyshard.data.files.compression import check_batches, check_parquet
from polyshard.data.files.mistaken import refuse_mistaken
from polyshard.data.formats.text import TextFile
from polyshard.data.tally import located

_ROWS = 32  # decoded at a time. Each may be a long text that the file holds only once


def arrow_rows(file: TextFile, columns: Columns) -> Iterator[tuple[int, Row]]:
    if not find_spec("pyarrow"):
        raise InputError(f"{file.path} needs pyarrow; run: pip install 'polyshard[parquet]'")
    from pyarrow import ArrowException

    refuse_mistaken(file.path, file.raw)
    try:
        check_batches(file.path, _batches(file, columns))
        rows = plain_rows(_batches(file, columns), lambda x: columns.rename(x) in columns.names)
        for number, row in enumerate(rows, 1):
            with located(file.path, number):
                row = columns.pick(row)
            yield number, row
    except (ArrowException, json.JSONDecodeError, RecursionError) as error:
        kind = "a Parquet" if extension(file.path) == ".parquet" else "an Arrow"
        raise InputError(f"{file.path} is not {kind} file ({error}); copy it again") from None


def _batches(file: TextFile, columns: Columns) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    file.raw.seek(0)
    if extension(file.path) == ".parquet":
        table = parquet.ParquetFile(file.raw, buffer_size=1 << 20, pre_buffer=False)
        wanted = _wanted(file, table.schema_arrow, columns)
        check_parquet(file.path, table.metadata, wanted)
        batches = table.iter_batches(_ROWS, columns=wanted)
    elif file.raw.peek(6).startswith(b"ARROW1"):
        table = ipc.open_file(file.raw)
        wanted = _wanted(file, table.schema, columns)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:  # as `save_to_disk` writes it
        batches = ipc.open_stream(file.raw)
        wanted = _wanted(file, batches.schema, columns)
    return (batch.select(wanted) for batch in batches)


def _wanted(file: TextFile, schema: Any, columns: Columns) -> list[str]:
    """Return the columns to read, or refuse a file whose columns fit no layout."""
    for name in schema.names:
        columns.tally.column(name, is_used=False)
    columns.name_classes(class_names(schema))
    wanted = [name for name in schema.names if columns.wants(name, columns.names)]
    if columns.kind([columns.rename(name) for name in wanted]) is None:
        with located(file.path, 0):
            columns.check_objective(schema.names)
        raise InputError(f"{file.path} {columns.missing(schema.names)}")
    return wanted


def class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of the classes of each column that `datasets` records as a ClassLabel."""
    names = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):  # it records nothing
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                names[column] = inner["names"]
    return names


def plain_rows(batches: Iterable[Any], is_read: Callable[[str], bool]) -> Iterator[Row]:
    """Yield the rows of Arrow tables or batches, as they would be in JSON.

    Arrow gives every object the keys of all, with nulls. A column that we read loses those again.
    Any other keeps them, as a function that was written for `datasets` expects.
    """
    for batch in batches:
        nested = [
            (field.name, field.type, is_read(field.name))
            for field in batch.schema
            if any(x in str(field.type) for x in ("struct<", "json", "map<"))
        ]
        for start in range(0, len(batch), _ROWS):
            for row in batch.slice(start, _ROWS).to_pylist():
                yield row | {name: _as_json(row[name], *how) for name, *how in nested}


def _as_json(value: Any, kind: Any, drops_nulls: bool) -> Any:
    if isinstance(value, dict):
        kept = {key: x for key, x in value.items() if x is not None or not drops_nulls}
        return {key: _as_json(x, kind.field(key).type, drops_nulls) for key, x in kept.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_json(item, kind.item_type, drops_nulls) for key, item in value}
    if isinstance(value, list):
        return [_as_json(item, kind.value_type, drops_nulls) for item in value]
    is_json = getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json and value is not None else value
