"""Collecting the tokens of samples, which finish in any order, into records in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from polyshard.generation.decoding import Token
from polyshard.generation.settings import Generation
from polyshard.generation.text import Endings


class Record(dict[str, Any]):
    """One sample of one prompt. It is a dict that JSON can write, whose keys are attributes too."""

    row: int  # the index of the prompt
    sample: int  # counts the samples of that prompt from 0
    ids: list[int]  # the new tokens, with the one that ended the sample
    text: str | None  # None without a tokenizer
    finish: str | None  # "stop" or "length", and None until the sample has ended
    logprobs: list[float] | None  # one for each id, if they were asked for

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a record has no {name!r}; it has {', '.join(self)}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class Records:
    """The records of the samples that have begun, each of which is held only until its turn."""

    def __init__(self, settings: Generation, endings: Endings | None) -> None:
        self.settings = settings
        self.endings = endings  # without them, a record has no text
        self.turn = 0  # the index of the next record to hand out
        self.held: dict[int, Record] = {}

    def index(self, token: Token) -> int:
        """Return the place of a token's sample, in the order of rows and then of samples."""
        return token.row * self.settings.n + token.sample

    def add(self, token: Token) -> None:
        index = self.index(token)
        if index not in self.held:
            self.held[index] = Record(
                row=token.row,
                sample=token.sample,
                ids=[],
                text=None,
                finish=None,
                logprobs=[] if self.settings.logprobs else None,
            )
        record = self.held[index]
        record.ids.append(token.id)
        record.finish = token.finish
        if record.logprobs is not None:
            record.logprobs.append(token.logprob)

    def due(self) -> Iterator[Record]:
        """Hand out the finished records that no unfinished one comes before."""
        while self.turn in self.held and self.held[self.turn].finish:
            record = self.held.pop(self.turn)
            if self.endings:
                record.text = self.endings.speller(record.row).text(record.ids)
            self.turn += 1
            yield record
