"""Gemma 2: norms on both sides of each branch, a window in every other layer, and soft caps."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import ZeroCenteredRMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.decoder import DecoderLayer
from polyshard.models.sliding import SlidingSpec
from polyshard.models.spec import Activation
from polyshard.models.spelling.decoder import DecoderSpelling


class GemmaSpec(SlidingSpec):
    """The fields and layers that Gemma 2 and Gemma 3 share."""

    needs_whole_heads = True
    fixed = SlidingSpec.fixed | {"use_bidirectional_attention": False}
    harmless = SlidingSpec.harmless | {"hidden_act", "sliding_window_size"}
    token_ids = SlidingSpec.token_ids | {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: ClassVar[None] = None  # type: ignore[misc]  # Gemma has hidden_activation
    hidden_activation: Activation = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveInt = 256
    final_logit_softcapping: PositiveFloat | None = None

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return DecoderLayer(mesh, self, index, norms="sandwich")

    def make_norm(self, mesh: Mesh) -> Module:
        return ZeroCenteredRMSNorm(mesh, self.width, self.rms_norm_eps)

    @property
    def gate_activation(self) -> Activation:
        return self.hidden_activation

    @property
    def embedding_gain(self) -> float:
        return float(self.width**0.5)

    @property
    def score_gain(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping


class Gemma2Spelling(DecoderSpelling):
    def published_keys(self, spec: Gemma2Spec) -> dict[str, Any]:
        return {"hidden_act": spec.hidden_activation}  # vLLM reads both names


class Gemma2Spec(GemmaSpec):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    spelling = Gemma2Spelling()

    vocab_size: PositiveInt = 256000
    max_position_embeddings: PositiveInt = 8192
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    @property
    def score_cap(self) -> float | None:
        return self.attn_logit_softcapping
