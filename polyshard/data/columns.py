"""The columns that a row may have, under any spelling."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from polyshard.core.errors import InputError

Row: TypeAlias = dict[str, Any]
Renames: TypeAlias = Mapping[str, str | int]  # from our name to the file's, or to a number from 1

# A row is of the first kind whose columns it has.
KINDS = (("input_ids",), ("messages",), ("prompt", "completion"), ("source", "target"), ("text",))
LISTS = ("input_ids", "labels", "position_ids", "attention_mask", "messages")
NAMES = (*LISTS, "prompt", "completion", "source", "target", "text")


def kind_of(columns: Collection[str]) -> tuple[str, ...] | None:
    return next((kind for kind in KINDS if all(name in columns for name in kind)), None)


def rename(name: str, renames: Renames) -> str:
    """Our name for a column. One whose own name was given to another gets none."""
    name = _plain(name)
    for ours, theirs in renames.items():
        if _plain(str(theirs)) == name:
            return ours
    return "" if name in renames or (renames and name in _other_kinds(renames)) else name


def used(names: Collection[str], renames: Renames) -> Collection[str]:
    """Those of a row's columns that its kind reads, which must include every renamed one."""
    kind = kind_of(names) or ()
    kind = LISTS[:4] if kind == ("input_ids",) else kind
    for ours, theirs in renames.items():
        if ours not in names or ours not in kind:
            why = "no such column" if ours not in names else "no column that goes with it"
            raise InputError(f"data.columns.{ours} is {theirs!r}, and there is {why}; correct it")
    return kind


def tidy(row: Mapping[str, Any], renames: Renames) -> Row:
    """Our columns of `row`. The others may be the user's notes."""
    named = [(rename(key, renames), value) for key, value in row.items()]
    given = [(name, value) for name, value in named if name in NAMES and value is not None]
    if len(ours := dict(given)) < len(given):
        raise InputError(f"has two spellings of one column among {brief(list(row))}; keep one")
    if renames:
        used([name for name, _ in named], renames)
    if kind_of(ours) is None:  # null text is an empty row
        ours = {name: "" for name, _ in named if name in NAMES and name not in LISTS} | ours
    if kind_of(ours) is None:
        raise InputError(missing(list(row)))
    if "input_ids" in ours:
        for name, _ in named:
            if name not in NAMES and (meant := _misspelt(name)) and meant not in ours:
                raise InputError(f"has {name!r}, which would be ignored; did you mean {meant!r}?")
    return ours


def missing(found: list[str]) -> str:
    kinds = ", ".join(" and ".join(kind) for kind in KINDS)
    return (
        f"has a value for none of: {kinds} (it has {brief(found)}); "
        'rename a column, as with data.columns.text="NAME"'
    )


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _other_kinds(renames: Renames) -> set[str]:
    """So that naming the `text` column wins over a `messages` column beside it."""
    chosen = kind_of(renames)
    return {name for kind in KINDS if chosen and kind != chosen for name in kind}


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b \t\xa0").casefold())


@functools.lru_cache(1024)
def _misspelt(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, LISTS[1:4], cutoff=0.8)), None)
