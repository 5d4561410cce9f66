"""The contract's default kernels, composed from its plain operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from polyshard.core.backend import Backend, Tensor
    from polyshard.core.dropout import AttentionDropout


@dataclass(frozen=True)
class RMSNorm:
    ops: Backend
    eps: float

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        ops = self.ops
        wide = ops.widen(x)
        scale = ops.rsqrt(ops.sum(wide * wide, -1) * (1 / x.shape[-1]) + self.eps)
        normed = ops.cast(wide * scale, x)
        return normed * weight, (normed, ops.cast(scale, x), weight)

    def backward(
        self, grad: Tensor, normed: Tensor, scale: Tensor, weight: Tensor
    ) -> Sequence[Tensor]:
        ops, product = self.ops, grad * normed
        along = ops.matmul(product, weight.reshape([-1, 1])) * (1 / normed.shape[-1])
        return (grad * weight - normed * along) * scale, ops.sum(product, 0).reshape([-1])


@dataclass(frozen=True)
class Rope:
    """`cos` is [c, c] and `sin` is [-s, s], both [tokens, 1, dim]. The gradient turns back."""

    ops: Backend
    cos: Tensor
    sin: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return x * self.cos + self._swap_halves(x) * self.sin, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        return (grad * self.cos - self._swap_halves(grad) * self.sin,)

    def _swap_halves(self, x: Tensor) -> Tensor:
        return self.ops.concat(self.ops.split(x, [x.shape[-1] // 2] * 2, -1)[::-1], -1)


BLOCK = 128  # queries at a time


@dataclass(frozen=True)
class BlockwiseAttention:
    """Causal attention a block of queries at a time, against only the keys that it can see.

    The backward pass computes each block's weights again, so memory is linear in the length.
    Query heads that share a KV head become extra rows of one matmul, so nothing is repeated.
    """

    ops: Backend
    scale: float
    dropout: AttentionDropout | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        ops, shape, kv_heads = self.ops, q.shape, k.shape[2]
        q, k, v = (self._fold(x, kv_heads) for x in (q * self.scale, k, v))
        blocks = [
            ops.matmul(weights if keep is None else weights * keep, v[:, keys])
            for _, keys, weights, keep in self._blocks(q, k)
        ]
        out = ops.concat(blocks, 1)
        return self._unfold(out, shape[0], shape[1]), (q, k, v, out)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor
    ) -> Sequence[Tensor]:
        ops, batch, length = self.ops, grad.shape[0], grad.shape[1]
        grad = self._fold(grad, k.shape[0] // batch)
        mean = ops.sum(grad * out, -1)  # of d_weights under the weights: softmax's second term
        dq, dk, dv = [], None, None
        for rows, keys, weights, keep in self._blocks(q, k):
            d_out = grad[:, rows]
            d_weights = ops.matmul(d_out, v[:, keys], tb=True)
            kept, d_kept = (
                (weights, d_weights) if keep is None else (weights * keep, d_weights * keep)
            )
            d_scores = weights * (d_kept - mean[:, rows])
            dq.append(ops.matmul(d_scores, k[:, keys]))
            dk = self._grow(dk, ops.matmul(d_scores, q[:, rows], ta=True))
            dv = self._grow(dv, ops.matmul(kept, d_out, ta=True))
        return [self._unfold(x, batch, length) for x in (ops.concat(dq, 1) * self.scale, dk, dv)]

    def _blocks(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        """Each block's rows of `q`, visible keys, attention weights and dropout factors."""
        ops, length = self.ops, k.shape[1]
        group = q.shape[1] // length
        for start in range(0, length, BLOCK):
            stop = min(start + BLOCK, length)
            rows, keys = slice(start * group, stop * group), slice(0, stop)
            future = np.triu(np.full([stop - start] * 2, -np.inf, np.float32), 1)
            mask = ops.tensor(future.repeat(group, 0), q)
            if start:
                mask = ops.concat([ops.zeros([mask.shape[0], start], q), mask], 1)
            weights = ops.softmax(ops.matmul(q[:, rows], k[:, keys], tb=True) + mask)
            keep = None
            if drop := self.dropout:
                by_head = drop.queries[:, start:stop].reshape(
                    len(drop.keys), stop - start, -1, group
                )
                row_keys = by_head.swapaxes(1, 2).reshape(q.shape[0], -1, 1)
                column_keys = drop.keys[:, None, keys].repeat(by_head.shape[2], 0)
                keep = drop.factors(ops, row_keys, column_keys, weights)
            yield rows, keys, weights, keep

    def _fold(self, x: Tensor, kv_heads: int) -> Tensor:
        """[batch, length, heads, dim] -> [batch * kv_heads, length * group, dim]."""
        batch, length, _, dim = x.shape
        x = self.ops.permute(x.reshape([batch, length, kv_heads, -1]), [0, 2, 1, 3])
        return x.reshape([batch * kv_heads, -1, dim])

    def _unfold(self, x: Tensor, batch: int, length: int) -> Tensor:
        dim = x.shape[-1]
        x = self.ops.permute(x.reshape([batch, x.shape[0] // batch, length, -1]), [0, 2, 1, 3])
        return x.reshape([batch, length, -1, dim])

    def _grow(self, total: Tensor | None, more: Tensor) -> Tensor:
        """`more`, which covers more keys than `total`, plus `total`."""
        if total is None:
            return more
        seen = total.shape[1]
        return self.ops.concat([total + more[:, :seen], more[:, seen:]], 1)
