"""GRPO's preparation: sampling the prompts' completions, scoring them, and weighing each token."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.batch.step import Step
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.random import addressed
from polyshard.data.samples import Dataset
from polyshard.objectives.documents import with_shared_prompt
from polyshard.objectives.preparation import Beginning, Preparation, Runner
from polyshard.objectives.starting_weights import StartingWeights
from polyshard.rollouts import statistics
from polyshard.rollouts.episodes import VALIDATION, Episode, documents_of, extend, sampling
from polyshard.rollouts.reward_functions import TrainerState
from polyshard.rollouts.rewards import Rewards, Scores
from polyshard.rollouts.tools import Toolbox

FILE = "groups.json"  # in a checkpoint

# A group's extras, with a value for each target. Three are log-probabilities: the sampler's, the
# trainer's at the time of sampling, and the starting model's.
SAMPLED, OLD, REFERENCE = "sampled", "old", "reference"
ADVANTAGE = "advantage"
# The step divides by its number of targets. WEIGHT turns that into the mean that `loss_type` asks
# for, and SHARE into a mean over completions.
WEIGHT, SHARE = "weight", "share"
TARGETS = "targets"  # among its document extras: the number that each completion has

_RECORDED_GROUPS = 2  # of each step, in the run folder
_VALIDATED_AT_ONCE = 1024  # completions, by each replica


@dataclass
class _Kept:
    """The groups that later iterations train on again, in a form that JSON can hold."""

    key: int = 0  # a hash of their prompts, and of the settings that they were made with
    groups: dict[str, Any] = field(default_factory=dict)  # by their places
    metrics: dict[str, float] = field(default_factory=dict)


class Groups(Preparation):
    """The preparation that turns each prompt into a group of scored completions."""

    def __init__(self, runner: Runner, grpo: Any) -> None:
        super().__init__(runner)
        self.grpo, self.model, self.mesh = grpo, runner.model, runner.model.mesh
        self.tokens = 0  # of all prompts and completions so far
        self.kept = _Kept()
        self.steps_done = 0

    def begin(self, beginning: Beginning) -> None:
        grpo, model, self.beginning = self.grpo, self.model, beginning
        tokenizer, beat = beginning.tokenizer, beginning.beat
        size = self.runner.micro_batch_size
        self.rewards = Rewards(grpo.rewards, model, tokenizer, beginning.models, size, beat)
        self.toolbox = Toolbox(grpo.tools, model, tokenizer, beat) if grpo.tools else None
        if beginning.stored and FILE in beginning.stored:
            state = json.loads(beginning.stored[FILE].read_bytes())
            self.tokens, self.steps_done = state["tokens"], state["step"]
            self.kept = _Kept(**state["kept"])
        if grpo.kl_coef and self.runner.start is None:
            beginning.load_starting_model()
            self.runner = replace(self.runner, start=(start := StartingWeights(model)))
            start.hold()

    def before_step(self, local: LocalBatch, number: int) -> LocalBatch:
        iterations, self.steps_done = self.grpo.num_iterations, number - 1
        key = self._key(local, (number - 1) // iterations) if iterations > 1 else None
        if key == self.kept.key:
            self.metrics, self.completions = self.kept.metrics, []
            local = local.map(lambda prompt: _from_json(self.kept.groups[str(prompt.place)]))
        else:
            local = self._new_groups(local, number)
        if key is not None and key != self.kept.key:
            groups = {str(group.place): _as_json(group) for group in local.samples}
            self.kept = _Kept(key, groups, self.metrics)
        if number % iterations == 0:
            self.kept = _Kept()
        self.steps_done = number
        return local

    def validate(self, dataset: Dataset, on_progress: Callable[[int], None]) -> dict[str, float]:
        values, lengths, metrics = [], [], []
        stride = (
            max(1, _VALIDATED_AT_ONCE // self.grpo.num_generations) * self.mesh.batch_group.size
        )
        for start in range(0, len(dataset), stride):
            prompts = dataset.in_order(start, stride)
            groups, scores = self._play(LocalBatch.of(self.mesh, prompts), VALIDATION)
            values.append(scores.values)
            lengths.append(self._lengths(groups))
            metrics.append((len(prompts), scores.metrics))
            on_progress(start + len(prompts))
        found = statistics.weighted_means(metrics) | self._measured(
            np.concatenate(values), np.concatenate(lengths)
        )
        return {"loss": -found["reward"]} | found

    def files(self) -> dict[str, bytes]:
        groups = self.kept.groups
        if groups:
            shares = self.mesh.batch_group.exchange(groups)
            groups = {place: group for share in shares for place, group in share.items()}
        kept = vars(replace(self.kept, groups=groups))
        state = {"step": self.steps_done, "tokens": self.tokens, "kept": kept}
        return {FILE: json.dumps(state).encode()}

    def _play(self, prompts: LocalBatch, number: int) -> tuple[list[list[Episode]], Scores]:
        """Sample and score the completions of this replica's prompts."""
        grpo = self.grpo
        groups = [
            [
                Episode(prompt, i, min(grpo.max_completion_length, prompt.row.room))
                for i in range(grpo.num_generations)
            ]
            for prompt in prompts.samples
        ]
        episodes = [episode for group in groups for episode in group]
        settings, of_tools = sampling(self.model, number, grpo.temperature), {}
        with self.runner.hooks.span("sample completions"):
            if self.toolbox:
                of_tools = self.toolbox.play(episodes, settings)
            else:
                extend(self.model, episodes, settings)
        self.on_sampled(episodes, settings)
        with self.runner.hooks.span("score completions"):
            scores = self.rewards.score(groups, TrainerState(self.steps_done, self.beginning.steps))
        self.on_scored(scores.values)
        self.beginning.beat(f"step {number}" if number else "validating")
        return groups, scores._replace(metrics=scores.metrics | of_tools)

    def _lengths(self, groups: Sequence[Sequence[Episode]]) -> Array:
        """Return `statistics.LENGTHS` for all replicas' completions, as [prompts, completions]."""
        own = [[statistics.lengths_of(episode) for episode in group] for group in groups]
        shares = self.mesh.batch_group.exchange(own)
        every = [list(map(tuple, group)) for share in shares for group in share]
        return np.array(every, statistics.LENGTHS)

    def _measured(self, values: Array, lengths: Array) -> dict[str, float]:
        weights = self.grpo.reward_weights
        of_rewards = statistics.reward_metrics(values, weights, self.rewards.names)
        return of_rewards | statistics.length_metrics(lengths)

    def _new_groups(self, prompts: LocalBatch, number: int) -> LocalBatch:
        grpo = self.grpo
        groups, scores = self._play(prompts, number)
        lengths = self._lengths(groups)
        self.tokens += int(lengths["with_prompt"].sum())
        self.metrics = scores.metrics | self._measured(scores.values, lengths)
        self.metrics["num_tokens"] = self.tokens

        totals = statistics.total_rewards(scores.values, grpo.reward_weights)
        advantages = statistics.advantages(totals, grpo.scale_rewards)
        self.completions = self._records(groups, scores, totals, advantages)
        counts = lengths["sampled"] * ~(lengths["is_truncated"] & grpo.mask_truncated_completions)
        shares = counts.sum() / (counts.size * counts.clip(1))
        weights = np.ones_like(shares)
        if grpo.loss_type == "grpo":
            weights = shares
        elif grpo.loss_type == "dr_grpo":
            weights *= counts.mean() / grpo.max_completion_length

        of_completions = {ADVANTAGE: advantages, WEIGHT: weights, SHARE: shares}
        samples = [self._group(group, counts, of_completions) for group in groups]
        local = replace(prompts, samples=samples, template=samples[0])
        if grpo.kl_coef:
            local = self._with_log_probs(local, REFERENCE)
        return self._with_log_probs(local, OLD) if grpo.num_iterations > 1 else local

    def _group(
        self, episodes: Sequence[Episode], counts: Array, of_completions: dict[str, Array]
    ) -> Sample:
        """Return one prompt's sample. The arrays are [prompts, completions] for the whole step."""
        group = documents_of(episodes)
        assert group.targets is not None
        sampled = [x for episode in episodes for x in episode.logprobs if x is not None]
        extras = {SAMPLED: _at_targets(group, np.array(sampled))}
        for name, values in of_completions.items():
            extras[name] = np.repeat(values[group.place], group.lengths).astype(np.float32)
        is_masked = np.repeat(counts[group.place] == 0, group.lengths)
        targets = np.where(is_masked, IGNORE, group.targets)
        group = with_shared_prompt(group, self.model.spec)
        return replace(
            group, targets=targets, extras=extras, document_extras={TARGETS: counts[group.place]}
        )

    def _with_log_probs(self, local: LocalBatch, name: str) -> LocalBatch:
        """Add the targets' log-probabilities, under the model as it is now or as it began."""
        mesh, ops, recorder = self.mesh, self.mesh.backend, _Recorder(self.grpo.temperature)
        step = Step(objective=recorder, dropout="off", as_base_model=name == REFERENCE)
        self.runner.forward(local, step)

        # Each target is on one context-parallel rank of the last stage, and all ranks get all.
        ends = np.cumsum([group.target_count for group in local.samples])
        values = np.zeros(ends[-1] + 1, np.float32)
        size = self.runner.micro_batch_size
        passes = zip([0, *ends[size - 1 :: size]], recorder.found, strict=False)
        if found := {first + before: x for first, (before, x) in passes if x is not None}:
            places = np.concatenate([at + np.arange(x.shape[0]) for at, x in found.items()])
            values[places] = ops.numpy(ops.concat(list(found.values()), 0))[:, 0]  # in one copy
        values = ops.numpy(mesh.all_reduce(ops.tensor(values), ("cp", "pp")))
        own = iter(np.split(values, ends))
        return local.map(lambda x: replace(x, extras={**x.extras, name: _at_targets(x, next(own))}))

    def _key(self, prompts: LocalBatch, batch: int) -> int:
        """Return a hash that two steps have in common if they may train on the same groups."""
        own = [addressed.key(*(x.source or x).input_ids.tolist()) for x in prompts.samples]
        every = [key for share in self.mesh.batch_group.exchange(own) for key in share]
        settings = {k: x for k, x in vars(self.grpo).items() if k not in ("rewards", "tools")}
        return addressed.key(batch, *every, *self.rewards.names, repr(sorted(settings.items())))

    def _records(
        self, groups: Sequence[Sequence[Episode]], scores: Scores, totals: Array, advantages: Array
    ) -> list[dict[str, Any]]:
        """Return, on rank 0, a record of each completion of the step's first prompts."""
        own = []
        for group, extras in zip(groups, scores.extras, strict=False):
            prompt = group[0].prompt
            if prompt.place >= _RECORDED_GROUPS or not self.mesh.leads_replica:
                break
            for i, episode in enumerate(group):
                rewards = map(statistics.or_none, scores.values[prompt.place, i])
                record = {
                    "row": prompt.row.name,
                    "prompt": prompt.row.prompt,
                    "completion": episode.completion(self.beginning.tokenizer),
                    "completion_ids": episode.ids,
                    "reward": statistics.or_none(totals[prompt.place, i]),
                    "rewards": dict(zip(self.rewards.names, rewards, strict=True)),
                    "advantage": float(advantages[prompt.place, i]),
                }
                own.append(record | {k: x[i] for k, x in extras.items() if k not in record})
        return [record for share in self.mesh.batch_group.exchange(own) for record in share]


@dataclass
class _Recorder:
    """A loss of zero that keeps the log-probabilities of this rank's targets."""

    temperature: float
    # For each micro-batch: the number of its targets that earlier ranks have, and this rank's.
    found: list[tuple[int, Tensor | None]] = field(default_factory=list)
    reports: tuple[str, ...] = ()

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        log_probs = head.token_log_probs(hidden, batch, self.temperature)
        packed = batch.packed
        targets = np.concatenate([sample.targets for sample in batch.samples])
        if packed.shares_rows:
            targets = targets[np.asarray(packed.indices["token_of_row"])]
        before = int((targets[: packed.context.rank * packed.row_count] != IGNORE).sum())
        self.found.append((before, log_probs if batch.target_count else None))
        return head.ops.widen(head.ops.zeros([], hidden))


def _at_targets(group: Sample, values: Array) -> Array:
    """Spread a value for each target over all of a group's tokens."""
    spread = np.zeros(len(group.input_ids), np.float32)
    spread[group.targets != IGNORE] = values
    return spread


def _as_json(group: Sample) -> Any:
    return json.loads(json.dumps(asdict(group), default=np.ndarray.tolist))


def _from_json(values: dict[str, Any]) -> Sample:
    return Sample(
        values["place"],
        np.array(values["input_ids"]),
        np.array(values["position_ids"]),
        tuple(values["lengths"]),
        values["targets"] and np.array(values["targets"]),
        values["source"] and _from_json(values["source"]),
        extras={name: np.array(x, np.float32) for name, x in values["extras"].items()},
        document_extras={name: np.array(x) for name, x in values["document_extras"].items()},
        shared=values["shared"],
    )
