"""Matmuls with a weight, and the outer products that make a weight's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.kernels.elementwise import ElementwiseKernels
from polyshard.core.tensors import Tensor


def _check_linear(ops: Any, new: Inputs) -> Sequence[Tensor]:
    y = ops.linear(new.leaf(ROWS, WIDTH), new.leaf(4 * WIDTH, WIDTH), new.leaf(4 * WIDTH))
    return new.with_gradients(y)


def _check_add_linear(ops: Any, new: Inputs) -> Sequence[Tensor]:
    y = ops.add_linear(new.leaf(ROWS, WIDTH) * 2, new.leaf(ROWS, 8), new.leaf(WIDTH, 8))
    return new.with_gradients(y)


def _check_add_outer(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return [ops.add_outer(new(24, WIDTH), new(ROWS, 24), new(ROWS, WIDTH))]


def _check_sum_outer(ops: Any, new: Inputs) -> Sequence[Tensor]:
    first = ops.sum_outer(None, new(8, 24), new(8, WIDTH))
    return [ops.sum_outer(first, new(8, 24), new(8, WIDTH))]


class MatmulKernels(ElementwiseKernels):
    """The plain forms, which a backend may override. The outer products need no autograd."""

    @kernel(_check_linear)
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`. The weight is [out, in] on every backend."""
        y = self.matmul(x, weight, tb=True)
        return y if bias is None else y + bias

    @kernel(_check_add_linear)
    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Return `total + linear(x, weight)`. It may overwrite `total`."""
        return total + self.linear(x, weight)

    @kernel(_check_add_outer)
    def add_outer(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return `total + a.T @ b` in the operands' type. It may overwrite `total`."""
        return total + self.matmul(a, b, ta=True)

    @kernel(_check_sum_outer)
    def sum_outer(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        """Return `total + a.T @ b` in at least fp32, even for 16-bit operands.

        It may overwrite `total`. A `total` of None stands for zeros.
        """
        if total is not None and total.dtype == a.dtype:
            return self.add_outer(total, a, b)
        return self.accumulate(total, self.matmul(a, b, ta=True))
