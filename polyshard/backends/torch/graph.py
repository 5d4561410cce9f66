"""PyTorch's operations as `torch.export` and its ONNX exporter take them."""

from __future__ import annotations

from torch.nn import functional as F

from polyshard.core.backend import Tensor
from polyshard.core.graph_ops import GraphOps


class TorchGraphOps(GraphOps):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        return (a.transpose(-1, -2) if ta else a) @ (b.transpose(-1, -2) if tb else b)

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x.index_put((index,), rows)

    def argsort(self, x: Tensor) -> Tensor:
        """Sort twice, the second time each run of equal values: ONNX takes no stable sort."""
        values, order = x.sort(1)
        runs = (values != values.roll(1, 1)).long().cumsum(1)
        return order.gather(1, (runs * x.shape[1] + order).argsort(1))
