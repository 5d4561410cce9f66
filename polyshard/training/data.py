"""Training samples, and an order for them that depends on the seed and the step alone."""

from __future__ import annotations

import difflib
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from polyshard.core import addressed
from polyshard.core.backend import Array
from polyshard.core.batch import IGNORE, Sample, shift, within_documents
from polyshard.core.errors import InputError
from polyshard.core.layers import check_ids
from polyshard.training.text import read_lines
from polyshard.weights.tokenizer import Tokenizer

Row: TypeAlias = tuple[Array, Array, Array]  # token ids, their positions, their targets


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Windows:
    """A text cut into samples of `length` tokens. Every token but the first is a target once."""

    def __init__(self, tokens: Array, length: int) -> None:
        self.tokens, self.length = tokens, length

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.length)

    def __getitem__(self, index: int) -> Row:
        window = self.tokens[index * self.length :][: self.length + 1].astype(np.int64)
        return window[:-1], np.arange(len(window) - 1), window[1:]


def read_text(path: Path, tokenizer: Tokenizer, vocab_size: int, length: int) -> Dataset:
    text = "".join(read_lines(path))
    if re.match(r'[\s\[]*\{[^\n]*"input_ids"\s*:', text):
        raise InputError(f"{path} seems to hold token ids; put one row a line in a .jsonl file")
    tokens = np.array(tokenizer.encode(text), np.int32)
    if len(tokens) < 2:
        raise InputError(f"{path} has {len(tokens)} token(s); training needs at least 2")
    if tokens.max() >= vocab_size:
        raise InputError(
            f"{path} has token id {tokens.max()}, outside the model's vocabulary of {vocab_size}; "
            f"use the model's own tokenizer, or a model.vocab_size of {tokenizer.vocab_size}"
        )
    return Windows(tokens, length)


def read_rows(path: Path, vocab_size: int, length: int, limit: str) -> Dataset:
    """One sample a line. `limit` says where `length` comes from, and what to do about it."""
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                rows.append(_parse_row(line, vocab_size))
                if (tokens := max(len(rows[-1][0]), rows[-1][1].max() + 1)) > length:
                    raise InputError(f"has {tokens} tokens, more than {limit}")
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise InputError(f'{path} has no rows; write one {{"input_ids": [1, 2, 3]}} a line')
    if all((targets == IGNORE).all() for _, _, targets in rows):
        raise InputError(f"{path} has nothing to predict; give a row 2 tokens, and a second label")
    return rows


def _parse_row(line: str, vocab_size: int) -> Row:
    example = 'write each row like {"input_ids": [1, 2, 3]}'
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"is not JSON ({getattr(error, 'msg', 'too deep or long')}); {example}"
        ) from None
    if not isinstance(row, dict) or "input_ids" not in row:
        raise InputError(f"has no input_ids; {example}")
    ids = _integers(row, "input_ids")
    defaults = {"labels": ids, "position_ids": np.arange(len(ids)), "attention_mask": np.ones(1)}
    for key in row.keys() - defaults.keys() - {"input_ids"}:  # others may be the user's notes
        if (meant := _misspelt(key, tuple(defaults))) and meant not in row:
            raise InputError(f"has {key!r}, which would be ignored; did you mean {meant!r}?")
    labels, positions, mask = (
        default if row.get(key) is None else _integers(row, key, len(ids))
        for key, default in defaults.items()
    )
    if positions.min() < 0:
        raise InputError("has negative position_ids; count each document's from 0")
    if (mask != 1).any():
        raise InputError(
            "has padding in its attention_mask; rows may differ in length, so remove it"
        )
    check_ids(ids, vocab_size, "token id")
    check_ids(labels[labels != IGNORE], vocab_size, "label")
    return ids, positions, within_documents(shift(labels), positions)


@functools.lru_cache
def _misspelt(key: str, keys: tuple[str, ...]) -> str | None:
    return next(iter(difflib.get_close_matches(key.lower(), keys, cutoff=0.8)), None)


def _integers(row: dict[str, Any], key: str, length: int | None = None) -> Array:
    values = row[key]
    if (
        not isinstance(values, list)
        or not values
        or any(type(v) is not int or abs(v) >> 62 for v in values)
    ):
        raise InputError(f"{key} must be a list of one or more integers, such as [1, 2, 3]")
    if length not in (None, len(values)):
        raise InputError(f"has {len(values)} {key} for {length} input_ids; give one for each")
    return np.array(values, np.int64)


def step_samples(dataset: Dataset, seed: int, step: int, batch_size: int) -> Sequence[Sample]:
    """The samples of `step`, from 1. Each epoch is a fresh shuffle; a batch may span two."""
    samples = []
    for number in range(batch_size):
        epoch, place = divmod((step - 1) * batch_size + number, len(dataset))
        samples.append(Sample(number, *dataset[int(_order(seed, epoch, len(dataset))[place])]))
    return samples


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, size: int) -> Array:
    return addressed.permutation(addressed.key(seed, "epoch", epoch), size)
