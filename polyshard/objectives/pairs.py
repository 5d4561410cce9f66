"""Computing the log-probabilities of a preference pair's two answers."""

from __future__ import annotations

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.nn.lm_head import LMHead
from polyshard.objectives.documents import sum_by_document


def pairs_in(batch: Batch) -> list[Sample]:
    return [sample for sample in batch.samples if not sample.is_filler]


def log_probabilities(head: LMHead, token_losses: Tensor, batch: Batch) -> Tensor:
    """Sum the targets' losses into each answer's log-probability, as [pairs, 2].

    The sums are in fp64. A batch of fillers gets one row of zeros, which keeps its backward pass
    whole.
    """
    pairs = max(1, len(pairs_in(batch)))
    return sum_by_document(head.mesh, token_losses, batch, 2 * pairs).reshape([pairs, 2]) * -1.0
