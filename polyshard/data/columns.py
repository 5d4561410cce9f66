"""The columns that a row may have, under any spelling."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from polyshard.core.errors import InputError
from polyshard.data.tally import Tally

Row: TypeAlias = dict[str, Any]
Renames: TypeAlias = Mapping[str, str | int]  # from our name to the file's, or to a number from 1

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BESIDE_IDS = ("labels", "position_ids", "attention_mask", "seq_lengths", *MASKS)
FOR_TEMPLATE = ("tools", "chat_template_kwargs")
# A row is of the first kind whose columns it has. Each kind may have further ones.
KINDS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("input_ids",): _BESIDE_IDS,
    ("messages",): FOR_TEMPLATE,
    ("prompt", "completion"): FOR_TEMPLATE,
    ("source", "target"): (),
    ("text",): (),
    ("conversations",): ("system", *FOR_TEMPLATE),
    ("conversation",): ("system", *FOR_TEMPLATE),
    ("instruction", "output"): ("input", "system", "history"),
    ("instruction", "response"): ("input", "context", "system"),
}
NAMES = tuple(dict.fromkeys(name for kind, more in KINDS.items() for name in (*kind, *more)))
CHATS = ("messages", "conversations", "conversation")
LISTS = ("input_ids", *_BESIDE_IDS, *CHATS, "history")
PAIR = ("chosen", "rejected")  # the answers of a preference row


class OtherKindOfRows(InputError):
    """The data is preference pairs where the objective reads none, or the other way round."""


class Columns:
    """Picks our columns out of a file's rows. The others may be the user's notes."""

    kinds: Mapping[tuple[str, ...], tuple[str, ...]] = KINDS
    names: tuple[str, ...] = NAMES
    lists: tuple[str, ...] = LISTS  # which a table keeps as JSON

    def __init__(self, renames: Renames, tally: Tally) -> None:
        self.renames, self.tally = renames, tally
        self._plan = functools.lru_cache(256)(self._choose)

    def kind(self, names: Collection[str]) -> tuple[str, ...] | None:
        return kind_of(names, self.kinds)

    def missing(self, found: Sequence[str]) -> str:
        kinds = ", ".join(" and ".join(kind) for kind in self.kinds)
        return (
            f"has a value for none of: {kinds} (it has {brief(list(found))}); "
            'rename a column, as with data.columns.text="NAME"'
        )

    def check_objective(self, found: Sequence[str]) -> None:
        """Refuse columns that only another objective reads."""
        names = [self.rename(key) for key in found]
        if set(PAIR) <= set(names) and (not self.kind(names) or self.renames.keys() & PAIR):
            raise OtherKindOfRows(
                'has chosen and rejected answers, which only DPO reads; set train.objective="dpo"'
            )

    def rename(self, name: str) -> str:
        """Our name for a column. One whose own name was given to another gets none."""
        name, chosen = plain_name(name), self.kind(self.renames)
        for ours, theirs in self.renames.items():
            if plain_name(str(theirs)) == name:
                return ours
        # Naming the `text` column wins over a `messages` column beside it.
        is_rival = chosen and name in self.names and name not in (*chosen, *self.kinds[chosen])
        return "" if name in self.renames or is_rival else name

    def pick(self, row: Mapping[str, Any]) -> Row:
        plan = self._plan(tuple(row), tuple(value is None for value in row.values()))
        return {ours: "" if row[key] is None else row[key] for ours, key in plan.items()}

    def used(self, names: Collection[str]) -> Collection[str]:
        """Those of our `names` that a row's kind reads, which must include every renamed one."""
        kind = self.kind(names)
        used = (*kind, *self.kinds[kind]) if kind else ()
        for ours, theirs in self.renames.items():
            if ours not in names or ours not in used:
                why = "no such column" if ours not in names else "no column that goes with it"
                raise InputError(
                    f"data.columns.{ours} is {theirs!r}, and there is {why}; correct it"
                )
        return used

    def _choose(self, keys: Sequence[str], nulls: Sequence[bool]) -> dict[str, str]:
        """From our names to the keys of a row."""
        self.check_objective(keys)
        named = {key: self.rename(key) for key in keys}
        if self.renames:
            self.used(named.values())
        given = [(named[key], key) for key, is_null in zip(keys, nulls, strict=True) if not is_null]
        # Where no kind is complete, null text is empty text.
        texts = {name: key for key, name in named.items() if name not in LISTS}
        if not (kind := kind_of(dict(given)) or kind_of(texts)):
            raise InputError(self.missing(keys))
        given = [(name, key) for name, key in given if name in (*kind, *KINDS[kind])]
        if len(dict(given)) < len(given):
            raise InputError(f"has two spellings of one column among {brief(list(keys))}; keep one")
        plan = {name: texts[name] for name in kind if name in texts} | dict(given)
        for key, name in named.items():
            self.tally.column(key, key in plan.values() or name in KINDS[kind])
            if "input_ids" in plan and name not in NAMES:
                for meant in difflib.get_close_matches(name, _BESIDE_IDS, 1, cutoff=0.8):
                    if meant not in plan and meant != "seq_lengths":
                        raise InputError(
                            f"has {name!r}, which would be ignored; did you mean {meant!r}?"
                        )
        return plan


def kind_of(
    columns: Collection[str], kinds: Collection[tuple[str, ...]] = KINDS
) -> tuple[str, ...] | None:
    return next((kind for kind in kinds if all(name in columns for name in kind)), None)


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b \t\xa0").casefold())
