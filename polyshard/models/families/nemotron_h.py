"""Nemotron-H and Nemotron 3, in which a layer has one mixer: Mamba-2, attention, MLP or MoE."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.experts.layer import Experts
from polyshard.core.nn.layers import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.pipeline.placement import Block
from polyshard.models.grouped_routing import GroupedRoutingSpec
from polyshard.models.mamba2 import Mamba2, Mamba2Settings
from polyshard.models.moe import SparseMLP
from polyshard.models.spec import Activation, activation
from polyshard.models.spelling.nemotron_h import HARMLESS, NemotronHSpelling, respelled

Kind: TypeAlias = Literal["linear_attention", "full_attention", "mlp", "moe"]

_PATHS = {"model.embed_tokens": "model.embeddings", "model.norm": "model.norm_f"}


class UngatedMLP(Module):
    def __init__(self, mesh: Mesh, spec: NemotronHSpec, features: int) -> None:
        super().__init__(mesh)
        inner = Split.even(features, mesh.tp.size, "MLP features")
        width, bias, std = spec.width, spec.mlp_bias, spec.initializer_range
        self.up_proj = ColumnParallelLinear(
            mesh, width, [inner], bias, gather_output=False, std=std
        )
        self.act = activation(mesh, spec.mlp_hidden_act)
        self.down_proj = RowParallelLinear(
            mesh, inner, width, bias, input_is_parallel=True, std=std
        )

    def forward(self, x: Tensor, _batch: Batch | None = None) -> Tensor:
        return self.down_proj(self.act(self.up_proj(x)))


class LatentSparseMLP(SparseMLP):
    """An MoE whose routed experts work in a narrower space, which they share."""

    def __init__(self, mesh: Mesh, spec: NemotronHSpec) -> None:
        super().__init__(mesh, spec)
        latent, bias, std = spec.routed_width, spec.mlp_bias, spec.initializer_range
        self.fc1_latent_proj = ReplicatedLinear(mesh, spec.width, latent, bias, std=std)
        self.fc2_latent_proj = ReplicatedLinear(mesh, latent, spec.width, bias, std=std)

    def experts_output(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), weights, chosen))


class MixerLayer(Module):
    """One mixer after a norm, on a branch that is added to the residual stream."""

    def __init__(self, mesh: Mesh, norm: Module, mixer: Module) -> None:
        super().__init__(mesh)
        self.norm, self.mixer = norm, mixer

    def forward(self, x: Tensor, rotation: None, batch: Batch) -> Tensor:
        return x + self.mixer(self.norm(x), batch)


class AttentionLayer(MixerLayer):
    def forward(self, x: Tensor, rotation: None, batch: Batch) -> Tensor:
        return x + self.mixer(self.norm(x), rotation, batch)


class NemotronHSpec(GroupedRoutingSpec):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    spelling = NemotronHSpelling()
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # noqa: RUF012
    aliases = GroupedRoutingSpec.aliases | {
        "layer_types": "layers_block_type",
        "attention_head_dim": "head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_min": "time_step_min",
        "mamba_dt_max": "time_step_max",
        "mamba_dt_limit": "time_step_limit",
        "mamba_dt_init_floor": "time_step_floor",
    }
    fixed = GroupedRoutingSpec.fixed | {"attention_bias": False, "mamba_hidden_act": "silu"}
    harmless = GroupedRoutingSpec.harmless | HARMLESS
    in_files: ClassVar[dict[str, str | tuple[str, ...]]] = {
        f"mixer.experts.{name}.weight": (f"mixer.experts.{{}}.{name}.weight",)
        for name in ("up_proj", "down_proj")
    }

    # These are not fields here.
    hidden_act: ClassVar[None] = None  # type: ignore[misc]
    rms_norm_eps: ClassVar[None] = None  # type: ignore[misc]
    rope_theta: ClassVar[None] = None  # type: ignore[misc]
    rope_scaling: ClassVar[None] = None  # type: ignore[misc]

    vocab_size: PositiveInt = 131072
    tie_word_embeddings: Literal[False] = False  # transformers never ties them
    num_hidden_layers: PositiveInt = 4
    layers_block_type: list[Kind] = Field(["linear_attention", "moe", "full_attention", "mlp"])
    layer_norm_epsilon: PositiveFloat = 1e-5
    rescale_prenorm_residual: bool = True
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 4096
    intermediate_size: PositiveInt = 21504
    mlp_hidden_act: Activation = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    n_groups: PositiveInt = 8
    ssm_state_size: PositiveInt = 128
    conv_kernel: Annotated[int, Field(ge=2, le=64)] = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_min: PositiveFloat = 0.001
    time_step_max: PositiveFloat = 0.1
    time_step_floor: NonNegativeFloat = 1e-4
    time_step_limit: list[NonNegativeFloat | None] = Field([0.0, None])  # None is infinity
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0

    def make_embedding(self, mesh: Mesh) -> Module:
        """Return a table without a padding row: that of `pad_token_id` trains like any other."""
        return VocabParallelEmbedding(mesh, self.vocab_size, self.width, std=self.initializer_range)

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        norm, kind = self.make_norm(mesh), self.layers_block_type[index]
        if kind == "linear_attention":
            return MixerLayer(mesh, norm, Mamba2(mesh, self.mamba))
        if kind == "full_attention":
            return AttentionLayer(mesh, norm, self.make_attention(mesh, index))
        if kind == "moe":
            moe = LatentSparseMLP if self.moe_latent_size else SparseMLP
            return MixerLayer(mesh, norm, moe(mesh, self))
        return MixerLayer(mesh, norm, UngatedMLP(mesh, self, self.intermediate_size))

    def make_experts(self, mesh: Mesh) -> Experts:
        sizes = self.n_routed_experts, self.routed_width, self.expert_width
        act = activation(mesh, self.mlp_hidden_act)
        return Experts(mesh, *sizes, act, self.initializer_range, gated=False)

    def make_shared(self, mesh: Mesh) -> Module:
        return UngatedMLP(mesh, self, self.shared_width)

    def make_norm(self, mesh: Mesh) -> Module:
        return RMSNorm(mesh, self.width, self.layer_norm_epsilon)

    def attends(self, index: int) -> bool:
        return self.layers_block_type[index] == "full_attention"

    def is_sparse(self, index: int) -> bool:
        return self.layers_block_type[index] == "moe"

    def rope_of(self, index: int) -> None:
        return None

    @property
    def shared_width(self) -> int:
        return self.moe_shared_expert_intermediate_size

    @property
    def routed_width(self) -> int:
        """The width of a routed expert's input and output."""
        return self.moe_latent_size or self.width

    @property
    def mamba(self) -> Mamba2Settings:
        low, high = self.time_step_limit
        return Mamba2Settings(
            width=self.width,
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_dim=self.ssm_state_size,
            taps=self.conv_kernel,
            has_bias=self.use_bias,
            has_conv_bias=self.use_conv_bias,
            eps=self.layer_norm_epsilon,
            step_limit=(low or 0, high),
            first_steps=(self.time_step_min, self.time_step_max),
            least_first_step=self.time_step_floor,
            std=self.initializer_range,
            depth=self.num_hidden_layers if self.rescale_prenorm_residual else None,
        )

    def blocks(self) -> list[Block]:
        return [replace(x, path=_PATHS.get(x.path, x.path)) for x in super().blocks()]

    def cost_of(self, index: int) -> int:
        routed = self.num_experts_per_tok * self.expert_width * self.routed_width
        dense = (self.shared_width + (self.moe_latent_size or 0)) * self.width
        return {
            "linear_attention": self.mamba.cost,
            "full_attention": self.projection_cost,
            "mlp": 2 * self.intermediate_size * self.width,
            "moe": self.n_routed_experts * self.width + 2 * (routed + dense),
        }[self.layers_block_type[index]]

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return respelled(super().normalise(values))

    @model_validator(mode="after")
    def _mamba_fits(self) -> NemotronHSpec:
        self.check_layer_types(self.layers_block_type, "layers_block_type")
        heads, limit = self.mamba_num_heads, self.time_step_limit
        if heads % self.n_groups:
            raise InputError(
                f"n_groups is {self.n_groups}; it must divide mamba_num_heads ({heads}), as 1 and "
                f"{heads} do"
            )
        bounds = [math.inf if x is None else x for x in limit]
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise InputError(
                f"time_step_limit is {bounds}; give a least and a greater step, such as [0.0, inf]"
            )
        return self
