"""ERNIE 4.5: LLaMA with interleaved RoPE, and one switch for all its biases."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from polyshard.models.decoder import DecoderSpec
from polyshard.models.spelling.decoder import DecoderSpelling


class Ernie4_5Spelling(DecoderSpelling):
    has_classifier = False


class Ernie4_5Spec(DecoderSpec):
    model_type = "ernie4_5"
    architecture = "Ernie4_5ForCausalLM"
    spelling = Ernie4_5Spelling()
    interleaves_rope = True
    token_ids = DecoderSpec.token_ids | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

    vocab_size: PositiveInt = 103424
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 18
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 5e5
    tie_word_embeddings: bool = True
    attention_dropout: ClassVar[float] = 0.0  # type: ignore[misc]  # not a field here
    use_bias: bool = False

    def has_bias(self, part: str) -> bool:
        return self.use_bias
