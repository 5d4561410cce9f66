"""Attention through PyTorch's `scaled_dot_product_attention`, on sequences of one shape."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from polyshard.backends.torch.kernels import CausalAttention, FullAttention, WindowAttention
from polyshard.core.attention.call import Call, Dense
from polyshard.core.attention.kernel import TILE, Kernel, Needs, flash_limits
from polyshard.core.backend import Function, Tensor
from polyshard.core.kernels.sinks import WithSinks
from polyshard.core.random.dropout_masks import AttentionDropout


class SDPA(Kernel):
    """PyTorch's own attention, with hand-written routes for windows and causal masks on a CPU."""

    name = "sdpa"
    features = frozenset({"backward", "bias", "dropout", "offset_causal", "window", "sinks"})
    # The engines allowed on a GPU. cuDNN is left out: it plans each new shape for half a second.
    engines: ClassVar[list[Any]] = [
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ]

    def limits(self, needs: Needs) -> dict[str, bool]:
        # SDPA would accept these calls, and quietly hold all the scores.
        on_gpu = self.ops.on_gpu
        trains_bias = needs.bias and needs.backward
        is_unaligned = needs.head_dim % 8 > 0
        return {
            "has no fused dropout on a CPU": needs.dropout and not on_gpu,
            "has no fused gradient of a bias on a CPU": trains_bias and not on_gpu,
            "needs a head width that is a multiple of 8 on a GPU": is_unaligned and on_gpu,
            "has no window on a GPU, or beside a bias": needs.window and (on_gpu or needs.bias),
            "has no sinks on a GPU, or beside a bias": needs.sinks and (on_gpu or needs.bias),
        }

    def __call__(self, call: Call) -> Tensor:
        # Traced, the loop of a hand-written route would be unrolled for each length.
        attend = super().__call__
        return (self.ops.uncompiled(attend) if _is_by_hand(call) else attend)(call)

    def dense(self, call: Dense) -> Tensor:
        batch, queries, heads, dim = call.q.shape
        _, keys, kv_heads, _ = call.k.shape
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        if _is_by_hand(call):
            return self._by_hand(call, q, k, v).transpose(1, 2)

        mask, causal = call.bias, call.causal
        if causal and mask is None and not self.ops.is_plain and CausalAttention.suits(q, k, v):
            return self.ops.apply(CausalAttention(call.scale), q, k, v).transpose(1, 2)
        if causal and (mask is not None or queries < keys):  # is_causal would align to the top left
            future = q.new_full([queries, keys], -torch.inf).triu(keys - queries + 1)
            mask = future if mask is None else mask + future
            causal = False

        group = heads // kv_heads
        # Where the kernel knows no groups, heads that are views of one would need no copy. But up
        # to torch 2.11, a last block of one query then silently attends to the wrong keys.
        must_ungroup = group > 1 and not self._takes_groups(q, mask)
        if (queries == 1 and mask is None) or (must_ungroup and queries < keys):
            # A group's heads become rows, and read their keys, which may be many, once.
            q = q.reshape(batch, kv_heads, group * queries, dim)
            mask = None if mask is None else _with_heads_as_rows(mask, kv_heads, group, queries)
        elif must_ungroup:
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        p = seed_dropout(call.dropout, q)
        grouped = q.shape[1] != k.shape[1]
        out = self._attend(q, k, v, mask, p, causal, scale=call.scale, enable_gqa=grouped)
        return out.reshape(batch, heads, queries, dim).transpose(1, 2)

    def _by_hand(self, call: Dense, *qkv: Tensor) -> Tensor:
        """Call the CPU's kernel itself, which can be given windows, and reports its log-sum-exp."""
        inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in qkv]
        function: Function = (CausalAttention if call.causal else FullAttention)(call.scale)
        if call.window:
            function = WindowAttention(call.scale, call.window)
        if call.sinks is None:
            return self.ops.apply(function, *inputs)
        return self.ops.apply(WithSinks(self.ops, function), call.sinks[None, :, None], *inputs)

    def _takes_groups(self, q: Tensor, mask: Tensor | None) -> bool:
        """Return whether a fused kernel takes the call with grouped heads.

        On a GPU only FlashAttention does, and SDPA would give any other such call to its math
        kernel, which holds all scores.
        """
        if not self.ops.on_gpu:
            return True
        capability = self.ops.capability
        fits = q.itemsize == 2 and q.shape[-1] <= widest_flash_head(capability)
        return mask is None and capability >= (8, 0) and fits

    def _attend(self, *arguments: Any, **options: Any) -> Tensor:
        if not self.ops.on_gpu:
            return F.scaled_dot_product_attention(*arguments, **options)
        with sdpa_kernel(self.engines, set_priority=True):
            return F.scaled_dot_product_attention(*arguments, **options)


class CuDNN(SDPA):
    """SDPA with the freedom to take cuDNN, whose kernels are the fastest from Hopper on."""

    name = "cudnn"
    features = frozenset({"backward", "dropout"})
    engines: ClassVar[list[Any]] = [SDPBackend.CUDNN_ATTENTION, *SDPA.engines]

    def limits(self, needs: Needs) -> dict[str, bool]:
        return {
            "needs a GPU of compute capability 9.0 or more": self.ops.capability < (9, 0),
            **flash_limits(self.ops, needs),
            f"needs one length that is a multiple of {TILE}": not needs.regular,
        }


def _is_by_hand(call: Call | Dense) -> bool:
    return call.window is not None or call.sinks is not None


def widest_flash_head(capability: tuple[int, int]) -> int:
    """Return the widest head for which PyTorch's FlashAttention has a backward pass on a GPU."""
    return 256 if capability in ((8, 0), (9, 0)) else 192


def _with_heads_as_rows(mask: Tensor, kv_heads: int, group: int, queries: int) -> Tensor:
    """Stack the rows of a group's heads. `mask` is [queries, keys], or has a batch and heads."""
    if mask.ndim == 2:
        return mask.repeat(group, 1)
    whole = mask.expand(-1, kv_heads * group, queries, -1)  # a bias may broadcast along both
    return whole.reshape(len(mask), kv_heads, group * queries, -1)


def seed_like(x: Tensor, seed: int) -> None:
    """Seed the generator that kernels on `x`'s device draw from."""
    (torch.cuda if x.is_cuda else torch.default_generator).manual_seed(seed)


def seed_dropout(dropout: AttentionDropout | None, like: Tensor) -> float:
    """Seed the generator for a kernel's own dropout, and return the rate to give that kernel."""
    if dropout is None or dropout.native_seed is None:
        return 0.0
    seed_like(like, dropout.native_seed)
    return dropout.p
