"""Scoring a step's completions with a user's reward functions and reward models.

A function is called once for each group, on the rank that leads the group's replica. So each
completion is scored once, no result depends on the layout, and an error can name its row.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError, StepFailed
from polyshard.data.samples import Dataset
from polyshard.models.interface.model import Model
from polyshard.rollouts.calling import make_calls, seconds_allowed
from polyshard.rollouts.episodes import Episode
from polyshard.rollouts.reward_functions import Scoring, TrainerState, check_function, keywords_for
from polyshard.rollouts.reward_models import Reader, RewardModel
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.users_code import Recorded, function_of, is_function, name_in_module
from polyshard.weights.sources.store import Store

# The names that a run uses itself. A function that logs under one gets "logged/" before it.
_OWN_METRICS = re.compile(
    r"step|loss|grad_norm|lr|(tokens|flops)_per_s|peak_memory|targets|loss_scale|prompts|val_.*"
    r"|reward|reward_std|frac_reward_zero_std|num_tokens|entropy|kl|cispo_clip_ratio|balance_loss"
    r"|expert_.*|(completions|clip_ratio|sampling|tools)/.*|rewards/.*/(mean|std|clipped_ratio)"
)
_OWN_COLUMNS = re.compile("step|row|prompt|completion|completion_ids|rewards?|advantage")


class Scores(NamedTuple):
    """The rewards of all replicas' completions. They are the same on every rank."""

    values: Array  # [prompts in the order of their places, completions, rewards], NaN for None
    metrics: dict[str, float]  # the mean of what was given to `log_metric`, by name
    # What was given to `log_extra` for each of this replica's groups, on the rank that leads it.
    extras: list[dict[str, list[Any]]]


@dataclass
class _Scored:
    """The rewards of one group, and what its functions have logged."""

    place: int
    rewards: dict[str, list[float]] = field(default_factory=dict)  # by the reward's name
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)


def check_rewards(
    rewards: Sequence[str],
    models: Mapping[str, Store],
    tokenizer: Tokenizer | None,
    datasets: Sequence[Dataset],
) -> None:
    """Refuse a function or a model that could not score the first prompt of a data set."""
    prompts = [dataset.in_order(0, 1)[0] for dataset in datasets]
    for name in rewards:
        if not is_function(name):
            reader = Reader(name, models[name], tokenizer)
            for prompt in prompts:
                reader.read(Episode(prompt, number=0, room=0))
        elif not isinstance(name, Recorded):  # a stored run can be planned without its code
            for columns in [prompt.row.columns for prompt in prompts] or [None]:
                check_function(name, columns)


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
        self.mesh, self.tokenizer, self.beat = model.mesh, tokenizer, beat
        self.names: list[str] = []  # in metrics
        self.functions: dict[str, Callable[..., Any]] = {}
        self.models: dict[str, RewardModel] = {}
        for given in rewards:
            self.names.append(name := _unique(_name_of(given), self.names))
            if is_function(given):
                self.functions[name] = function_of(given, "train.rewards")
            else:
                reader = Reader(given, models[given], tokenizer)
                self.models[name] = RewardModel(reader, models[given], self.mesh, micro_batch_size)

    def score(self, groups: Sequence[Sequence[Episode]], state: TrainerState) -> Scores:
        """Score this replica's groups, each of which has one prompt. Every rank calls this."""
        mesh, own = self.mesh, [_Scored(group[0].prompt.place) for group in groups]
        for name in self.models:
            self._run_model(name, groups, own)
        mesh.world.exchange(None)  # so that no rank's watchdog is ahead of the functions' deadline
        self.beat("waiting for the reward functions")
        if not mesh.leads_replica:
            groups, own = [], []
        self._together(lambda: self._call_functions(groups, state, own))

        shares = mesh.world.exchange([(x.place, x.rewards, x.metrics) for x in own])
        every = sorted((_Scored(*x) for share in shares for x in share), key=lambda x: x.place)
        values = np.array([[x.rewards[name] for name in self.names] for x in every], np.float64)
        logged = defaultdict(list)
        for name, value in (metric for x in every for metric in x.metrics):
            logged[name].append(value)
        means = {name: sum(x / len(each) for x in each) for name, each in logged.items()}
        return Scores(values.transpose(0, 2, 1), means, [x.extras for x in own])

    def _call_functions(
        self, groups: Sequence[Sequence[Episode]], state: TrainerState, own: Sequence[_Scored]
    ) -> None:
        made = []
        for group, scored in zip(groups, own, strict=True):
            keywords = keywords_for(group, self.tokenizer, state)
            for name, function in self.functions.items():
                label = f"the reward {name}, called for {group[0].prompt.row.name},"
                made.append((name, scored, Scoring(label, function, keywords)))
        calls = [scoring.call for _, _, scoring in made]
        make_calls(calls, seconds_allowed(self.mesh))
        if failed := next((call for call in calls if call.failure), None):
            fix = "correct it" if failed.timed_out_after is None else "correct it, or raise that"
            raise StepFailed(f"{failed.failure}; {fix}")
        for name, scored, scoring in made:
            scored.rewards[name] = scoring.rewards()
            scored.metrics += [(_apart(key, _OWN_METRICS), x) for key, x in scoring.metrics]
            for column, values in scoring.extras().items():
                scored.extras[_unique(_apart(column, _OWN_COLUMNS), scored.extras)] = values

    def _run_model(
        self, name: str, groups: Sequence[Sequence[Episode]], own: Sequence[_Scored]
    ) -> None:
        model, texts = self.models[name], []
        self.beat(f"running the reward model {name}")

        def read() -> None:
            for group, scored in zip(groups, own, strict=True):
                ids, are_cut = zip(*map(model.reader.read, group), strict=True)
                texts.append(ids)
                scored.metrics.append((f"rewards/{name}/clipped_ratio", sum(are_cut) / len(ids)))

        def keep(found: Sequence[list[float]]) -> None:
            for group, scored, values in zip(groups, own, found, strict=True):
                scored.rewards[name] = values
                if not all(map(math.isfinite, values)):
                    raise StepFailed(
                        f"the reward model {name} gave a score that is not finite for "
                        f"{group[0].prompt.row.name}; check its weights, or use a wider precision"
                    )

        self._together(read)
        found = model.scores(texts)
        self._together(lambda: keep(found))

    def _together(self, action: Callable[[], None]) -> None:
        """Run `action`, and if it fails on any rank, raise `StepFailed` on all."""
        failure = None
        try:
            action()
        except (InputError, StepFailed) as error:
            failure = str(error)
        if failures := list(filter(None, self.mesh.world.exchange(failure))):
            raise StepFailed(failures[0])


def _name_of(reward: str) -> str:
    """Return TRL's name for a reward: a function's own, or the last part of a model's."""
    if not is_function(reward):
        return PurePath(reward).name or reward
    own = name_in_module(function_of(reward, "train.rewards")).rpartition(":")[2]
    return own.strip("<>")  # of a lambda, which some trackers would refuse


def _unique(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(x for x in itertools.chain([name], numbered) if x not in taken)


def _apart(name: str, own: re.Pattern[str]) -> str:
    return f"logged/{name}" if own.fullmatch(name) else name
