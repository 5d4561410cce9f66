"""SmolLM3: LLaMA with no RoPE in every fourth layer. Those layers may slide instead."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from polyshard.core.errors import InputError
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.sliding import SlidingSpec


class SmolLM3Spec(SlidingSpec):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    harmless = SlidingSpec.harmless | {"max_window_layers"}
    token_ids = SlidingSpec.token_ids | {
        "bos_token_id": 128000,
        "eos_token_id": 128001,
        "pad_token_id": 128004,
    }

    vocab_size: PositiveInt = 128256
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    no_rope_layers: list[Annotated[int, Field(ge=0, le=1)]] | None = None  # 1 where there is RoPE
    no_rope_layer_interval: PositiveInt = 4

    def rope_of(self, index: int) -> tuple[float, RopeScaling | None] | None:
        listed = self.no_rope_layers
        count = self.num_hidden_layers
        if listed is not None and len(listed) < count:
            raise InputError(f"no_rope_layers has {len(listed)} entries; give {count}, one a layer")
        has_rope = listed[index] if listed else (index + 1) % self.no_rope_layer_interval
        return super().rope_of(index) if has_rope else None

    def slides(self, index: int) -> bool:
        return self.rope_of(index) is None and self.use_sliding_window and super().slides(index)
