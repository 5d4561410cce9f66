"""Converting between text and token ids, as bytes or with any tokenizer that transformers reads."""

from __future__ import annotations

import bisect
import itertools
import json
import operator
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.storage.hub import Source
from polyshard.storage.memo import remembered
from polyshard.tokenization.auto_tokenizer import (
    CONFIG,
    GENERIC,
    JSON,
    TEMPLATE,
    TokenizerFiles,
    quiet,
)
from polyshard.tokenization.chat import Chat, Messages, Span

T = TypeVar("T")
Encoded: TypeAlias = tuple[Array, list[Span]]  # ids, and the tokens of each span of the text

# Put inside the spelling of a special token, this noncharacter keeps it from being one.
BREAK = "\ufdd0"
_PIECE = 1 << 15  # the least characters in a piece of a long text, except the last piece
_MARGIN = 1 << 10  # characters of context on each side of a piece
_PIECES = 16  # encoded at a time, in parallel
_WORD_END = re.compile(r"\S(?=\s)")


class Whole(NamedTuple):
    """The tokens of a model's whole input."""

    ids: list[int]
    types: list[int]  # transformers' `token_type_ids`
    is_cut: bool


class Tokenizer(ABC):
    """The interface of a tokenizer, with its chat templates and its files."""

    vocab_size: int
    end_token: int | None = None
    pad_token: int | None = None
    edges: Sequence[list[int]] = ([], [])  # the tokens that it puts before and after a text
    special: Sequence[str] = ()  # the spellings of its control tokens
    added: Sequence[int] = ()  # the tokens that were added to its vocabulary, control tokens too
    chat: Chat
    stored: TokenizerFiles

    @property
    def files(self) -> dict[str, bytes]:
        """The files from which transformers, or `load_tokenizer`, rebuilds the tokenizer."""
        return self.stored.contents

    @property
    def turn_end(self) -> int | None:
        """The control token with which the chat template closes an answer."""
        return None

    @property
    def closing(self) -> list[int]:
        """The tokens that the chat template writes after a last answer."""
        return []

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, with the tokens that the tokenizer puts before and after it."""
        return [*self.edges[0], *self._plain(text), *self.edges[1]]

    def ids_of(self, text: str) -> Array:
        """Return the ids of a text, without `edges`."""
        return self.encode_batch([text], [()])[0][0].astype(np.int64)

    def encode_whole(self, text: str, second: str | None, limit: int | None) -> Whole:
        """Encode a text, or a pair of texts, as calling transformers' tokenizer does.

        With a `limit`, the longer text loses tokens until both fit.
        """
        first, other = self._plain(text), self._plain(second or "")
        is_cut = limit is not None and len(first) + len(other) > limit
        if limit is not None and is_cut:
            shorter = min(len(first), len(other), limit // 2)
            sizes = (shorter, limit - shorter)
            kept, other_kept = sizes if len(first) <= len(other) else sizes[::-1]
            first, other = first[:kept], other[:other_kept]
        return Whole(first + other, [0] * len(first) + [1] * len(other), is_cut)

    def encode_chat(self, messages: Messages, **options: Any) -> list[int]:
        """Encode a prompt for the assistant's turn. The template gets `options`, like `tools`."""
        return self._plain(self.chat.render(messages, options, as_prompt=True)[0])

    def opened(self, ids: Array) -> Array:
        """Prepend the tokens that go before a text, unless `ids` already begins with them."""
        first = self.edges[0]
        return ids if ids[: len(first)].tolist() == first else np.concatenate([first, ids])

    def closed(self, ids: Array) -> Array:
        """Append the tokens that go after a text, unless `ids` already ends with them."""
        last = self.edges[1]
        return ids if ids[len(ids) - len(last) :].tolist() == last else np.concatenate([ids, last])

    def encode_batch(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        """Encode texts without `edges`, and convert their spans from characters to tokens.

        A token belongs to a span if it has any of the span's characters.
        """
        found = []
        for text, own in zip(texts, spans, strict=True):
            ids = self._plain(text)
            cuts = list(self._tokens_before(text, ids, itertools.chain(*own)))
            found.append((np.array(ids, np.int32), list(zip(cuts[::2], cuts[1::2], strict=True))))
        return found

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Array]:
        """Yield the ids of one text of any length, in pieces and without `edges`."""
        yield np.array(self._plain("".join(chunks)), np.int32)

    def spell(self, ids: Sequence[int], cuts: Sequence[int]) -> list[str]:
        """Decode `ids` with its special tokens, in parts that end after `cuts` tokens."""
        whole = self._spelling(ids)
        ends = (common_length(whole, self._spelling(ids[:cut])) for cut in cuts)
        bounds = itertools.accumulate([0, *ends, len(whole)], max)
        return [whole[start:stop] for start, stop in itertools.pairwise(bounds)]

    def obey_breaks(self) -> None:  # noqa: B027
        """Make later encodings drop `BREAK`, and read a special token that has one as text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, without special tokens."""

    @abstractmethod
    def _plain(self, text: str) -> list[int]: ...

    def _tokens_before(self, text: str, ids: list[int], places: Iterable[int]) -> Iterator[int]:
        """Yield how many of a text's `ids` end by each place, for a tokenizer without offsets.

        The text before a place is encoded again, but only from a special token near it.
        """
        start = done = 0  # a character at which a token begins, and that token's number
        for at in places:
            if at < start:
                start = done = 0
            own = self._plain(text[start:at])
            yield done + common_length(ids[done : done + len(own)], own)
            nearest = max((text.rfind(token, start, at) for token in self.special), default=-1)
            if nearest > start:
                own = self._plain(text[start:nearest]) + self._plain(text[nearest:at])[:1]
                if own == ids[done : done + len(own)]:
                    start, done = nearest, done + len(own) - 1

    def _spelling(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, including special tokens."""
        return self.decode(ids)


class Bytes(Tokenizer):
    """A tokenizer with one token for each byte of UTF-8."""

    vocab_size = 256

    def __init__(self) -> None:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        # Byte-level BPE writes a printable byte as itself, and the others from U+0100 on.
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        others = map(chr, itertools.count(256))
        vocab = {chr(b) if chr(b) in alphabet else next(others): b for b in range(256)}
        twin = Tokenizer(models.BPE(vocab, []))
        twin.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        twin.decoder = decoders.ByteLevel()
        config = json.dumps({"tokenizer_class": GENERIC})
        contents = {JSON: twin.to_str().encode(), CONFIG: config.encode()}
        self.stored = TokenizerFiles("the bytes tokenizer", contents)
        self.chat = Chat(self.stored.name, {}, {})

    def encode_batch(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        return [
            (ids, [(len(text[:start].encode()), len(text[:stop].encode())) for start, stop in own])
            for text, ids, own in zip(texts, self.encode_stream(texts), spans, strict=True)
        ]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Array]:
        return (np.frombuffer(chunk.encode(), np.uint8).astype(np.int32) for chunk in chunks)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i if i < 256 else 0xFF for i in ids).decode(errors="replace")

    def _plain(self, text: str) -> list[int]:
        return list(text.encode())


class HuggingFace(Tokenizer):
    """A tokenizer that transformers reads.

    What a rank needs to know of it is remembered, so one that reads cached tokens does not import
    transformers. Samples and chat templates are the user's text, and are never remembered.
    """

    def __init__(self, stored: TokenizerFiles) -> None:
        self.stored = stored
        self.obeys_breaks = False
        facts = self._remembered(["properties", 3], self._facts)
        self.vocab_size = facts["size"]
        self.end_token = facts["end"]
        self.edges = facts["edges"]
        self.special = facts["special"]
        self.kind = facts["class"]
        templates = _templates_in(stored) if facts["templates as stored"] else self._templates()
        self.added = list(facts["added"].values())
        self.pad_token = facts["added"].get(facts["variables"].get("pad_token"))
        self.chat = Chat(stored.name, templates, facts["variables"], list(facts["added"]))

    @cached_property
    def auto(self) -> Any:
        """The transformers tokenizer, which is loaded at first use."""
        return self.stored.load()

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files, with the class named so that it does not depend on a config.json nearby."""
        stored = self.stored.configured(tokenizer_class=self.kind)
        extra = stored.config.get("extra_special_tokens")
        if isinstance(extra, list):  # transformers 4 fails on a list, and 5 reads either name
            stored = stored.configured(extra_special_tokens=None, additional_special_tokens=extra)
        return stored.contents

    @cached_property
    def turn_end(self) -> int | None:
        def find() -> int | None:
            first = next((i for i in self.closing if self._spelling([i]).strip()), None)
            return first if first in self.added else None

        return self._remembered("turn end", find) if "default" in self.chat.templates else None

    @cached_property
    def closing(self) -> list[int]:
        return self._remembered("closing", lambda: self._plain(self.chat.closing or ""))

    def encode_batch(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        if self._fast is None:
            return super().encode_batch(texts, spans)
        encode = self._fast.encode_batch if any(spans) else self._fast.encode_batch_fast
        return [
            (np.array(e.ids, np.int32), [_tokens_of(e, *span) for span in own])
            for e, own in zip(encode(list(texts), add_special_tokens=False), spans, strict=True)
        ]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Array]:
        if self._fast is None:
            yield from super().encode_stream(chunks)
            return
        # An encoding takes over a hundred times its text's memory. So a long text goes in pieces,
        # each with enough of its neighbours that the tokens at its ends are the whole text's.
        pieces = _pieces(chunks)
        while batch := list(itertools.islice(pieces, _PIECES)):
            texts = [text for text, _, _ in batch]
            encodings = self._fast.encode_batch(texts, add_special_tokens=False)
            for (_, start, stop), e in zip(batch, encodings, strict=True):
                yield np.array(
                    e.ids[_tokens_ending_by(e, start) : _tokens_ending_by(e, stop)], np.int32
                )

    def encode_whole(self, text: str, second: str | None, limit: int | None) -> Whole:
        ids, types = self._framed(text, second, None)
        if limit is None or len(ids) <= limit:
            return Whole(ids, types, is_cut=False)
        if limit <= self.auto.num_special_tokens_to_add(pair=second is not None):
            raise InputError(f"data.seq_len is {limit}, which leaves no room for text; raise it")
        return Whole(*self._framed(text, second, limit), is_cut=True)

    def _framed(
        self, text: str, second: str | None, limit: int | None
    ) -> tuple[list[int], list[int]]:
        """Return the ids and the token types of a text or two, with the special tokens."""
        if self._fast is None:
            texts = [self._plain(each) for each in (text, second) if each is not None]
            with quiet():
                found = self.auto.prepare_for_model(
                    *texts, truncation=bool(limit), max_length=limit, return_token_type_ids=True
                )
            return found["input_ids"], found["token_type_ids"]
        try:
            if limit:
                self._fast.enable_truncation(limit, direction=self.auto.truncation_side)
            encoding = self._fast.encode(text, second)
        finally:
            self._fast.no_truncation()
        return encoding.ids, encoding.type_ids

    def obey_breaks(self) -> None:
        if not self.obeys_breaks:
            self.obeys_breaks = True
            vars(self).pop("_fast", None)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._decode(self._known(ids)))

    @cached_property
    def _decode(self) -> Callable[[Sequence[int]], str]:
        """transformers' decoder, after the one call in which it may warn. Silencing it is slow."""
        decode = partial(self.auto.decode, skip_special_tokens=True)
        with quiet():
            decode([0])
        return decode

    @cached_property
    def _fast(self) -> Any:
        """The underlying `tokenizers.Tokenizer`, or None for a tokenizer written in Python."""
        if (fast := getattr(self.auto, "backend_tokenizer", None)) is None:
            return None
        if self.obeys_breaks:  # special tokens are picked out first, and then the breaks go
            parts = json.loads(fast.to_str())
            drop = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
            steps = [drop]
            if parts["normalizer"]:
                steps.append(parts["normalizer"])
            parts["normalizer"] = {"type": "Sequence", "normalizers": steps}
            for token in parts["added_tokens"]:
                if token["content"] in self.special:
                    token["normalized"] = False
            fast = fast.from_str(json.dumps(parts))
        fast.no_truncation()  # a saved tokenizer may carry either setting
        fast.no_padding()
        fast.encode_special_tokens = self.auto.split_special_tokens
        return fast

    def _plain(self, text: str) -> list[int]:
        if self._fast is not None:
            return [i for ids in self.encode_stream([text]) for i in ids.tolist()]
        parts = text.split(BREAK) if self.obeys_breaks else [text]
        return [
            i for x in parts for i in self.auto.encode(x, add_special_tokens=False, verbose=False)
        ]

    def _spelling(self, ids: Sequence[int]) -> str:
        if self._decoding is None:
            return str(self.auto.decode(self._known(ids), clean_up_tokenization_spaces=False))
        vocabulary, decoder = self._decoding
        tokens = [vocabulary[i] for i in self._known(ids) if vocabulary[i] is not None]
        return str(decoder.decode(tokens)) if decoder else " ".join(tokens)

    @cached_property
    def _decoding(self) -> tuple[list[Any], Any] | None:
        """The token of each id and the decoder that joins tokens. None for a Python tokenizer.

        These load in a fraction of the time that transformers and the whole tokenizer take.
        """
        import tokenizers

        def extract() -> dict[str, Any] | None:
            if self._fast is None:
                return None
            empty = tokenizers.Tokenizer(tokenizers.models.BPE())
            if self._fast.decoder:
                empty.decoder = self._fast.decoder
            vocabulary = [self._fast.id_to_token(i) for i in range(self.vocab_size)]
            return {"vocabulary": vocabulary, "decoder": empty.to_str()}

        if (found := self._remembered("decoding", extract)) is None:
            return None
        return found["vocabulary"], tokenizers.Tokenizer.from_str(found["decoder"]).decoder

    def _known(self, ids: Sequence[int]) -> list[int]:
        return [int(i) for i in ids if i < self.vocab_size]  # a model may have spare rows

    def _remembered(self, what: Any, compute: Callable[[], T]) -> T:
        return remembered([self.stored.identity, what], compute)

    def _templates(self) -> dict[str, str]:
        templates = self.auto.chat_template or {}
        return {"default": templates} if isinstance(templates, str) else templates

    def _facts(self) -> dict[str, Any]:
        auto = self.auto
        inner, whole = (auto.encode("a", add_special_tokens=added) for added in (False, True))
        first = next(i for i in range(len(whole) + 1) if whole[i : i + len(inner)] == inner)
        added = auto.added_tokens_decoder.values()
        kind = type(auto).__name__
        return {
            "class": GENERIC if kind == "TokenizersBackend" else kind,
            "size": max(auto.get_vocab().values(), default=0) + 1,
            "end": auto.eos_token_id,
            "edges": [whole[:first], whole[first + len(inner) :]],
            "special": sorted({*auto.all_special_tokens, *(t.content for t in added if t.special)}),
            "added": {
                t.content: i for i, t in auto.added_tokens_decoder.items() if t.content.strip()
            },
            "templates as stored": self._templates() == _templates_in(self.stored),
            "variables": auto.special_tokens_map,
        }


def _templates_in(stored: TokenizerFiles) -> dict[str, str]:
    """Return the chat templates by name, from the places where transformers saves them."""
    if TEMPLATE in stored.contents:  # which transformers reads with universal newlines
        text = stored.contents[TEMPLATE].decode(errors="replace")
        return {"default": re.sub(r"\r\n?", "\n", text)}
    templates = stored.config.get("chat_template") or {}
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if isinstance(templates, str) else templates


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Return the length of the common prefix of two sequences."""
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


def _tokens_ending_by(encoding: Any, at: int) -> int:
    """Return how many tokens end at or before character `at`."""
    return bisect.bisect(range(len(encoding)), at, key=lambda i: encoding.token_to_chars(i)[1])


def _tokens_of(encoding: Any, start: int, stop: int) -> Span:
    """Return the span of the tokens that overlap the characters from `start` to `stop`."""
    first, last = _tokens_ending_by(encoding, start), _tokens_ending_by(encoding, stop)
    straddles = start < stop and last < len(encoding) and encoding.token_to_chars(last)[0] < stop
    if straddles:
        last += 1
    return first, last


def _pieces(chunks: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Yield overlapping pieces of a text, each with the bounds of the part that is its own."""
    text, start = "", -1
    for chunk in chunks:
        text += chunk
        while len(text) > start + 2 * _PIECE + _MARGIN:
            seam = _WORD_END.search(text, start + _PIECE, start + 2 * _PIECE)
            stop = seam.end() if seam else start + _PIECE
            left = max(0, start - _MARGIN)
            yield text[left : stop + _MARGIN], start - left, stop - left
            start = stop
        left = max(0, start - _MARGIN)
        text, start = text[left:], start - left
    yield text, start, len(text)


def read_tokenizer(source: Source) -> Tokenizer | None:
    """Return the tokenizer of `source`, or None if it has none.

    `source` is "bytes", a tokenizer.json, a folder or a hub repository.
    """
    if os.fspath(source) == "bytes":
        return Bytes()
    stored = TokenizerFiles.find(source)
    return _from_files(stored) if stored else None


class UnopenedTokenizer:
    """A tokenizer's files, held so that their source may go, and opened at first use."""

    def __init__(self, stored: TokenizerFiles) -> None:
        self.stored = stored

    @cached_property
    def opened(self) -> Tokenizer:
        return _from_files(self.stored)


def _from_files(stored: TokenizerFiles) -> Tokenizer:
    as_bytes = Bytes()
    return as_bytes if stored.contents == as_bytes.files else HuggingFace(stored)
