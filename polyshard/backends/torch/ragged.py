"""PyTorch's attention kernels that take sequences of unequal lengths in one call, best first."""

from __future__ import annotations

import functools
import importlib
import itertools
import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch

from polyshard.backends.torch.attention import SDPA, seed_dropout, widest_flash_head
from polyshard.core.attention.call import Call, Dense, Sequences
from polyshard.core.attention.kernel import Kernel, Needs, flash_limits
from polyshard.core.backend import Backend, Tensor
from polyshard.core.joining import joined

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
    features = frozenset({"backward", "dropout", "cached", "offset_causal", "window", "softcap"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        package = optional("flash_attn") if self.ops.on_gpu else None
        interface = getattr(package, "flash_attn_interface", None)
        is_triton = getattr(interface, "USE_TRITON_ROCM", False)
        return flash_limits(self.ops, needs) | {
            "is not PyTorch's own, and kernels is 'plain'": self.ops.is_plain,
            "does not import": self.ops.on_gpu and package is None,
            "has no backward pass or dropout over a cache": needs.cached
            and (needs.backward or needs.dropout),
            "ignores windows and caps in its Triton build": is_triton
            and (needs.window or needs.softcap),
            "has no dropout beside a cap on the scores": needs.softcap and needs.dropout,
        }

    def __call__(self, call: Call) -> Tensor:
        sequences = call.sequences
        if sequences.slots is not None:
            return self._over_cache(call)
        if len(set(sequences.queries)) == len(set(sequences.keys)) == 1:
            return super().__call__(call)
        return optional("flash_attn").flash_attn_varlen_func(
            call.q,
            call.k,
            call.v,
            *call.bounds(self.ops)[:2],
            max(sequences.queries),
            max(sequences.keys),
            causal=sequences.causal,
            **self._options(call),
        )

    def dense(self, call: Dense) -> Tensor:
        flash = optional("flash_attn").flash_attn_func
        return flash(call.q, call.k, call.v, causal=call.causal, **self._options(call))

    def _options(self, call: Call | Dense) -> dict[str, Any]:
        return {
            "dropout_p": seed_dropout(call.dropout, call.q),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            **self._scoring(call),
        }

    def _scoring(self, call: Call | Dense) -> dict[str, Any]:
        window = (call.window - 1, 0) if call.window else (-1, -1)  # keys before and after its own
        return {"softmax_scale": call.scale, "window_size": window, "softcap": call.softcap or 0.0}

    def _over_cache(self, call: Call) -> Tensor:
        """Attend to a cache, with one launch for each run of equal query lengths.

        Key lengths may differ within a launch, so a decoding step is one launch.
        """
        sequences = call.sequences
        outputs = []
        first = start = 0  # a run's first sequence, and its first query
        k, v = (x.unflatten(0, (-1, sequences.capacity)) for x in (call.k, call.v))
        _, starts, key_counts = call.bounds(self.ops)
        slots = starts // sequences.capacity
        for length, same in itertools.groupby(sequences.queries):
            count = len(list(same))
            out = optional("flash_attn").flash_attn_with_kvcache(
                call.q[start : start + count * length].unflatten(0, (count, length)),
                k,
                v,
                cache_seqlens=key_counts[first : first + count],
                cache_batch_idx=slots[first : first + count],
                causal=sequences.causal,
                **self._scoring(call),
            )
            outputs.append(out.flatten(0, 1))
            first += count
            start += count * length
        return joined(self.ops, outputs, 0)


class _Ragged(Kernel, ABC):
    """A kernel that calls one of the operators behind SDPA, for dense and nested tensors.

    SDPA takes neither packed rows nor the lengths in a cache. `varlen_attn` does, but only from
    torch 2.12 on and in 16 bits. The operators have the same arguments in every version.
    """

    def __init__(self, ops: Backend) -> None:
        super().__init__(ops)
        self.sdpa = SDPA(ops)

    def __call__(self, call: Call) -> Tensor:
        sequences, q = call.sequences, call.q
        group = q.shape[1] // call.k.shape[1]
        if len(sequences.runs()) == 1 and not (sequences.is_offset_causal or call.window):
            return self.sdpa(call)  # which reaches the same kernel, and which compilers know
        queries, keys, key_counts = call.bounds(self.ops)
        rows = group if max(sequences.queries) == 1 and not call.window else 1
        if rows > 1:  # a group's heads become rows, and read their keys once
            q = _swap_heads(q.unflatten(1, (-1, group))).flatten(0, 1)
            queries = queries * group
        bounds = queries, keys, max(sequences.queries) * rows, max(sequences.keys)
        out = self.ragged(call, q, bounds, key_counts if sequences.slots else None)
        return _swap_heads(out.unflatten(0, (-1, group))).flatten(1, 2) if rows > 1 else out

    @abstractmethod
    def ragged(self, call: Call, q: Tensor, bounds: Any, key_counts: Tensor | None) -> Tensor:
        """Call the operator. `bounds` has the queries' and keys' edges, then their longest."""


def _swap_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous()


class Varlen(_Ragged):
    """PyTorch's own build of FlashAttention 2."""

    name = "varlen"
    features = frozenset({"backward", "dropout", "cached", "offset_causal", "window"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        is_wide = needs.head_dim > widest_flash_head(self.ops.capability)
        return flash_limits(self.ops, needs) | {
            "has no backward pass over a cache": needs.cached and needs.backward,
            "has no backward pass for heads wider than 192 on this GPU": is_wide and needs.backward,
        }

    def ragged(self, call: Call, q: Tensor, bounds: Any, key_counts: Tensor | None) -> Tensor:
        p = seed_dropout(call.dropout, q)
        causal = call.sequences.needs_mask
        band = {"window_size_left": call.window - 1, "window_size_right": 0} if call.window else {}
        out, *_ = torch.ops.aten._flash_attention_forward(
            *(q, call.k, call.v, *bounds, p, causal, False),
            scale=call.scale,
            seqused_k=key_counts,
            **band,
        )
        return out


class Efficient(_Ragged):
    """The memory-efficient kernel, which also serves fp32 and GPUs before compute capability 8.

    Its operator takes a window, but PyTorch does not pass that on to its backward pass.
    """

    name = "efficient"
    features = frozenset({"backward", "cached", "offset_causal"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        is_old = self.ops.capability < (8, 0)
        return {
            "needs a GPU": not self.ops.on_gpu,
            "needs fp32, fp16 or, from compute capability 8.0, bf16": needs.dtype == "float64"
            or (needs.dtype == "bfloat16" and is_old),
            "needs a head width that is a multiple of 8": needs.head_dim % 8 > 0,
            "has no backward pass over a cache": needs.cached and needs.backward,
        }

    def __call__(self, call: Call) -> Tensor:
        """Attend without copying a cache for each query head, though the operator has no GQA."""
        sequences = call.sequences
        group = call.q.shape[1] // call.k.shape[1]
        attend = super().__call__
        if group == 1 or sequences.slots is None or max(sequences.queries) == 1:
            return attend(call)
        if group >= _LARGE_GROUP and len(call.q) <= _MOST_SEQUENCES:  # as in latent attention
            return attend(replace(call, sequences=_token_by_token(sequences)))
        members = [attend(replace(call, q=call.q[:, i::group])) for i in range(group)]
        return torch.stack(members, 2).flatten(1, 2)

    def ragged(self, call: Call, q: Tensor, bounds: Any, key_counts: Tensor | None) -> Tensor:
        sequences, k, v = call.sequences, call.k, call.v
        group = q.shape[1] // k.shape[1]
        if group > 1:  # never over a cache
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        # 0 is no mask, 1 a causal one from the top left corner, and 2 from the bottom right.
        mask = 2 if sequences.is_offset_causal else int(sequences.needs_mask)
        for_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        out, *_ = torch.ops.aten._efficient_attention_forward(
            *(q[None], k[None], v[None], None, *bounds, 0.0, mask, for_backward),
            scale=call.scale,
            seqlen_k=key_counts,
        )
        return out.squeeze(0)


def _token_by_token(sequences: Sequences) -> Sequences:
    """Recast a chunk of prefill as one decoding step, with each token a sequence of its own."""
    assert sequences.slots is not None
    slots: list[int] = []
    keys: list[int] = []
    for slot, n_q, n_k in zip(sequences.slots, sequences.queries, sequences.keys, strict=True):
        slots += [slot] * n_q
        keys += range(n_k - n_q + 1, n_k + 1) if sequences.causal else [n_k] * n_q
    return Sequences((1,) * len(keys), tuple(keys), slots=tuple(slots), capacity=sequences.capacity)
