"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window in the later layers."""

from pydantic import NonNegativeInt, PositiveInt

from polyshard.core.errors import InputError
from polyshard.models.sliding import SlidingSpec


class QwenSpec(SlidingSpec):
    """The fields and the rule for windows that Qwen2 and Qwen3 share."""

    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28  # despite its name, the first layer that slides

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and super().slides(index) and index >= self.max_window_layers

    def window_of(self, index: int) -> int | None:
        window = super().window_of(index)
        if window and not self.use_sliding_window:
            raise InputError(f"layer_types says that layer {index} slides; set use_sliding_window")
        return window


class Qwen2Spec(QwenSpec):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def has_bias(self, part: str) -> bool:
        return part == "qkv"
