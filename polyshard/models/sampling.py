"""From logits to a token, on the host, so that every backend and layout picks the same one."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from polyshard.core import addressed
from polyshard.core.backend import Array
from polyshard.core.settings import Settings


class Sampling(Settings):
    """Greedy, unless a temperature above 0, `top_k` or `top_p` is given."""

    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int = 0

    def pick(self, logits: Array, *address: int) -> int:
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return int(logits.argmax())
        scores = (logits.astype(np.float64) - logits.max()) / (self.temperature or 1.0)
        ids = self._candidates(scores)
        # Gumbel-max, with noise addressed by token. Rounding in the logits can then change the
        # pick only in a near tie, where a walk along the cumulative sum has a seam at every token.
        bits = addressed.mix(addressed.key(self.seed, *address), ids) >> np.uint64(12)
        return int(ids[(scores[ids] - np.log(-np.log((bits + 0.5) / 2**52))).argmax()])

    def _candidates(self, scores: Array) -> Array:
        ids = np.arange(len(scores))
        if self.top_k is not None and self.top_k < len(ids):
            ids = np.flatnonzero(scores >= np.partition(scores, -self.top_k)[-self.top_k])
        if self.top_p is not None:  # the fewest tokens that together have that much probability
            ids = ids[np.argsort(-scores[ids], kind="stable")]
            mass = np.exp(scores[ids]).cumsum()
            ids = ids[: np.searchsorted(mass, self.top_p * mass[-1]) + 1]
        return ids
