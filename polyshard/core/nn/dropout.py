"""Dropout whose mask depends on (seed, step, layer, sample, position, feature) alone."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.module import Module
from polyshard.core.parallel.context import Share
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.random import addressed
from polyshard.core.random.dropout_masks import AttentionDropout, Keys, send_keys

Mask: TypeAlias = "Keys | Tensor"  # the keys of a portable mask, or what a native one keeps


class Dropout(Module):
    """Dropout on [tokens, features], which holds this rank's share of `features` if given."""

    def __init__(self, mesh: Mesh, p: float, features: Split | None = None) -> None:
        super().__init__(mesh)
        self.p = p
        self.first = features.ranges[mesh.tp.rank].start if features else 0
        self.is_inside = features is not None  # a tensor-parallel region, which has all tokens

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.acts_on(batch):
            return x
        return self.ops.eager(self._drop)(x, batch)

    def draw(self, batch: Batch, width: int, like: Tensor) -> Mask:
        """Do all of the host's work for the mask that `forward` would apply to `width` features."""
        if batch.step.dropout == "native":
            ones = self.ops.zeros([len(self._rows(batch)), width], like) + 1
            return self._drop(ones, batch) > 0
        return self._keys(batch, width, like)

    def apply_mask(self, mask: Mask, x: Tensor) -> Tensor:
        """Apply what `draw` has returned. A compiler can trace this."""
        if isinstance(mask, Keys):
            return self.ops.dropout_mask(mask, self.p, x)(x)
        return x * self.ops.cast(mask, x) * (1 / (1 - self.p))

    def for_attention(
        self, queries: Batch, keys: Batch, heads: range, share: Share | None = None
    ) -> AttentionDropout | None:
        """Return the mask for this rank's `heads`, and with context parallelism its `share`."""
        if not self.acts_on(queries):
            return None
        make = self.ops.eager(self._attention_mask)
        mask: AttentionDropout = make(queries, keys, heads, share)
        return mask

    def acts_on(self, batch: Batch) -> bool:
        return self.training and self.p > 0 and batch.step.dropout != "off"

    def _drop(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.step.dropout == "native":
            return self.ops.dropout(x, self.p, _seed(self._rows(batch)[0]) + self.first)
        return self.ops.dropout_mask(self._keys(batch, x.shape[-1], x), self.p, x)(x)

    def _rows(self, batch: Batch) -> Array:
        """Return a hash for each token that this layer is given."""
        tokens = batch.row_addresses if self.is_inside else batch.own(batch.row_addresses)
        return addressed.splitmix64(tokens, addressed.key(self.bound_path))

    def _keys(self, batch: Batch, width: int, like: Tensor) -> Keys:
        stream = addressed.key(batch.step.seed, batch.step.number, self.bound_path)
        columns = addressed.splitmix64(stream, self.first + np.arange(width))
        return send_keys(self.ops, self._rows(batch)[:, None], columns[None, :], self.p, like)

    def _attention_mask(
        self, queries: Batch, keys: Batch, heads: range, share: Share | None
    ) -> AttentionDropout:
        tokens = [queries.token_addresses, keys.token_addresses]
        if share:
            tokens = [
                queries.token_addresses[x.start : x.stop] for x in (share.queries, share.keys)
            ]
        rows, columns = (
            addressed.splitmix64(each, addressed.key(self.bound_path)) for each in tokens
        )
        rows = addressed.splitmix64(rows[:, None], np.asarray(heads))
        seed = _seed(rows[0, 0]) if queries.step.dropout == "native" else None
        return AttentionDropout(self.p, rows, columns, seed)

    def extra_repr(self) -> str:
        return f"p={self.p}"


def _seed(bits: np.uint64) -> int:
    return int(bits) >> 34  # fits every framework's seed, with room to add to it
