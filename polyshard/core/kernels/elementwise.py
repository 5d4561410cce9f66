"""Kernels that make one pass over their inputs: SwiGLU, and sums and scaling in mixed precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.tensors import Tensor, TensorOps


def _check_swiglu(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return new.with_gradients(ops.swiglu(new.leaf(ROWS, 2 * WIDTH)))


def _check_scale(ops: Any, new: Inputs) -> Sequence[Tensor]:
    factor = ops.tensor(np.array(0.3, np.float32))
    return [ops.scale(new(ROWS, WIDTH, in_fp32=True), factor, new.like)]


def _check_accumulate(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return [ops.accumulate(new(ROWS, in_fp32=True), new(ROWS))]


class ElementwiseKernels(TensorOps):
    @kernel(_check_swiglu)
    def swiglu(self, x: Tensor) -> Tensor:
        """Return silu(gate) * up, where `x` is the two side by side."""
        gate, up = self.split(x, [x.shape[-1] // 2] * 2, -1)
        return self.silu(gate) * up

    @kernel(_check_scale)
    def scale(self, x: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        """Multiply a matrix by an fp32 scalar, and round once, to the type of `like`."""
        wide = self.widen(x)
        return self.cast(wide * self.cast(factor, wide), like)

    @kernel(_check_accumulate)
    def accumulate(self, total: Tensor | None, x: Tensor) -> Tensor:
        """Return `total + x` in at least fp32. It may overwrite `total`, or return `x` itself."""
        if total is None:
            return self.widen(x)
        total += self.widen(x)
        return total
