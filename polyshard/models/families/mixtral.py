"""Mixtral: Mistral with experts in every layer."""

from __future__ import annotations

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.base import addressed
from polyshard.core.experts.router import Routing
from polyshard.core.nn.batch import Batch
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.sparse import SparseMLP, SparseSpec
from polyshard.settings import Probability


class JitteredMLP(SparseMLP):
    """In training its input is multiplied by noise, which is addressed as dropout's masks are."""

    def __init__(self, mesh: Mesh, spec: MixtralSpec) -> None:
        super().__init__(mesh, spec)
        self.jitter = spec.router_jitter_noise

    def _routed(self, x: Tensor, batch: Batch) -> Tensor:
        if self.jitter and self.training and batch.step.dropout != "off":
            ops, wide = self.ops, self.ops.widen(x)
            streams = addressed.mix(batch.own(batch.keys), addressed.key(self.bound_path))
            noise = ops.uniform(streams, x.shape[1], wide) * (2 * self.jitter) + (1 - self.jitter)
            x = ops.cast(wide * noise, x)
        return super()._routed(x, batch)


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

    def make_mlp(self, mesh: Mesh, index: int) -> Module:
        return JitteredMLP(mesh, self)

    def window_of(self, index: int) -> int | None:
        return self.sliding_window
