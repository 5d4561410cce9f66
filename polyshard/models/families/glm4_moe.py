"""GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, and grouped-query attention with partial RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.families.deepseek_v3 import DeepseekMoeSpec, DeepseekMoeSpelling
from polyshard.models.partial_rope import PartialRopeSpec, RotaryFactor
from polyshard.models.spelling.keys import with_defaults


class Glm4MoeSpelling(DeepseekMoeSpelling):
    has_classifier = False


class Glm4MoeSpec(DeepseekMoeSpec, PartialRopeSpec):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    spelling = Glm4MoeSpelling()

    vocab_size: PositiveInt = 151552
    intermediate_size: PositiveInt = 10944
    num_hidden_layers: PositiveInt = 46
    num_attention_heads: PositiveInt = 96
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: RotaryFactor = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    n_routed_experts: PositiveInt = 128
    moe_intermediate_size: PositiveInt = 1408
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module | None:
        if not self.use_qk_norm:
            return None
        return RMSNorm(mesh, self.head_width, self.rms_norm_eps, inside=True)

    def has_bias(self, part: Literal["qkv", "o", "mlp"]) -> bool:
        return part == "qkv" and self.attention_bias

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Round an unstated `head_dim` down, since the default heads do not divide the width."""
        known = with_defaults(cls, values)
        width, heads = known["hidden_size"], known["num_attention_heads"]
        is_typed = isinstance(width, int) and isinstance(heads, int) and 0 < heads <= width
        if is_typed and known["head_dim"] is None and width % heads:
            values = {**values, "head_dim": width // heads}
        return super().completed(values)
