"""Reward modelling: the Bradley-Terry loss of a score for each answer, as in TRL."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat

from polyshard.core.backend import Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Largest
from polyshard.core.nn.document_heads import DocumentHead
from polyshard.core.nn.label_losses import softplus
from polyshard.data.labels import LabelSurvey
from polyshard.data.row_kinds import Rows
from polyshard.objectives.objective import TUNING_DEFAULTS, Objective
from polyshard.objectives.pairs import pairs_in

_ROUNDING = 1e-5  # of a score, relative to 1 plus its size
# A step keeps the largest of each. The first is of the negated scores.
_MIN_REWARD, _MAX_REWARD = Largest("min_reward"), Largest("max_reward")


@dataclass(frozen=True)
class Reward(Objective):
    """The mean over pairs of -log sigmoid(the chosen score - the rejected one - the margin)."""

    name = "reward"
    rows = Rows.COMPARISONS
    row_columns = MappingProxyType({"margin": 0.0})
    reports = "accuracy", "margin", _MIN_REWARD, "mean_reward", _MAX_REWARD
    uses_dropout = False

    center_rewards_coefficient: NonNegativeFloat = 0.0

    def head_fields(
        self, stated: Mapping[str, Any], survey: Callable[[], LabelSurvey], *, is_new: bool
    ) -> dict[str, Any]:
        return {"num_labels": 1}

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples)

    def loss(self, head: DocumentHead, hidden: Tensor, batch: Batch) -> Tensor:
        ops = head.ops
        scores = ops.widen(head.predict(hidden, batch)).reshape([-1, 2])
        _report(ops, ops.detach(scores), batch)
        chosen, rejected = ops.split(scores, [1, 1], 1)
        margins = [pair.document_extras.get("margin", [0.0])[:1] for pair in pairs_in(batch)]
        handicap = ops.tensor(np.array(margins, np.float32), scores)
        losses = self.pair_losses(ops, chosen, rejected + handicap)
        if self.center_rewards_coefficient:
            both = chosen + rejected
            losses = losses + both * both * self.center_rewards_coefficient
        return ops.sum(losses, 0).reshape([])

    def pair_losses(self, ops: Backend, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return each pair's loss from its scores. All three are [pairs, 1].

        The row's margin has been added to `rejected`.
        """
        return softplus(ops, rejected - chosen)

    def step_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return means | {_MIN_REWARD: -means[_MIN_REWARD]}

    def run_defaults(self, *, is_pretrained: bool, has_adapter: bool) -> dict[str, float]:
        return TUNING_DEFAULTS | {"lr": 1e-3 if has_adapter else 1e-4}  # as TRL's manual has them

    def describe(self) -> list[str]:
        return ["all dropout is off"]

    @property
    def count_name(self) -> str:
        return "pairs"


def _report(ops: Backend, scores: Tensor, batch: Batch) -> None:
    """Report TRL's metrics of the answers' scores, which are [pairs, 2]."""
    chosen, rejected = ops.split(scores, [1, 1], 1)
    # A lead within rounding is a tie, or the accuracy of equal answers would vary by layout.
    rounding = (ops.relu(chosen) + ops.relu(-chosen) + 1) * _ROUNDING
    of_pairs = {
        "accuracy": ops.cast(chosen - rejected > rounding, scores),
        "margin": chosen - rejected,
        "mean_reward": (chosen + rejected) * 0.5,
    }
    for name, values in of_pairs.items():
        batch.report(name, ops.sum(values, 0).reshape([]))
    flat = scores.reshape([-1])
    batch.report(_MIN_REWARD, ops.max(-flat, 0).reshape([]))
    batch.report(_MAX_REWARD, ops.max(flat, 0).reshape([]))
