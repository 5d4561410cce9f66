"""Text to token ids: bytes, or a Hugging Face tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.weights.hub import fetch


class Tokenizer(Protocol):
    vocab_size: int

    def encode(self, text: str) -> Array: ...


class Bytes:
    vocab_size = 256

    def encode(self, text: str) -> Array:
        return np.frombuffer(text.encode(), np.uint8)


class HuggingFace:
    def __init__(self, path: Path) -> None:
        import tokenizers

        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise InputError(
                f"{path} is not a tokenizer ({error}); name a tokenizer.json"
            ) from None
        self.tokenizer.no_truncation()  # a saved tokenizer may carry either setting
        self.tokenizer.no_padding()
        self.vocab_size: int = self.tokenizer.get_vocab_size()

    def encode(self, text: str) -> Array:
        return np.array(self.tokenizer.encode(text).ids, np.int32)


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, a folder with one, or a hub repository."""
    if name == "bytes":
        return Bytes()
    file = Path(name).expanduser()
    path = file if file.is_file() else fetch(name, "tokenizer.json")
    if path is None:
        raise InputError(f'{name} has no tokenizer.json; set data.tokenizer to one, or to "bytes"')
    return HuggingFace(path)
