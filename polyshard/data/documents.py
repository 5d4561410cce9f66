"""Reading a file of any format as tokenised documents."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids
from polyshard.data.columns import LAYOUT, NEEDS_PAIRS, Columns, OtherKindOfRows, Row
from polyshard.data.config import DataConfig
from polyshard.data.files import extension
from polyshard.data.formats.arrow import arrow_rows
from polyshard.data.formats.json_rows import json_rows
from polyshard.data.formats.megatron import megatron_blocks
from polyshard.data.formats.tables import table_rows
from polyshard.data.formats.text import TextFile, open_file
from polyshard.data.layouts import EXAMPLES, PAIRS, Kind, Layout
from polyshard.data.rows.cells import Cells, cells_of, ids_of
from polyshard.data.rows.examples import EMPTY, example_of
from polyshard.data.rows.forms import Dialogue, Text, read_dialogue, read_text
from polyshard.data.rows.framing import Framing, PendingRow
from polyshard.data.rows.pairs import prepare_pair
from polyshard.data.rows.survey import ChatEvidence, chat_evidence, chat_layouts
from polyshard.data.special_tokens import TypedTokens
from polyshard.data.tally import Tally, located
from polyshard.data.token_rows import Document, from_ids
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.tokenization.tokenizer import Tokenizer

_READERS = dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows)
_READERS |= dict.fromkeys([".csv", ".tsv"], table_rows)
_READERS |= dict.fromkeys([".parquet", ".arrow", ".feather"], arrow_rows)
_BATCH = 1 << 19  # characters tokenised at a time
_LOOKS_LIKE_ROWS = re.compile(
    r'[\s\[]*\{[^\n]{0,999}"(input_ids|messages|conversations|instruction|prompt|text|source)"\s*:'
)


@dataclass
class Encoder:
    """A reader that turns the files of one data set into tokenised documents."""

    spec: Spec
    tokenizer: Tokenizer | None
    config: DataConfig
    lone_file: bool  # the data set is one file, so no end token has to part its text from the next
    pairs: bool = False  # each row is a preference, and gives two documents
    shards: Sequence[Path] = ()  # files surveyed together for chats; this data set's come last
    tally: Tally = field(default_factory=Tally)
    has_chats: bool = False
    _surveys: dict[tuple[Path, ...], set[Layout]] = field(default_factory=dict, init=False)

    def documents(self, file: TextFile) -> Iterator[tuple[int, Document]]:
        """Yield the file's documents, each with its line or row."""
        kind = extension(file.path)
        if self.pairs and kind not in _READERS:
            what = "Megatron's token ids" if kind == ".bin" else "plain text"
            raise OtherKindOfRows(
                f"{file.path} is read as {what}, and {NEEDS_PAIRS}; give them in a .jsonl, .csv "
                "or .parquet file"
            )
        if kind == ".bin":
            found = self._megatron_documents(file)
        elif kind in _READERS:
            found = self._rows(file.path, _READERS[kind](file, self._columns(self.tally)))
        else:
            found = ((0, document) for document in self._text_file(file))
        for number, document in found:
            if len(document.ids):
                with located(file.path, number):
                    self._check(document)
                yield number, document
            else:
                self.tally.note(number, EMPTY)
        if file.path == (self.shards or [file.path])[-1]:
            with located(file.path, 0):
                self._columns(self.tally).check_all_seen()

    @cached_property
    def end_tokens(self) -> list[int]:
        """The model's end tokens. Texts get the first, which is the tokenizer's if possible."""
        own = self.tokenizer.end_token if self.tokenizer else None
        return sorted(self.spec.end_tokens, key=lambda token: token != own)

    def _check(self, document: Document) -> None:
        """Refuse a document that lacks an encoder's source, or has ids outside the vocabulary."""
        spec = self.spec
        if isinstance(spec, EncoderDecoderSpec) and document.source is None:
            raise InputError(
                f"a {spec.model_type} learns from pairs; give rows of source and target, or of "
                "input_ids and labels"
            )
        if document.given_as_ids:  # `from_ids` has checked them
            return
        arrays = [document.ids]
        if document.source is not None:
            arrays.append(document.source)
            if document.targets is not None:
                arrays.append(document.targets[-1:])  # the other targets are among the ids
        for ids in arrays:
            if not len(ids) or 0 <= ids.min() <= ids.max() < spec.vocab_size:
                continue
            if self.tokenizer is None or document.ends is not None:
                check_ids(ids, spec.vocab_size, "token id")
                return
            raise InputError(
                f"has token id {ids.max()}, outside the model's vocabulary of "
                f"{spec.vocab_size}; use the model's own tokenizer, or a model.vocab_size of "
                f"{max(self.tokenizer.vocab_size, ids.max() + 1)}"
            )

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                'holds text, and the model has no tokenizer; set data.tokenizer, say to "bytes"'
            )
        return self.tokenizer

    @cached_property
    def _typed(self) -> TypedTokens:
        return TypedTokens(
            self._tokenizer, self.tally, keep_as_text=self.config.split_special_tokens
        )

    @cached_property
    def _framing(self) -> Framing:
        return Framing(self.spec, self._tokenizer, self.end_tokens)

    def _columns(self, tally: Tally) -> Columns:
        return Columns(self.config.columns, tally, PAIRS if self.pairs else EXAMPLES)

    def _megatron_documents(self, file: TextFile) -> Iterator[tuple[int, Document]]:
        """Yield a Megatron file's documents in blocks, whose ids are not copied to the cache."""
        for number, ids, ends in megatron_blocks(file):
            is_empty = np.diff(ends, prepend=0) == 0
            if is_empty.any():
                self.tally.note(number + int(is_empty.argmax()), EMPTY, int(is_empty.sum()))
            if len(ids):
                # Number the block by its first document with a bad id, which an error then names.
                first_bad = ((ids < 0) | (ids >= self.spec.vocab_size)).argmax()
                number += int(np.searchsorted(ends, first_bad, "right"))
                yield number, Document(ids, ends=ends[~is_empty])

    def _text_file(self, file: TextFile) -> Iterator[Document]:
        """Read a plain text file as one document, which may come in pieces."""
        chunks = file.chunks()
        first = next(chunks, "")
        with located(file.path, 0):
            typed = self._typed
            if _LOOKS_LIKE_ROWS.match(first):
                raise InputError("seems to hold rows of JSON; give its name the extension .jsonl")
        texts = typed.checked_stream(itertools.chain([first], chunks))
        return self._long_text(texts, ended=not self.lone_file)

    def _long_text(self, texts: Iterable[str], *, ended: bool) -> Iterator[Document]:
        """Tokenise one long text in pieces. If `ended`, it gets the model's end token."""
        tokenizer = self._tokenizer
        last = np.zeros(0, np.int32)
        for ids in filter(len, tokenizer.encode_stream(texts)):
            if len(last):
                yield Document(last, continues=True)
            last = ids if len(last) else tokenizer.opened(ids)
        close = self._framing.with_end if ended else tokenizer.closed
        yield Document(close(last) if len(last) else last)

    def _rows(self, path: Path, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Document]]:
        """Yield the documents of the rows, whose texts are tokenised in batches."""
        batch: list[tuple[int, PendingRow]] = []
        size = 0
        for number, row in rows:
            if (pending := self._pending(path, number, row)) is None:
                continue
            length = sum(map(len, pending.texts))
            is_long = length > _BATCH and row[LAYOUT].kind is Kind.DOCUMENT
            if batch and (size > _BATCH or is_long):
                yield from self._tokenise_batch(path, batch)
                batch, size = [], 0
            if is_long:
                yield from ((number, piece) for piece in self._long_text(pending.texts, ended=True))
            else:
                batch.append((number, pending))
                size += length or _BATCH + 1  # a row of ids has nothing to wait for
        yield from self._tokenise_batch(path, batch)

    def _tokenise_batch(
        self, path: Path, batch: Sequence[tuple[int, PendingRow]]
    ) -> Iterator[tuple[int, Document]]:
        """Tokenise the texts of a batch of rows, and yield the rows' documents."""
        texts = [text for _, pending in batch for text in pending.texts]
        spans = [pending.spans for _, pending in batch for _ in pending.texts]
        encoded = iter(self._tokenizer.encode_batch(texts, spans) if texts else ())
        for number, pending in batch:
            with located(path, number):
                made = pending.finish(*itertools.islice(encoded, len(pending.texts)))
            for document in made:
                yield number, document

    def _pending(self, path: Path, number: int, row: Row) -> PendingRow | None:
        """Return what the objective takes from a row, or None if the row is left out."""
        with located(path, number):
            if row[LAYOUT].kind is Kind.IDS:
                document = from_ids(ids_of(row), self.spec)
                return PendingRow((), lambda: [document])
            cells = cells_of(row)
            is_chat = self._is_chat(cells)
        if is_chat is None:  # an error in the survey is another row's, and has that row's place
            is_chat = cells.layout in self._chat_layouts(path)
        with located(path, number):
            return self._from_cells(cells, number, is_chat=is_chat)

    def _from_cells(self, cells: Cells, number: int, *, is_chat: bool) -> PendingRow | None:
        checked = partial(self._typed.checked, number=number)
        note = partial(self.tally.note, number)
        cells = cells._replace(
            prompt=checked(cells.prompt),
            answers=checked(cells.answers),
            shared=checked(cells.shared),
        )
        form: Text | Dialogue
        if is_chat:
            form = read_dialogue(cells, note)
            self.has_chats = True
        else:
            form = read_text(cells, note, has_encoder=isinstance(self.spec, EncoderDecoderSpec))
        if self.pairs:
            return prepare_pair(form, self._framing, note)
        return example_of(form, self._framing, note)

    def _is_chat(self, cells: Cells) -> bool | None:
        """Return whether the row is a chat, or None if that depends on the other rows."""
        if cells.layout.kind is Kind.DOCUMENT:
            return False
        if isinstance(self.spec, EncoderDecoderSpec):
            if cells.has_turns:
                raise InputError(
                    f"has messages, which a {self.spec.model_type} cannot learn from; give source "
                    "and target, or prompt, chosen and rejected as text"
                )
            return False
        is_chat = chat_evidence(cells) is ChatEvidence.CHAT
        if not self._tokenizer.chat.templates:
            return is_chat and cells.has_turns  # rendering it then reports the missing template
        return True if is_chat else None

    def _chat_layouts(self, path: Path) -> set[Layout]:
        """Return the layouts whose rows are chats. All shards are surveyed for that, once."""
        paths = tuple(self.shards or [path])
        if paths not in self._surveys:
            self._surveys[paths] = chat_layouts(map(self._survey_rows, paths))
        return self._surveys[paths]

    def _survey_rows(self, path: Path) -> Iterator[Cells]:
        """Yield a file's rows, in a pass apart from the one that tokenises and counts them."""
        if (read := _READERS.get(extension(path))) is None:
            return
        with open_file(path) as file:
            for number, row in read(file, self._columns(Tally())):
                if row[LAYOUT].kind not in (Kind.IDS, Kind.DOCUMENT):
                    with located(path, number):
                        cells = cells_of(row)
                    yield cells


def is_plain_text(path: Path) -> bool:
    return extension(path) not in (".bin", *_READERS)
