"""Gemma 4's attention, whose keys and values may be those of an earlier layer."""

from __future__ import annotations

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.attention import DotProductAttention, project_heads
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import WeightlessRMSNorm, WideRMSNorm
from polyshard.core.nn.rope import Rotation, rotate
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import split_heads
from polyshard.models.families.gemma4.settings import Gemma4Settings


class Gemma4Attention(Module):
    """Attention with a norm on each head of the queries, the keys and the values."""

    def __init__(self, mesh: Mesh, spec: Gemma4Settings, index: int) -> None:
        super().__init__(mesh)
        own, source = spec.of_layer(index), spec.key_source(index)
        heads, kv_heads = split_heads(own.num_attention_heads, own.kv_heads, mesh.tp.size)
        self.head_dim = dim = own.head_width
        eps, bias, std = spec.rms_norm_eps, spec.attention_bias, spec.initializer_range
        parts = {"q_proj": heads * dim}
        self.q_norm = WideRMSNorm(mesh, dim, eps, inside=True)
        if source == index:
            parts["k_proj"] = kv_heads * dim
            if not spec.has_keys_as_values(index):
                parts["v_proj"] = kv_heads * dim
            self.k_norm = WideRMSNorm(mesh, dim, eps, inside=True)
            self.v_norm = WeightlessRMSNorm(mesh, eps)
        self.qkv_proj = ColumnParallelLinear(
            mesh, spec.width, parts, bias, gather_output=False, std=std
        )
        self.attend = DotProductAttention(
            mesh,
            heads,
            spec.score_gain,
            spec.attention_dropout,
            window=spec.window_of(index),
            shared_as=f"keys{source}",
        )
        self.o_proj = RowParallelLinear(
            mesh, heads * dim, spec.width, bias, input_is_parallel=True, std=std
        )

    def forward(
        self, x: Tensor, rotation: Rotation, batch: Batch, k: Tensor | None, v: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the keys and the values. A layer that projects none is given them."""
        q, *projected = project_heads(self.qkv_proj, x, self.head_dim)
        q = rotate(self.ops, self.q_norm(q), rotation)
        if projected:
            k = rotate(self.ops, self.k_norm(projected[0]), rotation)
            v = self.v_norm(projected[-1])  # without a v_proj, the keys before their norm
        return self.o_proj(self.attend(q, k, v, batch)), k, v
