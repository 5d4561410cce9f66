"""Qwen3-Next: Qwen3.5-MoE with its recurrent projections by key head, and any dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.experts.router import Routing
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.families.qwen3_5 import GatedDeltaNet, Qwen3_5TextSpec
from polyshard.models.families.qwen3_5_moe import QwenHybridMoeSpec


class GroupedDeltaNet(GatedDeltaNet):
    """Gated DeltaNet whose projections have each key head's q, k, v and z, or b and a, together."""

    def divided_heads(self, spec: Qwen3_5TextSpec) -> tuple[Split, Split]:
        count = spec.linear_num_key_heads
        key_heads = Split.even(count, self.mesh.tp.size, "key heads of a recurrent layer")
        return key_heads * (spec.linear_num_value_heads // count), key_heads

    def add_projections(self, spec: Qwen3_5TextSpec, heads: Split, key_heads: Split) -> None:
        group = heads.size // key_heads.size
        self.qkvz_sizes = [spec.linear_key_head_dim] * 2 + [group * spec.linear_value_head_dim] * 2
        self.ba_sizes = [group] * 2
        self.in_proj_qkvz = self.projection(spec, [key_heads * sum(self.qkvz_sizes)])
        self.in_proj_ba = self.projection(spec, [key_heads * sum(self.ba_sizes)])

    def projected(self, x: Tensor) -> Sequence[Tensor]:
        ops, tokens = self.ops, x.shape[0]

        def apart(y: Tensor, sizes: list[int]) -> list[Tensor]:
            parts = ops.split(y.reshape([tokens, -1, sum(sizes)]), sizes, -1)
            return [part.reshape([tokens, -1]) for part in parts]

        *qkv, z = apart(self.in_proj_qkvz(x), self.qkvz_sizes)
        return ops.concat(qkv, 1), z, *apart(self.in_proj_ba(x), self.ba_sizes)


class Qwen3NextSpec(QwenHybridMoeSpec):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    harmless = QwenHybridMoeSpec.harmless | {"use_sliding_window"}

    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: PositiveInt = 48
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    @property
    def routing(self) -> Routing:
        return replace(super().routing, least_sum=0.0 if self.norm_topk_prob else None)

    def is_sparse(self, index: int) -> bool:
        is_listed = index in (self.mlp_only_layers or ())
        return not is_listed and (index + 1) % self.decoder_sparse_step == 0

    def make_recurrent(self, mesh: Mesh) -> Module:
        return GroupedDeltaNet(mesh, self)
