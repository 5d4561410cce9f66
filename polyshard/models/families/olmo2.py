"""OLMo 2: norms after each branch instead of before it, and of the whole queries and keys."""

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import ParallelRMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.decoder import DecoderLayer, DecoderSpec


class Olmo2Spec(DecoderSpec):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    token_ids = DecoderSpec.token_ids | {"pad_token_id": 1, "eos_token_id": 50279}

    vocab_size: PositiveInt = 50304
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return DecoderLayer(mesh, self, index, norms="post")

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return ParallelRMSNorm(mesh, heads * self.head_width, self.rms_norm_eps)
