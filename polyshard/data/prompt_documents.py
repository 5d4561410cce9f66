"""Reading a file of any format as prompts to train on, each with the rest of its row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.data.columns import LAYOUT, Row
from polyshard.data.documents import Encoder
from polyshard.data.formats.text import TextFile, open_file
from polyshard.data.layouts import Kind, Layout
from polyshard.data.prompt_columns import PromptColumns, reward_columns
from polyshard.data.prompt_files import rows_in
from polyshard.data.prompt_rows import Form, PromptReader, lazy_survey
from polyshard.data.records import as_record
from polyshard.data.tally import Tally, located
from polyshard.data.token_rows import Document, without_targets


class PromptEncoder(Encoder):
    """An encoder whose documents are prompts. Each has a record, which `Prompts` reads back."""

    def documents(self, file: TextFile) -> Iterator[tuple[int, Document]]:
        path, columns = file.path, PromptColumns(self.config.columns, self.tally, self.media)
        for number, row in rows_in(file, columns, self.end_tokens):
            prompt = self._reader.prompt(path, number, row, self._surveyed)
            self.has_chats |= prompt.form is Form.CHAT
            given = None if row[LAYOUT].kind is Kind.IDS else prompt.given
            with located(path, number):
                others = reward_columns(row)
                # Neither the columns' order nor a null in place of no cell changes the digest.
                filled = {name: others[name] for name in sorted(others) if others[name] is not None}
                record = as_record([given, filled, prompt.options])
            self.kept_columns |= others.keys()
            yield number, replace(without_targets(prompt.ids), record=record)
        if path == self.shards[-1]:
            with located(path, 0):
                if columns.renames and not self.tally.columns:
                    raise InputError("has no columns, so data.columns has no effect; leave it out")
                columns.check_all_seen()

    @cached_property
    def _reader(self) -> PromptReader:
        return PromptReader(
            self.spec,
            self.tokenizer,
            split_special_tokens=self.config.split_special_tokens,
            tally=self.tally,
            is_for_training=True,
            tools=self.wanted.tools,
            media=self.media,
        )

    @cached_property
    def _surveyed(self) -> Callable[[], set[Layout]]:
        def rows(path: Path, tally: Tally) -> Iterator[tuple[int, Row]]:
            with open_file(path) as file:
                yield from rows_in(file, PromptColumns(self.config.columns, tally))

        return lazy_survey(self.shards, rows)
