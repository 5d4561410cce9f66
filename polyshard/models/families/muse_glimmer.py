"""Muse Glimmer's text model: gated attention, weightless norms, and no RoPE in its full layers."""

from __future__ import annotations

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.attention import project_heads
from polyshard.core.nn.layers import VocabParallelEmbedding
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm, WeightlessRMSNorm, ZeroCenteredRMSNorm
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.decoder import Attention, DecoderLayer
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.sliding import SlidingSpec
from polyshard.models.spec import Activation
from polyshard.models.spelling.decoder import DecoderSpelling


class NormedEmbedding(VocabParallelEmbedding):
    """An embedding that normalises the rows that it returns."""

    is_linear = False

    def __init__(self, mesh: Mesh, spec: MuseGlimmerTextSpec) -> None:
        std = spec.initializer_range
        super().__init__(mesh, spec.vocab_size, spec.width, spec.pad_token_id, std=std)
        self.embed_norm = WeightlessRMSNorm(mesh, spec.rms_norm_eps)

    def forward(self, input_ids: Tensor | Array) -> Tensor:
        return self.embed_norm(super().forward(input_ids))


class MuseGlimmerAttention(Attention):
    """Attention whose output is multiplied by the sigmoid of a fourth projection of its input."""

    def fused_outputs(self, queries: Split, keys: Split) -> dict[str, Split]:
        return super().fused_outputs(queries, keys) | {"gate_proj": queries}

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        q, k, v, gate = project_heads(self.qkv_proj, x, self.head_dim)
        q, k = self.normed_and_rotated(q, k, rotation)
        y = self.attend(q, k, v, batch)
        return self.o_proj(y * self.ops.sigmoid(gate).reshape(list(y.shape)))


class MuseGlimmerSpelling(DecoderSpelling):
    has_classifier = False
    needs_wrapper = True


class MuseGlimmerTextSpec(SlidingSpec):
    model_type = "muse_glimmer_text"
    architecture = "MuseGlimmerForConditionalGeneration"
    spelling = MuseGlimmerSpelling()
    needs_whole_heads = True
    fixed = SlidingSpec.fixed | {"attention_bias": False}
    harmless = SlidingSpec.harmless | {"hidden_act"}
    token_ids = SlidingSpec.token_ids | {"bos_token_id": 200000, "eos_token_id": 200001}

    vocab_size: PositiveInt = 202048
    hidden_size: PositiveInt = 6656
    intermediate_size: PositiveInt = 19968
    num_hidden_layers: PositiveInt = 52
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 128
    hidden_act: ClassVar[None] = None  # type: ignore[misc]  # this family has hidden_activation
    hidden_activation: Activation = "silu"
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    post_norm_eps: PositiveFloat = 1e-8
    sliding_window: PositiveInt | None = 2048
    layer_rope_theta: list[NonNegativeFloat] | None = None  # rope_theta, or 0 for no RoPE
    qk_scale_factor: PositiveFloat = 3.87
    output_multiplier: PositiveFloat = 0.19611613513818404
    final_logit_softcapping: PositiveFloat = 20.0

    def make_embedding(self, mesh: Mesh) -> Module:
        return NormedEmbedding(mesh, self)

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return DecoderLayer(mesh, self, index, norms="sandwich")

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        return MuseGlimmerAttention(mesh, self, index)

    def make_norm(self, mesh: Mesh) -> Module:
        return ZeroCenteredRMSNorm(mesh, self.width, self.rms_norm_eps)

    def make_post_norm(self, mesh: Mesh) -> Module:
        return ZeroCenteredRMSNorm(mesh, self.width, self.post_norm_eps)

    def make_final_norm(self, mesh: Mesh) -> Module:
        return RMSNorm(mesh, self.width, self.rms_norm_eps)

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return WeightlessRMSNorm(mesh, self.rms_norm_eps)

    def slides(self, index: int) -> bool:
        return (self.num_hidden_layers - 1 - index) % 4 != 0

    def rope_of(self, index: int) -> tuple[float, RopeScaling | None] | None:
        thetas = self.layer_rope_theta
        self.check_layer_types(thetas, "layer_rope_theta")
        has_rope = thetas[index] if thetas else self.slides(index)
        return super().rope_of(index) if has_rope else None

    @property
    def gate_activation(self) -> Activation:
        return self.hidden_activation

    @property
    def score_gain(self) -> float:
        return super().score_gain * self.qk_scale_factor

    @property
    def logit_gain(self) -> float:
        return self.output_multiplier

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping

    @property
    def projection_cost(self) -> int:
        return super().projection_cost + self.num_attention_heads * self.head_width * self.width

    @model_validator(mode="after")
    def _one_theta(self) -> MuseGlimmerTextSpec:
        if others := set(self.layer_rope_theta or ()) - {0, self.rope_theta}:
            raise InputError(
                f"layer_rope_theta has {min(others)}, and transformers gives every layer with RoPE "
                f"the rope_theta of {self.rope_theta}; make each entry that, or 0 for no RoPE"
            )
        return self
