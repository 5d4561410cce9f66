"""PyTorch's attention kernels, best first."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import logging
from typing import Any

import torch
from torch.nn import functional as F

from polyshard.backends.torch.kernels import CausalAttention
from polyshard.core.attention.call import Call, Dense
from polyshard.core.attention.kernel import Kernel, Needs, flash_limits
from polyshard.core.backend import Tensor
from polyshard.core.masks import AttentionDropout


@functools.cache
def optional(module: str) -> Any:
    """None if it does not import, as flash-attn does not beside another build of torch."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # Triton and missing libraries raise other kinds than ImportError
        if not isinstance(error, ModuleNotFoundError):
            logging.getLogger("polyshard").warning("%s does not import: %s", module, error)
        return None


class FlashAttn(Kernel):
    name = "flash-attn"

    def limits(self, needs: Needs) -> dict[str, bool]:
        return flash_limits(self.ops, needs) | {
            "does not import": self.ops.on_gpu and optional("flash_attn") is None,
            "has no backward pass or dropout over a cache": needs.cached
            and (needs.backward or needs.dropout),
        }

    def __call__(self, call: Call) -> Tensor:
        sequences = call.sequences
        if sequences.slots is not None:
            return self._over_cache(call, sequences.slots)
        if len(set(sequences.queries)) == len(set(sequences.keys)) == 1:
            return super().__call__(call)
        return optional("flash_attn").flash_attn_varlen_func(
            call.q,
            call.k,
            call.v,
            *(self.ops.tensor(edges, call.q) for edges in sequences.edges()),
            max(sequences.queries),
            max(sequences.keys),
            dropout_p=_seeded(call.dropout, call.q),
            softmax_scale=call.scale,
            causal=sequences.causal,
        )

    def dense(self, call: Dense) -> Tensor:
        p = _seeded(call.dropout, call.q)
        flash = optional("flash_attn").flash_attn_func
        return flash(call.q, call.k, call.v, p, softmax_scale=call.scale, causal=call.causal)

    def _over_cache(self, call: Call, slots: tuple[int, ...]) -> Tensor:
        """Key lengths may differ within a launch, so a decoding step is one launch."""
        sequences, outputs, start = call.sequences, [], 0
        k, v = (x.unflatten(0, (-1, sequences.capacity)) for x in (call.k, call.v))
        rows = zip(sequences.queries, sequences.keys, slots, strict=True)
        for length, same in itertools.groupby(rows, key=lambda row: row[0]):
            table = torch.tensor(list(same), dtype=torch.int32, device=k.device)
            _, keys, index = table.T.contiguous()
            q = call.q[start : start + len(keys) * length].unflatten(0, (-1, length))
            out = optional("flash_attn").flash_attn_with_kvcache(
                q,
                k,
                v,
                cache_seqlens=keys,
                cache_batch_idx=index,
                softmax_scale=call.scale,
                causal=sequences.causal,
            )
            outputs.append(out.flatten(0, 1))
            start += len(outputs[-1])
        return torch.cat(outputs)


class Varlen(Kernel):
    """PyTorch's own FlashAttention over ragged sequences."""

    name = "varlen"

    def limits(self, needs: Needs) -> dict[str, bool]:
        module = optional("torch.nn.attention.varlen") if self.ops.on_gpu else None
        is_recent = module and "enable_gqa" in inspect.signature(module.varlen_attn).parameters
        return flash_limits(self.ops, needs) | {
            "needs a newer torch": not is_recent,
            "has no dropout": needs.dropout,
            "takes no cache": needs.cached,
            "needs as many queries as keys, if causal": needs.offset_causal,
        }

    def __call__(self, call: Call) -> Tensor:
        sequences = call.sequences
        return optional("torch.nn.attention.varlen").varlen_attn(
            call.q,
            call.k,
            call.v,
            *(self.ops.tensor(edges, call.q) for edges in sequences.edges()),
            max(sequences.queries),
            max(sequences.keys),
            scale=call.scale,
            window_size=(-1, 0) if sequences.needs_mask else (-1, -1),
            enable_gqa=call.q.shape[1] != call.k.shape[1],
        )


class SDPA(Kernel):
    name = "sdpa"

    def limits(self, needs: Needs) -> dict[str, bool]:
        # It would accept the last three, and quietly hold all the scores.
        on_gpu, trains_bias = self.ops.on_gpu, needs.bias and needs.backward
        is_odd = needs.head_dim % 8 > 0
        return {
            "cannot apply portable dropout": needs.portable_dropout,
            "has no fused dropout on a CPU": needs.dropout and not on_gpu,
            "has no fused gradient of a bias on a CPU": trains_bias and not on_gpu,
            "needs a head width that is a multiple of 8 on a GPU": is_odd and on_gpu,
        }

    def __call__(self, call: Call) -> Tensor:
        sequences, slots, (tokens, _, dim) = call.sequences, call.sequences.slots, call.q.shape
        if not slots or tokens > len(slots) or call.bias is not None or call.dropout:
            return super().__call__(call)
        # A decoding step, whose cost is its number of calls.
        kv_heads, outputs, first = call.k.shape[1], [], 0
        strides = sequences.capacity * kv_heads * dim, dim, kv_heads * dim, 1  # a cache is dense
        for count, _, keys in sequences.runs():
            view = (count, kv_heads, keys, dim), strides, slots[first] * strides[0]
            q = call.q if count == tokens else call.q[first : first + count]
            qkv = (
                q.reshape(count, kv_heads, -1, dim),
                call.k.as_strided(*view),
                call.v.as_strided(*view),
            )
            outputs.append(F.scaled_dot_product_attention(*qkv, scale=call.scale))
            first += count
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).reshape(call.q.shape)

    def dense(self, call: Dense) -> Tensor:
        (batch, queries, heads, dim), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        mask, causal = call.bias, call.causal
        if causal and (mask is not None or queries < keys):  # is_causal would align to the top left
            future = q.new_full([queries, keys], -torch.inf).triu(keys - queries + 1)
            mask, causal = future if mask is None else mask + future, False

        if causal and CausalAttention.suits(q, k, v):
            return self.ops.apply(CausalAttention(call.scale), q, k, v).transpose(1, 2)

        group = heads // kv_heads
        if queries == 1 and mask is None:  # a group's heads become rows, and read their keys once
            q = q.reshape(batch, kv_heads, group, dim)
        elif group > 1 and self.ops.on_gpu and (mask is not None or q.itemsize > 2):
            # Its kernel for these knows no groups, and does take heads that are views of one.
            q = q.reshape(-1, group, queries, dim)
            k, v = (x.reshape(-1, 1, keys, dim).expand(-1, group, -1, -1) for x in (k, v))
            if mask is not None and mask.ndim == 4:
                mask = mask.expand(batch, -1, -1, -1).reshape(-1, group, queries, keys)
        p, grouped = _seeded(call.dropout, q), q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(
            q, k, v, mask, p, causal, scale=call.scale, enable_gqa=grouped
        )
        return out.reshape(batch, heads, queries, dim).transpose(1, 2)


def seed_like(x: Tensor, seed: int) -> None:
    """Seed the generator that kernels on `x`'s device draw from."""
    (torch.cuda if x.is_cuda else torch.default_generator).manual_seed(seed)


def _seeded(dropout: AttentionDropout | None, like: Tensor) -> float:
    """The rate for a kernel's own dropout."""
    if dropout is None or dropout.native_seed is None:
        return 0.0
    seed_like(like, dropout.native_seed)
    return dropout.p
