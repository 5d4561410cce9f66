"""The activation of gpt-oss's experts: a SwiGLU whose inputs are clamped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polyshard.core.backend import Backend, Tensor


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gate * sigmoid(alpha * gate) * (up + 1), for rows in which gate and up features alternate.

    First the gate is clamped to at most `limit`, and up to within `limit` of 0. As in PyTorch, a
    value that is exactly at a limit has no gradient. It computes in fp32, and keeps only its input.
    """

    ops: Backend
    alpha: float
    limit: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.apply(self, x)

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        gate, up, _, _ = self._clamped(x)
        return self.ops.cast(gate * self.ops.sigmoid(gate * self.alpha) * (up + 1), x), (x,)

    def backward(self, grad: Tensor, x: Tensor) -> Sequence[Tensor]:
        ops = self.ops
        gate, up, gate_is_free, up_is_free = self._clamped(x)
        sigmoid = ops.sigmoid(gate * self.alpha)
        grad = ops.widen(grad) * sigmoid
        of_gate = grad * (up + 1) * (gate * (1 - sigmoid) * self.alpha + 1) * gate_is_free
        of_up = grad * gate * up_is_free
        pairs = ops.concat([ops.cast(each, x).reshape([-1, 1]) for each in (of_gate, of_up)], 1)
        return (pairs.reshape(list(x.shape)),)

    def _clamped(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the clamped gate and up, and for each a mask that is 0 where it was clamped.

        Masks keep every digit, which a difference such as `limit - relu(limit - x)` would not.
        """
        ops, limit = self.ops, self.limit
        gate, up = ops.widen(x[:, 0::2]), ops.widen(x[:, 1::2])
        gate_is_free = ops.cast(gate < limit, gate)
        is_above, is_below = ops.cast(up >= limit, up), ops.cast(up <= -limit, up)
        up_is_free = 1 - is_above - is_below
        gate = gate * gate_is_free + (1 - gate_is_free) * limit
        return gate, up * up_is_free + (is_above - is_below) * limit, gate_is_free, up_is_free
