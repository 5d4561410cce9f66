"""fp32 matmuls through PyTorch's oneDNN on AMD processors with AVX-512, which its MKL ignores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from polyshard.core.backend import Tensor
from polyshard.core.host import cpu_has

_IS_FASTER = cpu_has("AuthenticAMD", "avx512f") and torch.backends.mkldnn.is_available()
_LEAST_WORK = 1 << 20  # multiply-adds; below this, setting up a kernel costs more than it saves


def suits(a: Tensor, b: Tensor) -> bool:
    """For `a @ b.T`."""
    return bool(
        _IS_FASTER
        and not torch.compiler.is_compiling()  # the compiler picks its own
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and b.ndim == 2
        and a.numel() * b.shape[0] >= _LEAST_WORK
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias`, not recorded by autograd."""
    if not (b.is_contiguous() or b.mT.is_contiguous()):  # or it falls back to a reference kernel
        b = b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.mT) if wanted[0] else None,
            product(rows.mT, x.reshape(len(rows), -1).mT) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
