"""Paddle's attention kernel for a GPU.

Its SDPA on a CPU is not used: that is slower than the blockwise kernel, and is silently wrong with
a mask or with fewer queries than keys.
"""

from __future__ import annotations

import paddle
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from polyshard.core.attention.call import Call
from polyshard.core.attention.kernel import Kernel, Needs, flash_limits
from polyshard.core.backend import Tensor


class Flash(Kernel):
    """Paddle's ragged FlashAttention. It serves dense batches too: the dense call has no scale."""

    name = "flash"
    features = frozenset({"backward", "dropout"})

    def limits(self, needs: Needs) -> dict[str, bool]:
        return flash_limits(self.ops, needs)

    def __call__(self, call: Call) -> Tensor:
        sequences = call.sequences
        if call.dropout:
            paddle.seed(call.dropout.native_seed)
        out, _ = flash_attn_unpadded(
            call.q,
            call.k,
            call.v,
            *call.bounds(self.ops),
            max(sequences.queries),
            max(sequences.keys),
            scale=call.scale,
            dropout=call.dropout.p if call.dropout else 0.0,
            causal=sequences.needs_mask,
        )
        return out
