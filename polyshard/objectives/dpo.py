"""Direct preference optimisation, with the sigmoid loss. A sample is a pair of two documents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from polyshard.core.backend import Backend, Tensor
from polyshard.core.batch.batch import Batch, Sample
from polyshard.core.nn.loss import LMHead
from polyshard.core.parallel.mappings import sum_over

# Of an answer's log-probability. Even one near 0 carries the rounding of its large logits.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 1e-4, 1e-6


@dataclass(frozen=True)
class DPO:
    """The mean over pairs of -log sigmoid(the chosen answer's reward - the rejected one's).

    A reward is beta times the answer's log-probability, less that under the reference.
    """

    name: ClassVar[str] = "dpo"
    reports: ClassVar[tuple[str, ...]] = tuple(
        f"reward_{name}" for name in ("chosen", "rejected", "margin", "accuracy")
    )

    beta: float = 0.1

    @classmethod
    def from_config(cls, train: Any) -> DPO:
        return cls(train.dpo_beta)

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        ops, sums = head.ops, log_probabilities(head, hidden, batch)
        fp32 = ops.widen(ops.zeros([1], hidden))
        known = [sample.reference for sample in batch.samples if sample.number >= 0]
        # A batch of fillers has one row that counts for nothing, to keep its backward pass whole.
        rewards = (
            sums - ops.tensor(np.array(known) if known else np.zeros((1, 2)), sums)
        ) * self.beta
        chosen, rejected = ops.split(rewards, [1, 1], 1)

        def total(values: Tensor) -> Tensor:
            counts = bool(known) and batch.context[0] == 0  # the other ranks have the same pairs
            return ops.cast(ops.sum(values, 0) * float(counts), fp32).reshape([])

        # A margin within rounding is a tie, or a first step's accuracy would vary by layout.
        rounding = ops.sum(sums, 1) * -_RELATIVE_ROUNDING + _ABSOLUTE_ROUNDING
        is_ahead = chosen - rejected > rounding * self.beta
        figures = chosen, rejected, chosen - rejected, ops.cast(is_ahead, sums)
        for name, values in zip(DPO.reports, figures, strict=True):
            batch.report(name, total(ops.detach(values)))
        return total(self.pair_losses(ops, chosen, rejected))

    def pair_losses(self, ops: Backend, chosen: Tensor, rejected: Tensor) -> Tensor:
        """From the rewards, which like the result are [pairs, 1]."""
        lead = rejected - chosen
        top = ops.detach(ops.relu(lead))  # so that neither power overflows
        return top + ops.log(ops.exp(-top) + ops.exp(lead - top))


def log_probabilities(head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
    """[pairs, 2], in fp64: fp32 would round a long answer's sum by more than a reward changes."""
    ops = head.ops
    answers = batch.rows([np.repeat(np.arange(len(batch.lengths)), batch.lengths)])
    pairs = max(1, sum(sample.number >= 0 for sample in batch.samples))
    owners = ops.tensor(answers[np.asarray(batch.target_rows)][None])
    apart = ops.arange(2 * pairs, owners).reshape([-1, 1]) - owners
    signs = ops.cast(apart * apart < 1, ops.tensor(np.zeros(1, np.float64))) * -1.0
    losses = ops.cast(head.token_losses(hidden, batch), signs).reshape([1, -1])
    return sum_over(head.mesh.cp, ops.sum(signs * losses, 1).reshape([pairs, 2]))
