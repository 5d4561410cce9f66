"""The contract's default kernels, composed from its plain operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from polyshard.core.backend import Backend, Tensor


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
