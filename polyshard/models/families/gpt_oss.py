"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.experts.clamped_swiglu import ClampedSwiGLU
from polyshard.core.experts.layer import Experts
from polyshard.core.experts.router import Routing
from polyshard.core.nn.attention import project_heads
from polyshard.core.nn.module import Module
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, split_heads
from polyshard.models.decoder import Attention
from polyshard.models.moe import SparseSpec
from polyshard.models.rope_scaling import ORIGINAL
from polyshard.models.sliding import SlidingSpec
from polyshard.models.spelling.decoder import DecoderSpelling

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


class SinkAttention(Attention):
    """Attention in which each head's softmax has one more logit, which trains and has no value."""

    def __init__(self, mesh: Mesh, spec: GptOssSpec, index: int) -> None:
        super().__init__(mesh, spec, index)
        heads, _ = split_heads(spec.num_attention_heads, spec.kv_heads, mesh.tp.size)
        sharding = Sharding((heads.size,), 0, (heads,), std=spec.initializer_range)
        self.sinks = self.declare("sinks", sharding)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        q, k, v = project_heads(self.qkv_proj, x, self.head_dim)
        q, k = self.normed_and_rotated(q, k, rotation)
        return self.o_proj(self.attend(q, k, v, batch, sinks=self.sinks))


class GptOssExperts(Experts):
    """Experts whose files have [inputs, outputs] matrices, with gate and up features in turn."""

    def __init__(self, mesh: Mesh, spec: GptOssSpec) -> None:
        act = ClampedSwiGLU(mesh.backend, spec.swiglu_alpha, spec.swiglu_limit)
        count, std = spec.num_local_experts, spec.initializer_range
        super().__init__(mesh, count, spec.width, spec.expert_width, act, std, bias=True)
        up, down = self.gate_up_proj.shardings, self.down_proj.shardings  # type: ignore[attr-defined]
        pairs = (up["weight"].parts[0] * 2,)  # of which a rank has as many as of either part
        up["weight"] = replace(up["weight"], parts=pairs, transposed=True)
        up["bias"] = replace(up["bias"], parts=pairs)
        down["weight"] = replace(down["weight"], transposed=True)


class GptOssSpelling(DecoderSpelling):
    def config(self, spec: GptOssSpec) -> dict[str, Any]:
        # A null would stand for YaRN here.
        return super().config(spec) | {"rope_scaling": spec.model_dump()["rope_scaling"]}

    def published_keys(self, spec: GptOssSpec) -> dict[str, Any]:
        return {"experts_per_token": spec.num_experts_per_tok}


class GptOssSpec(SparseSpec, SlidingSpec):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    spelling = GptOssSpelling()
    router_name = "router"
    aliases = SparseSpec.aliases | {"num_experts": "num_local_experts"}
    harmless = SparseSpec.harmless | {"experts_per_token", "hidden_act", "initial_context_length"}
    in_files = {  # noqa: RUF012
        "experts.gate_up_proj.weight": "experts.gate_up_proj",
        "experts.gate_up_proj.bias": "experts.gate_up_proj_bias",
        "experts.down_proj.weight": "experts.down_proj",
        "experts.down_proj.bias": "experts.down_proj_bias",
    }

    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    hidden_act: ClassVar[None] = None  # type: ignore[misc]  # transformers does not use it
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150000.0
    sliding_window: PositiveInt | None = 128
    attention_bias: bool = True
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok, biases_logits=True)

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        return SinkAttention(mesh, self, index)

    def make_experts(self, mesh: Mesh) -> Experts:
        return GptOssExperts(mesh, self)

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if values.get("rope_scaling") is None:
            values = {**values, "rope_scaling": _YARN}
        return super().completed(values)
