"""Data sets of prompts, for an objective whose model writes the answers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.errors import InputError
from polyshard.data.cache import Tokens
from polyshard.data.records import from_record
from polyshard.data.samples import Dataset
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec


@dataclass(frozen=True)
class PromptRow:
    """The `row` of a sample that is a prompt."""

    name: str  # its file and line, for an error's message
    prompt: Any  # a text, a list of messages, or for a row of token ids a list of those
    room: int  # the most tokens that an answer may have, within the limit on a row's length
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's others
    options: Mapping[str, Any] = field(default_factory=dict)  # of its chat template, such as tools

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], Mapping)


def prompt_sample(spec: Spec, place: int, ids: Array, row: PromptRow) -> Sample:
    """Return a prompt as the model reads it before an answer's first token. It has no target."""
    source = None
    if isinstance(spec, EncoderDecoderSpec):
        source = Sample(place, ids, np.arange(len(ids)), (len(ids),))
        ids = np.array([spec.start_token])
    targets = np.full(len(ids), IGNORE)
    return Sample(place, ids, np.arange(len(ids)), (len(ids),), targets, source, row=row)


def room_after(spec: Spec, prompt_lengths: Array, length: int) -> Array:
    """Return the most tokens that can follow each prompt, if a sequence may have `length`."""
    if isinstance(spec, EncoderDecoderSpec):  # whose prompt and answer are two sequences
        return np.where(prompt_lengths <= length, length, 0)
    return (length - prompt_lengths).clip(0)


class Prompts(Dataset):
    """The `chosen` rows, each a sample that is a prompt and has all of `columns`.

    A prompt that leaves no room within `length` tokens is dropped, or else refused with `refusal`.
    """

    def __init__(
        self,
        tokens: Tokens,
        chosen: Array,
        spec: Spec,
        length: int,
        *,
        refusal: str | None,
        columns: Collection[str],
        answer_length: int,
    ) -> None:
        self.tokens, self.spec, self.length, self.columns = tokens, spec, length, columns
        lengths = np.diff(tokens.ends, prepend=0)
        rooms = room_after(spec, lengths, length)
        full, kept = chosen & (rooms == 0), chosen & (rooms > 0)
        super().__init__(tokens.digest, int(lengths[kept].sum()), {"seq_len": length})
        self.kept, self.has_chats = np.flatnonzero(kept), tokens.has_chats
        self.lengths, self.rooms = lengths[kept], rooms[kept]
        if full.any():
            first = tokens.place(full.argmax())
            if refusal:
                raise InputError(f"{first}: has a prompt of {lengths[full][0]} tokens, {refusal}")
            self.settings["overlong"] = "drop"
            self.notes.append(
                f"{full.sum():,} prompt(s) with no room for an answer within {length:,} tokens "
                f"dropped, the first at {first}"
            )
        if (tight := kept & (rooms < answer_length)).any():
            self.notes.append(
                f"{tight.sum():,} prompt(s) with room for fewer than {answer_length:,} more tokens "
                f"within {length:,} (for {rooms[tight].min():,} at the least), the first at "
                f"{tokens.place(tight.argmax())}"
            )

    def __len__(self) -> int:
        return len(self.kept)

    def sample(self, index: int, place: int) -> Sample:
        tokens, number = self.tokens, int(self.kept[index])
        start = tokens.ends[number - 1] if number else 0
        ids = tokens.ids[start : tokens.ends[number]].astype(np.int64)
        given, filled, options = from_record(tokens.record(number))
        row = PromptRow(
            name=tokens.place(number),
            prompt=ids.tolist() if given is None else given,
            room=int(room_after(self.spec, np.array(len(ids)), self.length)),
            columns={name: filled.get(name) for name in sorted(self.columns)},
            options=options,
        )
        return prompt_sample(self.spec, place, ids, row)
