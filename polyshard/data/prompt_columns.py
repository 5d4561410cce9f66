"""The columns of a prompt to train on, of which all but the prompt go with it unchanged."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.columns import LAYOUT, Columns, Renames, Row, plain_name
from polyshard.data.layouts import PAIR, PROMPTS, SHARED, Kind
from polyshard.data.tally import Tally

OTHERS = "other columns"  # the key under which a picked row has them, by the file's own names
# The keywords that a reward function gets beside a row's columns.
_RESERVED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class PromptColumns(Columns):
    """A picker of each row's prompt, which keeps the other columns too.

    As in TRL, a column called `prompt` is the whole prompt. A `context` beside it may well be meant
    for the reward alone, so such a column is added to the prompt only if data.columns names it.
    """

    def __init__(self, renames: Renames, tally: Tally) -> None:
        super().__init__(renames, tally, PROMPTS)
        self._takes_prompt = self.renames.keys() <= {"prompt", "completion", *PAIR, *SHARED}
        self._roles = lru_cache(256)(self._sort)

    def wants(self, column: str, used: Collection[str]) -> bool:
        return bool(column.strip())

    def pick(self, row: Mapping[str, Any]) -> Row:
        read, others = self._roles(tuple(row))
        picked = super().pick({key: row[key] for key in read})
        if picked[LAYOUT].kind is Kind.IDS:
            others = [x for x in others if self.rename(x) not in ("input_ids", "attention_mask")]
        return picked | {OTHERS: {key: row[key] for key in others}}

    def _sort(self, keys: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """Return the columns that the prompt may be made of, and those that go with it."""
        for key in keys:
            self.tally.column(key, is_used=False)
            if key in _RESERVED:
                raise InputError(
                    f"has a column called {key}, a name under which reward functions get something "
                    f"else; {'call it prompt' if key == 'prompts' else 'rename it'}, or remove it"
                )
        names = {key: self.rename(key) for key in keys}
        if not self.kind(names.values()):
            self.used(names.values())  # which refuses a wrong name in data.columns
            raise InputError(self.missing(keys))
        wanted = self.names
        if self._takes_prompt and "prompt" in names.values():
            wanted = {"prompt", "chat_template_kwargs", *self.renames}
        others = [key for key in keys if plain_name(key) not in ("prompt", "completion")]
        return [key for key in keys if names[key] in wanted], others
