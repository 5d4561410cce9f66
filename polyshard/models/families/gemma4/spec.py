"""Gemma 4: wider heads in the full layers, shared keys, per-layer inputs and optional experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import WideRMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.models.decoder import MLP
from polyshard.models.families.gemma4.attention import Gemma4Attention
from polyshard.models.families.gemma4.layer import Gemma4Layer, with_other_tensors
from polyshard.models.families.gemma4.per_layer_inputs import per_layer_blocks
from polyshard.models.families.gemma4.settings import Gemma4Settings
from polyshard.models.families.gemma4.spelling import Gemma4Spelling, unfold_per_layer_config
from polyshard.models.moe import SparseSpec


class Gemma4TextSpec(Gemma4Settings):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    spelling = Gemma4Spelling()
    needs_whole_heads = False
    harmless = Gemma4Settings.harmless | SparseSpec.harmless | {"expert_intermediate_size"}
    in_files: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "experts.gate_up_proj.weight": "experts.gate_up_proj",
        "experts.down_proj.weight": "experts.down_proj",
    }

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return Gemma4Layer(mesh, self, index)

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        return Gemma4Attention(mesh, self, index)

    def make_mlp(self, mesh: Mesh, index: int) -> Module:
        return MLP(mesh, self.of_layer(index))

    def make_norm(self, mesh: Mesh) -> Module:
        return WideRMSNorm(mesh, self.width, self.rms_norm_eps)

    def blocks(self) -> list[Block]:
        embedding, *others = super().blocks()
        layers = iter(range(self.num_hidden_layers))
        others = [with_other_tensors(b, self, next(layers)) if b.is_layer else b for b in others]
        return [embedding, *per_layer_blocks(self), *others]

    def cost_of(self, index: int) -> int:
        own = self.of_layer(index)
        heads = 2 * self.num_attention_heads
        if index < self.layers_with_keys:
            heads += own.kv_heads if self.has_keys_as_values(index) else 2 * own.kv_heads
        features = heads * own.head_width + 3 * own.intermediate_size
        if self.enable_moe_block:
            features += self.routing.experts + 3 * self.routing.chosen * self.expert_width
        return self.width * (features + 2 * self.hidden_size_per_layer_input)

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return super().normalise(unfold_per_layer_config(cls, values))


class Gemma4UnifiedTextSpec(Gemma4TextSpec):
    """Gemma 4 without per-layer inputs or experts."""

    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"
    fixed = Gemma4TextSpec.fixed | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    harmless = Gemma4TextSpec.harmless | {"vocab_size_per_layer_input"}

    max_position_embeddings: PositiveInt = 262144
    sliding_window: PositiveInt = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: ClassVar[int] = 0  # type: ignore[misc]
    vocab_size_per_layer_input: ClassVar[int] = 0  # type: ignore[misc]
    enable_moe_block: ClassVar[bool] = False  # type: ignore[misc]
    num_experts: ClassVar[None] = None  # type: ignore[misc]
    top_k_experts: ClassVar[None] = None  # type: ignore[misc]
    moe_intermediate_size: ClassVar[None] = None  # type: ignore[misc]
