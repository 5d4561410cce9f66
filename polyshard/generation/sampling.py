"""Picking tokens from logits, with addressed noise, so that all backends and layouts agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.random import addressed
from polyshard.settings import Settings


class Sampling(Settings):
    """The rule for a pick: greedy, unless given a temperature above 0, `top_k` or `top_p`."""

    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3

    def pick_rows(
        self, ops: Backend, logits: Tensor, addresses: Sequence[tuple[int, ...]]
    ) -> list[int]:
        """Pick a token for each row of `logits`, or -1 if the row is not finite."""
        if ops.on_gpu:
            return self.pick_on_device(ops, logits, addresses)
        rows = zip(ops.numpy(logits), addresses, strict=True)
        return [self.pick(row, *at) if np.isfinite(row).all() else -1 for row, at in rows]

    def pick(self, logits: Array, *address: int) -> int:
        """Pick a token for one row on the host, where only the candidates need noise."""
        if self.is_greedy:
            return int(logits.argmax())
        scores = (logits.astype(np.float64) - logits.max()) / (self.temperature or 1.0)
        ids = self._candidates(scores)
        # Gumbel-max, with noise addressed by token. Rounding in the logits can then change the
        # pick only in a near tie, where a walk along the cumulative sum has a seam at every token.
        noise = addressed.uniform(addressed.splitmix64(addressed.key(self.seed, *address), ids))
        return int(ids[(scores[ids] - np.log(-np.log(noise))).argmax()])

    def _candidates(self, scores: Array) -> Array:
        ids = np.arange(len(scores))
        if self.top_k is not None and self.top_k < len(ids):
            ids = np.flatnonzero(scores >= np.partition(scores, -self.top_k)[-self.top_k])
        if self.top_p is not None:  # the fewest tokens that together have that much probability
            ids = ids[np.argsort(-scores[ids], kind="stable")]
            mass = np.exp(scores[ids]).cumsum()
            ids = ids[: np.searchsorted(mass, self.top_p * mass[-1]) + 1]
        return ids

    def pick_on_device(
        self, ops: Backend, logits: Tensor, addresses: Sequence[tuple[int, ...]]
    ) -> list[int]:
        """Make the same picks for all rows at once. Only the tokens travel to the host."""
        logits = scores = ops.widen(logits)
        if not self.is_greedy:
            streams = np.array([addressed.key(self.seed, *at) for at in addresses], np.uint64)
            weights = self._weights(ops, logits)
            scores = weights / -ops.log(ops.uniform(streams, logits.shape[1], weights))
        is_finite = ops.sum(logits * 0, 1) < 1  # or else the sum is NaN
        picks = ops.argmax(scores)
        return list(ops.numpy((picks + 1) * ops.cast(is_finite, picks) - 1).reshape(-1).tolist())

    def _weights(self, ops: Backend, logits: Tensor) -> Tensor:
        """Return each candidate's probability over its row's largest, in fp64, and 0 for others."""
        double = ops.tensor(np.array([self.temperature or 1.0]))
        top, top_k = ops.cast(ops.max(logits, 1), double), min(self.top_k or 0, logits.shape[1])
        ranked = ops.sort(logits) if top_k or self.top_p else None

        def weigh(x: Tensor) -> Tensor:
            weights = ops.exp((ops.cast(x, double) - top) / double)
            if ranked is None or not top_k:
                return weights
            return weights * ops.cast(x >= ranked[:, top_k - 1 : top_k], double)

        weights = weigh(logits)
        if self.top_p is None:
            return weights
        by_rank = weigh(ranked)
        mass = ops.cumsum(by_rank)
        is_enough = ops.cast(mass >= ops.max(mass, 1) * self.top_p, double)
        least, count = ops.max(by_rank * is_enough, 1), ops.sum(1 - is_enough, 1) + 1
        # Ties are common in 16 bits. Of the tokens that tie for the last place, the first get in.
        above = ops.cast(weights > least, double)
        ties = ops.cast(weights >= least, double) - above
        has_room = ops.cast(ops.cumsum(ties) <= count - ops.sum(above, 1), double)
        return weights * (above + ties * has_room)
