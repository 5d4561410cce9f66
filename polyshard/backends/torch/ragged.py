"""PyTorch's attention kernels that take sequences of unequal lengths in one call, best first."""

from __future__ import annotations

import functools
import importlib
import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from polyshard.backends.torch.attention import SDPA, seed_dropout, widest_flash_head
from polyshard.backends.torch.sinks import (
    EfficientPasses,
    FlashAttnPasses,
    VarlenPasses,
    attend_with_sinks,
)
from polyshard.core.attention.call import Call, Dense
from polyshard.core.attention.kernel import Kernel, Needs, flash_limits
from polyshard.core.backend import Backend, Tensor

_MOST_SEQUENCES = 65_535  # in one launch, since they are a dimension of CUDA's grid
_LARGE_GROUP = 16  # query heads for each KV head: enough rows to fill half of a kernel's tile


@functools.cache
def optional(module: str) -> Any:
    """Import `module`, or return None if that fails, as flash-attn does beside another torch."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # Triton and missing libraries raise other kinds than ImportError
        if not isinstance(error, ModuleNotFoundError):
            logging.getLogger("polyshard").warning("%s does not import: %s", module, error)
        return None


class FlashAttn(Kernel):
    """The kernels of the flash-attn package, if it is installed."""

    name = "flash-attn"
    features = frozenset({"backward", "dropout", "offset_causal", "window", "softcap", "sinks"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        package = optional("flash_attn") if self.ops.on_gpu else None
        return flash_limits(self.ops, needs) | {
            "is not PyTorch's own, and kernels is 'plain'": self.ops.is_plain,
            "does not import": self.ops.on_gpu and package is None,
            "ignores windows and caps in its Triton build": _is_triton(package)
            and (needs.window or needs.softcap),
            "has no dropout beside a cap on the scores": needs.softcap and needs.dropout,
        }

    def __call__(self, call: Call) -> Tensor:
        sequences = call.sequences
        if call.sinks is not None:
            bounds, is_triton = _bounds(self.ops, call), _is_triton(optional("flash_attn"))
            passes = FlashAttnPasses(bounds, sequences.causal, self._options(call), is_triton)
            return attend_with_sinks(self.ops, passes, call)
        if len(set(sequences.queries)) == len(set(sequences.keys)) == 1:
            return super().__call__(call)
        return optional("flash_attn").flash_attn_varlen_func(
            call.q,
            call.k,
            call.v,
            *_bounds(self.ops, call),
            causal=sequences.causal,
            **self._options(call),
        )

    def dense(self, call: Dense) -> Tensor:
        flash = optional("flash_attn").flash_attn_func
        return flash(call.q, call.k, call.v, causal=call.causal, **self._options(call))

    def _options(self, call: Call | Dense) -> dict[str, Any]:
        window = (call.window - 1, 0) if call.window else (-1, -1)  # keys before and after its own
        return {
            "dropout_p": seed_dropout(call.dropout, call.q),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "softmax_scale": call.scale,
            "window_size": window,
            "softcap": call.softcap or 0.0,
        }


def _is_triton(package: Any) -> bool:
    """Return whether flash-attn is its Triton build, which is for AMD's GPUs."""
    return bool(getattr(getattr(package, "flash_attn_interface", None), "USE_TRITON_ROCM", False))


class _Ragged(Kernel, ABC):
    """A kernel that calls one of the operators behind SDPA, for dense and nested tensors.

    SDPA takes no packed rows. `varlen_attn` does, but only in 16 bits, and not in every version of
    torch. The operators have the same arguments in all of them.
    """

    def __init__(self, ops: Backend) -> None:
        super().__init__(ops)
        self.sdpa = SDPA(ops)

    def limits(self, needs: Needs) -> dict[str, bool]:
        # There the log-sum-exp has another layout, and in some builds another base.
        return {"has no sinks on ROCm": needs.sinks and torch.version.hip is not None}

    def __call__(self, call: Call) -> Tensor:
        sequences = call.sequences
        is_plain = not (sequences.is_offset_causal or call.window) and call.sinks is None
        if len(sequences.runs()) == 1 and is_plain:
            return self.sdpa(call)  # which reaches the same kernel, and which compilers know
        return self.ragged(call, _bounds(self.ops, call))

    @abstractmethod
    def ragged(self, call: Call, bounds: Any) -> Tensor:
        """Call the operator."""


class Varlen(_Ragged):
    """PyTorch's own build of FlashAttention 2."""

    name = "varlen"
    features = frozenset({"backward", "dropout", "offset_causal", "window", "sinks"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        is_wide = needs.head_dim > widest_flash_head(self.ops.capability)
        return flash_limits(self.ops, needs) | {
            "has no backward pass for heads wider than 192 on this GPU": is_wide and needs.backward,
            **super().limits(needs),
        }

    def ragged(self, call: Call, bounds: Any) -> Tensor:
        p = seed_dropout(call.dropout, call.q)
        causal = call.sequences.needs_mask
        band = {"window_size_left": call.window - 1, "window_size_right": 0} if call.window else {}
        if call.sinks is not None:
            passes = VarlenPasses((*bounds, p, causal), {"scale": call.scale, **band})
            return attend_with_sinks(self.ops, passes, call)
        out, *_ = torch.ops.aten._flash_attention_forward(
            call.q, call.k, call.v, *bounds, p, causal, False, scale=call.scale, **band
        )
        return out


class Efficient(_Ragged):
    """The memory-efficient kernel, which also serves fp32 and GPUs before compute capability 8.

    Its operator takes a window, but PyTorch does not pass that on to its backward pass.
    """

    name = "efficient"
    features = frozenset({"backward", "offset_causal", "sinks"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        is_old = self.ops.capability < (8, 0)
        return {
            "needs a GPU": not self.ops.on_gpu,
            "needs fp32, fp16 or, from compute capability 8.0, bf16": needs.dtype == "float64"
            or (needs.dtype == "bfloat16" and is_old),
            "needs a head width that is a multiple of 8": needs.head_dim % 8 > 0,
            **super().limits(needs),
        }

    def ragged(self, call: Call, bounds: Any) -> Tensor:
        """The operator knows no grouped heads, and a chunk of a prompt may see very many keys.

        So keys are repeated for each head only for a backward pass, or if they are few.
        """
        sequences, q, k, v = call.sequences, call.q, call.k, call.v
        group = q.shape[1] // k.shape[1]
        # 0 is no mask, 1 a causal one from the top left corner, and 2 from the bottom right.
        mask = 2 if sequences.is_offset_causal else int(sequences.needs_mask)
        if group == 1:
            return self._launch(call, bounds, mask)
        if _has_backward(call) or len(k) <= len(q):
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
            return self._launch(replace(call, k=k, v=v), bounds, mask)
        if group >= _LARGE_GROUP and len(q) <= _MOST_SEQUENCES and call.sinks is None:
            return self.ops.uncompiled(self._token_by_token)(call, group)  # as in latent attention
        members = []
        for i in range(group):
            sinks = None if call.sinks is None else call.sinks[i::group]
            members.append(self._launch(replace(call, q=q[:, i::group], sinks=sinks), bounds, mask))
        return torch.stack(members, 2).flatten(1, 2)

    def _launch(self, call: Call, bounds: Any, mask: int) -> Tensor:
        if call.sinks is None:
            return _efficient(call, bounds, mask)
        return attend_with_sinks(self.ops, EfficientPasses(bounds, mask, call.scale), call)

    def _token_by_token(self, call: Call, group: int) -> Tensor:
        """Make each token a sequence of its own, whose queries are the heads of a group."""
        sequences, tokens = call.sequences, len(call.q)
        query_edges, key_edges = sequences.bounds()
        starts = np.append(key_edges[:-1].repeat(sequences.queries), key_edges[-1])
        counts = np.repeat(sequences.keys, sequences.queries)
        if sequences.causal:
            counts -= query_edges[1:].repeat(sequences.queries) - np.arange(1, tokens + 1)
        arrays = [x.astype(np.int32) for x in (np.arange(tokens + 1) * group, starts, counts)]
        *edges, key_counts = self.ops.tensors(arrays, call.q)
        q = _swap_heads(call.q.unflatten(1, (-1, group))).flatten(0, 1)
        out = _efficient(replace(call, q=q), (*edges, group, max(sequences.keys)), 0, key_counts)
        return _swap_heads(out.unflatten(0, (-1, group))).flatten(1, 2)


def _bounds(ops: Backend, call: Call) -> tuple[Any, ...]:
    """Return the edges of the queries and of the keys, and then the longest of each."""
    return *call.bounds(ops), max(call.sequences.queries), max(call.sequences.keys)


def _efficient(call: Call, bounds: Any, mask: int, key_counts: Tensor | None = None) -> Tensor:
    out, *_ = torch.ops.aten._efficient_attention_forward(
        *(call.q[None], call.k[None], call.v[None], None, *bounds, 0.0, mask, _has_backward(call)),
        scale=call.scale,
        seqlen_k=key_counts,
    )
    return out.squeeze(0)


def _has_backward(call: Call) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in (call.q, call.k, call.v))


def _swap_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous()
