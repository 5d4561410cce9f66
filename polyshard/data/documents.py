"""From a file of any format to tokenised documents."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.nn.batch import IGNORE, shift, within_documents
from polyshard.core.nn.layers import check_ids
from polyshard.data import columns
from polyshard.data.columns import Renames, Row
from polyshard.data.files import extension
from polyshard.data.megatron import megatron_documents
from polyshard.data.rows import json_rows, located, parquet_rows
from polyshard.data.tables import table_rows
from polyshard.data.text import NOT_TEXT, TextFile
from polyshard.models import Spec
from polyshard.weights.tokenizer import Tokenizer

_READERS = dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows)
_READERS |= {".csv": table_rows, ".tsv": table_rows, ".parquet": parquet_rows}
_BATCH = 1 << 19  # characters tokenised at a time
_LOOKS_LIKE_ROWS = re.compile(r'[\s\[]*\{[^\n]{0,999}"(input_ids|messages|prompt|text|source)"\s*:')

Encoded: TypeAlias = tuple[Array, Array]  # ids, and where each ends in its text


@dataclass(frozen=True)
class Document:
    """Text, of which every token is a target, or else an example, which lists its targets."""

    ids: Array
    targets: Array | None = None
    positions: Array | None = None
    source: Array | None = None
    given_as_ids: bool = False
    continues: bool = False  # a long text comes in several


@dataclass(frozen=True)
class _Pending:
    """A row that waits for its texts to be tokenised, in a batch with other rows'."""

    number: int
    texts: Sequence[str]
    finish: Callable[..., Document]  # takes an `Encoded` for each
    special: bool = True  # whether the tokenizer adds its own first and last tokens


@dataclass(frozen=True)
class Encoder:
    spec: Spec
    tokenizer: Tokenizer | None
    renames: Renames
    lone_file: bool  # its text needs no end token to part it from the next

    def documents(self, file: TextFile) -> Iterator[tuple[int, Document]]:
        """Each with its place in the file. One without ids stands for an empty row."""
        kind = extension(file.path)
        if kind == ".bin":
            found = ((n, Document(ids)) for n, ids in megatron_documents(file))
        elif kind in _READERS:
            found = (each for each in self._rows(file.path, _READERS[kind](file, self.renames)))
        else:
            found = ((0, document) for document in self._whole(file))
        for number, document in found:
            with located(file.path, number):
                self._check(document)
            yield number, document

    def _check(self, document: Document) -> None:
        spec = self.spec
        if spec.has_encoder and document.source is None and len(document.ids):
            raise InputError(
                f"a {spec.model_type} learns from pairs; give rows of source and target, or of "
                "input_ids and labels"
            )
        for ids in (document.ids, document.source):
            if ids is not None and len(ids) and not 0 <= ids.min() <= ids.max() < spec.vocab_size:
                if document.given_as_ids or self.tokenizer is None:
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

    def _whole(self, file: TextFile) -> Iterator[Document]:
        chunks = file.chunks()
        first = next(chunks, "")
        with located(file.path, 0):
            tokenizer = self._tokenizer
            if _LOOKS_LIKE_ROWS.match(first):
                raise InputError("seems to hold rows of JSON; give its name the extension .jsonl")
        pieces = tokenizer.encode_stream(itertools.chain([first], chunks)) if first else iter(())
        return self._long(pieces, ended=not self.lone_file)

    def _long(self, pieces: Iterable[Array], ended: bool) -> Iterator[Document]:
        last = np.zeros(0, np.int32)
        for ids in filter(len, pieces):
            if len(last):
                yield Document(last, continues=True)
            last = ids
        yield Document(self._ended(last) if ended and len(last) else last)

    def _rows(self, path: Path, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Document]]:
        batch: list[_Pending] = []
        size = 0
        for number, row in rows:
            with located(path, number):
                pending = self._pending(number, row)
            length = sum(map(len, pending.texts))
            is_long = length > _BATCH and columns.kind_of(row) == ("text",)
            if batch and (size > _BATCH or is_long):
                yield from self._finish(batch)
                batch, size = [], 0
            if is_long:
                pieces = self._tokenizer.encode_stream(pending.texts)
                yield from ((number, piece) for piece in self._long(pieces, ended=True))
            else:
                batch.append(pending)
                size += length or _BATCH + 1  # a row of ids has nothing to wait for
        yield from self._finish(batch)

    def _finish(self, batch: Sequence[_Pending]) -> Iterator[tuple[int, Document]]:
        for special, same in itertools.groupby(batch, lambda pending: pending.special):
            rows = list(same)
            texts = [text for pending in rows for text in pending.texts]
            encoded = iter(self._tokenizer.encode_batch(texts, special) if texts else ())
            for pending in rows:
                yield pending.number, pending.finish(*itertools.islice(encoded, len(pending.texts)))

    def _pending(self, number: int, row: Row) -> _Pending:
        kind = columns.kind_of(row) or ()
        if kind == ("input_ids",):
            document = self._from_ids(row)
            return _Pending(number, (), lambda: document)
        chat = self._tokenizer.chat
        if kind == ("messages",):
            whole, spans = chat.answers(_messages(row["messages"]))
            return _Pending(number, [whole], lambda e: self._answers(e, spans), special=False)
        texts = [_text(name, row[name]) for name in kind]
        is_pair = self.spec.has_encoder and len(texts) == 2
        if not texts[-1].strip() or (is_pair and not texts[0].strip()):
            return _Pending(number, (), lambda: Document(np.zeros(0, np.int32)))
        if is_pair:
            return _Pending(number, texts, lambda a, b: self._pair(a[0], self._ended(b[0])))
        if len(texts) == 1:
            return _Pending(number, texts, lambda e: Document(self._ended(e[0])))
        # Tokenised as one text, as the model will meet it.
        span = len(texts[0]), len(whole := "".join(texts))
        return _Pending(number, [whole], lambda e: self._answers(e, [span], ended=True))

    def _ended(self, ids: Array) -> Array:
        ends = self.spec.end_tokens
        return np.append(ids, ends[0]) if ends and not np.isin(ids[-1:], ends).any() else ids

    def _answers(
        self, encoded: Encoded, spans: Sequence[tuple[int, int]], ended: bool = False
    ) -> Document:
        ids, ends = encoded
        ends = np.maximum.accumulate(ends)  # a token added after the text belongs to its end
        counted = np.any([(start < ends) & (ends <= stop) for start, stop in spans], 0)
        labels = np.where(counted, ids, IGNORE)
        if ended:
            ids = self._ended(ids)
            labels = np.append(labels, ids[len(labels) :])
        return Document(ids, shift(labels))

    def _pair(self, source: Array, labels: Array, given_as_ids: bool = False) -> Document:
        if not given_as_ids:  # the last is not among the inputs
            self._check(Document(labels, source=source))
        return Document(self.spec.shift_right(labels), labels, None, source, given_as_ids)

    def _from_ids(self, row: Row) -> Document:
        ids = _integers(row, "input_ids")
        if "attention_mask" in row and (_integers(row, "attention_mask", len(ids)) != 1).any():
            raise InputError(
                "has padding in its attention_mask; rows may differ in length, so remove it"
            )
        is_pair = self.spec.has_encoder
        if is_pair and ("labels" not in row or "position_ids" in row):
            raise InputError("an encoder-decoder's row has labels, and no position_ids")
        labels = _integers(row, "labels", None if is_pair else len(ids)) if "labels" in row else ids
        check_ids(ids, self.spec.vocab_size, "token id")
        check_ids(labels[labels != IGNORE], self.spec.vocab_size, "label")
        if is_pair:
            return self._pair(ids, labels, given_as_ids=True)
        if "position_ids" not in row:
            return Document(ids, shift(labels), given_as_ids=True)
        positions = _integers(row, "position_ids", len(ids))
        if positions.min() < 0:
            raise InputError("has negative position_ids; count each document's from 0")
        self.spec.check_length(positions.max() + 1, "the length that its position_ids reach")
        return Document(ids, within_documents(shift(labels), positions), positions, None, True)


def is_plain_text(path: Path) -> bool:
    return extension(path) not in (".bin", *_READERS)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {columns.brief(value)}; it must be text, in double quotes")
    if NOT_TEXT.search(value.replace("\0", "")):
        raise InputError(f"{name} has half of a surrogate pair; remove or complete its \\u escape")
    return value


def _messages(value: Any) -> list[dict[str, Any]]:
    example = 'like {"role": "assistant", "content": "..."}'
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError(f"messages must be a list of objects, each {example}")
    messages = [{columns.rename(k, {}): v for k, v in message.items()} for message in value]
    for message in messages:
        message["role"] = _text("a message's role", message.get("role")).strip().lower()
        _text("a message's content", message.get("content"))
    if not any(message["role"] == "assistant" for message in messages):
        raise InputError(f"has no answer to learn from; add a message {example}")
    return messages


def _integers(row: Row, key: str, length: int | None = None) -> Array:
    values = row[key]
    if (
        not isinstance(values, list)
        or set(map(type, values)) != {int}
        or max(max(values), -min(values)) >> 31
    ):
        raise InputError(f"{key} must be a list of one or more integers, such as [1, 2, 3]")
    if length not in (None, len(values)):
        raise InputError(f"has {len(values)} {key} for {length} input_ids; give one for each")
    return np.array(values, np.int64)
