"""Direct preference optimisation. A sample is two documents: the chosen, then the rejected."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from polyshard.core.backend import Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.nn.heads import LMHead
from polyshard.data.row_kinds import Rows
from polyshard.models.spec import Spec
from polyshard.objectives import reference
from polyshard.objectives.objective import TUNING_DEFAULTS, Objective
from polyshard.objectives.pairs import log_probabilities, pairs_in, with_shared_prompt
from polyshard.objectives.preparation import Preparation, Runner

# Of an answer's log-probability. Even one near 0 carries the rounding of its large logits.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 1e-4, 1e-6
_REWARDS = "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy"


@dataclass(frozen=True)
class DPO(Objective):
    """The mean over pairs of -log sigmoid(the chosen answer's reward - the rejected one's).

    A reward is beta times the answer's log-probability, less that under the reference.
    """

    name = "dpo"
    rows = Rows.PAIRS
    uses_dropout = False  # or the model would differ from its reference before it has learnt
    files = (reference.FILE,)

    dpo_beta: PositiveFloat = 0.1

    @property
    def beta(self) -> float:
        return self.dpo_beta

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        ops, pairs = head.ops, pairs_in(batch)
        sums = log_probabilities(head, head.token_losses(hidden, batch), batch)
        fp32 = ops.widen(ops.zeros([1], hidden))
        known = [pair.document_extras[reference.REFERENCE] for pair in pairs]
        rewards = (
            sums - ops.tensor(np.array(known) if known else np.zeros((1, 2)), sums)
        ) * self.beta
        chosen, rejected = ops.split(rewards, [1, 1], 1)

        def total(values: Tensor) -> Tensor:
            counts = bool(pairs) and batch.packed.context.rank == 0
            return ops.cast(ops.sum(values, 0) * float(counts), fp32).reshape([])

        rounding = ops.sum(sums, 1) * -_RELATIVE_ROUNDING + _ABSOLUTE_ROUNDING
        is_ahead = chosen - rejected > rounding * self.beta
        figures = chosen, rejected, chosen - rejected, ops.cast(is_ahead, sums)
        for name, values in zip(_REWARDS, figures, strict=True):
            batch.report(name, total(ops.detach(values)))
        return total(self.pair_losses(ops, chosen, rejected))

    def pair_losses(self, ops: Backend, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return each pair's loss from its answers' rewards. All three are [pairs, 1]."""
        lead = rejected - chosen
        top = ops.detach(ops.relu(lead))  # so that neither power overflows
        return top + ops.log(ops.exp(-top) + ops.exp(lead - top))

    def run_defaults(self, *, is_pretrained: bool, has_adapter: bool) -> dict[str, float]:
        return TUNING_DEFAULTS | {"lr": 1e-5 if has_adapter else 1e-6}

    def describe(self) -> list[str]:
        return ["the reference is the starting model, and all dropout is off"]

    @property
    def needs_starting_model(self) -> bool:
        return True

    def arrange(self, sample: Sample, spec: Spec) -> Sample:
        return with_shared_prompt(sample, spec)

    def preparation(self, runner: Runner) -> Preparation:
        return reference.Reference(runner)

    def extra_forward_passes(self, *, is_base_the_start: bool) -> int:
        return int(is_base_the_start)  # any other reference is computed before the first step

    def planned_sample(self, sample: Sample) -> Sample:
        return reference.with_reference(sample, np.zeros(2))

    @property
    def reports(self) -> tuple[str, ...]:
        return _REWARDS

    @property
    def count_name(self) -> str:
        return "pairs"
