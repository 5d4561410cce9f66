"""Mixtral: Mistral with experts in every layer."""

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.experts.router import Routing
from polyshard.models.moe import SparseSpec
from polyshard.settings import Probability


class MixtralSpec(SparseSpec):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    token_ids = SparseSpec.token_ids | {"bos_token_id": 1, "eos_token_id": 2}
    aliases = SparseSpec.aliases | {"num_experts": "num_local_experts"}
    in_files = {  # noqa: RUF012
        "mlp.experts.gate_up_proj.weight": (
            "block_sparse_moe.experts.{}.w1.weight",
            "block_sparse_moe.experts.{}.w3.weight",
        ),
        "mlp.experts.down_proj.weight": ("block_sparse_moe.experts.{}.w2.weight",),
        "mlp.gate.weight": "block_sparse_moe.gate.weight",
    }

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    router_jitter_noise: Probability = 0.0

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok)

    @property
    def jitter(self) -> float:
        return self.router_jitter_noise

    def window_of(self, index: int) -> int | None:
        return self.sliding_window
