"""Sampling a replica's completions with the model that trains, and making samples of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.random import addressed
from polyshard.generation.decoding import own_stream
from polyshard.generation.prompts import Order, Request
from polyshard.generation.settings import Generation
from polyshard.models.interface.model import Model
from polyshard.tokenization.tokenizer import Tokenizer

VALIDATION = 0  # stands for the step in a validation, so that all validations have the same noise


@dataclass(eq=False)
class Episode:
    """One completion of a prompt. It is the same on all ranks of its replica."""

    prompt: Sample  # from `prompt_sample`
    number: int  # among that prompt's completions
    room: int  # the most tokens that it may have
    ids: list[int] = field(default_factory=list)
    # The sampler's log-probability of each id, or None for one that a tool gave, which has no loss.
    logprobs: list[float | None] = field(default_factory=list)
    is_truncated: bool = False  # whether it ran out of room before an end token
    messages: list[dict[str, Any]] | None = None  # if it has been read as calls of tools

    def completion(self, tokenizer: Tokenizer | None) -> Any:
        """Return the completion as a reward function gets it: text, or for a chat messages."""
        if self.messages is not None:
            return self.messages
        text = tokenizer.decode(self.ids) if tokenizer else None
        return [{"role": "assistant", "content": text}] if self.prompt.row.is_chat else text


def sampling(model: Model, step: int, temperature: float) -> Generation:
    """Return the settings that sample one step's completions from the model's own distribution."""
    seed = addressed.key(model.seed, "completions", step)
    return Generation(temperature=float(temperature), seed=seed, logprobs=True)


def extend(model: Model, episodes: Sequence[Episode], settings: Generation) -> None:
    """Sample each episode up to its next end token. Every rank calls this, even with none.

    A token's noise depends on the seed, the step, the prompt's place in the step, the episode's
    number and the token's position. No layout or batch size changes any of them.
    """
    for token in own_stream(model, _requests(episodes), settings):
        episode = episodes[token.row]
        episode.ids.append(token.id)
        episode.logprobs.append(token.logprob)
        episode.is_truncated = token.finish == "length"


def _requests(episodes: Sequence[Episode]) -> Iterator[Request]:
    """Yield a request for each run of episodes that have the same tokens so far."""
    runs = itertools.groupby(enumerate(episodes), lambda x: (x[1].prompt.place, x[1].ids[:]))
    for (place, written), members in runs:
        rows, alike = zip(*members, strict=True)
        prompt = (alike[0].prompt.source or alike[0].prompt).input_ids
        streams = (addressed.key(place, episode.number) for episode in alike)
        orders = [Order(row, 0, stream) for row, stream in zip(rows, streams, strict=True)]
        text = np.concatenate([prompt, np.array(written, np.int64)])
        yield Request(text, orders, alike[0].room - len(written))


def noise_of(episode: Episode, index: int, settings: Generation) -> float:
    """Return the Gumbel noise with which an episode's token at `index` has won its draw."""
    prompt = episode.prompt
    stream = addressed.key(prompt.place, episode.number)
    draw = addressed.key(settings.seed or 0, stream, len(prompt.input_ids) + index)
    number = addressed.uniform(addressed.splitmix64(draw, episode.ids[index]))
    return float(-np.log(-np.log(number.item())))


def documents_of(episodes: Sequence[Episode]) -> Sample:
    """Return one prompt's episodes as the documents of a sample, with the sampled ids as targets.

    An episode's last token is a target only, since nothing follows it.
    """
    prompt = episodes[0].prompt
    ids, targets, lengths = [], [], []
    for episode in episodes:
        is_sampled = [logprob is not None for logprob in episode.logprobs]
        ids += [prompt.input_ids, np.array(episode.ids[:-1], np.int64)]
        targets += [
            np.full(len(prompt.input_ids) - 1, IGNORE),
            np.where(is_sampled, episode.ids, IGNORE),
        ]
        lengths.append(len(prompt.input_ids) + len(episode.ids) - 1)
    source = prompt.source
    if source:
        count = len(episodes)
        tiled = (np.tile(x, count) for x in (source.input_ids, source.position_ids))
        source = Sample(prompt.place, next(tiled), next(tiled), source.lengths * count)
    positions = np.concatenate([np.arange(length) for length in lengths])
    return Sample(
        prompt.place,
        np.concatenate(ids),
        positions,
        tuple(lengths),
        np.concatenate(targets),
        source,
    )
