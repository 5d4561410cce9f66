"""The Perceiver encoder: learned latents that attend to each other and to the input.

Its layers are the classic decoder's, so its cost is linear in the input's length.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.positions import LearnedPositions
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.models.encoder_decoder.seq2seq import Seq2SeqSpec
from polyshard.models.encoder_decoder.spec import Half, encoder_family


@encoder_family
class PerceiverSpec(Seq2SeqSpec):
    """The Perceiver encoder, which is no model by itself but another spec's `encoder_type`."""

    model_type = "perceiver"

    norm_first: bool = True

    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        inputs = replace(half, stream="inputs")
        latents = replace(half, tokens=self.memory, context=(inputs.stream, inputs.tokens))
        return [
            embed(inputs),
            *self.entry(inputs),
            inputs.block("input_norm", self.norm, inputs.stream),
            latents.block("latents", lambda mesh: Latents(mesh, self), latents.tokens),
            *self.layers(latents),
        ]


class Latents(LearnedPositions):
    """The learned vectors with which every sequence's encoding starts."""

    def __init__(self, mesh: Mesh, spec: PerceiverSpec) -> None:
        super().__init__(mesh, spec.hidden_steps or 0, spec.width, std=1)

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        return self.ops.eager(self.rows)(batch)
