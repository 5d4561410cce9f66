"""FlexAttention, for what PyTorch's other fused kernels lack: a cap, and portable dropout.

All sequences of a call form one row, in which each query sees one range of keys. That row is padded
to a power of two, so that few shapes are compiled. The kernel skips the blocks that nothing sees.

FlexAttention changes scores, and dropout acts on their softmax. So under dropout each key appears
twice: with its value, where the mask keeps it, and with a value of zero, where the mask drops it.
The softmax's denominator is then the whole one, at twice the cost in matmuls.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from polyshard.backends.torch import fused
from polyshard.core.attention.blockwise import Blockwise
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import Kernel, Needs, flash_limits
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.joining import padded
from polyshard.core.kernels.sinks import with_sinks
from polyshard.core.random import dropout_masks

_BLOCK = 128  # queries and keys along each side of a block
_SHORTEST = 1024  # tokens in a padded row
_LARGE_SHARED_MEMORY = (8, 0), (9, 0), (10, 0), (10, 3)  # compute capabilities


class Flex(Kernel):
    name = "flex"
    features = frozenset(
        {"backward", "dropout", "portable_dropout", "offset_causal", "window", "softcap", "sinks"}
    )

    def limits(self, needs: Needs) -> dict[str, bool]:
        # Of the wider heads, PyTorch has tuned its tiles only for this one.
        is_tuned = needs.head_dim == 256 and self.ops.capability in _LARGE_SHARED_MEMORY
        is_too_wide = needs.head_dim > 128 and not is_tuned
        return flash_limits(self.ops, needs) | {
            "needs the compiled kernels": not self.ops.is_fused,
            "needs a head width of 16 or more": needs.head_dim < 16,
            "may lack the shared memory for this head width": is_too_wide,
        }

    def __call__(self, call: Call) -> Tensor:
        if not has_kernel(call.q):
            return Blockwise(self.ops)(call)
        return self.ops.uncompiled(self._attend)(call)  # it is compiled apart, for fixed shapes

    def _attend(self, call: Call) -> Tensor:
        ops, dropout = self.ops, call.dropout
        q, k, v = (padded(ops, x, 0, _padded_length(len(x))) for x in (call.q, call.k, call.v))
        mask = _block_mask(ops, call.sequences, call.window, 2 if dropout else 1, q.device)
        keys: tuple[Tensor, ...] = ()
        if dropout:
            rows, columns = np.ones((q.shape[1], len(q)), np.int32), np.ones(len(k), np.int32)
            rows[:, : len(call.q)] = dropout_masks.odd_keys(dropout.queries).T
            columns[: len(call.k)] = dropout_masks.odd_keys(dropout.keys)
            keys = ops.tensor(rows, q), ops.tensor(columns.repeat(2), q)
            k, v = _interleaved(k, k), _interleaved(v, torch.zeros_like(v))
        p = dropout.p if dropout else 0.0
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        sinks = call.sinks
        out, lse = run_compiled(
            q, k, v, mask, call.scale, call.softcap, p, sinks is not None, *keys
        )
        if sinks is not None:
            out = with_sinks(ops, out, lse[..., None], sinks[:, None, None])
        out = out.transpose(1, 2).squeeze(0)
        out = out[: len(call.q)] if len(out) > len(call.q) else out
        return out * (1 / (1 - p)) if dropout else out


def has_kernel(x: Tensor) -> bool:
    """Return whether FlexAttention has both passes on the device that `x` is on."""
    return bool(x.is_cuda)


def run_compiled(*arguments: Any) -> Tensor:
    """Call `attend`, which would hold all the scores if it were not compiled."""
    from torch._functorch import config

    # With donated buffers, a later `backward(retain_graph=True)` is refused. The backward pass
    # reads this setting too, so it cannot be changed for the call alone.
    config.donated_buffer = False
    with fused.compiling("FlexAttention", fix="set attention to 'blockwise'"):
        return fused.compiled(attend)(*arguments)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    scale: float,
    cap: float | None,
    p: float,
    with_lse: bool,
    *keys: Tensor,
) -> tuple[Tensor, Tensor]:
    """Call FlexAttention with a cap on the scores, and with dropout if there are `keys`.

    `q`, `k` and `v` are [1, heads, tokens, dim]. `keys` are the hashes of the dropout mask's rows
    and of its columns. Return the output and, if asked, its log-sum-exp, which has a gradient.
    """
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    threshold = dropout_masks.threshold(p)

    def score_mod(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if cap:
            score = (score / cap).tanh() * cap
        if keys:
            is_kept = keys[0][head, query] * keys[1][key] >= threshold
            score = torch.where(is_kept == ((key & 1) == 0), score, -torch.inf)
        return score

    options = {"enable_gqa": q.shape[1] != k.shape[1], "return_aux": AuxRequest(lse=with_lse)}
    out, asked = flex_attention(q, k, v, score_mod, mask, scale, **options)
    return out, asked.lse


def _interleaved(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], 1).flatten(0, 1)


def _padded_length(tokens: int) -> int:
    return max(_SHORTEST, 1 << (tokens - 1).bit_length())


@functools.lru_cache(8)  # since the layers of a pass repeat a few kinds of call
@torch.inference_mode(False)  # type: ignore[untyped-decorator]  # a later call may train
def _block_mask(
    ops: Backend, sequences: Sequences, window: int | None, copies: int, device: torch.device
) -> Any:
    """Return FlexAttention's `BlockMask` for the padded row, with `copies` of each key."""
    from torch.nn.attention.flex_attention import BlockMask

    like = torch.empty(0, device=device)
    starts, stops = (x * copies for x in _visible_keys(sequences, window))
    edges = np.arange(0, _padded_length(sum(sequences.keys)) * copies, _BLOCK)
    lows, highs = starts.reshape(-1, _BLOCK, 1), stops.reshape(-1, _BLOCK, 1)
    is_seen = (lows.min(1) < edges + _BLOCK) & (edges < highs.max(1))
    is_full = (lows.max(1) <= edges) & (edges + _BLOCK <= highs.min(1))

    def listed(blocks: Array) -> list[Tensor]:
        """Count the marked key blocks of each query block, and list their indices first."""
        arrays = blocks.sum(1), np.argsort(~blocks, 1, kind="stable")
        return [ops.tensor(x[None, None].astype(np.int32), like) for x in arrays]

    start, stop = (ops.tensor(x.astype(np.int32), like) for x in (starts, stops))

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (start[query] <= key) & (key < stop[query])

    lists = *listed(is_seen & ~is_full), *listed(is_full)
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=_BLOCK, mask_mod=is_visible)


def _visible_keys(sequences: Sequences, window: int | None) -> tuple[Array, Array]:
    """Return the first key that each query of the padded row sees, and the one after its last."""
    key_stops, query_stops = np.cumsum(sequences.keys), np.cumsum(sequences.queries)
    starts, stops = (x.repeat(sequences.queries) for x in (key_stops - sequences.keys, key_stops))
    if sequences.causal:  # a sequence's last query sees all of its keys, and each before one fewer
        stops = stops - (query_stops.repeat(sequences.queries) - 1 - np.arange(len(stops)))
    if window:
        starts = np.maximum(starts, stops - window)
    # A padding query sees the last key, so that its softmax is not empty.
    padding = 0, _padded_length(len(stops)) - len(stops)
    last = key_stops[-1] - 1
    return (
        np.pad(starts, padding, constant_values=last),
        np.pad(stops, padding, constant_values=last + 1),
    )
