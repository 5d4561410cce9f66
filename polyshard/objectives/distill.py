"""Distillation: a student learns a teacher's distribution over the vocabulary at each target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.errors import InputError
from polyshard.core.nn.divergence import FactoredLogits
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.random import addressed
from polyshard.data.prompt_sets import PromptRow, prompt_sample, room_after
from polyshard.data.row_kinds import Rows
from polyshard.objectives.objective import TUNING_DEFAULTS, Answers, Objective, with_settings
from polyshard.objectives.preparation import Beginning, Inputs, Preparation, Runner
from polyshard.objectives.teacher import Teacher, check_teacher, parts_of
from polyshard.rollouts import statistics
from polyshard.rollouts.episodes import VALIDATION, Episode, documents_of, extend, sampling
from polyshard.weights.sources.generation_config import Stored

_Share = Annotated[float, Field(ge=0, le=1)]
_SAMPLED_AT_ONCE = 64  # answers in a validation, by each replica
_RECORDED = 2  # answers of each step, in the run folder


@dataclass(frozen=True, kw_only=True)
class Distill(Objective):
    """The mean divergence between the student's and the teacher's softmax, as TRL defines it."""

    name = "distill"
    uses_dropout = False

    teacher: str = ""
    distill_beta: _Share = 0.0  # 0 is KL(teacher | student), and 1 the reverse
    on_policy: _Share = 0.0  # the share of samples whose answer the student writes
    temperature: PositiveFloat = 1.0
    max_completion_length: PositiveInt = 512

    @property
    def rows(self) -> Rows:  # type: ignore[override]
        return Rows.PROMPTS if self.on_policy == 1 else Rows.EXAMPLES

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        return head.divergence(hidden, batch, batch.attached, self.distill_beta, self.temperature)

    # Its settings

    def check(self) -> None:
        if not self.teacher:
            raise InputError('teacher is not set; name a model, as in teacher="org/larger-model"')
        if not self.on_policy and self.max_completion_length != Distill.max_completion_length:
            raise InputError(
                "max_completion_length has no effect while on_policy is 0; set on_policy, or set "
                f"max_completion_length back to {Distill.max_completion_length}"
            )

    def check_inputs(self, inputs: Inputs) -> None:
        self.check_models(inputs)
        if self.on_policy in (0, 1):
            return
        for part, tokens in parts_of(inputs.datasets[:1]):  # a validation samples nothing
            if not len(tokens.targets):
                raise _without_prompt(f"{tokens.files[0]} is plain text", "rows with answers")
            if part.settings["pack"]:
                raise _without_prompt("data.pack is true", "rows without data.pack")
            if (np.diff(tokens.positions) <= 0).sum() >= len(tokens.ends):
                raise _without_prompt("a row has several documents", "one in each row")
            if not inputs.spec.has_encoder and tokens.first_targets.max() <= 0:
                reason = f"every row of {tokens.files[0]} has targets from its start"
                raise _without_prompt(reason, "rows whose prompts have no labels")

    def check_models(self, inputs: Inputs) -> None:
        check_teacher(self.teacher, inputs)

    def run_defaults(self, *, is_pretrained: bool, has_adapter: bool) -> dict[str, Any]:
        if self.on_policy == 1 and (is_pretrained or has_adapter):  # as TRL's DistillationTrainer
            return TUNING_DEFAULTS | {"lr": 1e-5 if has_adapter else 1e-6}
        return super().run_defaults(is_pretrained=is_pretrained, has_adapter=has_adapter)

    def describe(self) -> list[str]:
        names = {0.0: "KL(teacher || student)", 1.0: "KL(student || teacher)"}
        loss = names.get(
            self.distill_beta, f"the Jensen-Shannon divergence ({self.distill_beta:g})"
        )
        lines = [f"the loss is {loss} at temperature {self.temperature:g}, and all dropout is off"]
        if self.on_policy:
            lines.append(
                f"the student writes {self.on_policy * 100:g}% of the answers, of up to "
                f"{self.max_completion_length:,} tokens"
            )
        return lines

    # Before a step

    @property
    def other_models(self) -> tuple[str, ...]:
        return (self.teacher,)

    @property
    def answers(self) -> Answers:
        return Answers(self.on_policy, self.max_completion_length if self.on_policy else 0)

    def preparation(self, runner: Runner) -> Preparation:
        return _Lessons(runner, self)

    # For the planner

    def planned_attachment(self, head: LMHead, batch: Batch, widths: Mapping[str, int]) -> Any:
        ops, columns, width = head.ops, head.weight.shape[0], widths[self.teacher]
        weight = ops.detach(ops.parameter((columns, width), head.mesh.precision))
        return FactoredLogits(ops.zeros([batch.target_count, width], weight), weight, columns, None)

    # Metrics

    @property
    def count_name(self) -> str:
        return "tokens"

    def for_validation(self) -> Objective:
        """Return the objective on the rows' own answers, unless the rows need not have any."""
        if self.on_policy == 1:
            return self
        usual = Distill.max_completion_length
        return with_settings(self, on_policy=0.0, max_completion_length=usual)


class _Lessons(Preparation):
    """The preparation that has the student write any answers, and the teacher read them all."""

    def __init__(self, runner: Runner, distill: Distill) -> None:
        super().__init__(runner)
        self.distill, self.model = distill, runner.model

    @property
    def stride(self) -> int:
        sampled = _SAMPLED_AT_ONCE * self.model.mesh.batch_group.size
        return max(super().stride, sampled if self.distill.on_policy == 1 else 0)

    def begin(self, beginning: Beginning) -> None:
        store = beginning.models[self.distill.teacher]
        self.teacher = Teacher(store, self.runner, self.distill.temperature)
        self.tokenizer = beginning.tokenizer
        longest = min(self.model.spec.longest, self.teacher.spec.longest)
        self.longest = min(longest, beginning.seq_len or longest)  # a prompt with its answer

    def before_step(self, local: LocalBatch, number: int) -> LocalBatch:
        share, self.metrics = self.distill.on_policy, {}
        does_sample = share == 1 or (share > 0 and number != VALIDATION)
        local.mesh.batch_group.together(lambda: self._check(local.samples, does_sample))
        if does_sample:
            local = self._with_own_answers(local, number)
        return self.teacher.attach_logits(local)

    def _with_own_answers(self, local: LocalBatch, number: int) -> LocalBatch:
        """Replace the chosen samples' answers by the student's."""
        model, replicas = self.model, local.mesh.batch_group
        chosen = {i: x for i, x in enumerate(local.samples) if self._is_chosen(x, number)}
        episodes = {i: self._episode(sample) for i, sample in chosen.items()}

        unshared = list(range(self.teacher.vocab_size, model.spec.vocab_size))
        settings = sampling(model, number, self.distill.temperature)
        settings = settings.model_copy(update={"stored": Stored(suppress_tokens=unshared)})
        with self.runner.hooks.span("sample completions"):
            extend(model, list(episodes.values()), settings)
        self.on_sampled(list(episodes.values()), settings)

        shares = replicas.exchange(list(map(statistics.lengths_of, episodes.values())))
        if lengths := [tuple(each) for share in shares for each in share]:
            self.metrics = statistics.length_metrics(np.array(lengths, statistics.LENGTHS))
        first = [self._record(episode) for episode in islice(episodes.values(), _RECORDED)]
        self.completions = [x for share in replicas.exchange(first) for x in share][:_RECORDED]
        written = {i: documents_of([episode]) for i, episode in episodes.items()}
        return replace(local, samples=[written.get(i, x) for i, x in enumerate(local.samples)])

    def _record(self, episode: Episode) -> dict[str, Any]:
        """Return an episode's line for completions.jsonl."""
        row, tokenizer = episode.prompt.row, self.tokenizer
        is_ids = not (row.is_chat or isinstance(row.prompt, str))
        return {
            "row": row.name,
            "prompt": tokenizer.decode(row.prompt) if is_ids and tokenizer else row.prompt,
            "completion": episode.completion(tokenizer),
            "completion_ids": episode.ids,
        }

    def _check(self, samples: Sequence[Sample], does_sample: bool) -> None:
        """Refuse the samples of a user's loop for the reasons for which a run refuses its data."""
        if does_sample and any(len(sample.lengths) > 1 for sample in samples):
            raise _without_prompt("a row has several documents", "one in each row")
        self.teacher.check_reads(samples)

    def _is_chosen(self, sample: Sample, number: int) -> bool:
        """Return whether the student is to answer the sample in the step of that number."""
        if sample.row is not None:  # a prompt, which has no answer of its own
            return True
        address = addressed.key(self.model.seed, "on policy", number, sample.place)
        return bool(sample.target_count and address / 2**64 < self.distill.on_policy)

    def _episode(self, sample: Sample) -> Episode:
        """Return an episode that goes on from the tokens before the sample's last answer."""
        spec, most = self.model.spec, self.distill.max_completion_length
        if sample.row is not None:
            most, ids = min(most, sample.row.room), (sample.source or sample).input_ids
        elif sample.source:
            ids = sample.source.input_ids
        else:
            begins_answer = np.diff((sample.targets != IGNORE) * 1, prepend=0) > 0
            ids = sample.input_ids[: np.flatnonzero(begins_answer)[-1] + 1]
        # A prompt that takes every position still predicts one token.
        room = min(most, max(1, int(room_after(spec, np.array(len(ids)), self.longest))))
        row = sample.row or PromptRow(f"sample {sample.place + 1}", ids.tolist(), room)
        return Episode(prompt_sample(spec, sample.place, ids, row), 0, room)


def _without_prompt(reason: str, wanted: str) -> InputError:
    return InputError(
        f"on_policy needs one prompt in each sample, and {reason}; give {wanted}, or leave "
        "on_policy out"
    )
