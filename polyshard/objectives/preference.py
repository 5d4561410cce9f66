"""The base of the preference losses. A sample is two documents: the chosen, then the rejected."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.errors import InputError
from polyshard.core.nn.lm_head import LMHead
from polyshard.data.row_kinds import Rows
from polyshard.models.spec import Spec
from polyshard.objectives import reference
from polyshard.objectives.documents import with_shared_prompt
from polyshard.objectives.objective import TUNING_DEFAULTS, Objective
from polyshard.objectives.pairs import log_probabilities, pairs_in
from polyshard.objectives.preparation import Preparation, Runner

# The rounding of an answer's log-probability. Even one near 0 carries that of its large logits.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 1e-4, 1e-6
_REWARDS: tuple[str, ...] = "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy"


@dataclass(frozen=True)
class Preference(Objective):
    """The mean over pairs of -log sigmoid(the chosen answer's reward - the rejected one's).

    A reward is beta times the answer's log-probability, less that under the reference. Subclasses
    change the rewards, or the loss that is made from them.
    """

    name = "dpo"
    config_keys = MappingProxyType({"beta": "dpo_beta"})
    first_argument = "beta"
    rows = Rows.PAIRS
    reports = _REWARDS
    uses_dropout = False  # or the model would differ from its reference before it has learnt
    identity_keys = ("loss_type",)
    files = (reference.FILE,)

    beta: PositiveFloat = 0.1
    _: KW_ONLY
    loss_type: Literal["sigmoid", "ipo", "hinge", "simpo", "orpo"] = "sigmoid"
    simpo_gamma: NonNegativeFloat = 0.5

    @property
    def dpo_beta(self) -> float:
        """The setting `beta`, under its key."""
        return self.beta

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        return self.loss_of_answers(head, head.token_losses(hidden, batch), batch)

    def loss_of_answers(self, head: LMHead, token_losses: Tensor, batch: Batch) -> Tensor:
        """Return the sum of the pairs' losses, and report their rewards."""
        ops = head.ops
        log_probs = log_probabilities(head, token_losses, batch)
        rewards = self.rewards(ops, log_probs, batch)
        chosen, rejected = ops.split(rewards, [1, 1], 1)
        # A margin within rounding is a tie, or a first step's accuracy would vary by layout.
        rounding = ops.sum(log_probs, 1) * -_RELATIVE_ROUNDING + _ABSOLUTE_ROUNDING
        is_ahead = chosen - rejected > rounding * self.beta
        figures = chosen, rejected, chosen - rejected, ops.cast(is_ahead, log_probs)
        for name, values in zip(_REWARDS, figures, strict=True):
            batch.report(name, _total(ops, ops.detach(values), batch, token_losses))
        return _total(ops, self.losses_of_rewards(ops, rewards, batch), batch, token_losses)

    def rewards(self, ops: Backend, log_probs: Tensor, batch: Batch) -> Tensor:
        """Return the answers' rewards from their log-probabilities. Both are [pairs, 2] in fp64."""
        known = [pair.document_extras[reference.REFERENCE] for pair in pairs_in(batch)]
        at_start = np.array(known) if known else np.zeros((1, 2))
        return (log_probs - ops.tensor(at_start, log_probs)) * self.beta

    def losses_of_rewards(self, ops: Backend, rewards: Tensor, batch: Batch) -> Tensor:
        """Return each pair's loss, as [pairs, 1], for a loss that needs more than the rewards."""
        return self.pair_losses(ops, *ops.split(rewards, [1, 1], 1))

    def pair_losses(self, ops: Backend, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return each pair's loss from its answers' rewards. All three are [pairs, 1]."""
        lead = rejected - chosen
        top = ops.detach(ops.relu(lead))  # so that neither power overflows
        return top + ops.log(ops.exp(-top) + ops.exp(lead - top))

    def answer_mask(self, pair: Sample) -> Array:
        """Return whether each token of a pair predicts a token of an answer."""
        return np.asarray(pair.targets != IGNORE)

    def per_token(self, ops: Backend, values: Tensor, batch: Batch) -> Tensor:
        """Divide the answers' `values`, which are [pairs, 2], by their numbers of tokens."""
        counts = [
            [part.sum() for part in np.split(self.answer_mask(pair), pair.lengths[:1])]
            for pair in pairs_in(batch)
        ]
        return values / ops.tensor(np.maximum(counts or [[1, 1]], 1.0), values)

    def check(self) -> None:
        if self.loss_type != "simpo" and self.simpo_gamma != Preference.simpo_gamma:
            raise InputError(
                f"simpo_gamma has no effect on loss_type {self.loss_type!r}; set loss_type to "
                f'"simpo", or simpo_gamma to its default of {Preference.simpo_gamma}'
            )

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
        # Any other reference is computed before the first step.
        return 1 if self.needs_starting_model and is_base_the_start else 0

    def planned_sample(self, sample: Sample, spec: Spec) -> Sample:
        return reference.with_reference(sample, np.zeros(2))

    @property
    def count_name(self) -> str:
        return "pairs"


def _total(ops: Backend, values: Tensor, batch: Batch, like: Tensor) -> Tensor:
    """Sum a value of each pair into a scalar like `like`, so that the step counts each pair once.

    A batch of fillers has one row that counts for nothing, and all context-parallel ranks have the
    same pairs. Those that do not count multiply by 0, which keeps their backward pass whole.
    """
    counts = bool(pairs_in(batch)) and batch.packed.context.rank == 0
    return ops.cast(ops.sum(values, 0) * float(counts), like).reshape([])
