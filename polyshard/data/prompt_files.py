"""The rows of a file of prompts, in which a result's row number must lead back to its row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from polyshard.core.errors import InputError
from polyshard.data.columns import LAYOUT, Columns, Renames, Row, plain_name
from polyshard.data.files import extension
from polyshard.data.formats.megatron import megatron_blocks
from polyshard.data.formats.readers import READERS, refuse_rows_as_text
from polyshard.data.formats.tables import EMPTY_CELLS
from polyshard.data.formats.text import TextFile, open_file
from polyshard.data.layouts import DOCUMENT, FOR_CHATS, IDS, PROMPTS
from polyshard.data.prompt_columns import PromptColumns
from polyshard.data.tally import Tally, located, place
from polyshard.models.media import NO_MEDIA, Media

_ANSWERS = ("completion", "target", "output", "response", "chosen", "rejected")


def prompt_rows(
    path: Path,
    tally: Tally,
    *,
    renames: Renames,
    end_tokens: Sequence[int] = (),
    as_chats: bool = False,
    as_trained: bool = False,
    media: Media = NO_MEDIA,
) -> Iterator[tuple[int, Row]]:
    """Yield the rows of a file whose prompts are to be answered, as `rows_in` does.

    With `as_chats`, even a row of `text` has its system message and the other columns of a chat.
    Otherwise, `as_trained` picks the columns as a run that trains on prompts does.
    """
    columns = Columns(renames, tally, PROMPTS, FOR_CHATS if as_chats else (), media)
    if as_trained and not as_chats:
        columns = PromptColumns(renames, tally, media)
    with open_file(path) as file:
        yield from rows_in(file, columns, end_tokens)
    if skipped := tally.notes.get(EMPTY_CELLS):
        _, _, line, _ = skipped
        raise InputError(f"{place(path, line)}: has only empty cells; fill it in, or remove it")


def rows_in(
    file: TextFile, columns: Columns, end_tokens: Sequence[int] = ()
) -> Iterator[tuple[int, Row]]:
    """Yield a file's rows with their places. A line of plain text is a row.

    So is a Megatron document, without the one of `end_tokens` that closes it.
    """
    kind = extension(file.path)
    if kind == ".bin":
        return _megatron_rows(file, end_tokens)
    return READERS[kind](file, columns) if kind in READERS else _lines(file)


def fitting_renames(path: Path, trained: Renames) -> Renames:
    """Return the renames with which a run read its data, as far as they fit a file.

    The file may lack the answers. Columns by number would fit any table, and are never taken.
    """
    if extension(path) in READERS and all(isinstance(name, str) for name in trained.values()):
        for renames in (trained, _without_answers(trained)):
            with suppress(InputError):
                next(prompt_rows(path, Tally(), renames=renames), None)
                return renames
    return {}


def check_none_hidden(trained: Renames, tally: Tally) -> None:
    """Refuse a file whose column of a standard name has been hidden by a run's renames."""
    found = set(map(plain_name, tally.columns))
    for ours, theirs in trained.items():
        if theirs and ours in found and plain_name(str(theirs)) not in found:
            raise InputError(
                f"has {ours}, which the run read from a column called {theirs!r}; rename it, or "
                f'set data.columns.{ours}="{ours}"'
            )


def _without_answers(renames: Renames) -> Renames:
    return {ours: theirs for ours, theirs in renames.items() if ours not in _ANSWERS}


def _lines(file: TextFile) -> Iterator[tuple[int, Row]]:
    start = next(file.chunks(), "")
    with located(file.path, 0):
        refuse_rows_as_text(start)
    blank = 0  # the first blank line, which only more of them may follow
    for number, line in enumerate(file.lines(), 1):
        text = line.removesuffix("\n").removeprefix("\ufeff")  # as where files were joined
        if not text.strip():
            blank = blank or number
        elif blank:
            raise InputError(
                f"{place(file.path, blank)}: is blank, and each line of a text file is a prompt; "
                'remove it, or for prompts of several lines write rows like {"prompt": "..."} in '
                "a .jsonl file"
            )
        else:
            yield number, {LAYOUT: DOCUMENT, "text": text}


def _megatron_rows(file: TextFile, end_tokens: Sequence[int]) -> Iterator[tuple[int, Row]]:
    for first, ids, ends in megatron_blocks(file):
        for number, document in enumerate(np.split(ids, ends[:-1]), first):
            is_closed = len(document) and document[-1] in end_tokens
            prompt = document[:-1] if is_closed else document
            yield number, {LAYOUT: IDS, "input_ids": prompt.tolist()}
