"""Qwen3.5's text model: Gated DeltaNet in most layers, and gated attention in the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm, ZeroCenteredRMSNorm
from polyshard.core.nn.recurrent import CausalConv, GatedDeltaRule, log_rates, per_head
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel.mappings import enter
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split, split_heads
from polyshard.models.decoder import Attention
from polyshard.models.partial_rope import PartialRopeSpec, RotaryFactor
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.spelling.decoder import DecoderSpelling


class GatedAttention(Attention):
    """Attention whose `q_proj` has each head's query, and then a gate for that head's output."""

    def fused_outputs(self, queries: Split, keys: Split) -> dict[str, Split]:
        return super().fused_outputs(queries * 2, keys)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        ops, dim = self.ops, self.head_dim
        both, k, v = self.qkv_proj.split(self.qkv_proj(x))
        tokens = both.shape[0]
        q, gate = ops.split(both.reshape([tokens, -1, 2 * dim]), [dim, dim], -1)
        q, k = self.normed_and_rotated(q, k.reshape([tokens, -1, dim]), rotation)
        y = self.attend(q, k, v.reshape([tokens, -1, dim]), batch)
        return self.o_proj(y * ops.sigmoid(gate).reshape([tokens, -1]))


class GatedDeltaNet(Module):
    """The recurrent layer. Tensor parallelism divides its heads as it does attention's."""

    def __init__(self, mesh: Mesh, spec: Qwen3_5TextSpec) -> None:
        super().__init__(mesh)
        heads, key_heads = self.divided_heads(spec)
        key_dim, value_dim = spec.linear_key_head_dim, spec.linear_value_head_dim
        keys, values = key_heads * key_dim, heads * value_dim
        taps, std = spec.linear_conv_kernel_dim, spec.initializer_range
        self.add_projections(spec, heads, key_heads)
        self.conv1d = CausalConv(mesh, [keys, keys, values], taps, bias=False, std=std)
        self.dt_bias = self.declare("dt_bias", per_head(heads, np.ones_like))
        self.A_log = self.declare("A_log", log_rates(heads, 0.01, 16))
        self.recur = GatedDeltaRule(mesh, heads, key_heads, key_dim, value_dim, taps)
        self.norm = RMSNorm(mesh, value_dim, spec.rms_norm_eps, inside=True)
        self.out_proj = RowParallelLinear(
            mesh, values, spec.width, False, input_is_parallel=True, std=std
        )

    def divided_heads(self, spec: Qwen3_5TextSpec) -> tuple[Split, Split]:
        return split_heads(
            spec.linear_num_value_heads, spec.linear_num_key_heads, self.mesh.tp.size
        )

    def add_projections(self, spec: Qwen3_5TextSpec, heads: Split, key_heads: Split) -> None:
        keys, values = key_heads * spec.linear_key_head_dim, heads * spec.linear_value_head_dim
        self.in_proj_qkv = self.projection(spec, [keys, keys, values])
        gates = {"in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        self.in_proj_zba = self.projection(spec, gates)

    def projection(
        self, spec: Qwen3_5TextSpec, parts: Sequence[Split] | Mapping[str, Split]
    ) -> ColumnParallelLinear:
        std = spec.initializer_range
        return ColumnParallelLinear(
            self.mesh, spec.width, parts, False, gather_output=False, has_entered=True, std=std
        )

    def projected(self, x: Tensor) -> Sequence[Tensor]:
        """Return the convolution's channels, and the gates z, b and a."""
        return self.in_proj_qkv(x), *self.in_proj_zba.split(self.in_proj_zba(x))

    def forward(self, x: Tensor, rotation: None, batch: Batch) -> Tensor:
        channels, z, b, a = self.projected(enter(self.mesh, x))
        y = self.recur(channels, (a, b), self.conv1d.filters(), (self.A_log, self.dt_bias), batch)
        normed = self.norm(y.reshape([y.shape[0], -1, self.recur.value_dim]))
        return self.out_proj(normed.reshape(list(z.shape)) * self.ops.silu(z))


class Qwen3_5Spelling(DecoderSpelling):
    def skips_tensor(self, name: str, fields: Mapping[str, Any]) -> bool:
        return name.startswith("mtp.")  # the layers that predict a second token

    def architecture(self, spec: Qwen3_5TextSpec) -> str:
        # The classifier with the shorter name is the one that also sees images.
        return super().architecture(spec).replace("Qwen3_5ForSequence", "Qwen3_5TextForSequence")

    def config(self, spec: Qwen3_5TextSpec) -> dict[str, Any]:
        return super().config(spec) | {"layer_types": self.layer_types(spec)}

    def layer_types(self, spec: Qwen3_5TextSpec) -> list[str]:
        recurs = map(spec.is_recurrent, range(spec.num_hidden_layers))
        return ["linear_attention" if each else "full_attention" for each in recurs]


class Qwen3_5TextSpec(PartialRopeSpec):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    spelling = Qwen3_5Spelling()
    fixed = PartialRopeSpec.fixed | {"attn_output_gate": True, "output_gate_type": "swish"}
    harmless = PartialRopeSpec.harmless | {"mlp_only_layers", "mamba_ssm_dtype"}
    harmless |= {"mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"}

    vocab_size: PositiveInt = 248320
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"  # which the convolution has too
    max_position_embeddings: PositiveInt = 32768
    partial_rotary_factor: RotaryFactor = 0.25
    attention_bias: bool = False
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: Annotated[int, Field(ge=2, le=64)] = 4
    full_attention_interval: PositiveInt = 4
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None

    def is_recurrent(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval != 0
        return self.layer_types[index] == "linear_attention"

    def attention_name(self, index: int) -> str:
        return "linear_attn" if self.is_recurrent(index) else "self_attn"

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        if self.is_recurrent(index):
            return self.make_recurrent(mesh)
        return GatedAttention(mesh, self, index)

    def make_recurrent(self, mesh: Mesh) -> Module:
        return GatedDeltaNet(mesh, self)

    def make_norm(self, mesh: Mesh) -> Module:
        return ZeroCenteredRMSNorm(mesh, self.width, self.rms_norm_eps)

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return ZeroCenteredRMSNorm(mesh, self.head_width, self.rms_norm_eps, inside=True)

    def attends(self, index: int) -> bool:
        return not self.is_recurrent(index)

    def rope_of(self, index: int) -> tuple[float, RopeScaling | None] | None:
        return None if self.is_recurrent(index) else super().rope_of(index)

    @property
    def projection_cost(self) -> int:
        return super().projection_cost + self.num_attention_heads * self.head_width * self.width

    def cost_of(self, index: int) -> int:
        cost = super().cost_of(index)
        if not self.is_recurrent(index):
            return cost
        heads, key_dim = self.linear_num_value_heads, self.linear_key_head_dim
        keys, values = self.linear_num_key_heads * key_dim, heads * self.linear_value_head_dim
        projections = (2 * keys + 3 * values + 2 * heads) * self.width
        return cost - self.projection_cost + projections + 3 * key_dim * values

    @model_validator(mode="after")
    def _recurrent_layers_fit(self) -> Qwen3_5TextSpec:
        self.check_layer_types(self.layer_types)
        heads = self.linear_num_value_heads
        if heads % self.linear_num_key_heads:
            raise InputError(
                f"linear_num_key_heads is {self.linear_num_key_heads}; it must divide "
                f"linear_num_value_heads ({heads}), as 1 and {heads} do"
            )
        return self
