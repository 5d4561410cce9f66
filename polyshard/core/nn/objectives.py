"""What a model is trained to minimise. `Objective`, in `batch.py`, says what one must supply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from polyshard.core.backend import Tensor
from polyshard.core.nn.batch import Batch, Sample
from polyshard.core.nn.loss import LMHead


@dataclass(frozen=True)
class NextToken:
    """The mean cross-entropy of all targets."""

    label_smoothing: float = 0.0
    reports: ClassVar[tuple[str, ...]] = ()

    def count(self, samples: Sequence[Sample]) -> int:
        return sum(sample.target_count for sample in samples)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        return head.cross_entropy(hidden, batch, self.label_smoothing)
