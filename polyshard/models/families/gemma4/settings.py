"""Gemma 4's settings, and which sizes, window and keys they give each layer."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from polyshard.core.errors import InputError
from polyshard.core.experts.router import Routing
from polyshard.models.families.gemma3 import TwoRopesSpec
from polyshard.models.moe import SparseSpec
from polyshard.models.rope_scaling import RopeScaling


class Gemma4Settings(TwoRopesSpec, SparseSpec):
    """The fields of Gemma 4, and the rules that follow from them. Its parts are built from this."""

    chosen_field = "top_k_experts"

    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt = 512
    rope_scaling: RopeScaling | None = RopeScaling(
        rope_type="proportional", partial_rotary_factor=0.25
    )
    query_pre_attn_scalar: ClassVar[int] = 1  # type: ignore[misc]  # scores are not scaled
    use_bidirectional_attention: Literal["vision"] | None = None  # which leaves text causal
    global_head_dim: PositiveInt = Field(512, le=1 << 16)  # of the full layers, like the next two
    attention_k_eq_v: bool = False
    num_global_key_value_heads: PositiveInt | None = None  # only with attention_k_eq_v
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in the layers that share keys
    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: NonNegativeInt = 262144
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    # What differs from layer to layer

    def slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def window_of(self, index: int) -> int | None:
        """Return a layer's window. As in transformers, the last has none, whatever its type."""
        return None if index == self.num_hidden_layers - 1 else super().window_of(index)

    def of_layer(self, index: int) -> Gemma4Settings:
        sizes = {}
        if self.window_of(index) is None:
            sizes["head_dim"] = self.global_head_dim
        if self.has_keys_as_values(index) and self.num_global_key_value_heads:
            sizes["num_key_value_heads"] = self.num_global_key_value_heads
        if self.use_double_wide_mlp and index >= self.layers_with_keys:
            sizes["intermediate_size"] = 2 * self.intermediate_size
        return self.model_copy(update=sizes)

    def has_keys_as_values(self, index: int) -> bool:
        return self.attention_k_eq_v and self.window_of(index) is None

    @property
    def layers_with_keys(self) -> int:
        """The number of first layers, which compute keys and values of their own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    def key_source(self, index: int) -> int:
        """Return the layer whose keys and values a layer attends to."""
        for source in reversed(range(min(index + 1, self.layers_with_keys))):
            if self.window_of(source) == self.window_of(index):
                return source
        raise InputError(
            f"num_kv_shared_layers is {self.num_kv_shared_layers}, which leaves layer {index} no "
            "earlier layer of its type to take keys from; share fewer layers"
        )

    def gives_keys(self, index: int) -> bool:
        """Return whether later layers attend to a layer's keys and values."""
        return index in map(self.key_source, range(self.layers_with_keys, self.num_hidden_layers))

    # Per-layer inputs and experts

    @property
    def per_layer_vocab_size(self) -> int:
        """The rows of the second embedding, which grows with the vocabulary."""
        return max(self.vocab_size, self.vocab_size_per_layer_input)

    def is_sparse(self, index: int) -> bool:
        return self.enable_moe_block

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts or 1, self.top_k_experts or 1, is_linear=True)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or 0

    # Validation

    @model_validator(mode="after")
    def _parts_fit(self) -> Gemma4Settings:
        heads, full = self.num_attention_heads, self.of_layer(self.num_hidden_layers - 1)
        if heads % full.kv_heads:
            raise InputError(
                f"num_global_key_value_heads is {full.kv_heads}; it must divide "
                f"num_attention_heads ({heads}), as 1 and {heads} do"
            )
        if self.global_head_dim % 2:
            raise InputError(f"global_head_dim is {self.global_head_dim}; RoPE needs an even width")
        if self.rope_scaling:
            self.rope_scaling.check_pairs(self.global_head_dim // 2)
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if self.enable_moe_block and None in sizes:
            raise InputError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size; set "
                "all three"
            )
        for index in range(self.num_hidden_layers):  # called only for the error that it raises
            self.key_source(index)
        return self
