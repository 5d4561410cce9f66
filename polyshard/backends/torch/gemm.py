"""Faster routes for the fp32 matmuls that PyTorch's MKL does slowly on AMD processors.

The choice depends on the processor and the shapes alone. One made by timing would change results
from run to run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from polyshard.core.backend import Tensor
from polyshard.core.machine.devices import cpu_has

_IS_AMD = cpu_has("AuthenticAMD", "avx2") and torch.backends.mkldnn.is_available()
_HAS_AVX512 = cpu_has("avx512f")
_LEAST_WORK = 1 << 20  # multiply-adds; below this, setting up a kernel costs more than it saves
_FEW_ROWS = 32  # up to here, a product's time goes into reading the weight
_ROUND_ROWS = 16  # `rows_into` gives oneDNN a multiple of this many rows
_STRIP = 16  # columns that are transposed at a time


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _applies(x, weight):
        return F.linear(x, weight, bias)
    is_recorded = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    is_eager = not (is_recorded or torch.compiler.is_compiling())  # slabs would break the graph
    if is_eager and x.ndim == 2 and 0 < len(x) <= _FEW_ROWS and weight.is_contiguous():
        y = _by_slabs(x, weight)
        return y if bias is None else y + bias
    if _suits_onednn(x, weight):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def add_outer(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add `a.T @ b` to `total` in place."""
    if _applies(a, b) and _suits_onednn(a.mT, b.mT):
        # oneDNN cannot add in place. In slabs, each product is still in cache when it is added.
        for rows, columns in zip(total.split(2048), a.split(2048, 1), strict=True):
            rows += _product(columns.mT, b.mT)
        return total
    return total.addmm_(a.mT.to(total.dtype), b.to(total.dtype))


def rows_into(y: Tensor, x: Tensor, weight: Tensor, start: int, stop: int) -> None:
    """Set `y[start:stop]` to `linear(x[start:stop], weight)`, for row counts that keep changing.

    oneDNN builds a kernel for each shape, so it gets neighbours or zeros up to a round number.
    """
    count = stop - start + (start - stop) % _ROUND_ROWS
    first = max(0, min(start, len(x) - count))
    if stop - start >= _ROUND_ROWS and _applies(x, weight) and _HAS_AVX512:
        rows = x[first : first + count] if count <= len(x) else F.pad(x, (0, 0, 0, count - len(x)))
        y[start:stop] = _product(rows, weight)[start - first : stop - first]
    else:
        torch.mm(x[start:stop], weight.mT, out=y[start:stop])


def _applies(a: Tensor, b: Tensor) -> bool:
    """Return whether this module's routes can serve a product of `a` and `b`."""
    return bool(
        _IS_AMD
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and b.ndim == 2
        and not torch.is_autocast_enabled("cpu")
        and (torch.compiler.is_compiling() or torch.backends.mkldnn.enabled)
    )


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Return whether oneDNN computes `a @ b.T` faster than MKL does.

    MKL ignores AVX-512 on these processors, and is slow to pack a long, transposed `b`.
    """
    is_long = b.is_contiguous() and b.shape[0] >= 4 * b.shape[1]
    return bool((_HAS_AVX512 or is_long) and a.numel() * b.shape[0] >= _LEAST_WORK)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b.T + bias`, by oneDNN if that is faster.

    Autograd cannot record oneDNN's product, so a gradient that needs its own graph takes MKL's.
    """
    if torch.is_grad_enabled() or not _suits_onednn(a, b):
        return F.linear(a, b, bias)
    onednn = _opaque if torch.compiler.is_compiling() else _onednn
    return onednn(a, b, bias)


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not (b.is_contiguous() or b.mT.is_contiguous()):  # or it falls back to a reference kernel
        b = b.contiguous()
    if a.ndim == 2 and a.stride(0) == 1 and a.shape[1] % _STRIP == 0 and a.numel() >= _LEAST_WORK:
        # oneDNN would transpose `a` in one pass, which misses the cache and takes twice as long.
        # The strips get no name, so that they are freed before the product is made.
        a = a.mT.unflatten(0, (-1, _STRIP)).mT.contiguous().transpose(0, 1).reshape(a.shape)
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


# The compiler's own lowering of that call takes `b` for a constant, so this operator hides it.
_SCHEMA = "(Tensor a, Tensor b, Tensor? bias) -> Tensor"
_opaque = torch.library.custom_op("polyshard::onednn", _onednn, mutates_args=(), schema=_SCHEMA)
_opaque.register_fake(lambda a, b, bias: a.new_empty([*a.shape[:-1], len(b)]))


def _by_slabs(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` for a few rows, with one slab of `weight` for each thread.

    With so few rows the time goes into reading `weight`, which MKL would do on one thread.
    """
    slabs = torch.get_num_threads()
    if weight.numel() < 1 << 16 or len(weight) < slabs:
        return F.linear(x, weight)
    if rest := len(weight) % slabs:
        return torch.cat([_by_slabs(x, weight[:-rest]), F.linear(x, weight[-rest:])], 1)
    y = torch.bmm(weight.view(slabs, -1, weight.shape[1]), x.mT.expand(slabs, -1, -1))
    return y.view(1, -1) if len(x) == 1 else y.view(-1, len(x)).mT.contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            _product(grad, weight.mT) if wanted[0] else None,
            _product(rows.mT, x.reshape(len(rows), -1).mT) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
