"""OneFlow's operations as `nn.Graph` takes them: on one thread, and with no custom function."""

from __future__ import annotations

from collections.abc import Sequence

import oneflow as flow

from polyshard.core.backend import Tensor
from polyshard.core.graph_ops import GraphOps


class OneFlowGraphOps(GraphOps):
    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        # `flow.zeros` is a module, and a graph warns of each module that it does not hold.
        return flow._C.constant(tuple(shape), 0, dtype=like.dtype, device=like.device)

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return flow._C.tensor_scatter_nd_update(x, index.reshape(-1, 1), rows)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.matmul(x, weight, tb=True)
        return y if bias is None else y + bias

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        return flow._C.matmul(a, b, transpose_a=ta, transpose_b=tb)

    def softmax(self, x: Tensor) -> Tensor:
        return flow.softmax(x, -1)

    def sigmoid(self, x: Tensor) -> Tensor:
        return flow.sigmoid(x)
