"""Qwen3: Qwen2 without its biases, and with a norm of each head's queries and keys."""

from pydantic import PositiveInt

from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.families.qwen2 import QwenSpec


class Qwen3Spec(QwenSpec):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return RMSNorm(mesh, self.head_width, self.rms_norm_eps, inside=True)
