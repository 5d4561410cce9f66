"""Next-token prediction, for pretraining and supervised fine-tuning."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.lm_head import LMHead
from polyshard.objectives.objective import Objective
from polyshard.settings import Probability

_LARGEST_EXPONENT = 709  # whose power of e is still a finite float


@dataclass(frozen=True)
class NextToken(Objective):
    """The mean cross-entropy of all targets."""

    name = "next-token"
    first_argument = "label_smoothing"

    label_smoothing: Probability = 0.0

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        if not self.label_smoothing:  # which is the cross-entropy, unless a plugin has changed it
            return head.own_loss(hidden, batch)
        return head.cross_entropy(hidden, batch, self.label_smoothing)

    @property
    def count_name(self) -> str | None:
        return "tokens" if self._is_cross_entropy else None

    def validation_metrics(self, means: dict[str, float]) -> dict[str, float]:
        if not self._is_cross_entropy:
            return super().validation_metrics(means)
        return means | {"perplexity": math.exp(min(means["loss"], _LARGEST_EXPONENT))}

    def for_validation(self) -> Objective:
        """Return the objective without label smoothing."""
        return NextToken() if self._is_cross_entropy else self

    @property
    def _is_cross_entropy(self) -> bool:
        """Whether the loss is known to be this class's, as a subclass's is not."""
        return type(self) is NextToken
