"""Scoring a step's completions with a user's reward functions and reward models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyshard.core.backend import Array
from polyshard.models.interface.model import Model
from polyshard.rollouts.episodes import Episode
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.users_code import function_of
from polyshard.weights.sources.store import Store


class TrainerState(NamedTuple):
    """The progress of a run, under the names that a reward function of TRL's reads."""

    global_step: int  # the number of steps that have been taken
    max_steps: int


class Scores(NamedTuple):
    """The rewards of all replicas' completions. They are the same on every rank."""

    values: Array  # [prompts in the order of their places, completions, rewards], NaN for None
    metrics: dict[str, float]  # the mean of what was given to `log_metric`, by name
    # What was given to `log_extra` for each of this replica's groups, on the rank that leads it.
    extras: list[dict[str, list[Any]]]


class Rewards:
    """The rewards of a run. `models` has the open store of each that is a model."""

    def __init__(
        self,
        rewards: Sequence[str],
        model: Model,
        tokenizer: Tokenizer | None,
        models: Mapping[str, Store],
        micro_batch_size: int,
        beat: Callable[[str], None],
    ) -> None:
        self.mesh, self.tokenizer = model.mesh, tokenizer
        self.functions = [function_of(name) for name in rewards]
        self.names = [function.__name__ for function in self.functions]

    def score(self, groups: Sequence[Sequence[Episode]], state: TrainerState) -> Scores:
        """Score this replica's groups, each of which has one prompt. Every rank calls this."""
        found = []
        for group in groups if self.mesh.leads_replica else ():
            row = group[0].prompt.row
            given = {name: [x] * len(group) for name, x in row.columns.items()}
            given["prompts"] = [row.prompt] * len(group)
            given["completions"] = [episode.completion(self.tokenizer) for episode in group]
            given["completion_ids"] = [episode.ids for episode in group]
            found.append([function(**given) for function in self.functions])
        values = [x for each in self.mesh.world.exchange(found) for x in each]
        return Scores(np.array(values, np.float64).transpose(0, 2, 1), {}, [{} for _ in groups])
