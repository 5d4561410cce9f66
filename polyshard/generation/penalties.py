"""Penalties, bans and forced tokens, which the host turns into sparse edits of the logits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from polyshard.core.backend import Array
from polyshard.weights.sources.generation_config import Penalties


class Draw(Protocol):
    """One sample that is being generated. It is hashed by identity, and its text only grows."""

    @property
    def text(self) -> list[int]:
        """The decoder's tokens so far."""

    @property
    def prompt(self) -> Array: ...

    @property
    def opening(self) -> int:
        """How many tokens of `text` were given."""

    @property
    def limit(self) -> int:
        """The most tokens that `text` may have."""

    @property
    def stream(self) -> int:
        """The sample's part of the address of its noise."""


class _Edit(NamedTuple):
    """A change to some tokens' logits: the bias is added, and then a factor chosen by the sign."""

    tokens: Sequence[int] | Array
    bias: float = 0.0
    if_negative: float = 1.0
    if_positive: float = 1.0


class _Index:
    """The distinct tokens and the n-grams of a growing text. Each token is read only once."""

    def __init__(self, size: int) -> None:
        self.size, self.length = size, 0
        self.tokens: Array = np.zeros(0, np.int64)
        self._seen: set[int] = set()
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)

    def read(self, text: list[int]) -> _Index:
        if new := set(text[self.length :]) - self._seen:
            self._seen |= new
            self.tokens = np.sort(np.append(self.tokens, list(new)), kind="stable")
        if self.size:
            for last in range(max(self.length, self.size - 1), len(text)):
                self._followers[tuple(text[last - self.size + 1 : last])].append(text[last])
        self.length = len(text)
        return self

    def repeats_after(self, text: list[int]) -> list[int]:
        """Return the tokens with which `text` would end in one of the n-grams."""
        return self._followers.get(_ending(text, self.size - 1), []) if self.size else []


class Penalizer:
    """The host's part of applying `Penalties` to the rows of a step."""

    def __init__(self, penalties: Penalties, ends: Sequence[int], vocab_size: int) -> None:
        self.penalties, self.ends, self.vocab_size = penalties, sorted(set(ends)), vocab_size
        changed = penalties.model_dump(exclude_defaults=True).keys()
        forcing = {"forced_bos_token_id", "forced_eos_token_id"}
        self.has_edits, self.forces = bool(changed - forcing), bool(changed & forcing)
        self._indexes: WeakKeyDictionary[Draw, tuple[_Index, _Index]] = WeakKeyDictionary()

        # Biases and bans are found by the tokens that must precede them.
        self._after: defaultdict[tuple[int, ...], list[_Edit]] = defaultdict(list)
        for ids, bias in {tuple(ids): bias for ids, bias in penalties.sequence_bias}.items():
            self._after[ids[:-1]].append(_Edit(ids[-1:], bias))
        banned: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        banned[()] = self._known(penalties.suppress_tokens)
        for *before, token in penalties.bad_words_ids:
            if before or token not in ends:
                banned[tuple(before)].append(token)
        for ids, tokens in banned.items():
            self._after[ids].append(_Edit(np.array(tokens, np.int64), -np.inf))
        self._lengths = {len(before) for before in self._after}

    def edits(self, draws: Sequence[Draw], rows: int) -> list[Array]:
        """Return distinct cells of the flattened logits, and for each the numbers of its `_Edit`.

        They are padded to one of a few sizes with cells beyond the logits.
        """
        found = [(row, edit) for row, draw in enumerate(draws) for edit in self._edits_of(draw)]
        counts = [len(edit.tokens) for _, edit in found]
        parts = [np.asarray(edit.tokens, np.int64) + row * self.vocab_size for row, edit in found]
        cells = np.concatenate([np.zeros(0, np.int64), *parts])
        order = cells.argsort(kind="stable")  # which is quick on sorted runs
        cells = cells[order]
        numbers = np.array([edit[1:] for _, edit in found], np.float32).reshape(-1, 3)
        numbers = numbers.repeat(counts, 0).take(order, 0)
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))

        size = 16 * rows
        while size < len(firsts):
            size *= 4
        padded, table = np.arange(size) + rows * self.vocab_size, np.ones((size, 3), np.float32)
        padded[: len(firsts)] = cells[firsts]
        table[: len(firsts), 0] = np.add.reduceat(numbers[:, 0], firsts)
        table[: len(firsts), 1:] = np.multiply.reduceat(numbers[:, 1:], firsts)
        table[table[:, 0] == -np.inf, 1:] = 1  # no factor lifts a ban
        return [padded, table]

    def forced(self, draws: Sequence[Draw], rows: int) -> Array:
        """Return the token that each row must take, or -1, as [rows, 1]."""
        first, lasts = self.penalties.forced_bos_token_id, self.penalties.forced_eos_token_id
        tokens = np.full((rows, 1), -1, np.int64)
        for row, draw in enumerate(draws):
            if lasts and len(draw.text) == draw.limit - 1:
                tokens[row] = min(lasts)
            elif first is not None and len(draw.text) == 1:
                tokens[row] = first
        return tokens

    def _edits_of(self, draw: Draw) -> Iterator[_Edit]:
        rules, text = self.penalties, draw.text
        if draw not in self._indexes:
            source = _Index(rules.encoder_no_repeat_ngram_size).read(draw.prompt.tolist())
            self._indexes[draw] = source, _Index(rules.no_repeat_ngram_size)
        source, own = self._indexes[draw]
        own.read(text)

        for length in self._lengths:
            if length <= len(text):
                yield from self._after.get(_ending(text, length), [])
        if (reward := rules.encoder_repetition_penalty) != 1:
            yield _Edit(source.tokens, if_negative=1 / reward, if_positive=reward)
        if (penalty := rules.repetition_penalty) != 1:
            yield _Edit(own.tokens, if_negative=penalty, if_positive=1 / penalty)
        if repeats := source.repeats_after(text) + own.repeats_after(text):
            yield _Edit(repeats, -np.inf)

        new = len(text) - draw.opening
        least = rules.min_new_tokens
        if new < (rules.min_length - draw.opening if least is None else least):
            yield _Edit(self.ends, -np.inf)
        if rules.exponential_decay_length_penalty:
            start, base = rules.exponential_decay_length_penalty
            if new > start:  # the logit rises by its magnitude times (growth - 1)
                growth = np.exp(min((new - start) * np.log(base), 60))
                yield _Edit(self.ends, if_negative=2 - growth, if_positive=growth)
        is_first_forced = draw.opening == 1 and rules.forced_bos_token_id is not None
        if new == (1 if is_first_forced else 0):
            yield _Edit(self._known(rules.begin_suppress_tokens), -np.inf)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Leave out suppressed tokens that the model lacks, as transformers does."""
        return [token for token in tokens if 0 <= token < self.vocab_size]


def _ending(text: list[int], length: int) -> tuple[int, ...]:
    return tuple(text[-length:]) if length else ()
