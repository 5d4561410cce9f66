"""Attention sinks: one more score in each head's softmax, for a key whose value is zero.

A sink leaves the keys the share sigmoid(lse - sink) of a query's weight, where `lse` is the
log-sum-exp of their scores. So any kernel that reports `lse` can serve sinks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polyshard.core.tensors import Function, Tensor, TensorOps


def with_sinks(ops: TensorOps, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Scale attention's output for `sinks`. Both they and `lse` broadcast against it.

    To train, `lse` needs a gradient. Fused kernels give it none, so they use `WithSinks`.
    """
    return out * ops.cast(ops.sigmoid(lse - ops.cast(sinks, lse)), out)


@dataclass(frozen=True)
class WithSinks:
    """The function `attention`, with sinks as one more input before its own.

    `attention` saves q, k, v, its output and `lse`, and then anything else. `lse` is in at least
    fp32, and has the output's shape without the features. The sinks broadcast against it, and have
    as many dimensions.

    As in FlashAttention, its backward pass must read the output only for softmax's second term,
    sum(grad * out). Given the scaled output and a scaled gradient, that pass is exact for sinks.
    """

    ops: TensorOps
    attention: Function

    def forward(self, sinks: Tensor, *inputs: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        ops = self.ops
        _, (q, k, v, out, lse, *others) = self.attention.forward(*inputs)
        odds = (lse - ops.cast(sinks, lse)).reshape([*lse.shape, 1])  # the keys' log-odds
        out = self._scaled(out, odds)
        return out, (sinks, odds, q, k, v, out, lse, *others)

    def backward(
        self, grad: Tensor, sinks: Tensor, odds: Tensor, *saved: Tensor
    ) -> Sequence[Tensor]:
        ops, out = self.ops, saved[3]
        d_sinks = -ops.sigmoid(-odds) * ops.cast(ops.sum(grad * out, -1), odds)
        for dim, size in enumerate(sinks.shape):
            if size == 1:
                d_sinks = ops.sum(d_sinks, dim)
        grads = self.attention.backward(self._scaled(grad, odds), *saved)
        return ops.cast(d_sinks.reshape(sinks.shape), sinks), *grads

    def _scaled(self, x: Tensor, odds: Tensor) -> Tensor:
        return x * self.ops.cast(self.ops.sigmoid(odds), x)
