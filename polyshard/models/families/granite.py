"""Granite: LLaMA with a multiplier for the embeddings, the scores, each branch and the logits."""

from pydantic import PositiveFloat

from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.decoder import DecoderLayer, DecoderSpec
from polyshard.models.spelling.decoder import DecoderSpelling


class GraniteSpelling(DecoderSpelling):
    has_classifier = False


class GraniteSpec(DecoderSpec):
    model_type = "granite"
    architecture = "GraniteForCausalLM"
    spelling = GraniteSpelling()
    token_ids = DecoderSpec.token_ids | {"bos_token_id": 1, "eos_token_id": 2}

    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return DecoderLayer(mesh, self, index, gain=self.residual_multiplier)

    @property
    def embedding_gain(self) -> float:
        return self.embedding_multiplier

    @property
    def given_embedding_gain(self) -> float:
        return self.embedding_multiplier

    @property
    def score_gain(self) -> float:
        return self.attention_multiplier  # in place of 1 / sqrt(head_dim)

    @property
    def logit_gain(self) -> float:
        return 1 / self.logits_scaling
