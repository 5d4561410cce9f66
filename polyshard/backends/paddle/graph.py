"""Paddle's operations as `paddle.jit` and the inference predictor take them.

On a CPU the predictor by default rewrites a graph for oneDNN, and some of those passes silently
change its results. The forms here avoid each such pattern that we know of.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.nn import functional as F

from polyshard.core.backend import Tensor
from polyshard.core.graph_ops import GraphOps


def _apart(x: Tensor) -> Tensor:
    """Return a copy of `x` that the predictor neither fuses with anything nor lets share memory.

    An operation that oneDNN lacks would otherwise overwrite an input that is still needed, and a
    reshape would be fused into a kernel that does not exist for integers.
    """
    return paddle.maximum(x, x)


class PaddleGraphOps(GraphOps):
    def size(self, x: Tensor, dim: int) -> Any:
        return x.shape[dim] if x.shape[dim] >= 0 else paddle.shape(x)[dim]

    def traced_by_running(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return paddle.jit.not_to_static(forward)  # type: ignore[no-any-return]

    def binary(self, name: str, a: Any, b: Any) -> Any:
        tensors = [x for x in (a, b) if hasattr(x, "shape")]
        if name in ("truediv", "floordiv", "mod", "pow") and hasattr(a, "shape"):
            a = _apart(a)
        if len(tensors) == 1 and (dtype := tensors[0].dtype) in (paddle.int64, paddle.float32):
            # A plain number would be dropped if it scales integers, or follows another factor.
            a, b = (x if hasattr(x, "shape") else paddle.full([], x, dtype) for x in (a, b))
        elif name == "add" and len(tensors) == 2 and a.shape != b.shape:
            # A sum would get the shape of a matmul that it broadcasts.
            larger, smaller = sorted(tensors, key=lambda x: -sum(n != 1 for n in x.shape))
            return larger - self.binary("mul", smaller, -1)
        return super().binary(name, a, b)

    def index(self, x: Tensor, parts: tuple[Any, ...]) -> Tensor:
        return (_apart(x) if x.dtype == paddle.int64 else x)[parts]

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        y = paddle.transpose(x, list(dims))
        return _apart(y) if y.dtype == paddle.int64 else y

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        return paddle.gather(x, index)  # an embedding takes no table of integers

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return paddle.scatter(_apart(x), index, rows)

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        if tb and not ta and b.shape[-1] == 1:  # some fused forms of this read stray memory
            return self.binary("mul", a, b.squeeze(-1).unsqueeze(-2))
        return paddle.matmul(a, b, ta, tb)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.matmul(x, weight, tb=True)
        return y if bias is None else y + bias

    def sum(self, x: Tensor, dim: int) -> Tensor:
        return x.sum(dim, keepdim=True)

    def cumsum(self, x: Tensor) -> Tensor:
        return _apart(x).cumsum(1)

    def log(self, x: Tensor) -> Tensor:
        return paddle.log(_apart(x))

    def rsqrt(self, x: Tensor) -> Tensor:
        return paddle.rsqrt(_apart(x))

    def sigmoid(self, x: Tensor) -> Tensor:
        return F.sigmoid(x)
