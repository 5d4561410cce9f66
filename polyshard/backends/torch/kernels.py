"""Hand-written passes that write into place, where composed ones would allocate and copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from polyshard.core.backend import Tensor


class SwiGLU:
    """Keeps only its input: the activation is cheap to compute again."""

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        gate, up = x.chunk(2, -1)
        return F.silu(gate).mul_(up), (x,)

    def backward(self, grad: Tensor, x: Tensor) -> Sequence[Tensor]:
        whole = torch.empty_like(x)
        (gate, up), (d_gate, d_up) = x.chunk(2, -1), whole.chunk(2, -1)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=d_gate), gate, grad_input=d_gate)
        torch.ops.aten.silu(gate, out=d_up).mul_(grad)
        return (whole,)


@dataclass(frozen=True)
class Rope:
    """As the contract's own."""

    cos: Tensor
    sin: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return (x * self.cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self.sin), ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        swapped = grad.roll(grad.shape[-1] // 2, -1)
        return ((grad * self.cos).addcmul_(swapped, self.sin, value=-1),)


@dataclass(frozen=True)
class RMSNorm:
    """For fp32 on a CPU, where torch's own is composed. Keeps its input, which others hold too."""

    eps: float

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norms.square_().div_(x.shape[-1]).add_(self.eps).rsqrt_()
        return (x * scale).mul_(weight), (x, scale, weight)

    def backward(self, grad: Tensor, x: Tensor, scale: Tensor, weight: Tensor) -> Sequence[Tensor]:
        product = grad * x
        along, d_weight = (product @ weight[:, None]) * scale**2, scale[:, 0] @ product
        dx = torch.mul(grad, weight, out=product).addcmul_(x, along, value=-1 / x.shape[-1])
        return dx.mul_(scale), d_weight
