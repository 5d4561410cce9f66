"""RMSNorm, with a hand-written gradient that saves no input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.tensors import Tensor, TensorOps


def _check(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return new.with_gradients(ops.rms_norm(new.leaf(ROWS, WIDTH), new.leaf(WIDTH), 1e-5))


class RMSNormKernel(TensorOps):
    @kernel(_check)
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise each row of `x`, which is [tokens, width], and multiply it by `weight`."""
        return self.apply(_RMSNorm(self, eps), x, weight)


@dataclass(frozen=True)
class _RMSNorm:
    ops: TensorOps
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
