"""From a file of any format to tokenised documents."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.nn.batch import IGNORE, shift
from polyshard.core.nn.layers import check_ids
from polyshard.data.answers import Answers
from polyshard.data.columns import Columns, OtherKindOfRows, Row, kind_of
from polyshard.data.config import DataConfig
from polyshard.data.files import extension
from polyshard.data.formats.arrow import arrow_rows
from polyshard.data.formats.json_rows import json_rows
from polyshard.data.formats.megatron import megatron_blocks
from polyshard.data.formats.tables import table_rows
from polyshard.data.formats.text import TextFile
from polyshard.data.messages import (
    instruction_pair,
    is_conversation,
    note_template_columns,
    read_conversation,
    text_of,
    with_turns_parsed,
)
from polyshard.data.preferences import (
    NEEDS_PAIRS,
    NO_TOKENS,
    PreferenceColumns,
    answer_documents,
    chat_preference,
    is_chat,
    text_preference,
)
from polyshard.data.special_tokens import TypedTokens
from polyshard.data.tally import Tally, located
from polyshard.data.token_rows import Document, from_ids
from polyshard.models import Spec
from polyshard.weights.chat import Span
from polyshard.weights.tokenizer import Encoded, Tokenizer

EMPTY = "empty row(s) or file(s) left out"

_READERS = dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows)
_READERS |= dict.fromkeys([".csv", ".tsv"], table_rows)
_READERS |= dict.fromkeys([".parquet", ".arrow", ".feather"], arrow_rows)
_BATCH = 1 << 19  # characters tokenised at a time
_LOOKS_LIKE_ROWS = re.compile(
    r'[\s\[]*\{[^\n]{0,999}"(input_ids|messages|conversations|instruction|prompt|text|source)"\s*:'
)


@dataclass(frozen=True)
class _Pending:
    """A row that waits for its texts to be tokenised, in a batch with other rows'."""

    texts: Sequence[str]
    finish: Callable[..., Document | list[Document]]  # takes an `Encoded` for each
    spans: Sequence[Span] = ()  # the characters of each text that are to be learned


@dataclass
class Encoder:
    spec: Spec
    tokenizer: Tokenizer | None
    config: DataConfig
    lone_file: bool  # its text needs no end token to part it from the next
    pairs: bool = False  # each row is a preference, and gives two documents
    tally: Tally = field(default_factory=Tally)
    has_chats: bool = False

    def documents(self, file: TextFile) -> Iterator[tuple[int, Document]]:
        """Each with its place in the file."""
        kind = extension(file.path)
        if self.pairs and kind not in _READERS:
            what = "Megatron's token ids" if kind == ".bin" else "plain text"
            raise OtherKindOfRows(
                f"{file.path} is read as {what}, and {NEEDS_PAIRS}; give them in a .jsonl, .csv "
                "or .parquet file, or leave train.objective out"
            )
        if kind == ".bin":
            found = self._in_place(file)
        elif kind in _READERS:
            columns = (PreferenceColumns if self.pairs else Columns)(
                self.config.columns, self.tally
            )
            found = self._rows(file.path, _READERS[kind](file, columns))
        else:
            found = ((0, document) for document in self._whole(file))
        for number, document in found:
            if len(document.ids):
                with located(file.path, number):
                    self._check(document)
                yield number, document
            else:
                self.tally.note(number, EMPTY)

    @cached_property
    def end_tokens(self) -> list[int]:
        """The model's. The first is appended to texts: the tokenizer's own, if that is one."""
        own = self.tokenizer and self.tokenizer.end_token
        return sorted(self.spec.end_tokens, key=lambda token: token != own)

    def _check(self, document: Document) -> None:
        spec = self.spec
        if spec.has_encoder and document.source is None:
            raise InputError(
                f"a {spec.model_type} learns from pairs; give rows of source and target, or of "
                "input_ids and labels"
            )
        last = (
            None if document.source is None or document.targets is None else document.targets[-1:]
        )
        for ids in () if document.given_as_ids else (document.ids, document.source, last):
            if ids is not None and len(ids) and not 0 <= ids.min() <= ids.max() < spec.vocab_size:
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
        return TypedTokens(self._tokenizer, self.tally, self.config.split_special_tokens)

    @cached_property
    def _answers(self) -> Answers:
        return Answers(self._tokenizer.chat)

    def _in_place(self, file: TextFile) -> Iterator[tuple[int, Document]]:
        for number, ids, ends in megatron_blocks(file):
            if (is_empty := np.diff(ends, prepend=0) == 0).any():
                self.tally.note(number + int(is_empty.argmax()), EMPTY, int(is_empty.sum()))
            if len(ids):
                first_bad = ((ids < 0) | (ids >= self.spec.vocab_size)).argmax()
                number += int(np.searchsorted(ends, first_bad, "right"))
                yield number, Document(ids, ends=ends[~is_empty])

    def _whole(self, file: TextFile) -> Iterator[Document]:
        chunks = file.chunks()
        first = next(chunks, "")
        with located(file.path, 0):
            typed = self._typed
            if _LOOKS_LIKE_ROWS.match(first):
                raise InputError("seems to hold rows of JSON; give its name the extension .jsonl")
        texts = typed.checked_stream(itertools.chain([first], chunks))
        return self._long(texts, ended=not self.lone_file)

    def _long(self, texts: Iterable[str], ended: bool) -> Iterator[Document]:
        tokenizer, last = self._tokenizer, np.zeros(0, np.int32)
        for ids in filter(len, tokenizer.encode_stream(texts)):
            if len(last):
                yield Document(last, continues=True)
            last = ids if len(last) else tokenizer.opened(ids)
        close = self._ended if ended else tokenizer.closed
        yield Document(close(last) if len(last) else last)

    def _rows(self, path: Path, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Document]]:
        batch: list[tuple[int, _Pending]] = []
        size = 0
        for number, row in rows:
            with located(path, number):
                if (pending := self._pending(number, row)) is None:
                    continue
            length = sum(map(len, pending.texts))
            is_long = length > _BATCH and "text" in row
            if batch and (size > _BATCH or is_long):
                yield from self._finish(path, batch)
                batch, size = [], 0
            if is_long:
                yield from ((number, piece) for piece in self._long(pending.texts, ended=True))
            else:
                batch.append((number, pending))
                size += length or _BATCH + 1  # a row of ids has nothing to wait for
        yield from self._finish(path, batch)

    def _finish(
        self, path: Path, batch: Sequence[tuple[int, _Pending]]
    ) -> Iterator[tuple[int, Document]]:
        texts = [text for _, pending in batch for text in pending.texts]
        spans = [pending.spans for _, pending in batch for _ in pending.texts]
        encoded = iter(self._tokenizer.encode_batch(texts, spans) if texts else ())
        for number, pending in batch:
            with located(path, number):
                made = pending.finish(*itertools.islice(encoded, len(pending.texts)))
            for document in made if isinstance(made, list) else [made]:
                yield number, document

    def _pending(self, number: int, row: Row) -> _Pending | None:
        """None for a row that is left out."""
        if "input_ids" in row:
            document = from_ids(row, self.spec)
            return _Pending((), lambda: document)
        row, note = self._typed.checked(row, number), partial(self.tally.note, number)
        if self.pairs:
            return self._preference(row, cache(note))  # both answers may give the same note
        is_pair = self.spec.has_encoder
        if can_chat := bool(self._tokenizer.chat.templates) and not is_pair:
            row = with_turns_parsed(row)
        if is_conversation(row) or ("instruction" in row and can_chat):
            if any(row.get(name) == "" for name in ("completion", "output", "response")):
                note(EMPTY)
                return None
            return self._conversation(row, note)
        if "instruction" in row:  # with no template to part them
            request, answer = instruction_pair(row)
            request = "\n\n".join(filter(None, [text_of("system", row.get("system", "")), request]))
            texts = [request + "\n\n" * (not is_pair), answer]
        else:
            texts = [text_of(name, row[name]) for name in kind_of(row) or ()]
            note_template_columns(row, note)
        if not texts[-1].strip() or (is_pair and not texts[0].strip()):
            note(EMPTY)
            return None
        if len(texts) == 1:
            return _Pending(texts, lambda e: Document(self._ended(self._tokenizer.opened(e[0]))))
        if is_pair:
            return _Pending(texts, self._pair)
        if not texts[0]:
            note("row(s) with an empty or null prompt (nothing predicts the first token of a row)")
        whole = "".join(texts)  # tokenised as one text, as the model will meet it
        return _Pending([whole], self._completion, [(len(texts[0]), len(whole))])

    def _conversation(self, row: Row, note: Callable[[str], None]) -> _Pending | None:
        conversation, self.has_chats = read_conversation(row, note), True
        whole, spans = self._answers.locate(conversation, note)
        if not any(start < stop for start, stop in spans):
            note("row(s) dropped because no turn has a loss")
            return None
        return _Pending([whole], _chat, spans)

    def _preference(self, row: Row, note: Callable[[str], None]) -> _Pending:
        tokenizer, has_encoder = self._tokenizer, self.spec.has_encoder
        if not (as_chat := is_chat(row, bool(tokenizer.chat.templates) and not has_encoder)):
            texts = text_preference(row, note, has_encoder)
        elif has_encoder:
            raise InputError(
                f"has messages, which a {self.spec.model_type} cannot learn from; give prompt, "
                "chosen and rejected as text"
            )
        else:
            texts, self.has_chats = chat_preference(row, note, self._answers), True
        if texts.chosen == texts.rejected:
            note("row(s) whose chosen and rejected are the same, which teach nothing")

        def finish(prompt: Encoded, *answers: Encoded) -> list[Document]:
            if has_encoder:
                documents = [self._pair(prompt, answer) for answer in answers]
                if all(len(document.ids) for document in documents):
                    return documents
                note(NO_TOKENS)
                return []
            if as_chat:
                return answer_documents(prompt[0], [ids for ids, _ in answers], note)
            wholes = [self._ended(tokenizer.opened(ids)) for ids, _ in answers]
            return answer_documents(tokenizer.opened(prompt[0]), wholes, note)

        return _Pending(texts, finish)

    def _completion(self, encoded: Encoded) -> Document:
        plain, ((start, _),) = encoded
        opened = self._tokenizer.opened(plain)
        labels = (ids := self._ended(opened)).copy()
        labels[: start + len(opened) - len(plain)] = IGNORE
        return Document(ids, shift(labels))

    def _pair(self, source: Encoded, target: Encoded) -> Document:
        tokenizer = self._tokenizer
        labels = self._ended(tokenizer.opened(target[0]))
        read = tokenizer.closed(tokenizer.opened(source[0]))
        return Document(self.spec.shift_right(labels), labels, None, read)

    def _ended(self, ids: Array) -> Array:
        ids, ends = self._tokenizer.closed(ids), self.end_tokens
        return ids if not ends or (len(ids) and ids[-1] in ends) else np.append(ids, ends[0])


def _chat(encoded: Encoded) -> Document:
    ids, spans = encoded
    labels = np.full_like(ids, IGNORE)
    for start, stop in spans:
        labels[start:stop] = ids[start:stop]
    return Document(ids, shift(labels))


def is_plain_text(path: Path) -> bool:
    return extension(path) not in (".bin", *_READERS)
