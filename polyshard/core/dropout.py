"""Dropout whose mask depends on (seed, step, layer, sample, position, feature) alone.

The host hashes one odd 32-bit key for each row and one for each column of a mask. The device
keeps an element if the wrapping product of its two keys clears a threshold. That is
multiply-shift hashing: two integer operations that all frameworks compute to the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from polyshard.core import addressed
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch import Batch
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module


@dataclass(frozen=True)
class AttentionDropout:
    """The mask of one call's attention weights."""

    p: float
    queries: Array  # keys, [..., tokens, heads]
    keys: Array  # keys, [..., tokens]
    native_seed: int | None  # set if a kernel may draw a mask of its own instead

    def of(self, tokens: slice, length: int) -> AttentionDropout:
        """The mask of those `tokens` alone, which are sequences of one `length`."""
        seed = None if self.native_seed is None else self.native_seed + tokens.start
        queries = self.queries[tokens].reshape(-1, length, self.queries.shape[-1])
        keys = self.keys[tokens].reshape(-1, length)
        return replace(self, queries=queries, keys=keys, native_seed=seed)

    def factors(self, ops: Backend, rows: Array, columns: Array, like: Tensor) -> Tensor:
        return factors(ops, rows, columns, self.p, like)


class Dropout(Module):
    def __init__(self, mesh: Mesh, p: float) -> None:
        super().__init__(mesh)
        self.p = p
        self.site = ""  # the layer's path, given by the model that holds it

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """`x` is [tokens, features], the same on every tensor-parallel rank."""
        if not self.training or self.p == 0:
            return x
        return self.ops.uncompiled(self._drop)(x, batch)

    def for_attention(self, batch: Batch, heads: range) -> AttentionDropout | None:
        """The mask for this rank's `heads`."""
        if not self.training or self.p == 0:
            return None
        mask: AttentionDropout = self.ops.uncompiled(self._attention_mask)(batch, heads)
        return mask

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


def factors(ops: Backend, rows: Array, columns: Array, p: float, like: Tensor) -> Tensor:
    """0 or 1 / (1 - p) for each pair of a row key and a column key, which broadcast."""
    a, b = (ops.tensor(keys.astype(np.int32) | np.int32(1), like) for keys in (rows, columns))
    threshold = ops.tensor(np.array([int(p * 2**32) - 2**31], np.int32), like)
    return ops.cast(a * b >= threshold, like) * (1 / (1 - p))


def _seed(bits: np.uint64) -> int:
    return int(bits) >> 34  # fits every framework's seed, with room to add to it
