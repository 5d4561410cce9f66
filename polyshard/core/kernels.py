"""The contract's default kernels, composed from its plain operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from polyshard.core.backend import Array, Backend, Tensor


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
        along, across = self._terms(x)
        return along + across, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        along, across = self._terms(grad)
        return (along - across,)

    def _terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x * cos`, and `x` with its halves swapped times `sin`."""
        ops, (tokens, heads, dim) = self.ops, x.shape
        if ops.on_gpu or tokens * heads < 64:
            swapped = ops.concat(ops.split(x, [dim // 2] * 2, -1)[::-1], -1)
            return x * self.cos, swapped * self.sin

        # Paddle and OneFlow copy rows ten times as fast as they broadcast or split short ones.
        def rows(y: Tensor, width: int, index: Array) -> Tensor:
            taken = ops.take_rows(y.reshape([-1, width]), ops.tensor(index, y))
            return taken.reshape([tokens, heads, dim])

        cos, sin = (rows(t, dim, np.arange(tokens).repeat(heads)) for t in (self.cos, self.sin))
        return x * cos, rows(x, dim // 2, np.arange(2 * tokens * heads) ^ 1) * sin
