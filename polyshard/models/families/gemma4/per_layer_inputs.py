"""Gemma 4's per-layer inputs: a small vector for each token and layer, from a second embedding.

Each layer's input is a tensor of its own. So a pipeline stage receives only those that it or a
later stage reads, and a layer's backward pass makes the gradient of only its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from polyshard.core.backend import Shape, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.layers import ReplicatedLinear, VocabParallelEmbedding
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.models.families.gemma4.settings import Gemma4Settings
from polyshard.models.spec import input_ids


def input_of(layer: int) -> str:
    """Return the name of a layer's input."""
    return f"layer_input{layer}"


def per_layer_blocks(spec: Gemma4Settings) -> list[Block]:
    """Return the blocks that compute all layers' inputs, from the ids and their embeddings."""
    layers, width = spec.num_hidden_layers, spec.hidden_size_per_layer_input
    if not width:
        return []
    features, std = layers * width, spec.initializer_range

    def embedding(mesh: Mesh) -> Module:
        rows, padding = spec.per_layer_vocab_size, spec.pad_token_id
        return VocabParallelEmbedding(mesh, rows, features, padding, std=std, scale=width**0.5)

    def projection(mesh: Mesh) -> Module:
        return ReplicatedLinear(mesh, spec.width, features, False, std=std)

    def joined(batch: Batch) -> Shape:
        return batch.tokens, features

    return [
        Block("model.embed_tokens_per_layer", embedding, (input_ids,), "looked_up", joined),
        Block(
            "model.per_layer_model_projection",
            projection,
            reads=("hidden",),
            writes="projected",
            shape=joined,
            cost=spec.width * features,
        ),
        Block(
            "model.per_layer_projection_norm",
            partial(PerLayerMix, spec=spec),
            reads=("looked_up", "projected"),
            writes=tuple(map(input_of, range(layers))),
            shape=lambda batch: [(batch.tokens, width)] * layers,
        ),
    ]


class PerLayerMix(Module):
    """The sum of the second embedding and the first one's normed projection, cut up by layer."""

    def __init__(self, mesh: Mesh, spec: Gemma4Settings) -> None:
        super().__init__(mesh)
        self.widths = [spec.hidden_size_per_layer_input] * spec.num_hidden_layers
        self.eps, self.gain = spec.rms_norm_eps, spec.width**-0.5
        self.weight = self.declare_copy("weight", (self.widths[0],), mean=1)

    def forward(self, looked_up: Tensor, projected: Tensor) -> Sequence[Tensor]:
        rows = (projected * self.gain).reshape([-1, self.widths[0]])
        normed = self.ops.rms_norm(rows, self.weight, self.eps).reshape(list(looked_up.shape))
        return self.ops.split((normed + looked_up) * 2**-0.5, self.widths, -1)
