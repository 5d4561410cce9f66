"""GRPO's preparation: sampling the prompts' completions, scoring them, and weighing each token."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.errors import InputError
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.random import addressed
from polyshard.data.samples import Dataset
from polyshard.models import Spec
from polyshard.objectives.documents import with_shared_prompt
from polyshard.objectives.kept_groups import KeptGroups
from polyshard.objectives.preparation import Beginning, Preparation, Runner
from polyshard.objectives.starting_weights import StartingWeights
from polyshard.objectives.target_log_probs import at_targets, with_log_probs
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
# The step divides every sum by its number of targets. Values that are first multiplied by WEIGHT
# give the mean that `loss_type` asks for, and by SHARE a mean over completions.
WEIGHT, SHARE = "weight", "share"
TARGETS = "targets"  # a document extra: each completion's number of targets

_RECORDED_GROUPS = 2  # the number of each step's groups that go to completions.jsonl
_EVALUATED_AT_ONCE = 256  # completions on each replica, where no run gives a batch size


def check_keeps_rope(spec: Spec, prompts: Array, budgets: Array) -> None:
    """Refuse prompts of those lengths if their completions could cross LongRoPE's switch.

    The tokens before it would be sampled with the short factors, and trained with the long ones.
    """
    for switch in filter(None, (scaling.switch for scaling in spec.rope_scalings)):
        if (crossing := (prompts <= switch) & (prompts + budgets - 1 > switch)).any():
            longest = int(prompts[crossing].max())
            raise InputError(
                f"a prompt of {longest:,} tokens and its completion may pass the {switch:,} at "
                "which LongRoPE changes all positions, so the model would train on other "
                "probabilities than it sampled with; set max_completion_length to "
                f"{switch - longest + 1:,} or less, or in a run set data.seq_len to {switch:,}"
            )


class Groups(Preparation):
    """The preparation that turns each prompt into a group of scored completions.

    `grpo` is the objective, of which it reads only the settings.
    """

    def __init__(self, runner: Runner, grpo: Any) -> None:
        super().__init__(runner)
        self.grpo, self.model, self.mesh = grpo, runner.model, runner.model.mesh
        self.tokens = 0  # the metric `num_tokens`
        self.kept = KeptGroups()
        self.steps_done = 0  # the `global_step` that reward functions get

    def begin(self, beginning: Beginning) -> None:
        grpo, model, self.beginning = self.grpo, self.model, beginning
        tokenizer, beat = beginning.tokenizer, beginning.beat
        size = self.runner.micro_batch_size
        self.rewards = Rewards(grpo.rewards, model, tokenizer, beginning.models, size, beat)
        self.toolbox = Toolbox(grpo.tools, model, tokenizer, beat) if grpo.tools else None
        if beginning.stored and FILE in beginning.stored:
            state = json.loads(beginning.stored[FILE].read_bytes())
            self.tokens, self.steps_done = state["tokens"], state["step"]
            self.kept = KeptGroups.read(state["kept"])
        if grpo.kl_coef and self.runner.start is None:
            beginning.load_starting_model()
            self.runner = replace(self.runner, start=(start := StartingWeights(model)))
            start.hold()

    def before_step(self, local: LocalBatch, number: int) -> LocalBatch:
        iterations, self.steps_done = self.grpo.num_iterations, number - 1
        key = self._key(local, self.steps_done // iterations) if iterations > 1 else None
        if key is not None and key == self.kept.key:
            self.metrics, self.completions = self.kept.metrics, []
            local = local.map(lambda prompt: self.kept.groups[prompt.place])
        else:
            local = self._new_groups(local, number)
        groups = {group.place: group for group in local.samples}
        self.kept = KeptGroups(key, groups, self.metrics) if number % iterations else KeptGroups()
        self.steps_done = number
        return local

    def validate(self, dataset: Dataset, on_progress: Callable[[int], None]) -> dict[str, float]:
        values, lengths, metrics = [], [], []
        # A part is no larger than a step, since it and its rewards get no more time than one.
        of_replica = -(-_EVALUATED_AT_ONCE // self.grpo.num_generations)
        stride = self.beginning.batch_size or of_replica * self.mesh.batch_group.size
        for start in range(0, len(dataset), stride):
            prompts = dataset.in_order(start, stride)
            groups, scores = self._play(LocalBatch.of(self.mesh, prompts), VALIDATION)
            values.append(scores.values)
            lengths.append(self._lengths(groups))
            metrics.append((len(prompts), scores.metrics))
            on_progress(start + len(prompts))
        found = self._measured(np.concatenate(values), np.concatenate(lengths))
        return {"loss": -found["reward"]} | found | statistics.weighted_means(metrics)

    def files(self) -> dict[str, bytes]:
        kept = self.kept.stored(self.mesh.batch_group)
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
        """Return a step's samples from its prompts, and note its metrics."""
        grpo, runner = self.grpo, self.runner
        own = [
            (len(x.input_ids), min(grpo.max_completion_length, x.row.room)) for x in prompts.samples
        ]
        self.mesh.batch_group.together(  # a loop's prompts are not known before their step
            lambda: check_keeps_rope(self.model.spec, *np.transpose(own))
        )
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
            local = with_log_probs(runner, local, REFERENCE, grpo.temperature, as_base_model=True)
        if grpo.num_iterations > 1:
            local = with_log_probs(runner, local, OLD, grpo.temperature, as_base_model=False)
        return local

    def _group(
        self, episodes: Sequence[Episode], counts: Array, of_completions: dict[str, Array]
    ) -> Sample:
        """Return one prompt's sample. The arrays are [prompts, completions] for the whole step."""
        group = documents_of(episodes)
        assert group.targets is not None
        sampled = [x for episode in episodes for x in episode.logprobs if x is not None]
        extras = {SAMPLED: at_targets(group, np.array(sampled))}
        for name, values in of_completions.items():
            extras[name] = np.repeat(values[group.place], group.lengths).astype(np.float32)
        is_masked = np.repeat(counts[group.place] == 0, group.lengths)
        targets = np.where(is_masked, IGNORE, group.targets)
        group = with_shared_prompt(group, self.model.spec)
        return replace(
            group, targets=targets, extras=extras, document_extras={TARGETS: counts[group.place]}
        )

    def _key(self, prompts: LocalBatch, batch: int) -> int:
        """Return a hash that two steps have in common if they may train on the same groups."""
        own = [
            addressed.key(*(x.source or x).input_ids.tolist(), repr(x.row.columns))
            for x in prompts.samples
        ]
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
                own.append(record | {k: x[i] for k, x in extras.items()})
        return [record for share in self.mesh.batch_group.exchange(own) for record in share]
