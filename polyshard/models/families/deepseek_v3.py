"""DeepSeek-V3: multi-head latent attention, and experts that are chosen from the best groups."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt, model_validator

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.attention import DotProductAttention
from polyshard.core.nn.layers import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.nn.rope import Rotation, rotate
from polyshard.core.parallel.mappings import enter
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.grouped_routing import GroupedRoutingSpec
from polyshard.models.spelling.decoder import DecoderSpelling

_LATENT_EPS = 1e-6  # the latents' norms ignore rms_norm_eps


class LatentAttention(Module):
    """Attention whose keys and values come from one small latent and one shared rotated key."""

    def __init__(self, mesh: Mesh, spec: DeepseekV3Spec) -> None:
        super().__init__(mesh)
        heads = Split.even(spec.num_attention_heads, mesh.tp.size, "attention heads")
        width = spec.width
        std = spec.initializer_range
        bias = spec.attention_bias
        self.rank = spec.kv_lora_rank
        self.plain = spec.qk_nope_head_dim  # the features of a query or key that are not rotated
        self.rope = spec.qk_rope_head_dim
        self.value = spec.v_head_dim
        self.interleaved = spec.rope_interleave
        self.has_q_rank = bool(spec.q_lora_rank)

        def to_heads(features: int, dim: int) -> ColumnParallelLinear:
            parts = [heads * dim]
            return ColumnParallelLinear(mesh, features, parts, False, gather_output=False, std=std)

        if spec.q_lora_rank:
            self.q_a_proj = ReplicatedLinear(mesh, width, spec.q_lora_rank, bias, std=std)
            self.q_a_layernorm = RMSNorm(mesh, spec.q_lora_rank, _LATENT_EPS)
            self.q_b_proj = to_heads(spec.q_lora_rank, spec.head_width)
        else:
            self.q_proj = to_heads(width, spec.head_width)
        self.kv_a_proj_with_mqa = ReplicatedLinear(
            mesh, width, self.rank + self.rope, bias, std=std
        )
        self.kv_a_layernorm = RMSNorm(mesh, self.rank, _LATENT_EPS)
        self.kv_b_proj = to_heads(self.rank, self.plain + self.value)
        self.attend = DotProductAttention(mesh, heads, spec.score_gain, spec.attention_dropout)
        self.o_proj = RowParallelLinear(
            mesh, heads * self.value, width, bias, input_is_parallel=True, std=std
        )

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch) -> Tensor:
        ops = self.ops
        if self.has_q_rank:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            q = self.q_proj(x)
        tokens = q.shape[0]  # x has only a share of them under sequence parallelism
        q = q.reshape([tokens, -1, self.plain + self.rope])
        q, q_rope = ops.split(q, [self.plain, self.rope], -1)
        latent, k_rope = ops.split(self.kv_a_proj_with_mqa(x), [self.rank, self.rope], -1)
        k_rope = enter(self.mesh, k_rope).reshape([tokens, 1, -1])
        q_rope, k_rope = (
            ops.cast(rotate(ops, each, rotation, self.interleaved), q) for each in (q_rope, k_rope)
        )
        attend = self._expanded if batch.cache is None else self._absorbed
        y = attend(q, q_rope, self.kv_a_layernorm(latent), k_rope, batch)
        return self.o_proj(y.reshape([tokens, -1]))

    def _expanded(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch
    ) -> Tensor:
        """Attend to each head's keys and values, which zeros pad to one width for the kernels."""
        ops = self.ops
        tokens, heads, _ = q.shape
        kv = self.kv_b_proj(latent).reshape([tokens, heads, -1])
        k, v = ops.split(kv, [self.plain, self.value], -1)
        width = max(self.plain + self.rope, self.value)

        def joined(*parts: Tensor) -> Tensor:
            short = width - sum(part.shape[-1] for part in parts)
            zeros = [ops.zeros([tokens, heads, short], v)] if short else []
            return ops.concat([*parts, *zeros], -1)

        k_rope = k_rope + ops.zeros([1, heads, 1], k_rope)
        y = self.attend(joined(q, q_rope), joined(k, k_rope), joined(v), batch)
        return y.reshape([tokens, heads, width])[:, :, : self.value]

    def _absorbed(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, batch: Batch
    ) -> Tensor:
        """Attend to the cached latents, by applying `kv_b_proj` to the queries and the outputs."""
        ops = self.ops
        tokens, heads, _ = q.shape
        weight = self.kv_b_proj.product.matrix(self.kv_b_proj.weight, q)
        weight = weight.reshape([heads, -1, self.rank])
        to_keys, to_values = ops.split(weight, [self.plain, self.value], 1)

        def by_head(x: Tensor, matrices: Tensor, tb: bool) -> Tensor:
            return ops.permute(ops.matmul(ops.permute(x, [1, 0, 2]), matrices, tb=tb), [1, 0, 2])

        kv = ops.concat([ops.cast(latent, q).reshape([tokens, 1, -1]), k_rope], -1)
        y = self.attend(ops.concat([by_head(q, to_keys, tb=False), q_rope], -1), kv, kv, batch)
        return by_head(y.reshape([tokens, heads, -1])[:, :, : self.rank], to_values, tb=True)


class DeepseekMoeSpelling(DecoderSpelling):
    def skips_tensor(self, name: str, fields: Mapping[str, Any]) -> bool:
        # The layer after the last predicts a second token.
        if name.removeprefix("model.").startswith(f"layers.{fields['num_hidden_layers']}."):
            return True
        # A model with no shared expert is saved with one of width 0.
        return fields["n_shared_experts"] == 0 and ".shared_experts." in name

    def config(self, spec: Any) -> dict[str, Any]:
        return super().config(spec) | {"num_nextn_predict_layers": 0}

    def published_keys(self, spec: Any) -> dict[str, Any]:
        routing = "scoring_func", "topk_method", "moe_layer_freq"  # vLLM and SGLang read these
        return {key: spec.fixed[key] for key in routing} | {"ep_size": 1}


class DeepseekMoeSpec(GroupedRoutingSpec):
    """The MLPs that DeepSeek-V3 and GLM share: dense ones first, then shared and routed experts."""

    fixed = GroupedRoutingSpec.fixed | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    fixed |= {"moe_layer_freq": 1}
    # These served only in pretraining.
    harmless = GroupedRoutingSpec.harmless | {"num_nextn_predict_layers", "num_mtp_layers"}
    harmless |= {"aux_loss_alpha", "seq_aux", "ep_size", "auto_map"}

    first_k_dense_replace: NonNegativeInt = 3
    n_shared_experts: NonNegativeInt = 1

    @property
    def shared_width(self) -> int:
        return self.moe_intermediate_size * self.n_shared_experts

    def is_sparse(self, index: int) -> bool:
        return index >= self.first_k_dense_replace


class DeepseekV3Spelling(DeepseekMoeSpelling):
    def config(self, spec: Any) -> dict[str, Any]:
        return super().config(spec) | {"head_dim": spec.rotary_width}


class DeepseekV3Spec(DeepseekMoeSpec):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    spelling = DeepseekV3Spelling()
    token_ids = DeepseekMoeSpec.token_ids | {"bos_token_id": 0, "eos_token_id": 1}
    harmless = DeepseekMoeSpec.harmless | {"head_dim", "qk_head_dim"}  # which follow from others

    vocab_size: PositiveInt = 129280
    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    head_dim: ClassVar[None] = None  # type: ignore[misc]  # not a field here
    max_position_embeddings: PositiveInt = 4096
    attention_bias: bool = False
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        return LatentAttention(mesh, self)

    @property
    def head_width(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def rotary_width(self) -> int:
        return self.qk_rope_head_dim

    @property
    def value_width(self) -> int:
        return self.v_head_dim

    @property
    def score_gain(self) -> float:
        scaling = self.rope_scaling
        stretch = 0.1 * scaling.mscale_all_dim * max(math.log(scaling.factor), 0) if scaling else 0
        return super().score_gain * (1 + stretch) ** 2

    @property
    def projection_cost(self) -> int:
        heads = self.num_attention_heads
        if self.q_lora_rank:
            to_queries = self.q_lora_rank * (self.width + heads * self.head_width)
        else:
            to_queries = self.width * heads * self.head_width
        to_latent = self.width * (self.kv_lora_rank + self.rotary_width)
        from_latent = self.kv_lora_rank * heads * (self.qk_nope_head_dim + self.v_head_dim)
        to_output = heads * self.v_head_dim * self.width
        return to_queries + to_latent + from_latent + to_output

    @model_validator(mode="after")
    def _heads_fit(self) -> DeepseekV3Spec:
        heads = self.num_attention_heads
        if self.kv_heads != heads:
            raise InputError(
                f"num_key_value_heads is {self.kv_heads}, and in latent attention every head has "
                f"its own keys; use {heads}"
            )
        if self.qk_rope_head_dim % 2:
            raise InputError(
                f"qk_rope_head_dim is {self.qk_rope_head_dim} and RoPE needs an even width; use "
                f"{self.qk_rope_head_dim + 1}"
            )
        return self
