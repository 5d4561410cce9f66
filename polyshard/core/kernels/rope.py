"""The rotation of rotary position embeddings (RoPE)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyshard.core.kernels.declaration import ROWS, Inputs, kernel
from polyshard.core.tensors import Array, Tensor, TensorOps


def _check(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return new.with_gradients(ops.rope(new.leaf(ROWS, 3, 32), new(ROWS, 1, 32), new(ROWS, 1, 32)))


class RopeKernel(TensorOps):
    @kernel(_check)
    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate each pair of features i and i + dim/2 of `x`, which is [tokens, heads, dim].

        `cos` is [c, c] and `sin` is [-s, s] along the features, and both are [tokens, 1, dim].
        """
        return self.apply(_Rope(self, cos, sin), x)


@dataclass(frozen=True)
class _Rope:
    """A rotation, whose gradient is the opposite rotation."""

    ops: TensorOps
    cos: Tensor
    sin: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        along, across = self._terms(x)
        return along + across, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        along, across = self._terms(grad)
        return (along - across,)

    def _terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x * cos`, and `x` with its halves swapped times `sin`."""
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
