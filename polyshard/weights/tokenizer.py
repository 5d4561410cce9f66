"""Between text and token ids: bytes, or a Hugging Face tokenizer."""

from __future__ import annotations

import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.weights.chat import Chat, Messages
from polyshard.weights.hub import Source, expand, fetch, read_json

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_PIECE, _MARGIN = 1 << 15, 1 << 10  # characters
_PIECES = 16  # encoded at a time, in parallel
_SEAM = re.compile(r"\S(?=\s)")  # the end of a word


class Tokenizer(ABC):
    vocab_size: int
    end_token: int | None = None
    chat: Chat
    files: dict[str, bytes]  # from which transformers, or `load_tokenizer`, makes it again

    def encode(self, text: str) -> list[int]:
        return list(np.concatenate(list(self.encode_stream([text]))).tolist())

    def encode_chat(self, messages: Messages) -> list[int]:
        """A prompt for the assistant's next turn. A message has a `role` and a `content`."""
        ((ids, _),) = self.encode_batch([self.chat.render(messages)], special=False)
        return list(ids.tolist())

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], special: bool) -> list[tuple[Array, Array]]:
        """Each text's ids, and where in the text each token ends. Added ones end at 0."""

    @abstractmethod
    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Array]:
        """The ids of one text of any length, in bounded memory."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""


class Bytes(Tokenizer):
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
        config = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
        self.files = {FILES[0]: twin.to_str().encode(), FILES[1]: config.encode()}
        self.chat = Chat("the bytes tokenizer", {})

    def encode_batch(self, texts: Sequence[str], special: bool) -> list[tuple[Array, Array]]:
        return [(ids, (ids & 0xC0 != 0x80).cumsum()) for ids in self.encode_stream(texts)]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Array]:
        return (np.frombuffer(chunk.encode(), np.uint8).astype(np.int32) for chunk in chunks)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i if i < 256 else 0xFF for i in ids).decode(errors="replace")


class HuggingFace(Tokenizer):
    def __init__(self, source: Source, path: Path) -> None:
        import tokenizers

        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise InputError(
                f"{path} is not a tokenizer ({error}); name a tokenizer.json"
            ) from None
        self.tokenizer.no_truncation()  # a saved tokenizer may carry either setting
        self.tokenizer.no_padding()
        self.vocab_size = self.tokenizer.get_vocab_size()
        paths = [path, *(fetch(source, name, optional=True) for name in FILES[1:])]
        self.files = {n: p.read_bytes() for n, p in zip(FILES, paths, strict=True) if p}
        config = {k: v for p in (paths[2], paths[1]) if p for k, v in read_json(p).items()}
        template = self.files.get(FILES[3], b"").decode("utf-8-sig", "replace")
        self.chat = Chat(os.fspath(source), config, template)
        self.end_token = self.tokenizer.token_to_id(self.chat.special.get("eos_token") or "")

    def encode_batch(self, texts: Sequence[str], special: bool) -> list[tuple[Array, Array]]:
        return [
            (np.array(e.ids, np.int32), np.array([end for _, end in e.offsets], np.int64))
            for e in self.tokenizer.encode_batch(list(texts), add_special_tokens=special)
        ]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Array]:
        # An encoding takes over a hundred times its text's memory. So a long text goes in pieces,
        # each with enough of its neighbours that the tokens at its ends are the whole text's.
        probe = self.tokenizer.encode("a")
        added = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is None]
        first = next(i for i in itertools.count() if i not in added)
        yield np.array(probe.ids[:first], np.int32)
        pieces = _pieces(chunks)
        while batch := list(itertools.islice(pieces, _PIECES)):
            encoded = self.encode_batch([text for text, _, _ in batch], special=False)
            for (_, start, stop), (ids, ends) in zip(batch, encoded, strict=True):
                yield ids[(start < ends) & (ends <= stop)]
        yield np.array([probe.ids[i] for i in added[first:]], np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids)))


def _pieces(chunks: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Overlapping stretches of a text, each with the bounds of the part that is its own."""
    text, start = "", -1
    for chunk in chunks:
        text += chunk
        while len(text) > start + 2 * _PIECE + _MARGIN:
            seam = _SEAM.search(text, start + _PIECE, start + 2 * _PIECE)
            stop, left = seam.end() if seam else start + _PIECE, max(0, start - _MARGIN)
            yield text[left : stop + _MARGIN], start - left, stop - left
            start = stop
        left = max(0, start - _MARGIN)
        text, start = text[left:], start - left
    yield text, start, len(text)


def read_tokenizer(source: Source) -> Tokenizer | None:
    """`source` is "bytes", a tokenizer.json, or a folder or hub repository that may have one."""
    if os.fspath(source) == "bytes":
        return Bytes()
    if (file := expand(source)).is_file():
        return HuggingFace(file.parent, file)
    path = fetch(source, FILES[0])
    return HuggingFace(source, path) if path else None
