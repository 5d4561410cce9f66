"""GLM-4.7-Flash: DeepSeek-V3 with other sizes, and a list that says which layers have experts."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from polyshard.models.families.deepseek_v3 import DeepseekV3Spec, DeepseekV3Spelling


class Glm4MoeLiteSpelling(DeepseekV3Spelling):
    has_classifier = False

    def config(self, spec: Any) -> dict[str, Any]:
        sparse = map(spec.is_sparse, range(spec.num_hidden_layers))
        types = ["sparse" if each else "dense" for each in sparse]
        return super().config(spec) | {"mlp_layer_types": types}

    def published_keys(self, spec: Any) -> dict[str, Any]:
        count = spec.num_hidden_layers
        first = next(filter(spec.is_sparse, range(count)), count)  # vLLM reads this, not the list
        return super().published_keys(spec) | {"first_k_dense_replace": first}


class Glm4MoeLiteSpec(DeepseekV3Spec):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    spelling = Glm4MoeLiteSpelling()
    aliases = DeepseekV3Spec.aliases | {"head_dim": "qk_rope_head_dim"}
    harmless = DeepseekV3Spec.harmless | {"first_k_dense_replace"}

    vocab_size: PositiveInt = 154880
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 10240
    num_hidden_layers: PositiveInt = 47
    num_attention_heads: PositiveInt = 20
    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    first_k_dense_replace: ClassVar[int] = 1  # type: ignore[misc]  # not a field here
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    n_routed_experts: PositiveInt = 64
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1536
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.8

    def is_sparse(self, index: int) -> bool:
        types = self.mlp_layer_types
        return super().is_sparse(index) if types is None else types[index] == "sparse"

    @model_validator(mode="after")
    def _mlp_types_fit(self) -> Glm4MoeLiteSpec:
        self.check_layer_types(self.mlp_layer_types, "mlp_layer_types")
        return self
