"""Granite MoE: Granite's multipliers, and experts in every layer."""

from __future__ import annotations

from typing import ClassVar

from pydantic import PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.experts.router import Routing
from polyshard.core.nn.module import Module
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.families.granite import GraniteSpec
from polyshard.models.moe import SparseSpec


class ScaledSparseLayer(Module):
    def __init__(self, mesh: Mesh, spec: GraniteMoeSpec, index: int) -> None:
        super().__init__(mesh)
        self.multiplier = spec.residual_multiplier
        self.input_layernorm = spec.make_norm(mesh)
        self.self_attn = spec.make_attention(mesh, index)
        self.post_attention_layernorm = spec.make_norm(mesh)
        self.block_sparse_moe = spec.make_mlp(mesh, index)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, batch) * self.multiplier
        return x + self.block_sparse_moe(self.post_attention_layernorm(x), batch) * self.multiplier


class GraniteMoeSpec(SparseSpec, GraniteSpec):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    router_name = "router"
    in_files = {  # noqa: RUF012
        "block_sparse_moe.experts.gate_up_proj.weight": "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.experts.down_proj.weight": "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    }

    mlp_bias: ClassVar[bool] = False  # type: ignore[misc]  # not a field here
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok)

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return ScaledSparseLayer(mesh, self, index)
