"""Counting a forward pass's multiply-adds, from the blocks and attention that a spec declares."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from polyshard.core.batch.batch import Batch
from polyshard.core.pipeline.placement import Block, Written


@dataclass(frozen=True)
class AttentionCost:
    """The sizes of the attention in a number of like layers, for one batch."""

    layers: int
    features: int  # of a token's queries and values together, over all heads
    queries: Batch
    keys: Batch | None = None  # for cross-attention
    causal: bool = False
    window: int | None = None

    @property
    def multiply_adds(self) -> float:
        """The work of the scores and the weighted sums, without the pairs that a mask hides."""
        if self.keys is None:
            pairs = count_pairs_within(self.queries, self.window)
        else:
            pairs = count_pairs(self.queries, self.keys)
        work = self.layers * self.features * pairs
        return work / 2 if self.causal else work


def count_multiply_adds(
    blocks: Iterable[Block], attention: Iterable[AttentionCost], batch: Batch
) -> float:
    """Count the multiply-adds of all matmuls: those with weights, and those of attention."""
    with_weights = sum(block.cost * _count_rows(block, batch) for block in blocks if block.shape)
    return with_weights + sum(each.multiply_adds for each in attention)


def _count_rows(block: Block, batch: Batch) -> int:
    """Count the rows that a block computes. A loss has no rows, and is computed at its targets."""
    shape = Written(block, block.outputs[0]).shape(batch)
    return shape[0] if shape else batch.target_count


def count_pairs(queries: Batch, keys: Batch) -> int:
    """Count the pairs of a token of `queries` and one of the same sequence in `keys`."""
    return sum(a * b for a, b in zip(queries.lengths, keys.lengths, strict=True))


def count_pairs_within(batch: Batch, window: int | None) -> int:
    """Count the pairs of tokens in one sequence, less those that a window keeps apart."""
    return sum(n * n - max(n - (window or n), 0) ** 2 for n in batch.lengths)
