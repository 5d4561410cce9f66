"""Granite MoE: Granite's multipliers, and experts in every layer."""

from typing import ClassVar

from pydantic import PositiveInt

from polyshard.core.experts.router import Routing
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.decoder import DecoderLayer
from polyshard.models.families.granite import GraniteSpec
from polyshard.models.moe import SparseSpec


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
        gain = self.residual_multiplier
        return DecoderLayer(mesh, self, index, gain=gain, mlp_name="block_sparse_moe")
