"""Finding a row's layout, and picking its columns under any spelling."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from polyshard.core.errors import InputError
from polyshard.data.layouts import (
    ALWAYS_TURNS,
    BESIDE_IDS,
    DETAILS,
    EXAMPLES,
    NAMES,
    PAIR,
    PAIRS,
    PROMPTS,
    RANKED,
    SHARED,
    WHOLE_ANSWERS,
    Kind,
    Layout,
)
from polyshard.data.tally import Tally
from polyshard.models.media import NO_MEDIA, Media

Row: TypeAlias = dict[str, Any]
# Maps a standard column name to the file's name for it, to a column number from 1, or to "" if no
# column is to be read under that name.
Renames: TypeAlias = Mapping[str, str | int]

LAYOUT = "layout"  # the key under which a picked row has its `Layout`
# The key of the names of each ClassLabel column's classes, in a picked row. The first line has it
# too in the file that holds a `datasets.Dataset`.
CLASS_NAMES = "names of classes"
NEEDS_PAIRS = "the objective needs rows with the columns chosen and rejected"
HAS_PAIRS = "has chosen and rejected answers, which the objective does not read"


class OtherKindOfRows(InputError):
    """The data is preference pairs where the objective reads none, or the other way round."""

    def with_fix(self, fix: str) -> str:
        """Return the message with one more fix, which only the caller knows."""
        return f"{self}; {fix}" if str(self).endswith(HAS_PAIRS) else f"{self}, or {fix}"


class OnlyPrompts(InputError):
    """The data is prompts without answers, where the objective learns from answers."""


class Columns:
    """A picker of each row's columns by one of `layouts`, and of any `extra` ones that it has."""

    def __init__(
        self,
        renames: Renames,
        tally: Tally,
        layouts: Sequence[Layout] = EXAMPLES,
        extra: Sequence[str] = (),
        media: Media = NO_MEDIA,
    ) -> None:
        self.renames = {ours: theirs for ours, theirs in renames.items() if theirs != ""}
        self.tally = tally
        self.layouts = layouts
        self.extra = extra
        self.media = media
        self.is_paired = WHOLE_ANSWERS in layouts and layouts is not PROMPTS
        self._class_names: dict[str, list[str]] = {}
        self._taken = set(renames)
        self.names = self._all_of(layouts)
        # Naming the `text` column wins over a `messages` column beside it.
        self._named = [each for each in layouts if self.renames.keys() <= set(self._read(each))]
        self._plan = functools.lru_cache(256)(self._choose)

    def _read(self, layout: Layout) -> tuple[str, ...]:
        return (*layout.read, *self.extra)

    def _all_of(self, layouts: Iterable[Layout]) -> set[str]:
        """Return the columns that the layouts read or watch."""
        return {name for layout in layouts for name in (*self._read(layout), *layout.watched)}

    def rename(self, name: str) -> str:
        """Return a column's standard name, or "" if data.columns gives that name another use."""
        name = plain_name(name)
        for ours, theirs in self.renames.items():
            if plain_name(str(theirs)) == name:
                return ours
        return "" if name in self._taken else name

    def wants(self, column: str, used: Collection[str]) -> bool:
        """Return whether `pick` needs a table's column, given the standard names that it uses."""
        return self.rename(column) in used or self.media.is_column(self.rename(column))

    def name_classes(self, names: Any) -> None:
        """Take the names of the classes that some columns give by number, by the file's column."""
        for column, listed in names.items() if isinstance(names, dict) else ():
            if isinstance(listed, list):
                self._class_names[self.rename(column)] = list(map(str, listed))

    def kind(self, names: Collection[str]) -> tuple[str, ...] | None:
        """Return the required columns of the first layout that has all of them among `names`."""
        found = _matching_layouts([*self._named, *self.layouts], names)
        return found[0].columns if found else None

    def used(self, names: Collection[str]) -> Collection[str]:
        """Return the columns that rows with these standard `names` may need.

        A column that data.columns renames is refused unless it is one of them.
        """
        layouts = (
            _matching_layouts(self._named, names) or _matching_layouts(self.layouts, names)[:1]
        )
        for ours, theirs in self.renames.items():
            if ours not in names and ours not in (*SHARED, *self.extra):
                raise _wrongly_named(ours, theirs, "no such column")
            if not any(ours in self._read(layout) for layout in layouts):
                raise _wrongly_named(ours, theirs, "no column that goes with it")
        return self._all_of(layouts)

    def pick(self, row: Mapping[str, Any]) -> Row:
        """Return the row's cells under standard names, with None for NaN, and its layout."""
        self.check_no_media(row)
        layout, keys = self._plan(tuple(row), tuple(map(_content_type, row.values())))
        picked: Row = {name: None if _is_nan(row[key]) else row[key] for name, key in keys.items()}
        picked[LAYOUT] = layout
        if self._class_names:
            picked[CLASS_NAMES] = self._class_names
        return picked

    def check_no_media(self, row: Mapping[str, Any]) -> None:
        """Refuse a row with media, except in a column that data.columns reads as something else."""
        if self.media.placeholders:
            self.media.check_row({self.rename(key): cell for key, cell in row.items()})

    def check_all_seen(self) -> None:
        """Refuse a renamed column that no row had. Any one row may lack an optional column."""
        seen = set(map(self.rename, self.tally.columns))
        for ours, theirs in self.renames.items():
            if seen and ours not in seen:
                raise _wrongly_named(ours, theirs, "no such column")

    def missing(self, found: Sequence[str]) -> str:
        """Return the message for a row that has no layout."""
        if self.is_paired:
            absent = [name for name in PAIR if name not in map(self.rename, found)] or PAIR
            return (
                f"has no {' and no '.join(absent)} (it has {brief(list(found))}), and "
                f"{NEEDS_PAIRS}; add what is missing, or rename a column, as with "
                f'data.columns.{absent[0]}="NAME"'
            )
        if self.layouts is PROMPTS:
            return (
                "has no prompt, messages, instruction, text or input_ids (it has "
                f"{brief(list(found))}); rename a column to prompt, as with "
                'data.columns.prompt="NAME"'
            )
        kinds = ", ".join(" and ".join(layout.columns) for layout in self.layouts)
        return (
            f"has none of these columns filled in: {kinds} (it has {brief(list(found))}); "
            'rename a column, as with data.columns.text="NAME"'
        )

    def check_objective(self, found: Sequence[str]) -> None:
        """Refuse columns that only another objective reads."""
        if self.layouts is PROMPTS:
            return
        names = [self.rename(key) for key in found]
        has_answers = any(name in ("completion", *PAIR) for name in (*names, *self.renames))
        if (
            "prompt" in names
            and not has_answers
            and not _matching_layouts((*EXAMPLES, *self.layouts), names)
        ):
            answer = PAIR[0] if self.is_paired else "completion"
            needs = f", and {NEEDS_PAIRS}" if self.is_paired else ""
            raise OnlyPrompts(
                f"has a prompt and no {answer} (it has {brief(list(found))}){needs}; add what is "
                f'missing, or rename a column, as with data.columns.{answer}="NAME"'
            )
        if not self.is_paired:
            is_pair = any(layout is not RANKED for layout in _matching_layouts(PAIRS, names))
            if is_pair and not (self.kind(names) and self._named):
                raise OtherKindOfRows(HAS_PAIRS)
        elif not self.kind(names):
            is_half_a_pair = any(name in PAIR for name in names) and self._named
            if is_half_a_pair:
                raise InputError(self.missing(found))
            raise OtherKindOfRows(self.missing(found))

    def _choose(
        self, keys: Sequence[str], types: Sequence[type | None]
    ) -> tuple[Layout, dict[str, str]]:
        """Return the layout of rows with such cells, and a map from standard names to `keys`."""
        self.check_objective(keys)
        named = {key: self.rename(key) for key in keys}
        self.used(named.values())
        filled = {key: kind for key, kind in zip(keys, types, strict=True) if kind}
        layout = _fullest(
            _matching_layouts(self._named, named.values()), {named[key] for key in filled}
        )
        if layout is None:
            raise InputError(self.missing(keys))
        read = self._read(layout)
        ours = [key for key in keys if named[key] in (*read, *layout.watched)]
        given = [(named[key], key) for key in ours if key in filled and named[key] in read]
        if len(dict(given)) < len(given):
            raise InputError(f"has two spellings of one column among {brief(list(keys))}; keep one")
        plan = {named[key]: key for key in ours} | dict(given)
        for key, name in named.items():
            is_nested = (
                name in DETAILS and name != layout.prompt and filled.get(key) in (list, dict)
            )
            self.tally.column(key, name in read and not is_nested)
        if layout.kind is Kind.IDS:
            _refuse_misspelt(named.values(), plan)
        return self._with_original_kind(layout, plan), plan

    def _with_original_kind(self, layout: Layout, plan: Mapping[str, str]) -> Layout:
        """Keep instruction pairs that kind even if data.columns gives them TRL's column names."""
        if layout.answers == PAIR and layout.prompt == "prompt":
            own = _matching_layouts(PAIRS, [plain_name(plan[name]) for name in layout.columns])
            if own and own[0].kind is Kind.INSTRUCTION:
                return layout._replace(kind=Kind.INSTRUCTION)
        return layout


def _matching_layouts(layouts: Iterable[Layout], names: Collection[str]) -> list[Layout]:
    """Return the layouts whose required columns are all among `names`."""
    return [layout for layout in layouts if all(name in names for name in layout.columns)]


def _fullest(layouts: Sequence[Layout], filled: set[str]) -> Layout | None:
    """Return the first layout with the fewest empty cells. Only a cell of text may be empty."""
    if filled.intersection(DETAILS):  # Alpaca's whole request may stand in its input
        filled = filled | {"instruction"}
    lists = {"input_ids", "chosen_ids", "rejected_ids", *ALWAYS_TURNS}
    possible = [layout for layout in layouts if lists.intersection(layout.columns) <= filled]
    best = min(possible, key=lambda layout: len(set(layout.columns) - filled), default=None)
    if best and best.kind is Kind.DOCUMENT:  # a row that lacks its answer is still no document
        return next((layout for layout in possible if filled.intersection(layout.columns)), best)
    return best


def _refuse_misspelt(names: Iterable[str], used: Collection[str]) -> None:
    for name in names:
        close = difflib.get_close_matches(name, BESIDE_IDS, 1, cutoff=0.8)
        if close and name not in (*NAMES, *used) and close[0] not in (*used, "seq_lengths"):
            raise InputError(f"has {name!r}, which would be ignored; did you mean {close[0]!r}?")


def _wrongly_named(ours: str, theirs: str | int, found: str) -> InputError:
    return InputError(f"data.columns.{ours} is {theirs!r}, and there is {found}; correct it")


def _content_type(value: Any) -> type | None:
    """Return the type of a cell, or None if the cell is null, NaN or empty text."""
    return None if value is None or value == "" or _is_nan(value) else type(value)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def ignore_column_hint(name: str) -> str:
    """Return the end of an error about an optional column, which may be the user's own notes."""
    return f'or set data.columns.{name}="" to leave that column out'


def brief(value: object) -> str:
    """Return `repr(value)`, cut to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """Normalise a column's name: lower case, trimmed, and with underscores between words."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b \t\xa0").casefold())
