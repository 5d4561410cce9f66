"""The completions that a target samples during its steps: their record, and where two part."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from polyshard.core.backend import Array
from polyshard.generation.settings import Generation
from polyshard.objectives.preparation import Preparation
from polyshard.rollouts.episodes import Episode, noise_of

Address = tuple[int, int]  # a prompt's place in its step, and a completion's number for that prompt


@dataclass
class Completion:
    """One completion. `logprobs` and `noise` are None for an id that was not sampled."""

    place: int
    number: int
    prompt: list[int]
    source: list[int] | None  # an encoder's ids
    ids: list[int]
    logprobs: list[float | None]
    noise: list[float | None]  # that was added to each log-probability, to draw the largest sum
    is_truncated: bool
    messages: list[dict[str, Any]] | None
    # Of the completion that was trained on, which may be another target's. NaN stands for None.
    rewards: list[float] = field(default_factory=list)


def write(folder: Path, step: int, rank: int, completions: Sequence[Completion]) -> None:
    text = json.dumps(list(map(asdict, completions)), default=str)
    (folder / f"{step}-{rank}.json").write_text(text, encoding="utf-8")


def read(folder: Path, step: int) -> dict[Address, Completion]:
    """Return all replicas' completions of one step, in the order of their addresses."""
    records = (x for path in folder.glob(f"{step}-*.json") for x in json.loads(path.read_bytes()))
    return dict(sorted(((x["place"], x["number"]), Completion(**x)) for x in records))


class Follower:
    """The hooks that record what a preparation samples, and then give it the leader's completions.

    So all targets train on the same tokens, even where rounding has changed a draw.
    """

    def __init__(self, preparation: Preparation, leader: Path | None) -> None:
        self.leader = leader  # the folder of its trace. None if this target leads
        self.own: list[Completion] = []
        self.theirs: dict[Address, Completion] = {}
        preparation.on_sampled = self._exchange
        preparation.on_scored = self._note_rewards

    def begin_step(self, number: int) -> None:
        self.own, self.theirs = [], read(self.leader, number) if self.leader else {}

    def _exchange(self, episodes: Sequence[Episode], settings: Generation) -> None:
        for episode in episodes:
            prompt = episode.prompt
            own = Completion(
                place=prompt.place,
                number=episode.number,
                prompt=prompt.input_ids.tolist(),
                source=prompt.source.input_ids.tolist() if prompt.source else None,
                ids=episode.ids,
                logprobs=episode.logprobs,
                noise=[
                    None if logprob is None else noise_of(episode, i, settings)
                    for i, logprob in enumerate(episode.logprobs)
                ],
                is_truncated=episode.is_truncated,
                messages=episode.messages,
            )
            self.own.append(own)
            theirs = self.theirs.get((own.place, own.number), own)
            if theirs.ids != own.ids:
                episode.ids, episode.logprobs = theirs.ids, theirs.logprobs
                episode.is_truncated, episode.messages = theirs.is_truncated, theirs.messages

    def _note_rewards(self, values: Array) -> None:
        for own in self.own:
            own.rewards = values[own.place, own.number].tolist()


class Parting(NamedTuple):
    """The first token at which two targets' samples of one completion differ."""

    address: Address
    token: int
    # Between the two winning sums of log-probability and noise. In a near tie it is only rounding,
    # and it is infinite if either side has no sampled token there.
    gap: float

    def __str__(self) -> str:
        place, number = self.address
        return f"token {self.token + 1} of completion {number + 1} of prompt {place + 1}"


def compare(
    first: Mapping[Address, Completion], second: Mapping[Address, Completion]
) -> tuple[list[tuple[float, float]], list[Parting]]:
    """Return both log-probabilities of each token before any parting, and the partings."""
    pairs, partings = [], []
    for address in sorted(first.keys() | second.keys()):
        if address not in first or address not in second:
            partings.append(Parting(address, 0, math.inf))
            continue
        a, b = first[address], second[address]
        is_same = [x == y for x, y in zip(a.ids, b.ids, strict=False)]
        shared = [*is_same, False].index(False)
        both = zip(a.logprobs[:shared], b.logprobs[:shared], strict=True)
        pairs += [(x, y) for x, y in both if x is not None and y is not None]
        if a.ids != b.ids:
            gap = abs(_winning_sum(a, shared) - _winning_sum(b, shared))
            partings.append(Parting(address, shared, math.inf if math.isnan(gap) else gap))
    return pairs, partings


def _winning_sum(completion: Completion, token: int) -> float:
    """Return a token's log-probability plus its noise, or NaN if none was sampled there."""
    if token == len(completion.ids):
        return math.nan
    logprob, noise = completion.logprobs[token], completion.noise[token]
    return math.nan if logprob is None or noise is None else logprob + noise
