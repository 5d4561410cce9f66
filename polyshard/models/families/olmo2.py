"""OLMo 2: norms after each branch instead of before it, and of the whole queries and keys."""

from __future__ import annotations

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import ParallelRMSNorm
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.decoder import DecoderSpec


class PostNormLayer(Module):
    def __init__(self, mesh: Mesh, spec: Olmo2Spec, index: int) -> None:
        super().__init__(mesh)
        self.self_attn = spec.make_attention(mesh, index)
        self.post_attention_layernorm = spec.make_norm(mesh)
        self.mlp = spec.make_mlp(mesh, index)
        self.post_feedforward_layernorm = spec.make_norm(mesh)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(x, rotation, batch))
        return x + self.post_feedforward_layernorm(self.mlp(x))


class Olmo2Spec(DecoderSpec):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    token_ids = DecoderSpec.token_ids | {"pad_token_id": 1, "eos_token_id": 50279}

    vocab_size: PositiveInt = 50304
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return PostNormLayer(mesh, self, index)

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return ParallelRMSNorm(mesh, heads * self.head_width, self.rms_norm_eps)
