"""The two passes of each ragged attention kernel, in the form that `WithSinks` takes.

Under autograd these kernels give their log-sum-exp no gradient, and the gradients of q and k would
silently be wrong. So for sinks, their backward operators are called here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polyshard.core.attention.call import Call
from polyshard.core.backend import Backend, Function, Tensor
from polyshard.core.kernels.sinks import WithSinks


def attend_with_sinks(ops: Backend, passes: Function, call: Call) -> Tensor:
    """Serve a call that has sinks. `passes` saves its log-sum-exp as [queries, heads]."""
    assert call.sinks is not None
    inputs = call.sinks[None], call.q, call.k, call.v
    return ops.uncompiled(ops.apply)(WithSinks(ops, passes), *inputs)


@dataclass(frozen=True)
class FlashAttnPasses:
    """The operators of the flash-attn package. `options` are those of its public functions."""

    bounds: Sequence[Any]
    causal: bool
    options: Mapping[str, Any]
    is_triton: bool  # that build's log-sum-exp is [queries, heads], and CUDA's is [heads, queries]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        operator = torch.ops.flash_attn._flash_attn_varlen_forward
        out, lse, _, rng_state = operator(q, k, v, *self._arguments())
        return out, (q, k, v, out, lse if self.is_triton else lse.T, lse, rng_state)

    def backward(self, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        *qkv, out, _, lse, rng_state = saved
        grads = [x.new_empty(x.shape) for x in qkv]
        arguments = *self._arguments(), None, self.options["deterministic"], rng_state
        torch.ops.flash_attn._flash_attn_varlen_backward(grad, *qkv, out, lse, *grads, *arguments)
        return grads

    def _arguments(self) -> tuple[Any, ...]:
        names = "dropout_p", "softmax_scale", "window_size", "softcap"
        p, scale, window, softcap = (self.options[name] for name in names)
        return *self.bounds, p, scale, self.causal, *window, softcap


@dataclass(frozen=True)
class VarlenPasses:
    """The operators of PyTorch's own FlashAttention."""

    arguments: Sequence[Any]  # the bounds, the rate of dropout, and whether it is causal
    options: Mapping[str, Any]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        operator = torch.ops.aten._flash_attention_forward
        out, lse, *rng_state, _ = operator(q, k, v, *self.arguments, False, **self.options)
        return out, (q, k, v, out, lse.T, *rng_state)

    def backward(self, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        q, k, v, out, lse, *rng_state = saved
        arguments = grad, q, k, v, out, lse.T, *self.arguments, *rng_state
        return tuple(torch.ops.aten._flash_attention_backward(*arguments, **self.options))


@dataclass(frozen=True)
class EfficientPasses:
    """The operators of the memory-efficient kernel, which take a batch of one row."""

    bounds: Sequence[Any]
    mask: int
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        arguments = q[None], k[None], v[None], None, *self.bounds, 0.0, self.mask, True
        results = torch.ops.aten._efficient_attention_forward(*arguments, scale=self.scale)
        (out,), padded, *rng_state = results[:4]  # `padded` is [sequences, heads, longest or more]
        edges = self.bounds[0]
        rows = torch.arange(len(q), dtype=edges.dtype, device=q.device)
        sequence = torch.bucketize(rows, edges[1:], right=True)
        lse = padded[sequence, :, rows - edges[sequence]]
        return out, (q, k, v, out, lse, padded, *rng_state)

    def backward(self, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        q, k, v, out, _, padded, *rng_state = saved
        tensors = grad[None], q[None], k[None], v[None], None, out[None]
        arguments = *tensors, *self.bounds, padded, 0.0, *rng_state, self.mask, False
        grads = torch.ops.aten._efficient_attention_backward(*arguments, scale=self.scale)
        return [x[0] for x in grads[:3]]
