"""OneFlow's attention kernel, which is for inference on a GPU."""

from __future__ import annotations

import oneflow as flow

from polyshard.core.attention.call import Dense
from polyshard.core.attention.kernel import Kernel, Needs
from polyshard.core.backend import Tensor


class Fused(Kernel):
    name = "fused"

    def limits(self, needs: Needs) -> dict[str, bool]:
        return {
            "needs a GPU of compute capability 7 or 8": self.ops.capability[0] not in (7, 8),
            "needs fp16": needs.dtype != "float16",  # it takes fp32, and rounds it to TF32
            "needs a head width that is a multiple of 8": needs.head_dim % 8 > 0,
        }

    def dense(self, call: Dense) -> Tensor:
        batch, queries, _, dim = call.q.shape
        _, keys, kv_heads, _ = call.k.shape
        # The kernel's scale is fixed at 1 / sqrt(dim), and it knows no groups: each launch takes
        # one query head of every group.
        q = (call.q * (call.scale * dim**0.5)).reshape(batch, queries, kv_heads, -1, dim)
        k, v = (x.reshape(batch, keys, -1) for x in (call.k, call.v))
        outputs = [
            flow._C.fused_multi_head_attention_inference(
                member.reshape(batch, queries, -1), k, v, num_heads=kv_heads, causal=call.causal
            ).reshape(batch, queries, kv_heads, 1, dim)
            for member in q.split(1, 3)
        ]
        return flow.cat(outputs, 3).reshape(call.q.shape)
