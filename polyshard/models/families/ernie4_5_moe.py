"""ERNIE 4.5 MoE: shared experts, and a bias on the choice of the routed ones."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from polyshard.core.experts.router import Routing
from polyshard.models.families.ernie4_5 import Ernie4_5Spec, Ernie4_5Spelling
from polyshard.models.moe import SparseSpec

_BIAS = "moe_statics.e_score_correction_bias"


class Ernie4_5MoeSpelling(Ernie4_5Spelling):
    def skips_tensor(self, name: str, fields: Mapping[str, Any]) -> bool:
        return "mtp" in name  # multi-token prediction


class Ernie4_5MoeSpec(Ernie4_5Spec, SparseSpec):
    model_type = "ernie4_5_moe"
    architecture = "Ernie4_5_MoeForCausalLM"
    spelling = Ernie4_5MoeSpelling()
    chosen_field = "moe_k"
    aliases = SparseSpec.aliases | {
        "num_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_k",
    }
    harmless = SparseSpec.harmless | {"moe_capacity", "moe_gate", "moe_use_aux_free"}
    harmless |= {"num_nextn_predict_layers"}
    in_files = SparseSpec.in_files | {f"mlp.gate.{_BIAS}": f"mlp.{_BIAS}"}

    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 28
    num_attention_heads: PositiveInt = 20
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    moe_num_experts: PositiveInt = 64
    moe_k: PositiveInt = 6
    moe_intermediate_size: PositiveInt = 1536
    moe_num_shared_experts: NonNegativeInt = 2
    moe_layer_start_index: NonNegativeInt = 1
    moe_layer_end_index: Annotated[int, Field(ge=-1)] = -1
    moe_layer_interval: PositiveInt = 1
    moe_norm_min: NonNegativeFloat = 1e-12

    @property
    def routing(self) -> Routing:
        count = self.moe_num_experts
        bias = _BIAS, (1, count)
        return Routing(count, self.moe_k, least_sum=self.moe_norm_min, bias=bias, in_fp32=True)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    @property
    def shared_width(self) -> int:
        return self.moe_intermediate_size * self.moe_num_shared_experts

    @property
    def biases_logits(self) -> bool:
        return self.use_bias

    def is_sparse(self, index: int) -> bool:
        last = index if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        is_within = self.moe_layer_start_index <= index <= last
        return is_within and (index + 1) % self.moe_layer_interval == 0
