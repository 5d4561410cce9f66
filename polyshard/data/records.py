"""Storing a row's cells as JSON, in such a way that dates, bytes and decimals keep their types."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from polyshard.core.errors import InputError

_TAG = "\0type"  # the key of an object that stands for a value which JSON lacks
_MICROSECOND = timedelta(microseconds=1)
# Each type has its writer and its reader. A datetime is a date too, and so comes first.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
}
_READERS = {kind.__name__: read for kind, (_, read) in _TYPES.items()}


def as_record(value: Any) -> bytes:
    try:
        return json.dumps(value, default=_tagged, separators=(",", ":")).encode()
    except TypeError as error:
        raise InputError(f"cannot be stored ({error}); remove that column") from None


def from_record(record: bytes) -> Any:
    return json.loads(record, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    for kind, (write, _) in _TYPES.items():
        if isinstance(value, kind):
            return {_TAG: [kind.__name__, write(value)]}
    raise TypeError(f"it holds a {type(value).__name__}")


def _untagged(members: dict[str, Any]) -> Any:
    if _TAG not in members:
        return members
    kind, written = members[_TAG]
    return _READERS[kind](written)
