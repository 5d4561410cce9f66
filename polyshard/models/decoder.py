"""The decoder of LLaMA and its descendants. A family in `families/` overrides what differs.

Activations are [tokens, features]: a batch's real tokens, laid end to end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.console import warn_once
from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.attention import DotProductAttention, project_heads
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.nn.rope import RotaryEmbedding, Rotation, rotate
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split, split_heads
from polyshard.core.pipeline.placement import Block
from polyshard.models.rope_scaling import ORIGINAL, RopeScaling, unfold_rope_parameters
from polyshard.models.spec import (
    Activation,
    Spec,
    count_pairs_within,
    gated,
    input_ids,
    position_ids,
)
from polyshard.settings import Probability


class DecoderLayer(Module):
    def __init__(self, mesh: Mesh, spec: DecoderSpec, index: int) -> None:
        super().__init__(mesh)
        self.input_layernorm = spec.make_norm(mesh)
        self.self_attn = spec.make_attention(mesh, index)
        self.post_attention_layernorm = spec.make_norm(mesh)
        self.mlp = spec.make_mlp(mesh, index)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Attention(Module):
    def __init__(self, mesh: Mesh, spec: DecoderSpec, index: int) -> None:
        super().__init__(mesh)
        heads, kv_heads = split_heads(spec.num_attention_heads, spec.kv_heads, mesh.tp.size)
        dim, scale, dropout = spec.head_width, spec.score_gain, spec.attention_dropout
        parts = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.head_dim, self.interleaved = dim, spec.interleaves_rope
        self.qkv_proj = _project_in(mesh, spec, "qkv_proj", parts, spec.has_bias("qkv"))
        self.q_norm, self.k_norm = spec.make_qk_norm(mesh, heads), spec.make_qk_norm(mesh, kv_heads)
        self.attend = DotProductAttention(
            mesh, heads, scale, dropout, window=spec.window_of(index), softcap=spec.score_cap
        )
        self.o_proj = _project_out(mesh, spec, heads * dim, spec.has_bias("o"))

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        q, k, v = project_heads(self.qkv_proj, x, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = (rotate(self.ops, each, rotation, self.interleaved) for each in (q, k))
        return self.o_proj(self.attend(q, k, v, batch))


class MLP(Module):
    def __init__(self, mesh: Mesh, spec: DecoderSpec, features: int | None = None) -> None:
        super().__init__(mesh)
        inner = Split.even(features or spec.intermediate_size, mesh.tp.size, "MLP features")
        parts, bias = {"gate_proj": inner, "up_proj": inner}, spec.has_bias("mlp")
        self.gate_up_proj = _project_in(mesh, spec, "gate_up_proj", parts, bias)
        self.act = gated(mesh, spec.gate_activation)
        self.down_proj = _project_out(mesh, spec, inner, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.gate_up_proj(x)))


class DecoderSpec(Spec):
    """Its fields are those that all families have, and its methods are where they may differ.

    No method is named like a key of any config, or it would hide a subclass's field of that name.
    """

    prefix = "model."
    positions_field = "max_position_embeddings"
    takes_cp = True
    fixed = Spec.fixed | {
        "partial_rotary_factor": 1.0,
        "rope_interleaved": False,
        "sliding_window": None,
    }
    stores_fused: ClassVar[frozenset[str]] = frozenset()  # of qkv_proj and gate_up_proj
    interleaves_rope: ClassVar[bool] = False  # whether RoPE pairs features 2i and 2i + 1
    needs_whole_heads: ClassVar[bool] = False  # in transformers, even beside a head_dim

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
    attention_dropout: Probability = 0.0
    tie_word_embeddings: bool = False
    initializer_range: NonNegativeFloat = 0.02

    # The parts of the model

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return DecoderLayer(mesh, self, index)

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        return Attention(mesh, self, index)

    def make_mlp(self, mesh: Mesh, index: int) -> Module:
        return MLP(mesh, self)

    def make_norm(self, mesh: Mesh) -> Module:
        return RMSNorm(mesh, self.width, self.rms_norm_eps)

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module | None:
        """The norm of the queries or the keys, as [tokens, this rank's share of `heads`, dim]."""
        return None

    # Their settings

    def rope_of(self, index: int) -> tuple[float, RopeScaling | None] | None:
        """A layer's theta and scaling, or None if it has no RoPE."""
        return self.rope_theta, self.rope_scaling

    def window_of(self, index: int) -> int | None:
        """The number of keys that a query sees in a layer, if that slides."""
        return None

    def cost_of(self, index: int) -> int:
        """A layer's multiply-adds with its weights, for one token."""
        return self.attention_cost + 3 * self.width * self.intermediate_size

    @property
    def attention_cost(self) -> int:
        return 2 * (self.num_attention_heads + self.kv_heads) * self.head_width * self.width

    def has_bias(self, part: Literal["qkv", "o", "mlp"]) -> bool:
        """A family has biases only if it declares these fields."""
        return bool(getattr(self, "mlp_bias" if part == "mlp" else "attention_bias", False))

    @property
    def gate_activation(self) -> Activation:
        return self.hidden_act

    @property
    def embedding_gain(self) -> float:
        return 1

    @property
    def score_gain(self) -> float:
        return float(self.head_width**-0.5)

    @property
    def score_cap(self) -> float | None:
        return None

    @property
    def logit_gain(self) -> float:
        return 1

    @property
    def logit_cap(self) -> float | None:
        return None

    @property
    def biases_logits(self) -> bool:
        return False

    @property
    def rotary_width(self) -> int:
        return self.head_width

    # What follows from those

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def blocks(self) -> list[Block]:
        std, padding = self.initializer_range, self.pad_token_id

        def embedding(mesh: Mesh) -> Module:
            sizes, scale = (self.vocab_size, self.width), self.embedding_gain
            return VocabParallelEmbedding(mesh, *sizes, padding, std=std, scale=scale)

        rotaries, rotations = self._rotaries()
        head = self.logit_gain, padding, self.logit_cap, self.biases_logits
        return [
            Block("model.embed_tokens", embedding, (input_ids,), "hidden", self.hidden),
            *rotaries,
            *(
                Block(
                    f"model.layers.{i}",
                    partial(self.make_layer, index=i),
                    reads=("hidden", rotation or (lambda batch: None), "batch"),
                    writes="hidden",
                    shape=self.hidden,
                    cost=self.cost_of(i),
                    is_layer=True,
                )
                for i, rotation in enumerate(rotations)
            ),
            Block("model.norm", self.make_norm, ("hidden",), "hidden", self.hidden),
            self.head("model.embed_tokens", std, *head),
        ]

    def _rotaries(self) -> tuple[list[Block], list[str | None]]:
        """A block for each distinct RoPE, and for each layer the name of the rotation it reads."""
        ropes = [self.rope_of(i) for i in range(self.num_hidden_layers)]
        kinds = [rope for i, rope in enumerate(ropes) if rope and rope not in ropes[:i]]
        blocks = [
            Block(
                f"model.rotary_emb{i or ''}",
                partial(RotaryEmbedding, dim=self.rotary_width, theta=theta, scaling=scaling),
                reads=("hidden", position_ids, "batch"),
                writes=f"rotation{i or ''}",
            )
            for i, (theta, scaling) in enumerate(kinds)
        ]
        return blocks, [blocks[kinds.index(rope)].outputs[0] if rope else None for rope in ropes]

    def attention_work(self, batch: Batch) -> float:
        windows = Counter(map(self.window_of, range(self.num_hidden_layers)))
        pairs = sum(count * count_pairs_within(batch, window) for window, count in windows.items())
        return self.num_attention_heads * self.head_width * pairs

    def huggingface_config(self) -> dict[str, Any]:
        if self.needs_whole_heads and self.hidden_size % self.num_attention_heads:
            warn_once(
                f"transformers will not load this {self.model_type}, since its num_attention_heads "
                "does not divide its hidden_size"
            )
        sizes = {"head_dim": self.head_width, "num_key_value_heads": self.kv_heads}
        config: dict[str, Any] = super().huggingface_config() | sizes
        scaling = self.rope_scaling
        if isinstance(scaling, RopeScaling) and scaling.rope_type == "default":
            config["rope_scaling"] = None  # some families of transformers 4 refuse such a table
        elif isinstance(scaling, RopeScaling) and scaling.switch and ORIGINAL not in config:
            # transformers 4 looks for that length only here, and then disregards the factor.
            config[ORIGINAL] = scaling.switch
            if scaling.factor != self.positions / scaling.switch:
                config["rope_scaling"] |= {"attention_factor": scaling.gain}
        return config

    def joined_rope(self) -> dict[str, Any]:
        """Return RoPE's settings as the `rope_parameters` of transformers 5."""
        config = self.huggingface_config()
        scaling = config["rope_scaling"] or {}
        table = {"rope_type": scaling.get("type", "default"), "rope_theta": self.rope_theta}
        if "partial_rotary_factor" in config:
            table["partial_rotary_factor"] = config["partial_rotary_factor"]
        return table | scaling

    def kinds_of_layers(self) -> list[str]:
        """Return the `layer_types` of transformers."""
        windows = map(self.window_of, range(self.num_hidden_layers))
        return ["sliding_attention" if window else "full_attention" for window in windows]

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return super().normalise(unfold_rope_parameters(values))

    @model_validator(mode="after")
    def _sizes_fit(self) -> DecoderSpec:
        heads, pairs = self.num_attention_heads, (self.rotary_width + 1) // 2
        if heads % self.kv_heads:
            raise InputError(
                f"num_key_value_heads is {self.kv_heads}; it must divide num_attention_heads "
                f"({heads}), as 1 and {heads} do"
            )
        is_implied = not self.head_dim and self.head_width == self.hidden_size // heads
        if not 0 < 2 * pairs <= self.head_width or (is_implied and self.hidden_size % heads):
            raise InputError(
                f"heads are {self.head_dim or self.hidden_size / heads:g} wide (head_dim, or else "
                "hidden_size / num_attention_heads) and RoPE needs an even width; set head_dim to "
                f"{self.head_width // 2 * 2 + 2}"
            )
        for scaling in self.rope_scalings:
            scaling.check_pairs(pairs)
        return self


def _project_in(
    mesh: Mesh, spec: DecoderSpec, name: str, parts: dict[str, Split], bias: bool
) -> ColumnParallelLinear:
    """One matmul. Unless files hold it under its own `name`, each part is a tensor there."""
    outputs = list(parts.values()) if name in spec.stores_fused else parts
    std = spec.initializer_range
    return ColumnParallelLinear(mesh, spec.width, outputs, bias, gather_output=False, std=std)


def _project_out(mesh: Mesh, spec: DecoderSpec, inputs: Split, bias: bool) -> RowParallelLinear:
    std = spec.initializer_range
    return RowParallelLinear(mesh, inputs, spec.width, bias, input_is_parallel=True, std=std)
