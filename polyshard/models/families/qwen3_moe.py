"""Qwen3-MoE: Qwen3's attention, and narrow experts in some or all layers."""

from pydantic import NonNegativeInt, PositiveInt

from polyshard.core.experts.router import Routing
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.moe import SparseSpec


class Qwen3MoeSpec(SparseSpec):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    aliases = SparseSpec.aliases | {"num_local_experts": "num_experts"}
    harmless = SparseSpec.harmless | {"max_window_layers"}  # a window covers all layers

    vocab_size: PositiveInt = 151936
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    num_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    @property
    def routing(self) -> Routing:
        least_sum = 0.0 if self.norm_topk_prob else None
        return Routing(self.num_experts, self.num_experts_per_tok, least_sum=least_sum)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    def is_sparse(self, index: int) -> bool:
        is_listed = index in (self.mlp_only_layers or ())
        return not is_listed and (index + 1) % self.decoder_sparse_step == 0

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return RMSNorm(mesh, self.head_width, self.rms_norm_eps, inside=True)

    def window_of(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None
