"""What a model is trained to minimise. `Objective`, in `batch.py`, says what one must supply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch, Sample
from polyshard.core.nn.loss import LMHead


@dataclass(frozen=True)
class NextToken:
    """The mean cross-entropy of all targets."""

    name: ClassVar[str] = "next-token"  # as `train.objective` has it
    reports: ClassVar[tuple[str, ...]] = ()

    label_smoothing: float = 0.0

    @classmethod
    def from_config(cls, train: Any) -> "NextToken":
        """`train` has the keys of the [train] section as attributes."""
        return cls(train.label_smoothing)

    def count(self, samples: Sequence[Sample]) -> int:
        return sum(sample.target_count for sample in samples)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        return head.cross_entropy(hidden, batch, self.label_smoothing)
