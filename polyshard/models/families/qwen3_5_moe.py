"""Qwen3.5-MoE's text model: Qwen3.5 with experts in every layer, and a shared one with a gate."""

from __future__ import annotations

from typing import ClassVar

from pydantic import PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.experts.router import Routing
from polyshard.core.nn.layers import ReplicatedLinear
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.families.qwen3_5 import Qwen3_5Spelling, Qwen3_5TextSpec
from polyshard.models.moe import SparseMLP, SparseSpec


class GatedSparseMLP(SparseMLP):
    """An MoE whose shared expert's output is multiplied by a gate for each token."""

    def __init__(self, mesh: Mesh, spec: SparseSpec) -> None:
        super().__init__(mesh, spec)
        std = spec.initializer_range
        self.shared_expert_gate = ReplicatedLinear(mesh, spec.width, 1, False, std=std)

    def shared_output(self, x: Tensor) -> Tensor:
        return super().shared_output(x) * self.ops.sigmoid(self.shared_expert_gate(x))


class QwenHybridMoeSpec(Qwen3_5TextSpec, SparseSpec):
    """The fields and the MoE that Qwen3.5-MoE and Qwen3-Next share."""

    shared_name = "shared_expert"
    aliases = SparseSpec.aliases | {"num_local_experts": "num_experts"}
    harmless = Qwen3_5TextSpec.harmless | SparseSpec.harmless

    hidden_size: PositiveInt = 2048
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts, self.num_experts_per_tok)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    @property
    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size

    def make_mlp(self, mesh: Mesh, index: int) -> Module:
        return (
            GatedSparseMLP(mesh, self) if self.is_sparse(index) else super().make_mlp(mesh, index)
        )


class Qwen3_5MoeSpelling(Qwen3_5Spelling):
    has_classifier = False


class Qwen3_5MoeTextSpec(QwenHybridMoeSpec):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    spelling = Qwen3_5MoeSpelling()
    harmless = QwenHybridMoeSpec.harmless | {"intermediate_size"}

    num_hidden_layers: PositiveInt = 40
    intermediate_size: ClassVar[None] = None  # type: ignore[misc]  # no layer is dense
