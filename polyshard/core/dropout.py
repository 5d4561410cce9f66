"""Dropout whose mask depends on (seed, step, layer, sample, position, feature) alone."""

from __future__ import annotations

import numpy as np

from polyshard.core import addressed
from polyshard.core.backend import Tensor
from polyshard.core.batch import Batch
from polyshard.core.masks import AttentionDropout, factors
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module


class Dropout(Module):
    def __init__(self, mesh: Mesh, p: float) -> None:
        super().__init__(mesh)
        self.p = p
        self.site = ""  # the layer's path, given by the model that holds it

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """`x` is [tokens, features], the same on every tensor-parallel rank."""
        if not self._acts_on(batch):
            return x
        return self.ops.uncompiled(self._drop)(x, batch)

    def for_attention(self, batch: Batch, heads: range) -> AttentionDropout | None:
        """The mask for this rank's `heads`."""
        if not self._acts_on(batch):
            return None
        mask: AttentionDropout = self.ops.uncompiled(self._attention_mask)(batch, heads)
        return mask

    def _acts_on(self, batch: Batch) -> bool:
        return self.training and self.p > 0 and batch.cache is None  # never in generation

    def _drop(self, x: Tensor, batch: Batch) -> Tensor:
        rows = addressed.mix(batch.keys, addressed.key(self.site))
        if batch.step.native_dropout:
            return self.ops.dropout(x, self.p, _seed(rows[0]))
        stream = addressed.key(batch.step.seed, batch.step.number, self.site)
        columns = addressed.mix(stream, np.arange(x.shape[-1]))
        return x * factors(self.ops, rows[:, None], columns[None, :], self.p, x)

    def _attention_mask(self, batch: Batch, heads: range) -> AttentionDropout:
        keys = addressed.mix(batch.keys, addressed.key(self.site))
        queries = addressed.mix(keys[:, None], np.asarray(heads))
        seed = _seed(queries[0, 0]) if batch.step.native_dropout else None
        return AttentionDropout(self.p, queries, keys, seed)

    def extra_repr(self) -> str:
        return f"p={self.p}"


def _seed(bits: np.uint64) -> int:
    return int(bits) >> 34  # fits every framework's seed, with room to add to it
