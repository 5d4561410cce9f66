"""Between text and token ids: bytes, or a Hugging Face tokenizer."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from polyshard.core.errors import InputError
from polyshard.weights.chat import render_chat
from polyshard.weights.hub import Source, expand, fetch

_PIECE, _MARGIN = 1 << 18, 1 << 10  # characters
_SEAM = re.compile(r"\S(?=\s)")  # the end of a word


class Tokenizer(Protocol):
    vocab_size: int

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """A prompt for the assistant's next turn. A message has a `role` and a `content`."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""


class Bytes:
    vocab_size = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        raise InputError("the bytes tokenizer has no chat template; give the prompt as plain text")

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i if i < 256 else 0xFF for i in ids).decode(errors="replace")


class HuggingFace:
    def __init__(self, source: Source, path: Path) -> None:
        import tokenizers

        self.source = source
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise InputError(
                f"{path} is not a tokenizer ({error}); name a tokenizer.json"
            ) from None
        self.tokenizer.no_truncation()  # a saved tokenizer may carry either setting
        self.tokenizer.no_padding()
        self.vocab_size: int = self.tokenizer.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        if len(text) <= _PIECE:
            return list(self.tokenizer.encode(text).ids)
        # An encoding takes over a hundred times its text's memory. So a long text goes in pieces,
        # each with enough of its neighbours that the tokens at its ends are the whole text's.
        probe = self.tokenizer.encode("a")
        first, last = (
            mask.index(0) for mask in (probe.special_tokens_mask, probe.special_tokens_mask[::-1])
        )
        ids, start = probe.ids[:first], 0
        while start < len(text):
            seam = _SEAM.search(text, start + _PIECE)
            stop, left = seam.end() if seam else len(text), max(0, start - _MARGIN)
            piece = self.tokenizer.encode(text[left : stop + _MARGIN], add_special_tokens=False)
            places = (left + offsets[0] for offsets in piece.offsets)
            is_last = stop == len(text)
            ids += [
                i
                for i, at in zip(piece.ids, places, strict=True)
                if start <= at and (at < stop or is_last)
            ]
            start = stop
        return [*ids, *probe.ids[len(probe.ids) - last :]]

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        text = render_chat(self.source, messages)  # which writes the special tokens itself
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids)))


def load_tokenizer(source: Source) -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, a folder with one, or a hub repository."""
    if os.fspath(source) == "bytes":
        return Bytes()
    if (file := expand(source)).is_file():
        return HuggingFace(file.parent, file)
    if (path := fetch(source, "tokenizer.json")) is None:
        raise InputError(f'{source} has no tokenizer.json; name one as the tokenizer, or "bytes"')
    return HuggingFace(source, path)
