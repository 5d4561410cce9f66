"""LLaMA. Activations are [tokens, features]: a batch's real tokens, laid end to end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Tensor
from polyshard.core.errors import InputError
from polyshard.core.nn.attention import DotProductAttention, project_heads
from polyshard.core.nn.batch import Batch
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.nn.rope import RotaryEmbedding
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split, split_heads
from polyshard.core.pipeline.placement import Block
from polyshard.models.rope_scaling import RopeScaling, unfold_rope_parameters
from polyshard.models.spec import Activation, Spec, gated, input_ids, position_ids
from polyshard.settings import Probability


class LlamaSpec(Spec):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    prefix = "model."
    positions_field = "max_position_embeddings"
    fixed = Spec.fixed | {
        "partial_rotary_factor": 1.0,
        "rope_interleaved": False,
        "sliding_window": None,
    }

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeScaling | None = None
    attention_bias: bool = False
    attention_dropout: Probability = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    initializer_range: NonNegativeFloat = 0.02

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return unfold_rope_parameters(super().normalise(values))

    @model_validator(mode="after")
    def _heads_fit(self) -> LlamaSpec:
        heads = self.num_attention_heads
        if heads % self.kv_heads:
            raise InputError(
                f"num_key_value_heads is {self.kv_heads}; it must divide num_attention_heads "
                f"({heads}), as 1 and {heads} do"
            )
        if self.head_width % 2 or (self.head_dim is None and self.hidden_size % heads):
            raise InputError(
                f"heads are {self.head_dim or self.hidden_size / heads:g} wide (head_dim, or else "
                "hidden_size / num_attention_heads) and RoPE needs an even width; set head_dim to "
                f"{self.head_width // 2 * 2 + 2}"
            )
        return self

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def huggingface_config(self) -> dict[str, Any]:
        sizes = {"head_dim": self.head_width, "num_key_value_heads": self.kv_heads}
        return super().huggingface_config() | sizes

    def attention_work(self, batch: Batch) -> float:
        width = self.num_attention_heads * self.head_width
        return self.num_hidden_layers * width * batch.pairs(batch)

    def blocks(self) -> list[Block]:
        def embedding(mesh: Mesh) -> Module:
            return VocabParallelEmbedding(
                mesh, self.vocab_size, self.width, self.pad_token_id, std=self.initializer_range
            )

        def rotary(mesh: Mesh) -> Module:
            return RotaryEmbedding(mesh, self.head_width, self.rope_theta, self.rope_scaling)

        def norm(mesh: Mesh) -> Module:
            return RMSNorm(mesh, self.width, self.rms_norm_eps)

        attention = 2 * (self.num_attention_heads + self.kv_heads) * self.head_width
        return [
            Block("model.embed_tokens", embedding, (input_ids,), "hidden", self.hidden),
            Block("model.rotary_emb", rotary, ("hidden", position_ids), "rotation"),
            *(
                Block(
                    f"model.layers.{i}",
                    lambda mesh: Layer(mesh, self),
                    reads=("hidden", "rotation", "batch"),
                    writes="hidden",
                    shape=self.hidden,
                    cost=self.width * (attention + 3 * self.intermediate_size),
                    is_layer=True,
                )
                for i in range(self.num_hidden_layers)
            ),
            Block("model.norm", norm, ("hidden",), "hidden", self.hidden),
            self.head("model.embed_tokens", self.initializer_range, padding=self.pad_token_id),
        ]


class Attention(Module):
    def __init__(self, mesh: Mesh, spec: LlamaSpec) -> None:
        super().__init__(mesh)
        dim, bias, std = spec.head_width, spec.attention_bias, spec.initializer_range
        heads, kv_heads = split_heads(spec.num_attention_heads, spec.kv_heads, mesh.tp.size)
        self.head_dim = dim
        parts = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.qkv_proj = ColumnParallelLinear(
            mesh, spec.width, parts, bias, gather_output=False, std=std
        )
        self.attend = DotProductAttention(mesh, heads, dim**-0.5, spec.attention_dropout)
        self.o_proj = RowParallelLinear(
            mesh, heads * dim, spec.width, bias, input_is_parallel=True, std=std
        )

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
        q, k, v = project_heads(self.qkv_proj, x, self.head_dim)
        q, k = self.ops.rope(q, *rotation), self.ops.rope(k, *rotation)
        return self.o_proj(self.attend(q, k, v, batch))


class MLP(Module):
    def __init__(self, mesh: Mesh, spec: LlamaSpec) -> None:
        super().__init__(mesh)
        bias, std = spec.mlp_bias, spec.initializer_range
        inner = Split.even(spec.intermediate_size, mesh.tp.size, "MLP features")
        parts = {"gate_proj": inner, "up_proj": inner}
        self.gate_up_proj = ColumnParallelLinear(
            mesh, spec.width, parts, bias, gather_output=False, std=std
        )
        self.act = gated(mesh, spec.hidden_act)
        self.down_proj = RowParallelLinear(
            mesh, inner, spec.width, bias, input_is_parallel=True, std=std
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.gate_up_proj(x)))


class Layer(Module):
    def __init__(self, mesh: Mesh, spec: LlamaSpec) -> None:
        super().__init__(mesh)
        self.input_layernorm = RMSNorm(mesh, spec.width, spec.rms_norm_eps)
        self.self_attn = Attention(mesh, spec)
        self.post_attention_layernorm = RMSNorm(mesh, spec.width, spec.rms_norm_eps)
        self.mlp = MLP(mesh, spec)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, batch)
        return x + self.mlp(self.post_attention_layernorm(x))
